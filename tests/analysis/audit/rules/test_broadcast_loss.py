"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

pytest.importorskip("torch")

PROGRAM = """
    import torch
    out, y = torch.nn.Linear(4, 1)(torch.randn(8, 4)), torch.randn(8)
    (({} - out) ** 2).mean().backward()  # origin
"""


def test_the_evidence_tells_the_predictions_from_the_targets():
    evidence = assert_finds(PROGRAM.format("y"), "broadcast-loss").evidence
    assert evidence.startswith("Predictions of shape (8, 1) and targets of shape (8,) are both expanded to (8, 8)")


def test_an_axis_that_was_added_on_purpose_makes_it_a_note():
    assert [note.rule for note in assert_quiet(PROGRAM.format("y[None]")).notes] == ["broadcast-loss"]


def test_a_loss_that_a_traced_function_never_reads_is_still_judged():
    pytest.importorskip("tensorflow")
    program = """
        import tensorflow as tf
        weight = tf.Variable(tf.ones((4, 1)))

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(x @ weight - y))  # origin
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

        for _ in range(3):
            step(tf.random.normal((8, 4)), tf.random.normal((8,)))
    """
    assert_finds(program, "broadcast-loss")
