"""Correct programs in which to plant the mistakes that are about weights, gradients, modes and ranks."""

from tests.analysis.audit.mutations.planting import Mutation, Program

CLASSIFIER = """
import io
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(SEED)
x = torch.randn(112, 8)
y = x[:, :3].argmax(1)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.blocks = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        hidden = self.body(x)
        for block in self.blocks:
            hidden = hidden + torch.tanh(block(hidden))
        return self.head(self.drop(hidden))

def evaluate(net):
    net.eval()
    with torch.no_grad():
        logits = net(x[96:])
    return (logits.argmax(1) == y[96:]).float().mean().item()

model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
history = []
for epoch in range(2):
    model.train()
    for rows in torch.arange(96).split(24):
        loss = F.cross_entropy(model(x[rows]), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    evaluate(model)

file = io.BytesIO()
torch.save(model.state_dict(), file)
file.seek(0)
served = Net().eval()
saved = torch.load(file)
served.load_state_dict(saved)
with torch.no_grad():
    print(served(x[:5]).argmax(1))
"""

BY_HAND = """
import torch

torch.manual_seed(SEED)
x = torch.randn(96, 6)
y = x[:, :2].sum(1, keepdim=True)
w1 = (torch.randn(6, 12) * 0.4).requires_grad_()
w2 = (torch.randn(12, 1) * 0.4).requires_grad_()

def predict(inputs, training):
    hidden = torch.tanh(inputs @ w1)
    if training:
        hidden = hidden * (torch.rand_like(hidden) > 0.2) / 0.8
    return hidden @ w2

total = 0.0
for start in range(0, 80, 10):
    loss = ((predict(x[start : start + 10], True) - y[start : start + 10]) ** 2).mean()
    loss.backward()
    with torch.no_grad():
        for weight in (w1, w2):
            weight -= 0.05 * weight.grad
            weight.grad.zero_()
    total = total + loss.detach()
with torch.no_grad():
    print(((predict(x[80:], False) - y[80:]) ** 2).mean().item())
"""

ACCUMULATING = """
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(SEED)
images = torch.randn(72, 1, 6, 6)
labels = (images[:, 0, :3].mean((1, 2)) > 0).long()
features = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
model = nn.Sequential(features, nn.Linear(128, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=True)
dtype = model[1].weight.dtype
records = []
for index in range(12):
    rows = slice(index * 5, index * 5 + 5)
    output = model(images[rows].to(dtype))
    loss = F.cross_entropy(output.float(), labels[rows])
    (loss / 2).backward()
    records.append({"output": output.detach()})
    if index % 2:
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
model.eval()
print(F.cross_entropy(model(images[60:].to(dtype)).float(), labels[60:]).item())
"""

JAX_MODEL = """
import io
import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(SEED)
x = jnp.asarray(rng.normal(size=(80, 6)), jnp.float32)
y = x[:, :2].sum(1, keepdims=True)
DTYPE = jnp.float32

def initial(key):
    first, second = jax.random.split(key)
    return {"w1": jax.random.normal(first, (6, 12), DTYPE) * 0.4, "w2": jax.random.normal(second, (12, 1), DTYPE) * 0.4}

def predict(params, inputs, key):
    hidden = jnp.tanh(inputs @ params["w1"])
    if key is not None:
        hidden = jnp.where(jax.random.bernoulli(key, 0.8, hidden.shape), hidden / 0.8, 0)
    return hidden @ params["w2"]

def loss_of(params, inputs, targets, key):
    return jnp.mean((predict(params, inputs, key) - targets) ** 2)

params = initial(jax.random.key(SEED))
keys = jax.random.split(jax.random.key(99), 9)
"""

