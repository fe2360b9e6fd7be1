import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.runtimes.tensorflow.programs import assert_faithful, check, collect, marked_line, succeeded, watched
from tests.support import debug
from tfdbg_cli.trace.model import Phase

X = np.random.default_rng(0).uniform(1, 2, (12, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def network(*layers, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(1, name="head")], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, x=X):
    return model.fit(x, Y, batch_size=4, shuffle=False, verbose=0).history["loss"]


@pytest.fixture(autouse=True)
def no_global_seed():
    yield
    tf.random.set_seed(None)


@pytest.mark.parametrize(("options", "steps"), [({}, 3), ({"run_eagerly": True}, 3), ({"steps_per_execution": 2}, 2)])
def test_each_step_of_fit_is_a_run_with_the_unwrapped_result(options, steps):
    def train():
        model = network(keras.layers.Dropout(0.3, seed=1), keras.layers.BatchNormalization(), **options)
        return fit(model), model.get_weights()

    (losses, weights), runs = collect(train)
    plain_losses, plain_weights = train()
    assert_allclose(losses, plain_losses, rtol=1e-6)
    for ours, theirs in zip(weights, plain_weights, strict=True):
        assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)
    assert len(runs) == steps
    for run in runs:
        assert_faithful(run)
        assert {each.node.phase for each in run.executions} == set(Phase)


def test_a_wrapped_model_is_watched_in_calls_and_in_predict():
    model = network()
    wrapped, runs = watched(model)
    assert_array_equal(wrapped(X), model(X))
    assert_array_equal(wrapped.predict(X, verbose=0), model.predict(X, verbose=0))
    assert [any(node.name.endswith("head/MatMul") for node in run.nodes()) for run in runs] == [True, True]
    wrapped.trainable = False
    assert (wrapped.layers, model.trainable) == (model.layers, False)


def test_an_edit_changes_what_fit_learns():
    model = network(optimizer=keras.optimizers.SGD(0.1))
    kernel = model.get_weights()[0]
    commands = ["break net/head/BiasAdd", "continue", "inject net/head/BiasAdd:0 1", "delete 1", "continue"]
    _, records = debug(model, commands, lambda wrapped: wrapped.train_on_batch(X[:1], np.zeros((1, 1))))
    succeeded(records)
    assert_allclose(model.get_weights()[0], kernel - 0.1 * 2 * X[:1].T, rtol=1e-5)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_fault_in_a_layer_is_blamed_on_its_line_and_step(run_eagerly):
    class Log(keras.layers.Layer):
        def call(self, x):
            return keras.ops.log(x)  # origin

    x = X.copy()
    x[9, 1] = -1
    origin = check(lambda: fit(network(Log(), run_eagerly=run_eagerly), x))["origin"]
    assert (origin["op"], origin["line"], origin["run"], origin["index"]) == ("Log", marked_line(Log), 3, [1, 1])


def test_a_nan_in_the_data_is_blamed_on_the_feed():
    x = X.copy()
    x[5, 2] = np.nan
    origin = check(lambda: fit(network(), x))["origin"]
    assert origin["tensor"] in ("data:0", "IteratorGetNext:0")  # an older Keras reads the batch inside the graph
    assert (origin["run"], origin["index"]) == (2, [1, 2])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_step_that_the_loss_scaler_skips_is_no_fault(run_eagerly):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3), initial_scale=2.0**20)
    half = keras.layers.Dense(4, dtype="mixed_float16")
    assert check(lambda: fit(network(half, optimizer=optimizer, run_eagerly=run_eagerly)))["verdict"] == "healthy"
    assert float(optimizer.dynamic_scale) == 2.0**17


def test_a_recurrent_layer_is_seen_step_by_step():
    model = network(keras.layers.Reshape([3, 1]), keras.layers.SimpleRNN(2), optimizer="sgd")
    wrapped, runs = watched(model)
    wrapped.train_on_batch(X, Y)
    assert_faithful(runs[0])
    assert [each.iteration for each in runs[0].executions if each.node.op == "Tanh"][-3:] == [(0,), (1,), (2,)]


def test_a_wrapped_model_is_saved_and_copied_as_the_model(tmp_path):
    model, x = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), tf.ones((1, 2))
    wrapped, runs = watched(model)
    keras.saving.save_model(wrapped, tmp_path / "model.keras")
    twin = keras.models.clone_model(wrapped)
    tf.train.Checkpoint(model=twin).restore(tf.train.Checkpoint(model=wrapped).save(str(tmp_path / "checkpoint")))
    for other in (twin, copy.deepcopy(wrapped), keras.saving.load_model(tmp_path / "model.keras")):
        assert (type(other), float(other(x)[0, 0])) == (keras.Sequential, float(model(x)[0, 0]))
    assert not runs
