"""The kind and the step number that each run gets."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdbg_cli
from tests.runtimes.tensorflow.programs import collect, watched
from tfdbg_cli.trace.control import Level, Plan

v1 = tf.compat.v1
X = np.ones((8, 2), "float32")
Y = np.ones((8, 1), "float32")


def positions(runs):
    return [(run.kind, run.step) for run in runs]


def training(*steps):
    return [("training", step) for step in steps]


def gradient_of(w):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(w * w)
    return tape.gradient(loss, w)


def network(**options):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


@pytest.mark.parametrize("compile_update", [False, True])
@pytest.mark.parametrize("compile_gradient", [False, True])
def test_a_gradient_and_its_update_are_one_step_however_they_are_compiled(compile_gradient, compile_update):
    def program():
        w, calls = tf.Variable([1.0]), tf.Variable(0.0)

        def gradient():
            calls.assign(calls + 1)  # a write that is no update, like that of a moving average
            return gradient_of(w)

        def update(change):
            w.assign_sub(change)

        gradient = tf.function(gradient) if compile_gradient else gradient
        update = tf.function(update) if compile_update else update
        for _ in range(3):
            update(gradient())

    runs = collect(program)[1]
    assert list(dict.fromkeys(positions(runs))) == training(1, 2, 3)
    assert all(execution.step == run.step for run in runs for execution in run.executions)


@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.VALUES])
def test_a_function_that_does_not_train_is_inference_until_the_program_trains(level):
    def program():
        w, total = tf.Variable([1.0]), tf.Variable([0.0])
        train, measure = tf.function(lambda: w.assign_sub(gradient_of(w))), tf.function(lambda: total.assign(total + w))
        for function in (measure, train, train, measure, train):
            function()

    expected = [("inference", None), *training(1, 2), ("evaluation", 2), *training(3)]
    assert positions(collect(program, Plan(level))[1]) == expected


def test_gradients_that_are_summed_over_calls_make_one_step():
    def program():
        w, total = tf.Variable([1.0]), tf.Variable([0.0])

        @tf.function
        def accumulate():
            total.assign_add(gradient_of(w))

        @tf.function
        def apply():
            w.assign_sub(total)
            total.assign([0.0])

        for function in (accumulate, accumulate, apply) * 2:
            function()

    assert positions(collect(program)[1]) == training(1, 1, 1, 2, 2, 2)


def test_each_call_of_a_wrapped_gradient_function_is_a_step():
    w = tf.Variable([1.0])
    gradient, runs = watched(tf.function(lambda: gradient_of(w)))
    for _ in range(2):
        w.assign_sub(gradient())
    assert positions(runs) == training(1, 2)


def test_a_session_goes_on_from_its_global_step():
    with tf.Graph().as_default(), v1.Session() as plain:
        w = v1.get_variable("w", [])
        count = v1.Variable(40, name="global_step", trainable=False)
        train = v1.train.AdamOptimizer().minimize(w * w, count)
        session, runs = watched(plain)
        for fetch in (v1.global_variables_initializer(), train, train, w):
            session.run(fetch)
    assert positions(runs) == [("inference", None), *training(41, 42), ("evaluation", 42)]


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, (6, 7, 8, 9)), ({"run_eagerly": True}, (6, 7, 8, 9)), ({"steps_per_execution": 2}, (6, 8))],
)
def test_fit_goes_on_from_the_count_of_a_restored_optimizer(options, steps):
    model = network(**options)
    model.optimizer.iterations.assign(5)
    runs = collect(lambda: model.fit(X, Y, batch_size=2, verbose=0))[1]
    assert positions(runs) == training(*steps)


def test_evaluate_and_predict_follow_the_last_step_of_fit():
    model, runs = watched(network())
    model.predict(X, verbose=0)
    model.fit(X, Y, batch_size=4, verbose=0, validation_data=(X[:4], Y[:4]))
    model.predict(X, verbose=0)
    assert positions(runs) == [("inference", None), *training(1, 2), ("evaluation", 2), ("evaluation", 2)]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_step_divides_a_loop_that_has_no_tape(is_wrapped):
    def program():
        w = tf.Variable([1.0])
        for _ in range(3):
            w.assign(w * 0.5)
            tfdbg_cli.step()

    if is_wrapped:
        wrapped, runs = watched(program)
        wrapped()
    else:
        runs = collect(program)[1]
    assert positions(runs) == training(1, 2, 3)
    assert [[execution.node.op for execution in run.executions].count("Mul") for run in runs] == [1, 1, 1]


def test_step_counts_between_the_calls_of_a_wrapped_function():
    w = tf.Variable([1.0])
    train, runs = watched(tf.function(lambda: w.assign_sub(0.1 * gradient_of(w))))
    for calls in (1, 2, 2):
        for _ in range(calls):
            train()
        tfdbg_cli.step()
    assert positions(runs) == training(1, 2, 2, 3, 3)


def test_a_session_run_inside_a_wrapped_step_belongs_to_that_step():
    w, graph = tf.Variable([1.0]), tf.Graph()
    with graph.as_default():
        rate = tf.constant(0.1)

    def train():
        gradient = gradient_of(w)
        w.assign_sub(session.run(rate) * gradient)

    wrapped, runs = watched(train)
    session = v1.Session(graph=graph)
    wrapped()
    wrapped()
    session.close()
    assert positions(runs) == training(1, 1, 2, 2)
