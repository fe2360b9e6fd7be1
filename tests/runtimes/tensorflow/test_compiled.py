"""`jit_compile=True` against the same ops run one by one."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

from tfdbg_cli import diff
from tfdbg_cli.testing import assert_healthy


def simplified(x):
    """XLA turns (a / b) / b into a / (b * b), and that product underflows."""
    once = (tf.nn.relu(x) - x) / x
    twice = once / x
    return twice + 1


FIRST_LINE = inspect.getsourcelines(simplified)[1]
TINY = np.array([1, 1e-30], np.float32)


def test_a_training_step_is_the_same_and_updates_once():
    weight, steps = tf.Variable(np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)), tf.Variable(0.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_logsumexp(tf.tanh(x @ weight))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        steps.assign_add(1.0)
        return loss

    found = diff(step, tf.function(step, jit_compile=True), tf.ones((4, 8)))
    print(found)
    assert (found.verdict, float(steps)) == ("same", 1)


def test_a_cancellation_that_fused_multiplies_round_otherwise_is_the_same():
    def cancel(x, y):
        return x * x - y * y

    x = np.linspace(1, 2, 64, dtype=np.float32)
    found = diff(cancel, tf.function(cancel, jit_compile=True), (x, x + np.float32(1e-6)))
    print(found)
    assert found.verdict == "same"


def test_diff_names_the_op_that_xla_rewrote():
    found = diff(simplified, tf.function(simplified, jit_compile=True), TINY)
    print(found)
    assert (found.verdict, found.origin["op"], found.origin["line"]) == ("diverge", "RealDiv", FIRST_LINE + 3)


@pytest.mark.parametrize("inside", [False, True])
def test_a_nan_that_only_the_compiled_code_has_is_placed(inside):
    compiled = tf.function(simplified, jit_compile=True)
    with pytest.raises(AssertionError, match="only the compiled code has this NaN") as raised:
        assert_healthy(tf.function(lambda x: compiled(x) * 2) if inside else compiled, tf.constant(TINY))
    assert f"test_compiled.py:{FIRST_LINE + 3}" in str(raised.value)
