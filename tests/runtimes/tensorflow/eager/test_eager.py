import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.runtimes.tensorflow.programs import (
    assert_faithful,
    check,
    collect,
    debug_program,
    marked_line,
    succeeded,
    watched,
)
from tests.support import Collector, debug
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tensorflow.adapter import create_decorator
from tfdbg_cli.trace.model import Phase


def train(steps=3, wrap_model=lambda model: model, wrap_update=lambda update: update):
    w = tf.Variable(tf.random.stateless_normal([2, 2], [1, 2]) * 0.5, name="w")
    model = wrap_model(lambda x: tf.tanh(tf.multiply(tf.matmul(x, w), 1.0, name="hidden")))
    update = wrap_update(lambda gradient: w.assign_sub(0.1 * gradient))
    for step in range(steps):
        x = tf.ones([1, 2]) / (step + 1.0)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        update(tape.gradient(loss, w))
        float(loss)
    return w.numpy()


@pytest.mark.parametrize("functions", [{}, {"wrap_model": tf.function}, {"wrap_update": tf.function}])
def test_each_training_step_is_a_run_with_the_unwrapped_result(functions):
    result, runs = collect(lambda: train(**functions))
    assert_array_equal(result, train(**functions))
    assert [run.label for run in runs] == [f"training step {step}" for step in (1, 2, 3)]
    for run in runs:
        assert_faithful(run)
        phases = {each.node.op: each.node.phase for each in run.executions}
        assert (phases["Tanh"], phases["TanhGrad"]) == (Phase.FORWARD, Phase.BACKWARD)
        assert [each.node.op for each in run.executions].count("RealDiv") == 1
    assert_allclose(runs[2].named("w:0")[-1].value(), result, rtol=1e-6)


@pytest.mark.parametrize(("wrap_model", "node"), [(lambda model: model, "hidden"), (tf.function, "lambda/hidden")])
def test_an_injected_value_reaches_the_gradient(wrap_model, node):
    commands = [f"break {node}", "continue", f"inject {node}:0 0", "delete 1", "continue"]
    result, _ = debug_program(lambda: train(1, wrap_model), commands)
    assert_allclose(result, train(0) - 0.1, rtol=1e-6)  # the slope of tanh at 0 is 1


def test_a_wrapped_function_is_one_run_whose_feeds_can_be_edited():
    def scale(x, by):
        return {"y": x * by}

    result, records = debug(scale, ["inject x 5", "run"], lambda wrapped: wrapped(tf.ones(2), by=3.0))
    succeeded(records)
    assert_array_equal(result["y"], [15, 15])


def test_a_wrapped_function_inside_a_watched_program_is_reported_once():
    def program():
        return tf.function(tf.exp)(tf.zeros(2))

    attachment = Attachment(Collector())
    with create_decorator(None).install(attachment):
        create_decorator(None).decorate(program, attachment)()
        create_decorator(None).decorate(tf.function(tf.sin), attachment)(tf.zeros(2))
    assert [run.label for run in attachment.observer.runs] == ["program", "sin"]


def test_the_log_of_a_saturated_softmax_is_blamed_in_its_step():
    def program():
        w = tf.Variable([[1.0, -1.0]])
        for step in range(5):
            x = np.full((1, 1), 200.0 if step == 3 else 1.0, "float32")
            with tf.GradientTape() as tape:
                log_p = tf.math.log(tf.nn.softmax(tf.matmul(x, w)))  # origin
                loss = -tf.reduce_sum(log_p * [1.0, 0.0])
            w.assign_sub(0.1 * tape.gradient(loss, w))

    origin = check(program)["origin"]
    assert (origin["op"], origin["line"], origin["run"], origin["index"]) == ("Log", marked_line(program), 4, [0, 1])


