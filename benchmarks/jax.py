"""What watching costs on the training step of a small transformer."""

from collections.abc import Iterator

import flax.linen as nn
import jax
import numpy as np

from benchmarks.harness import Figure, Latest, ratios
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