JITTED = (
    JAX_MODEL
    + """
@jax.jit
def step(params, inputs, targets, key):
    loss, gradients = jax.value_and_grad(loss_of)(params, inputs, targets, key)
    return jax.tree.map(lambda weight, gradient: weight - 1e-4 * gradient, params, gradients), loss

for index in range(5):
    rows = slice(index * 12, index * 12 + 12)
    params, loss = step(params, x[rows], y[rows], keys[index])
print(jax.jit(loss_of)(params, x[64:], y[64:], None))

file = io.BytesIO()
np.savez(file, **{name: np.float32(weight) for name, weight in params.items()})
file.seek(0)
served = initial(jax.random.key(7))
saved = np.load(file)
served = {name: saved[name] for name in served}
print(jax.jit(predict)(served, x[:4], None))
"""
)

JAX_ACCUMULATING = (
    JAX_MODEL
    + """
total = jax.tree.map(jnp.zeros_like, params)
for index in range(8):
    rows = slice(index * 8, index * 8 + 8)
    gradients = jax.grad(loss_of)(params, x[rows], y[rows], keys[index])
    total = jax.tree.map(jnp.add, total, gradients)
    if index % 2:
        params = jax.tree.map(lambda weight, gradient: weight - 1e-4 * gradient, params, total)
        total = jax.tree.map(jnp.zeros_like, total)
print(loss_of(params, x[64:], y[64:], None))
"""
)

KERAS_MODEL = """
import tempfile
import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(SEED)
x = np.random.normal(size=(80, 6)).astype("float32")
y = x[:, :2].sum(1, keepdims=True)
"""

TAPED = (
    KERAS_MODEL
    + """
body = keras.Sequential([keras.Input((6,)), layers.Dense(12, "tanh"), layers.Dropout(0.3)])
head = keras.Sequential([keras.Input((12,)), layers.Dense(1)])
optimizer = keras.optimizers.SGD(0.05)

def loss_of(inputs, targets, training):
    hidden = body(inputs, training=training)
    return tf.reduce_mean((head(hidden) - targets) ** 2)

@tf.function
def step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = loss_of(inputs, targets, True)
    variables = body.trainable_variables + head.trainable_variables
    gradients = tape.gradient(loss, variables)
    optimizer.apply_gradients(zip(gradients, variables))

for start in range(0, 60, 12):
    step(x[start : start + 12], y[start : start + 12])
print(tf.function(loss_of)(x[64:], y[64:], False))
"""
)

TF_BY_HAND = (
    KERAS_MODEL
    + """
DTYPE = tf.float32
w1 = tf.Variable(tf.random.normal((6, 12), dtype=DTYPE) * 0.4)
w2 = tf.Variable(tf.random.normal((12, 1), dtype=DTYPE) * 0.4)
norm = layers.BatchNormalization(center=False, scale=False)
totals = [tf.Variable(tf.zeros_like(weight), trainable=False) for weight in (w1, w2)]

def loss_of(inputs, targets, training):
    hidden = norm(tf.tanh(inputs @ tf.cast(w1, tf.float32)), training=training)
    return tf.reduce_mean((hidden @ tf.cast(w2, tf.float32) - targets) ** 2)

for index in range(8):
    rows = slice(index * 8, index * 8 + 8)
    with tf.GradientTape() as tape:
        loss = loss_of(x[rows], y[rows], True)
    for total, gradient in zip(totals, tape.gradient(loss, [w1, w2])):
        total.assign_add(gradient)
    if index % 2:
        for weight, total in zip((w1, w2), totals):
            weight.assign_sub(2e-5 * total)
            total.assign(tf.zeros_like(total))
print(float(loss_of(x[64:], y[64:], False)))
"""
)

