"""A JAX step returns its weights, so nothing marks a gradient or an update for `diff`."""

import numpy as np
import pytest

import tfdbg_cli

jax = pytest.importorskip("jax")

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
WEIGHTS = {"body": X[:4] / 2, "head": X[4:, :1]}


def trainer(mistake, rate):
    def loss_of(weights, x):
        hidden = jax.numpy.tanh(x @ weights["body"])
        if mistake == "stopped":
            hidden = jax.lax.stop_gradient(hidden)
        return ((hidden @ weights["head"]) ** 2).mean()

    def step(weights, x):
        loss, gradients = jax.value_and_grad(loss_of)(weights, x)
        updated = jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients)
        if mistake == "left out":
            updated["body"] = weights["body"]
        return (weights if mistake == "no update" else updated), loss

    return step


def compare(first, second, wrap=jax.jit):
    return tfdbg_cli.diff(wrap(first), wrap(second), jax.tree.map(jax.numpy.asarray, (WEIGHTS, X)))


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize("rate", [0.1, 1e-6])  # the smaller update is within the tolerance
@pytest.mark.parametrize(
    ("mistake", "code"),
    [("stopped", "missing_gradient"), ("left out", "missing_update"), ("no update", "missing_update")],
)
def test_a_gradient_or_an_update_that_one_side_lacks(mistake, code, rate, wrap):
    for sides in ((None, mistake), (mistake, None)):
        found = compare(*(trainer(side, rate) for side in sides), wrap)
        assert (found.verdict, found.origin and found.origin["code"]) == ("diverge", code), found.text
        assert "body" in found.origin["cause"] and found.origin["line"], found.text


def test_the_same_step_is_the_same():
    assert compare(trainer("stopped", 0.1), trainer("stopped", 0.1)).verdict == "same"
