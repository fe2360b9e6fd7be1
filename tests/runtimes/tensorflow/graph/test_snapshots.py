"""A step's replay starts from what its variables held, however they were changed since the step before."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from tests.support import Collector
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tensorflow.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan


def by_assigning(variable):
    variable.assign([-1.0, 4.0])


def on_another_thread(variable):
    thread = threading.Thread(target=by_assigning, args=[variable])
    thread.start()
    thread.join()


def by_a_function(variable):
    tf.function(lambda: by_assigning(variable))()


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("change", [by_assigning, on_another_thread, by_a_function])
def test_replay_sees_a_change_between_two_steps(change, is_wrapped):
    weights = [tf.Variable([1.0, 4.0], name=f"weight{number}") for number in range(12)]

    @tf.function
    def step():
        for weight in weights:
            weight.assign(tf.sqrt(weight))

    def train(step):
        for number in range(5):
            if number == 4:
                change(weights[7])
            step()

    attachment = Attachment(observer := Collector(Plan(Level.CHECK)), light=True)
    if is_wrapped:
        train(decorate(step, attachment, "tensorflow"))
    else:
        with create_decorator(None).install(attachment):
            train(step)
    run = observer.runs[-1]
    assert run.disagreement is None and not any(find_fault(earlier).is_fault for earlier in observer.runs[:-1])
    (origin,) = find_fault(run).origins
    np.testing.assert_array_equal(origin.execution.inputs[0].value(), [-1, 4])
    np.testing.assert_allclose(run.graph.weights["weight0:0"].value(), [1, 4 ** (1 / 16)], rtol=1e-6)


@pytest.mark.parametrize("size", [(), (20_000,)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_step_that_reads_its_own_variables_shows_its_last_write(size, dtype):
    weights = [tf.Variable(tf.ones(size, dtype), name=f"weight{number}") for number in range(10)]

    @tf.function
    def step(rate):
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.reduce_mean(weight) for weight in weights])
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(gradient)
        weights[3].assign(weights[3] * tf.sqrt(rate))
        return loss

    with create_decorator(None).install(Attachment(observer := Collector(Plan(Level.CHECK)), light=True)):
        for rate in [tf.constant(number, dtype) for number in (1, 1, 1, -1)]:
            step(rate)
    assert [find_fault(run).is_fault for run in observer.runs] == [False, False, False, True]
    assert observer.runs[-1].disagreement is None
