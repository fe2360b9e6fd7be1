"""One training job on each framework, as a script: a small model is trained with Adam, and then evaluated."""

from dataclasses import dataclass

_DATA = """
import numpy as np
import tfdbg_cli

random = np.random.default_rng(0)
X, Y, W = (random.normal(size=shape).astype(np.float32) for shape in [(4, 3), (4, 2), (3, 2)])
"""

_TORCH = """
import torch

model = torch.nn.Linear(3, 2, bias=False)
model.weight.data = torch.tensor(W.T.copy())
optimizer = torch.optim.Adam(model.parameters(), 0.1)

def train():
    loss = ((model(torch.tensor(X)).tanh() - torch.tensor(Y)) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def evaluate():
    model.eval()
    with torch.no_grad():
        return model(torch.tensor(X)).tanh().numpy()
"""

_JAX = """
import jax
import jax.numpy as jnp
import optax

compiled = {compiled}
optimizer = optax.adam(0.1)
params = jnp.asarray(W)
state = optimizer.init(params)

def predict(params, x):
    return jnp.tanh(x @ params)

@compiled
def train_step(params, state):
    gradients = jax.grad(lambda params: ((predict(params, X) - Y) ** 2).mean())(params)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state

def train():
    global params, state
    params, state = train_step(params, state)

def evaluate():
    return np.asarray(compiled(jax.vmap(predict, (None, 0)))(params, X))
"""

_TENSORFLOW = """
import tensorflow as tf

compiled = {compiled}
model = tf.keras.layers.Dense(2, "tanh", use_bias=False)
model.build((None, 3))
model.set_weights([W])
optimizer = tf.keras.optimizers.Adam(0.1)
optimizer.build(model.trainable_variables)

@compiled
def train():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(X) - Y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

def evaluate():
    # Always a graph, because healthy eager ops between two steps are not shown as a run.
    return tf.function(lambda: model(X))().numpy()
"""

_EAGER = "lambda function: function"


@dataclass
class TrainingProgram:
    modules: tuple[str, ...]
    definitions: str  # of train() and evaluate()
    runs_per_update: int = 1

    def script(self, loop):
        """It prints the evaluation's result, bit for bit."""
        return f"{_DATA}{self.definitions}\n{loop}\nprint(evaluate().tobytes().hex())\n"


TRAINING_PROGRAMS = {
    "torch": TrainingProgram(("torch",), _TORCH),
    "jax_jit": TrainingProgram(("jax", "optax"), _JAX.format(compiled="jax.jit")),
    # The call of `grad` is one run, and the ops of the update are the next.
    "jax_eager": TrainingProgram(("jax", "optax"), _JAX.format(compiled=_EAGER), runs_per_update=2),
    "tensorflow_function": TrainingProgram(("tensorflow",), _TENSORFLOW.format(compiled="tf.function")),
    "tensorflow_eager": TrainingProgram(("tensorflow",), _TENSORFLOW.format(compiled=_EAGER)),
}