FITTED = (
    KERAS_MODEL
    + """
def build(width):
    inputs = keras.Input((6,))
    hidden = layers.Dense(width, "tanh")(inputs)
    hidden = layers.BatchNormalization()(hidden)
    hidden = layers.Dropout(0.3)(hidden)
    return keras.Model(inputs, layers.Dense(1)(hidden))

model = build(12)
model.compile(keras.optimizers.Adam(1e-2), "mse", metrics=["mae"])
model.fit(x[:64], y[:64], batch_size=16, validation_data=(x[64:], y[64:]), verbose=0)
with tempfile.TemporaryDirectory() as folder:
    model.save_weights(f"{folder}/model.weights.h5")
    served = build(12)
    served.load_weights(f"{folder}/model.weights.h5")
served.predict(x[:4], verbose=0)
"""
)

RANKS = """
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(SEED)
x = torch.randn(96, 6)
y = x[:, :3].argmax(1)
"""

WRAPPED = (
    RANKS
    + """
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

data = TensorDataset(x, y)
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters())
for inputs, targets in loader:
    loss = F.cross_entropy(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
"""
)

REDUCED_BY_HAND = (
    RANKS
    + """
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for start in range(0, 96, 16):
    first = start + 8 * dist.get_rank()
    inputs, targets = x[first : first + 8], y[first : first + 8]
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), targets).backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
dist.destroy_process_group()
"""
)

_STOP = "    hidden = {}(hidden)  # origin\n"
_JAX_CUT = Mutation(
    "never-learns", "    if key is not None:", _STOP.format("jax.lax.stop_gradient") + "    if key is not None:"
)
_JAX_NARROW = Mutation("lost-updates", "DTYPE = jnp.float32", "DTYPE = jnp.bfloat16", also=["1e-4 * gradient"])

