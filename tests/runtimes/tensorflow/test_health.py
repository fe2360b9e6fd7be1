"""The health figures of TensorFlow training, against the same figures from a plain eager tape."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import Collector
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tensorflow.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.run import RunKind

STEPS, BATCH = 4, 8
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(5, size=(STEPS * BATCH, 3)), RANDOM.normal(size=(STEPS * BATCH, 2)).astype("float32")
BATCHES = list(zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True))
SCHEDULE = keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5)
OPTIMIZERS = {
    "clipped": lambda: keras.optimizers.Adam(0.01, global_clipnorm=0.01),
    "scheduled": lambda: keras.optimizers.SGD(SCHEDULE, momentum=0.9),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=1024.0),
}


def new_model():
    keras.utils.set_random_seed(0)
    last_is_dead = keras.initializers.Constant([1, 1, 1, -100])
    hidden = keras.layers.Dense(4, "relu", bias_initializer=last_is_dead, name="hidden")
    layers = [keras.layers.Embedding(5, 2, name="table"), keras.layers.Flatten(), hidden]
    head = keras.layers.Dense(2, kernel_regularizer="l2", name="head")
    return keras.Sequential([keras.Input((3,), dtype="int64"), *layers, head], name="net")


def loss_of(model, x, y):
    return tf.reduce_mean((model(x) - y) ** 2) + sum(model.losses)


def fit(optimizer, **options):
    """The weights before each step, and after the last."""
    model = new_model()
    history = [model.get_weights()]
    model.compile(OPTIMIZERS[optimizer](), "mse", **options)
    keep = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: history.append(model.get_weights()))
    model.fit(X, Y, BATCH, shuffle=False, verbose=0, callbacks=[keep])
    return history


def loop_by_hand(compile_step):
    model = new_model()

    @compile_step
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.01)
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            weight.value.assign_sub(0.01 * tf.convert_to_tensor(gradient))
        return loss

    history = [model.get_weights()]
    for x, y in BATCHES:
        step(x, y)
        history.append(model.get_weights())
    return history


def nested(step):
    inner = tf.function(step)
    return tf.function(lambda x, y: inner(x, y))


PROGRAMS = {
    **{f"fit, {name}": lambda name=name: fit(name) for name in OPTIMIZERS},
    **{f"eager fit, {name}": lambda name=name: fit(name, run_eagerly=True) for name in ("scheduled", "scaled")},
    "function": lambda: loop_by_hand(tf.function),
    "nested function": lambda: loop_by_hand(nested),
    "tape": lambda: loop_by_hand(lambda step: step),
}


def watched(program):
    collector = Collector(Plan(Level.CHECK))
    with create_decorator(None).install(Attachment(collector, light=True)):
        result = program()
    return result, collector.runs


@pytest.mark.parametrize("name", PROGRAMS)
def test_figures_are_those_of_the_step_and_its_weights_are_unchanged(name):
    history, runs = watched(PROGRAMS[name])
    tf.nest.map_structure(np.testing.assert_array_equal, history, PROGRAMS[name]())
    figures, model = [run.health for run in runs if run.health], new_model()
    assert len(figures) == STEPS
    for n, health in enumerate(figures):
        model.set_weights(history[n])
        with tf.GradientTape() as tape:
            loss = loss_of(model, *BATCHES[n])
        norms = [float(tf.norm(gradient)) for gradient in tape.gradient(loss, model.trainable_weights)]
        assert health.grad_norms == pytest.approx(norms, rel=1e-4)
        assert (health.loss, health.grad_norm) == pytest.approx((float(loss), np.linalg.norm(norms)), rel=1e-4)
        assert health.lr == pytest.approx(float(SCHEDULE(n)) if "scheduled" in name else 0.01)
    health, (before, after) = figures[2], (weights[1] for weights in history[2:4])
    kernel = health.names[1]
    assert kernel.endswith("hidden/kernel:0") and health.dead_units[kernel] == 0.25
    assert health.weight_norms[kernel] == pytest.approx(np.linalg.norm(before))
    assert health.update_ratios[kernel] == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before))


def test_a_step_compiled_with_xla_has_a_loss_and_no_gradient_norms():
    history, runs = watched(lambda: fit("clipped", jit_compile=True))
    model, health = new_model(), runs[-1].health
    model.set_weights(history[-2])
    assert (health.loss, health.lr) == pytest.approx((float(loss_of(model, *BATCHES[-1])), 0.01), rel=1e-4)
    assert health.grad_norm is None and not health.grad_norms


def test_each_batch_of_an_evaluation_has_its_own_loss():
    model = new_model()
    model.compile("sgd", "mse")
    _, runs = watched(lambda: model.fit(X, Y, BATCH, validation_data=(X, Y), verbose=0))
    losses = [run.health.loss for run in runs if run.kind is RunKind.EVALUATION]
    assert losses == pytest.approx([float(loss_of(model, *batch)) for batch in BATCHES], rel=1e-4)


def test_a_light_step_is_not_traced_and_a_bad_one_gets_its_origin():
    def program():
        weight = tf.Variable(1.0)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(weight * x)
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

        for x in (1.0, 1.0, -1.0):
            step(tf.constant(x))

    _, runs = watched(program)
    assert all(run.light for run in runs) and [run.step for run in runs if run.executions] == [3]
    assert find_fault(runs[2]).origins[0].execution.node.op == "Sqrt"
