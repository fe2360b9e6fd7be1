"""Programs for the rules that go by the data flow within a step. Those with no mutation are correct look-alikes."""

from textwrap import dedent, indent

from tests.analysis.audit.mutations.planting import Mutation, Program

TORCH = """
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(SEED)
first, second = nn.Linear(6, 16), nn.Linear(16, 4)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=0.01)
data = [(torch.randn(8, 6), torch.rand(8), torch.randint(4, (8,))) for _ in range(5)]
def model(x):
    return second(first(x).tanh())
for step in range(5):
    x, y, labels = data[step]
{body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

JAX = """
import jax
import jax.numpy as jnp
import numpy as np
import optax
rng = np.random.default_rng(SEED)
params = [jnp.asarray(rng.normal(0, 0.3, shape), jnp.float32) for shape in ((6, 16), (16, 4))]
def model(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]
def loss_of(params, x, y, labels, key):
{body}
    return loss
optimizer = optax.adam(0.01)
state = optimizer.init(params)
def update(params, state, *batch):
    loss, grads = jax.value_and_grad(loss_of)(params, *batch)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss
update = {compile}(update)
base = jax.random.key(SEED)
for step in range(5):
    x, y = jnp.asarray(rng.normal(size=(8, 6)), "float32"), jnp.asarray(rng.random(8), "float32")
    labels = jnp.asarray(rng.permutation(8) % 4)
    params, state, loss = update(params, state, x, y, labels, jax.random.fold_in(base, step))
"""

TENSORFLOW = """
import numpy as np
import tensorflow as tf
tf.random.set_seed(SEED)
rng = np.random.default_rng(SEED)
weights = [tf.Variable(rng.normal(0, 0.3, shape).astype("float32")) for shape in ((6, 16), (16, 4))]
def model(x):
    return tf.tanh(x @ weights[0]) @ weights[1]
def update(x, y, labels, step):
    with tf.GradientTape() as tape:
{body}
    for weight, gradient in zip(weights, tape.gradient(loss, weights)):
        weight.assign_sub(0.1 * gradient)
    return loss
update = {compile}(update)
for step in range(5):
    x, y = tf.constant(rng.normal(size=(8, 6)), "float32"), tf.constant(rng.random(8), "float32")
    update(x, y, tf.constant(rng.permutation(8) % 4), tf.constant(step))
