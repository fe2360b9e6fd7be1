"""A training step of a small convnet, in a session, in a `tf.function` and eagerly."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import Figure, Latest, ratios
from tfdbg_cli.app.checker import Checker
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tensorflow.graph.call import EXACT_REPLAYS_NEEDED
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.run import Run

_RANDOM = np.random.default_rng(0)
_IMAGES = _RANDOM.normal(size=(32, 28, 28, 1)).astype("float32")
_LABELS = _RANDOM.integers(10, size=32)
_SHAPES = ((3, 3, 1, 8), (8,), (3, 3, 8, 16), (16,), (7 * 7 * 16, 10))


class _KeepsAllValues(Latest):
    def run_finished(self, run: Run) -> None:
        assert not run.notices and all(tensor.cached_value is not None for tensor in run.tensors)


def _weights() -> list[Any]:
    return [tf.Variable(_RANDOM.normal(scale=0.1, size=shape).astype("float32")) for shape in _SHAPES]


def _loss(weights: list[Any], images: Any) -> Any:
    features = images
    for kernel, bias in (weights[:2], weights[2:4]):
        features = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(features, kernel, 1, "SAME"), bias))
        features = tf.nn.max_pool2d(features, 2, 2, "VALID")
    logits = tf.reshape(features, [32, -1]) @ weights[4]
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(_LABELS, logits))


def _trainer() -> Callable[[Any], Any]:
    weights = _weights()

    def step(images: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = _loss(weights, images)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.01 * gradient)
        return loss

    return step


def _checking_numerics(call: Callable[[], object]) -> Callable[[], None]:
    def checked() -> None:
        tf.debugging.enable_check_numerics()
        try:
            call()
        finally:
            tf.debugging.disable_check_numerics()

    return checked


def _figures(kind: str, costs: dict[str, float], most_for_values: float | None) -> Iterator[Figure]:
    yield Figure(f"TensorFlow {kind}, all values", costs["values"], "x plain", at_most=most_for_values)
    yield Figure(f"TensorFlow {kind}, check", costs["check"], "x plain")
    if "peer" in costs:
        ratio = costs["check"] / costs["peer"]
        yield Figure(f"TensorFlow {kind}, check", ratio, "x enable_check_numerics", at_most=1)


def _costs(target: Any, call: Callable[[Any], object], **peer: Callable[[], object]) -> dict[str, float]:
    values = decorate(target, Attachment(_KeepsAllValues(Plan(Level.VALUES))), "tensorflow")
    checked = decorate(target, Attachment(Checker()), "tensorflow")
    for _ in range(EXACT_REPLAYS_NEEDED):  # the first watched runs are replayed, to learn whether later ones need be
        call(values)
    return ratios(lambda: call(target), {"values": lambda: call(values), "check": lambda: call(checked), **peer}, 15, 3)


def measure() -> Iterator[Figure]:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    images = tf.constant(_IMAGES)
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        fed = tf.compat.v1.placeholder(tf.float32, _IMAGES.shape)
        loss = _loss(_weights(), fed)
        train = tf.compat.v1.train.GradientDescentOptimizer(0.01).minimize(loss)
        session.run(tf.compat.v1.global_variables_initializer())
        costs = _costs(session, lambda runner: runner.run([loss, train], {fed: _IMAGES}))
    yield from _figures("Session", costs, 2)

    peer = tf.function(_trainer())
    _checking_numerics(lambda: peer(images))()  # the checks are added while it is traced
    costs = _costs(tf.function(_trainer()), lambda step: step(images), peer=lambda: peer(images))
    yield from _figures("tf.function", costs, 2)

    eager = _trainer()
    yield from _figures(
        "eager", _costs(eager, lambda step: step(images), peer=_checking_numerics(lambda: eager(images))), 2
    )
