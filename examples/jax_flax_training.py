"""Trains a Flax classifier whose hand-written loss takes log(0) once an unscaled batch saturates the softmax.

tfdbg check examples/jax_flax_training.py    names the line and the step
tfdbg examples/jax_flax_training.py          stops before each step, to browse, step and inject
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(16, name="hidden")(x))
        return nn.Dense(3, name="logits")(x)


model = Classifier()
optimizer = optax.sgd(0.1)


def cross_entropy(params, x, labels):
    probabilities = jax.nn.softmax(model.apply({"params": params}, x))
    return -(jax.nn.one_hot(labels, 3) * jnp.log(probabilities)).sum(axis=1).mean()


@jax.jit
def train_step(params, state, x, labels):
    loss, gradients = jax.value_and_grad(cross_entropy)(params, x, labels)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


random = np.random.default_rng(0)
params = model.init(jax.random.key(0), jnp.zeros((8, 4)))["params"]
state = optimizer.init(params)
for step in range(4):
    x = random.normal(size=(8, 4)).astype(np.float32) * (255 if step == 2 else 1)
    params, state, loss = train_step(params, state, x, random.integers(3, size=8))
    print(f"step {step}: loss {loss:.4f}")
