"""What watching costs on the training steps of a small transformer and of a small MLP."""

from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks.harness import Figure, Latest, ratios
from benchmarks.light_recording import recording_lightly
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.jax.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan

WIDTH, LAYERS = 256, 4


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(LAYERS):
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x = x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return x


def measure() -> Iterator[Figure]:
    yield from _transformer()
    yield from _light()


def mlp_loop(width: int, batch: int) -> Callable[[], None]:
    """A loop of 1,000 jitted Adam steps, which reads each loss."""
    model = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(10)])
    random = np.random.default_rng(0)
    x, y = jax.device_put((random.normal(size=(batch, 32)).astype(np.float32), random.integers(10, size=batch)))
    optimizer, params = optax.adam(1e-4), jax.jit(model.init)(jax.random.key(0), x)
    held = [params, optimizer.init(params)]

    @jax.jit
    def step(params, state, x, y):
        def loss_of(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(gradients, state)
        return loss, optax.apply_updates(params, updates), state

    def loop() -> None:
        for _ in range(1000):
            loss, *held[:] = step(*held, x, y)
            float(loss)

    return loop


def _light() -> Iterator[Figure]:
    for size, width, batch in (("tiny", 64, 32), ("small", 256, 128)):
        with recording_lightly(create_decorator(None)) as recorded:
            loop = mlp_loop(width, batch)
            cost = ratios(loop, {"light": recorded(loop)}, 3)["light"]
        yield Figure(f"JAX {size} MLP step, record --light", cost, "x plain", at_most=1.3)


def _transformer() -> Iterator[Figure]:
    model = Transformer()
    x = jax.device_put(np.random.default_rng(0).normal(size=(2, 128, WIDTH)).astype(np.float32))
    params = jax.jit(model.init)(jax.random.key(0), x)

    @jax.jit
    def step(params, x):
        loss, gradients = jax.value_and_grad(lambda params: (model.apply(params, x) ** 2).mean())(params)
        return loss, jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, params, gradients)

    def calling(function):
        return lambda: jax.block_until_ready(function(params, x))

    checked, watched = (
        create_decorator(None).decorate(step, Attachment(Latest(Plan(level)))) for level in (Level.CHECK, Level.VALUES)
    )
    found = ratios(calling(step), {"check": calling(checked), "values": calling(watched)})
    yield Figure("JAX transformer step, check", found["check"], "x plain", at_most=1.1)
    yield Figure("JAX transformer step, all values", found["values"], "x plain", at_most=2.5)
