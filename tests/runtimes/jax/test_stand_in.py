"""The copy of a jitted step that takes its health figures must never change what the program gets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.runtimes.jax.support import assert_same_bits, needs_recent_jax, watched_lightly
from tfdbg_cli.runtimes.jax.training.kernels import has_same_kernels
from tfdbg_cli.runtimes.jax.training.measured import MeasuredStep

optax = pytest.importorskip("optax")

STEPS = 30
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(STEPS, 16, 8)).astype("float32")
X[20:] *= 100  # only these late steps are clipped
START = {"kernel": RANDOM.normal(size=(8, 8)) / 3, "bias": RANDOM.normal(size=8)}


def layer(params, x):
    return jnp.tanh(x @ params["kernel"] + params["bias"])


def plain(params, x, key):
    return jnp.mean((layer(params, x) * x.std() - 1) ** 2)


def with_dropout(params, x, key):
    return plain(params, jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0), key)


def with_scan(params, x, key):
    return jnp.mean(jax.lax.scan(lambda x, _: (layer(params, x), None), x, length=3)[0] ** 2)


CLIPPED = optax.chain(optax.clip_by_global_norm(20.0), optax.adamw(0.01))
CASES = {
    "SGD with dropout": (with_dropout, optax.sgd(1e-4), jnp.float32, {}),
    "clipped and donated": (plain, CLIPPED, jnp.float32, {"donate_argnums": (0, 1)}),
    "bfloat16": (plain, optax.sgd(0.01), jnp.bfloat16, {}),
    "scan": (with_scan, optax.sgd(0.1, 0.9), jnp.float32, {}),
}


def step_of(loss_of, optimizer, params, state, x, key):
    key, used = jax.random.split(key)
    loss, gradients = jax.value_and_grad(loss_of)(params, x, used)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, key, loss


def trainer(loss_of, optimizer, dtype, options):
    """A program that gives every step's results, and which of the step's weights were deleted."""
    step = jax.jit(partial(step_of, loss_of, optimizer), **options)
    first = {name: weight.astype(dtype) for name, weight in START.items()}
    first_state, first_key = jax.device_get(jax.jit(optimizer.init)(first)), jax.random.key(0)

    def train():
        params, state, key, history = first, first_state, first_key, []
        for x in X.astype(dtype):
            old = params["kernel"]
            params, state, key, loss = step(params, state, x, key)
            is_deleted = isinstance(old, jax.Array) and old.is_deleted()
            history.append(jax.tree.map(np.array, (params, state, loss, is_deleted)))
        return history

    return train


@needs_recent_jax
@pytest.mark.parametrize("case", CASES)
def test_the_copy_stands_in_and_every_step_keeps_its_bits(case):
    train = trainer(*CASES[case])
    history, runs = watched_lightly(train)
    assert_same_bits(history, train())
    assert [run.health.recomputed for run in runs[2:]] == [False] * (STEPS - 2)


def test_a_copy_that_would_differ_only_on_a_late_batch_never_stands_in(monkeypatch):
    evaluate = MeasuredStep.evaluate

    def differing_late(step, *arguments, **options):
        first, *others = evaluate(step, *arguments, **options)
        return [jnp.where(arguments[1].max() > 50, first * 1.001, first), *others] if others else [first]

    monkeypatch.setattr(MeasuredStep, "evaluate", differing_late)
    step = jax.jit(lambda weight, x: weight - 1e-4 * jax.grad(lambda weight: jnp.sin(x @ weight).sum())(weight))

    def train():
        weights = [START["bias"].astype("float32")]
        for x in X:
            weights.append(step(weights[-1], x))
        return weights

    weights, runs = watched_lightly(train)
    assert_same_bits(weights, train())
    assert all(run.health.recomputed and run.health.grad_norm for run in runs[2:])


def test_two_jits_of_one_function_each_keep_their_donation():
    def update(weight):
        return weight - 0.1 * jax.grad(lambda weight: (weight**2).sum())(weight)

    def program():
        weights = [jax.device_put(X[0].copy()) + 0]
        for step in [jax.jit(update, donate_argnums=0), jax.jit(update)] * 3:
            weights.append(step(weights[-1]))
        return [weight.is_deleted() for weight in weights]

    assert watched_lightly(program)[0] == program() == [True, False] * 3 + [False]


def test_kernels_are_the_same_only_if_their_ops_operands_and_constants_are():
    def code(function):
        return jax.jit(function).lower(X[0], X[1]).compile().as_text()

    own = code(lambda x, y: [x * y + 2])
    assert has_same_kernels(own, code(lambda x, y: [x * y + 2, x @ y.T]), 1)
    assert not has_same_kernels(own, own, 2)
    for other in (lambda x, y: [x * y + 2.001], lambda x, y: [x / y + 2], lambda x, y: [x * x + 2, y]):
        assert not has_same_kernels(own, code(other), 1)