PROGRAMS = [
    Program(
        "torch-classifier-with-checkpoint",
        "torch",
        CLASSIFIER,
        [
            Mutation("never-learns", "self.body(x)", "self.body(x).detach()  # origin"),
            Mutation("never-learns", "history = []", "history = []\nmodel.head = nn.Linear(16, 3)  # origin"),
            Mutation("never-learns", "model.parameters(), lr=1e-2)", "model.body.parameters(), lr=1e-2)  # origin"),
            Mutation(
                "never-learns", "nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])", "[nn.Linear(16, 16)]  # origin"
            ),
            Mutation("never-learns", "        optimizer.step()\n", "", also=["loss.backward()"]),
            Mutation(
                "stale-gradients", "        optimizer.zero_grad()\n", "", also=["loss.backward()", "optimizer.step()"]
            ),
            Mutation(
                "stale-gradients",
                "        optimizer.step()",
                "        model.zero_grad()  # origin\n        optimizer.step()",
            ),
            Mutation("wrong-mode", "    net.eval()\n", "", also=["logits = net("]),
            Mutation("wrong-mode", "    model.train()\n", "", also=["net.eval()"]),
            Mutation("wrong-mode", "self.drop(hidden))", "F.dropout(hidden, 0.3))  # origin"),
            Mutation("wrong-mode", "Net().eval()", "Net()", also=["print(served("]),
            Mutation("graph-kept", "append(loss.item())", "append(loss)  # origin"),
            Mutation(
                "weights-not-loaded",
                "served.load_state_dict(saved)",
                "served.load_state_dict({'module.' + key: saved[key] for key in saved}, strict=False)  # origin",
            ),
            Mutation(
                "weights-not-loaded",
                "served.load_state_dict(saved)",
                "state = served.state_dict()\nstate.update({key: saved[key] for key in saved if 'body' in key})\n"
                "served.load_state_dict(state)  # origin",
            ),
            Mutation("weights-not-loaded", "served.load_state_dict(saved)\n", "", also=["torch.load("]),
        ],
    ),
    Program(
        "torch-with-hand-written-updates",
        "torch",
        BY_HAND,
        [
            Mutation("stale-gradients", "            weight.grad.zero_()\n", "", also=["loss.backward()"]),
            Mutation(
                "wrong-mode", "False) - y[80:]) ** 2).mean().item())", "True) - y[80:]) ** 2).mean().item())  # origin"
            ),
            Mutation("graph-kept", "loss.detach()", "loss  # origin"),
        ],
    ),
    Program(
        "torch-accumulating-with-batch-norm",
        "torch",
        ACCUMULATING,
        [
            Mutation("stale-gradients", "        optimizer.zero_grad(set_to_none=False)\n", "", also=[".backward()"]),
            Mutation("stale-gradients", "    (loss / 2)", "    optimizer.zero_grad()  # origin\n    (loss / 2)"),
            Mutation("wrong-mode", "model.eval()\n", "", also=["print(F.cross_entropy"]),
            Mutation("lost-updates", "optimizer = ", "model.bfloat16()  # origin\noptimizer = "),
            Mutation("graph-kept", "output.detach()})", "output})  # origin"),
        ],
    ),
    Program(
        "jax-jitted-with-checkpoint",
        "jax",
        JITTED,
        [
            _JAX_CUT,
            _JAX_NARROW,
            Mutation("wrong-mode", "y[64:], None))", "y[64:], keys[8]))  # origin"),
            Mutation(
                "weights-not-loaded", "saved[name] for", "saved.get(f'net/{name}', served[name]) for", also=["np.load("]
            ),
        ],
    ),
    Program(
        "jax-eager-accumulating",
        "jax",
        JAX_ACCUMULATING,
        [
            _JAX_CUT,
            _JAX_NARROW,
            Mutation("stale-gradients", "        total = jax.tree.map(jnp.zeros_like, total)\n", "", also=["jnp.add"]),
            Mutation("wrong-mode", "y[64:], None))", "y[64:], keys[8]))  # origin"),
        ],
    ),
    Program(
        "keras-taped-function",
        "tensorflow",
        TAPED,
        [
            Mutation("never-learns", "    return tf.reduce", _STOP.format("tf.stop_gradient") + "    return tf.reduce"),
            Mutation("never-learns", "body.trainable_variables + ", "", also=["tape.gradient("]),
            Mutation("wrong-mode", "y[64:], False))", "y[64:], True))  # origin", also=["hidden = body("]),
        ],
    ),
    Program(
        "tensorflow-eager-accumulating",
        "tensorflow",
        TF_BY_HAND,
        [
            Mutation("stale-gradients", "            total.assign(tf.zeros_like(total))\n", "", also=["assign_add"]),
            Mutation("lost-updates", "DTYPE = tf.float32", "DTYPE = tf.bfloat16", also=["assign_sub"]),
            Mutation("wrong-mode", "y[64:], False)))", "y[64:], True)))  # origin"),
        ],
    ),
    Program(
        "keras-fit-with-checkpoint",
        "tensorflow",
        FITTED,
        [
            Mutation("wrong-mode", "Dropout(0.3)(hidden)", "Dropout(0.3)(hidden, training=True)  # origin"),
            Mutation(
                "weights-not-loaded",
                'served = build(12)\n    served.load_weights(f"{folder}/model.weights.h5")',
                'served = build(10)\n    served.load_weights(f"{folder}/model.weights.h5", '
                "skip_mismatch=True)  # origin",
            ),
        ],
    ),
    Program(
        "torch-distributed-wrapper",
        "torch",
        WRAPPED,
        [
            Mutation("replicas-drift", "model(inputs), targets)", "layers(inputs), targets)  # origin"),
            Mutation("same-data", "sampler=DistributedSampler(data))", "shuffle=True)  # origin", also=["in loader:"]),
        ],
        ranks=2,
    ),
    Program(
        "torch-distributed-by-hand",
        "torch",
        REDUCED_BY_HAND,
        [
            Mutation(
                "replicas-drift",
                "in model.parameters():",
                "in model[0].parameters():  # origin",
                also=["optimizer.step()"],
            ),
            Mutation("same-data", " + 8 * dist.get_rank()", "  # origin", also=["inputs, targets ="]),
        ],
        ranks=2,
    ),
]