"""


def on_torch(name, body, *mutations):
    return [Program(f"torch {name}", "torch", TORCH.format(body=_indented(body, 4)), mutations)]


def on_jax(name, body, *mutations, eagerly=False):
    ways = {"jit": "jax.jit", **({"eager": ""} if eagerly else {})}
    texts = {way: JAX.format(body=_indented(body, 4), compile=compile) for way, compile in ways.items()}
    return [Program(f"jax {way} {name}", "jax", text, mutations) for way, text in texts.items()]


def on_tensorflow(name, body, *mutations):
    ways = {"graph": "tf.function", "eager": ""}
    texts = {way: TENSORFLOW.format(body=_indented(body, 8), compile=compile) for way, compile in ways.items()}
    return [Program(f"tensorflow {way} {name}", "tensorflow", text, mutations) for way, text in texts.items()]


def _indented(body, spaces):
    return indent(dedent(body).strip("\n"), " " * spaces)


def planter(rule):
    """Its mutations blame the line that they change, or one that holds a text in `also`."""
    return lambda old, new, *also: Mutation(rule, old, new, [new.split("\n")[0], *also])


twice = planter("double-activation")
DOUBLE_ACTIVATION = [
    *on_torch(
        "cross-entropy",
        "out = model(x)\nloss = F.cross_entropy(out, labels)",
        twice("out = model(x)", "out = model(x).softmax(1).view(8, 4)"),
        twice("out = model(x)", "out = torch.sigmoid(model(x))"),
        twice("out = model(x)", "out = (e := model(x).exp()) / e.sum(1, keepdim=True)"),
    ),
    *on_torch(
        "binary cross-entropy",
        "out = model(x)\nloss = F.binary_cross_entropy_with_logits(out[:, 0], y)",
        twice("out = model(x)", "out = model(x).sigmoid()"),
        twice("out = model(x)", "out = 1 / (1 + torch.exp(-model(x)))"),
    ),
    *on_torch(
        "negative log likelihood",
        "out = model(x).log_softmax(1)\nloss = F.nll_loss(out, labels)",
        twice(".log_softmax(1)", ".softmax(1)"),
    ),
    *on_torch(
        "distillation",
        'out = model(x).log_softmax(1)\nloss = F.kl_div(out, x[:, :4].softmax(1), reduction="batchmean")',
        twice(".log_softmax(1)", ".softmax(dim=1)"),
    ),
    *on_torch(
        "hand-written cross-entropy",
        "out = model(x)\nloss = (out.logsumexp(1) - out[torch.arange(8), labels]).mean()",
        twice("out = model(x)", "out = model(x).softmax(1)"),
    ),
    *on_torch(
        "hand-written binary loss",
        "out = model(x)[:, 0]\np = out.sigmoid()\nloss = -(y * p.log() + (1 - y) * (1 - p).log()).mean()",
        twice("out = model(x)", "out = model(x).sigmoid()"),
    ),
    *on_torch("log_softmax twice", "loss = F.cross_entropy(model(x).log_softmax(1), labels)"),
    *on_torch(
        "mixture weights",
        """
        out = model(x)
        mixture = out[:, :2].softmax(1)
        loss = -(mixture.log() - (out[:, 2:] - y[:, None]) ** 2).logsumexp(1).mean()
        loss = loss + F.cross_entropy(mixture[:, :1] * out + mixture[:, 1:] * out.flip(1), labels)
        """,
    ),
    *on_torch(
        "focal loss",
        'p = -F.nll_loss(model(x).softmax(1), labels, reduction="none")\nloss = -((1 - p) ** 2 * p.log()).mean()',
    ),
    *on_torch("smooth maximum", "loss = F.mse_loss(model(x).sigmoid().logsumexp(1), y)"),
    *on_torch("soft targets", "loss = F.cross_entropy(model(x), x[:, :4].softmax(1))"),
    *on_jax(
        "cross-entropy",
        "out = model(params, x)\nloss = optax.softmax_cross_entropy_with_integer_labels(out, labels).mean()",
        twice("out = model(params, x)", "out = jax.nn.softmax(model(params, x))"),
        eagerly=True,
    ),
    *on_jax(
        "hand-written cross-entropy",
        "out = model(params, x)\nloss = -(jax.nn.log_softmax(out) * jax.nn.one_hot(labels, 4)).sum(1).mean()",
        twice("out = model(params, x)", "out = jax.nn.softmax(model(params, x))"),
    ),
    *on_jax(
        "binary cross-entropy",
        "out = model(params, x)\nloss = optax.sigmoid_binary_cross_entropy(out[:, 0], y).mean()",
        twice("out = model(params, x)", "out = jax.nn.sigmoid(model(params, x))"),
    ),
    *on_jax(
        "log_softmax twice, and mixture weights",
        """
        out = model(params, x)
        loss = optax.softmax_cross_entropy_with_integer_labels(jax.nn.log_softmax(out), labels).mean()
        loss -= jax.nn.logsumexp(jnp.log(jax.nn.softmax(out[:, :2])) - (out[:, 2:] - y[:, None]) ** 2, 1).mean()
        """,
    ),
    *on_tensorflow(
        "cross-entropy",
        "out = model(x)\nloss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, out))",
        twice("out = model(x)", "out = tf.nn.softmax(model(x))"),
    ),
    *on_tensorflow(
        "binary cross-entropy",
        "out = model(x)\nloss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, out[:, 0]))",
        twice("out = model(x)", "out = tf.sigmoid(model(x))"),
    ),
    *on_tensorflow(
        "log_softmax twice",
        "loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.nn.log_softmax(model(x))))",
    ),
    Program(
        "keras recovers the logits",
        "tensorflow",
        """
        import keras
        import numpy as np
        keras.utils.set_random_seed(SEED)
        x, y = np.random.randn(32, 4).astype("float32"), np.random.randint(3, size=32)
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(3, activation="softmax")]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(x, y, batch_size=8, verbose=0)
        """,
    ),
]

crossed = planter("broadcast-loss")
BROADCAST_LOSS = [
    *on_torch("squared error", "loss = F.mse_loss(model(x)[:, 0], y)", crossed("[:, 0], y", "[:, :1], y")),
    *on_torch("Huber loss", "loss = F.smooth_l1_loss(model(x)[:, 0], y)", crossed(", y)", ", y[:, None])")),
    *on_torch("absolute error", "loss = (y - model(x)[:, 0]).abs().sum() / 8", crossed("[:, 0]", "[:, :1]")),
    *on_torch(
        "policy gradient",
        "chosen = model(x).log_softmax(1).gather(1, labels[:, None])\nloss = -(chosen[:, 0] * y).mean()",
        crossed("chosen[:, 0] * y", "chosen * y"),
    ),
    *on_torch(
        "pairwise ranking",
        "out = model(x)\nloss = F.softplus(out[:, 1] - out[:, :1]).mean() + F.relu(1 - out[:, 2:3] + out[:, 3]).mean()",
    ),
    *on_torch(
        "contrastive loss",
        """
        out = model(x)
        distances, same = (out[:, None] - x[:, :4]).pow(2).sum(2), (labels[:, None] == labels).float()
        loss = (same * distances).mean() + F.cross_entropy(-distances, torch.arange(8))
        """,
    ),
    *on_torch(
        "quantile loss",
        """
        errors, levels = x[:, None, :4] - model(x)[:, :, None], torch.linspace(0.1, 0.9, 4)[:, None]
        loss = ((levels - (errors < 0).float()).abs() * errors.abs()).mean()
        """,
    ),
    *on_torch(
        "energy distance",
        "out = model(x)[:, :1]\nloss = 2 * (out - y).abs().mean() - (out - out.T).abs().mean()",
    ),
    *on_torch("nearest neighbours", "loss = ((model(x)[:, :1] - y) ** 2).min(1).values.mean()"),
    *on_jax(
        "squared error",
        "loss = jnp.mean((model(params, x)[:, 0] - y) ** 2)",
        crossed("[:, 0]", "[:, :1]"),
        eagerly=True,
    ),
    *on_jax("Huber loss", "loss = optax.huber_loss(model(params, x)[:, 0] - y).mean()", crossed("[:, 0]", "[:, :1]")),
    *on_jax(
        "binary cross-entropy",
        "loss = optax.sigmoid_binary_cross_entropy(model(params, x)[:, 0], y).mean()",
        crossed("[:, 0]", "[:, :1]"),
    ),
    *on_jax(
        "pairwise and quantile losses",
        """
        out = model(params, x)
        loss = (jax.nn.softplus(out[:, 0] - out[:, :1]) * (y[:, None] > y)).mean()
        errors, levels = y[:, None] - out, jnp.linspace(0.1, 0.9, 4)
        loss += jnp.maximum(levels * errors, (levels - 1) * errors).mean()
        loss += jnp.mean(((out[:, :1] - out[:, 0]) - (y[:, None] - y)) ** 2)
        """,
    ),
    *on_tensorflow(
        "squared error", "loss = tf.reduce_mean(tf.square(model(x)[:, 0] - y))", crossed("[:, 0]", "[:, :1]")
    ),
    *on_tensorflow(
        "pairwise ranking",
        "out = model(x)\nloss = tf.reduce_mean((out[:, :1] - y) ** 2 * tf.cast(labels[:, None] == labels, y.dtype))",
    ),
]

repeated = planter("repeated-randomness")
REPEATED_RANDOMNESS = [
    *on_torch(
        "dropout",
        "loss = F.cross_entropy(second(F.dropout(first(x), 0.2)), labels)",
        repeated("loss = F", "torch.manual_seed(0); loss = F"),
    ),
    *on_torch(
        "noise from a generator",
        """
        noise = torch.randn(8, 6, generator=torch.Generator().manual_seed(1000 + step))
        loss = F.cross_entropy(model(x + noise), labels)
        """,
        repeated("1000 + step", "1000"),
    ),
    *on_torch(
        "recomputation",
        """
        from torch.utils.checkpoint import checkpoint
        hidden = checkpoint(lambda x: F.dropout(first(x), 0.5).tanh(), x, use_reentrant=False)
        loss = F.cross_entropy(checkpoint(lambda h: second(F.dropout(h)), hidden, use_reentrant=True), labels)
        """,
    ),
    *on_torch(
        "fixed noise for evaluation",
        """
        with torch.no_grad():
            model(torch.randn(8, 6, generator=torch.Generator().manual_seed(7))).mean().item()
        loss = F.cross_entropy(model(x), labels)
        """,
    ),
    *on_jax(
        "two dropouts",
        """
        keys = jax.random.split(key)
        hidden = jnp.tanh((x * jax.random.bernoulli(keys[0], 0.8, x.shape)) @ params[0])
        loss = jnp.mean(((hidden * jax.random.bernoulli(keys[1], 0.8, hidden.shape)) @ params[1] - y[:, None]) ** 2)
        """,
        repeated("bernoulli(keys[1]", "bernoulli(keys[0]"),
        eagerly=True,
    ),
    *on_jax(
        "noise",
        "loss = jnp.mean((model(params, x + jax.random.normal(key, x.shape))[:, 0] - y) ** 2)",
        repeated("jax.random.fold_in(base, step)", "base", "random.normal(key"),
    ),
    *on_jax(
        "recomputation, and fixed noise for evaluation",
        """
        noisy = jax.checkpoint(lambda params: model(params, x * jax.random.bernoulli(key, 0.8, x.shape)))
        loss = jnp.mean((noisy(params)[:, 0] - y) ** 2)
        jax.debug.callback(id, model(jax.lax.stop_gradient(params), jax.random.normal(base, x.shape)).mean())
        """,
    ),
    *on_tensorflow(
        "stateless noise",
        "loss = tf.reduce_mean((model(x + tf.random.stateless_normal((8, 6), [1, step]))[:, 0] - y) ** 2)",
        repeated("[1, step]", "[1, 2]"),
    ),
    Program(
        "jax draws outside the step",
        "jax",
        """
        import jax
        import jax.numpy as jnp
        key, data, w = jax.random.key(SEED), jnp.linspace(-1, 1, 160).reshape(40, 4), jnp.ones(4)
        loss_of = jax.jit(lambda w, x: jnp.mean((x @ w - 1) ** 2))
        update = jax.jit(lambda w, x: w - 0.1 * jax.grad(loss_of)(w, x))
        for step in range(5):
            rows = jax.random.permutation(jax.random.key(1), 40)[8 * step : 8 * step + 8]
            key, subkey = jax.random.split(key)
            w = update(w, data[rows] + jax.random.normal(subkey, (8, 4)))
            loss_of(w, jax.random.normal(jax.random.key(2), (8, 4)))
        """,
        [repeated("key, subkey =", "_, subkey =", "normal(subkey")],
    ),
    Program(
        "keras dropout",
        "tensorflow",
        """
        import keras
        import numpy as np
        keras.utils.set_random_seed(SEED)
        class Noise(keras.Layer):
            def __init__(self):
                super().__init__()
                self.seeds = keras.random.SeedGenerator(1)
            def call(self, x, training=False):
                return keras.random.dropout(x, 0.3, seed=self.seeds) if training else x
        x, y = np.random.randn(40, 4).astype("float32"), np.random.randn(40).astype("float32")
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), Noise(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, y, batch_size=8, verbose=0)
        """,
        [repeated("seed=self.seeds", "seed=1")],
    ),
]

lossy = planter("lossy-cast")
LOSSY_CAST = [
    *on_torch(
        "positions",
        "waves = torch.arange(600).float().sin()\nloss = F.cross_entropy(model(x + waves[-6:].float()), labels)",
        lossy("arange(600).float()", "arange(600).bfloat16()"),
        lossy("arange(600).float()", "arange(600, dtype=torch.bfloat16)"),
        lossy("arange(600).float()", "arange(3000).mul(torch.ones(1, dtype=torch.half))"),
    ),
    *on_torch(
        "pixels",
        """
        pixels = (x.sigmoid() * 255).round().clamp(0, 255).to(torch.uint8)
        brighter = pixels.float() + 150
        loss = F.cross_entropy(model(brighter / 255), labels)
        """,
        lossy("pixels.float() + 150", "pixels + 150"),
        lossy("pixels.float() + 150", "(pixels.long() + 150).to(torch.uint8)"),
    ),
    *on_torch(
        "assignment",
        """
        targets = torch.zeros(8)
        targets[:] = 3 * y
        loss = F.mse_loss(model(x)[:, 0], targets.float())
        """,
        lossy("torch.zeros(8)", "torch.zeros_like(labels)", "targets[:]"),
    ),
    *on_torch(
        "quantiser, hash and generator",
        """
        steps = (x * 20).round().clamp(-128, 127).to(torch.int8)
        buckets = (labels.int() * 1103515245 + 12345) % 7
        state = (labels.int() * 1664525 + 1013904223) * 1664525
        packed = ((labels * 1000) & 0xFF).to(torch.uint8) + (x[:, 0] * 3).long().abs().clamp(max=0).byte()
        loss = F.cross_entropy(model(steps / 20 + (buckets + state / 2**31 + packed / 255)[:, None]), labels)
        """,
    ),
    *on_jax(
        "positions",
        "waves = jnp.sin(jnp.arange(600).astype(float))\nloss = jnp.mean(model(params, x + waves[-6:]) ** 2)",
        lossy("astype(float)", "astype(jnp.bfloat16)"),
    ),
    *on_jax(
        "assignment",
        "targets = jnp.zeros(8).at[:4].set(3 * y[:4])\nloss = jnp.mean((model(params, x)[:, 0] - targets) ** 2)",
        lossy("jnp.zeros(8)", "jnp.zeros(8, int)"),
    ),
    *on_jax(
        "quantiser, hash and generator",
        """
        steps = jnp.clip(jnp.round(x * 20), -128, 127).astype(jnp.int8)
        buckets = (labels * 1103515245 + 12345) % 7 + jax.random.randint(key, (8,), 0, 100, jnp.int8)
        loss = jnp.mean((model(params, steps / 20 + buckets[:, None] / 100)[:, 0] - y) ** 2)
        """,
    ),
    *on_tensorflow(
        "ids",
        """
        ids = tf.cast(labels * 100, tf.int32)
        loss = tf.reduce_mean((model(x)[:, 0] - tf.cast(ids, tf.float32) / 300) ** 2)
        """,
        lossy("labels * 100, tf.int32", "labels * 100, tf.uint8"),
        lossy("labels * 100, tf.int32", "tf.cast(labels * 101, tf.bfloat16), tf.int32"),
    ),
]

dropped = planter("discarded-result")
DISCARDED_RESULT = [
    *on_torch(
        "edits",
        """
        hidden = first(x)
        hidden = F.relu(hidden)
        out = second(hidden)
        out = out.masked_fill(x[:, :4] > 1, -9)
        out = out.clamp(-5, 5)
        loss = F.cross_entropy(out, labels)
        """,
        dropped("hidden = F.relu(hidden)", "F.relu(hidden)"),
        dropped("hidden = F.relu(hidden)", "F.dropout(hidden, 0.1)"),
        dropped("out = out.masked_fill", "out.masked_fill"),
        dropped("out = out.clamp", "out.clamp"),
    ),
    *on_torch(
        "clipped gradients",
        "loss = F.cross_entropy(model(x), labels)",
        dropped("optimizer.step()", "first.weight.grad.clamp(-1, 1); optimizer.step()"),
    ),
    *on_torch(
        "logging, warm-up and unused outputs",
        """
        model(x)
        nn.Sequential(first, nn.ReLU())(x)
        out, log = model(x), []
        log.append(out.detach().clamp(0, 1))
        repr(out.softmax(1))
        torch.testing.assert_close(out, out + 0)
        largest, _ = out.max(1)
        unused = out.masked_fill(out > 0, 0)
        out.detach().clone().mul_(2)
        loss = F.cross_entropy(out, labels)
        """,
    ),
    *on_jax(
        "edits",
        """
        out = model(params, x)
        out = out.at[:, 1].set(0.0)
        out = jnp.clip(out, -5, 5)
        loss = jnp.mean((out - y[:, None]) ** 2)
        """,
        dropped("out = out.at", "out.at"),
        dropped("out = jnp.clip", "jnp.clip"),
        dropped("updates, state =", "updates, _ ="),
        dropped("params, state, loss = update", "params, _, loss = update", "optimizer.update"),
        eagerly=True,
    ),
    *on_jax(
        "warm-up and unused outputs",
        """
        model(params, x)
        out, _ = (lambda out: (out, jnp.where(out > 0, out, 0)))(model(params, x))
        loss = jnp.mean((out - y[:, None]) ** 2)
        """,
    ),
    *on_tensorflow(
        "edits",
        "out = model(x)\nout = tf.clip_by_value(out, -5, 5)\nloss = tf.reduce_mean((out - y[:, None]) ** 2)",
        dropped("out = tf.clip", "tf.clip"),
    ),
    *on_tensorflow(
        "logging, warm-up and unused outputs",
        """
        model(x)
        out, log = model(x), []
        log.append(tf.abs(out))
        tf.debugging.assert_near(out, out + 0)
        loss = tf.reduce_mean((out - y[:, None]) ** 2)
        """,
    ),
    Program(
        "flax batch statistics",
        "flax",
        """
        import flax.linen as nn
        import jax
        model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=False)])
        data = jax.random.normal(jax.random.key(SEED), (5, 8, 4))
        variables = model.init(jax.random.key(1), data[0])
        params, statistics = variables["params"], variables["batch_stats"]
        def loss_of(params, statistics, x):
            out, new = model.apply({"params": params, "batch_stats": statistics}, x, mutable="batch_stats")
            return ((out - x) ** 2).mean(), new["batch_stats"]
        @jax.jit
        def update(params, statistics, x):
            grads, statistics = jax.grad(loss_of, has_aux=True)(params, statistics, x)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), statistics
        for x in data:
            params, statistics = update(params, statistics, x)
        """,
        [dropped("grads, statistics =", "grads, _ =", "model.apply")],
    ),
    Program(
        "optax accumulates",
        "optax",
        JAX.format(body="    loss = jnp.mean(model(params, x) ** 2)", compile="jax.jit").replace(
            "optax.adam(0.01)", "optax.MultiSteps(optax.sgd(0.01, 0.9), 6)"
        ),
    ),
]

outside = planter("index-out-of-range")
INDEX_OUT_OF_RANGE = [
    *on_jax(
        "lookup",
        "loss = jnp.mean((model(params, x + params[1].T[labels, :6])[:, 0] - y) ** 2)",
        outside("[labels, :6]", "[labels + 1, :6]"),
        eagerly=True,
    ),
    *on_jax(
        "counts",
        "counts = jnp.zeros(4).at[labels].add(y)\nloss = jnp.mean((model(params, x) - counts.sum()) ** 2)",
        outside("jnp.zeros(4)", "jnp.zeros(3)"),
    ),
    *on_jax(
        "window",
        "window = jax.lax.dynamic_slice(y, (labels.max(),), (4,))\nloss = jnp.mean((model(params, x) - window) ** 2)",
        outside("labels.max()", "labels.max() + 2"),
    ),
    *on_jax(
        "one-hot labels",
        "loss = optax.softmax_cross_entropy(model(params, x), jax.nn.one_hot(labels, 4)).mean()",
        outside("one_hot(labels,", "one_hot(labels + 1,"),
    ),
    *on_jax(
        "explicit modes",
        """
        out = model(params, x)
        picked = y.at[labels + 6].get(mode="fill", fill_value=0) + jnp.take(y, labels + 6, mode="clip")
        picked += jnp.zeros(8).at[labels + 6].add(y, mode="drop") + y[labels - 4]
        picked += jnp.repeat(y[:4], labels[:4] + 2, total_repeat_length=8) + jnp.bincount(labels * 4, length=8)
        loss = jnp.mean((out[:, 0] - picked) ** 2)
        """,
        eagerly=True,
    ),
    *on_jax(
        "masked sentinels",
        """
        ids, valid = labels + labels // 3 * 90, labels < 3
        out = model(params, x)
        loss = jnp.mean(((out[:, 0] - y[:4][ids]) * valid) ** 2)
        loss += jnp.where(ids < 4, out[jnp.arange(8), ids], 0).mean()
        """,
        eagerly=True,
    ),
    *on_tensorflow(
        "one-hot labels",
        "loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 4), model(x)))",
        outside("one_hot(labels,", "one_hot(labels + 1,"),
    ),
    *on_tensorflow(
        "masked sentinels",
        """
        losses = tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels + 1, 4), model(x))
        loss = tf.reduce_mean(losses * tf.cast(labels < 3, tf.float32))
        """,
    ),
]

PROGRAMS = [
    *DOUBLE_ACTIVATION,
    *BROADCAST_LOSS,
    *REPEATED_RANDOMNESS,
    *LOSSY_CAST,
    *DISCARDED_RESULT,
    *INDEX_OUT_OF_RANGE,
]