def test_a_backward_fault_is_reported_at_its_forward_line():
    def program():
        x = tf.Variable([0.0, 4.0])
        with tf.GradientTape() as tape:
            root = tf.sqrt(x)  # origin
            y = root * 2
        tape.gradient(y, x)

    origin = check(program)["origin"]
    assert (origin["phase"], origin["line"]) == ("backward", marked_line(program))


def test_a_fault_in_the_update_is_the_optimizers():
    def program():
        w = tf.Variable([1.0, 0.0])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * w)
        gradient = tape.gradient(loss, w)
        w.assign_sub(gradient / tf.abs(gradient))  # origin

    origin = check(program)["origin"]
    assert (origin["phase"], origin["op"], origin["line"]) == ("optimizer", "RealDiv", marked_line(program))


def test_a_weight_that_held_a_nan_is_the_origin():
    def program():
        w = tf.Variable(np.array([[1.0], [np.nan]], "float32"), name="kernel")
        float(tf.matmul(tf.ones([1, 2]), w)[0, 0])

    origin = check(program)["origin"]
    assert (origin["tensor"], origin["index"]) == ("kernel:0", [1, 0])


@pytest.mark.parametrize("read", [float, lambda tensor: tensor.numpy(), "{:.2f}".format, np.isfinite])
def test_a_number_read_into_python_is_a_result(read):
    assert check(lambda: read(tf.sqrt(tf.constant(-1.0))))["origin"]["op"] == "Sqrt"


def test_a_nan_that_is_masked_away_is_no_fault():
    def program():
        x = tf.constant([-1.0, 4.0])
        root = tf.sqrt(x)
        tf.where(x > 0, root, 0.0).numpy()

    assert check(program)["verdict"] == "healthy"


def test_only_an_uncaught_error_is_a_fault():
    def mismatch():
        tf.matmul(tf.ones([2, 3]), tf.ones([2, 3]))  # origin

    def caught():
        with pytest.raises(tf.errors.InvalidArgumentError):
            mismatch()

    finding = check(mismatch)
    assert (finding["verdict"], finding["origin"]["line"]) == ("error", marked_line(mismatch))
    assert check(caught)["verdict"] == "healthy"


def test_why_crosses_to_the_step_that_spoiled_a_variable():
    def program():
        w = tf.Variable([0.0], name="w")
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(w)
            w.assign_sub(0.0 * tape.gradient(loss, w))

    origin = debug_program(program, ["run", "run", "run", "why"])[1][-1]["data"]["origin"]
    assert (origin["op"], origin["run"]) == ("SqrtGrad", 1)


def test_higher_derivatives_and_custom_gradients_are_as_unwrapped():
    @tf.custom_gradient
    def clipped(x):
        return x * 1.0, lambda upstream: tf.clip_by_value(upstream, -1, 1)

    def derivatives(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape(persistent=True) as inner, tf.autodiff.ForwardAccumulator(x, x) as forward:
                inner.watch(x)
                y = tf.sin(x) ** 3
            with inner:
                z = clipped(y) * 5
            first = inner.gradient(y, x)
        return first, outer.gradient(first, x), inner.gradient(z, x), inner.jacobian(y, x), forward.jvp(y)

    wrapped, runs = watched(derivatives)
    for ours, theirs in zip(wrapped(tf.constant([1.0, 2.0])), derivatives(tf.constant([1.0, 2.0])), strict=True):
        assert_array_equal(ours, theirs)
    assert_faithful(runs[0])


def test_the_output_of_a_module_is_a_result():
    class Root(tf.Module):
        def __call__(self, x):
            return tf.sqrt(x)  # origin

    origin = check(lambda: int(tf.argmax(Root()(tf.constant([1.0, -1.0])))))["origin"]
    assert origin["line"] == marked_line(Root)


def test_set_up_that_computes_joins_the_first_call_of_a_function():
    def program():
        data = tf.constant([[4.0], [1.0], [-1.0]]) / 2
        root = tf.function(lambda x: tf.sqrt(x))
        for row in data:
            root(row * 2)

    assert check(program)["origin"]["run"] == 3
