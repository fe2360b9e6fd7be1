"""Profiles and reproductions."""

import runpy
import subprocess
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from tests.runtimes.tensorflow.programs import collect, watched
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.trace.control import Level, Plan

v1 = tf.compat.v1
PROFILE = Plan(Level.STATISTICS, profile=True)
IMAGES = np.ones((2, 8, 8, 3), "float32")


def convnet(images, w):
    features = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(images, w, 1, "SAME", name="conv"), tf.ones(4), name="bias"))
    pooled = tf.reshape(tf.nn.max_pool2d(features, 2, 2, "VALID"), [2, -1])
    return tf.reduce_mean(tf.nn.softmax(tf.matmul(pooled, pooled, transpose_b=True)))


def test_flops_agree_with_tensorflows_profiler():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        images, w = v1.placeholder(tf.float32, IMAGES.shape), tf.ones([3, 3, 3, 4])
        fetches = [loss := convnet(images, w), tf.gradients(loss, w)]
        wrapped, runs = watched(session, PROFILE)
        wrapped.run(fetches, {images: IMAGES})
        options = v1.profiler.ProfileOptionBuilder.float_operation() | {"output": "none"}
        counted = v1.profiler.profile(graph, cmd="scope", options=options)
    ours = Counter({each.node.name: each.flops for each in runs[0].executions if each.flops})
    theirs, pending = Counter(), [counted]
    while pending:
        node = pending.pop()
        theirs[node.name] = node.float_ops
        pending += node.children
    ran = {each.node.name for each in runs[0].executions}
    assert ours == Counter({name: flops for name, flops in theirs.items() if name in ran})
    assert ours["conv"] == 2 * 2 * 8 * 8 * 4 * 27


def test_kernels_are_mapped_to_their_nodes_and_the_update_is_made_once():
    w, calls = tf.Variable(tf.ones([3, 3, 3, 4])), tf.Variable(0)

    @tf.function
    def step(images, square):
        for _ in tf.range(3):
            square = tf.matmul(square, square, name="slow")
        calls.assign_add(1)
        return convnet(images, w), square

    wrapped, runs = watched(step, PROFILE)
    for _ in range(2):
        wrapped(IMAGES, np.eye(400, dtype="float32"))
    profile = runs[1].profile
    assert (int(calls), runs[0].profile.warm_up, profile.warm_up) == (2, True, False)
    assert [each.nodes for each in profile.timings if each.op.endswith("MatMul")].count(("while/body/slow",)) == 3
    conv = next(node for node in runs[1].nodes() if node.name == "conv")
    assert conv.location().first_line == convnet.__code__.co_firstlineno
    assert ("conv", "bias", "Relu") in [each.nodes for each in profile.timings]
    assert all(each.duration_us <= profile.wall_us for each in profile.timings)


def test_an_eager_step_is_profiled():
    wrapped, runs = watched(convnet, PROFILE)
    wrapped(tf.constant(IMAGES), tf.ones([3, 3, 3, 4]))
    assert {each.nodes[0] for each in runs[0].profile.timings} == {node.name for node in runs[0].nodes()}
    assert next(each.flops for each in runs[0].executions if each.node.op == "Conv2D") == 2 * 2 * 8 * 8 * 4 * 27


def last(run, op):
    return next(each for each in reversed(run.executions) if each.node.op == op)


@pytest.fixture
def scripts_run_here(monkeypatch):
    """Spares each reproduction the seconds that a new process takes to import TensorFlow."""

    def run(command, cwd, **options):
        try:
            runpy.run_path(str(cwd / command[1]))
        except (SystemExit, tf.errors.OpError) as ending:
            status = ending.code if isinstance(ending, SystemExit) else 1
            return subprocess.CompletedProcess(command, int(bool(status)), "", f"{type(ending).__name__}: {ending}")
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr(subprocess, "run", run)


def test_a_reproduction_shows_the_fault_without_tfdbg(tmp_path, scripts_run_here):
    wrapped, runs = watched(tf.function(lambda x: tf.matmul(x, x, transpose_a=True)))
    wrapped(tf.fill([2, 3], np.float16(300)))
    reproduction = runs[0].runtime.export(runs[0], last(runs[0], "MatMul"), tmp_path)
    assert reproduction.shows_fault, reproduction.outcome
    assert "tfdbg" not in (tmp_path / "repro.py").read_text()


@pytest.mark.parametrize("op", ["Cast", "ConcatV2", "AssignAddVariableOp", "Conv2D", "GatherV2"])
@pytest.mark.parametrize("traced", [False, True])
def test_scripts_repeat_ops_of_every_form(tmp_path, scripts_run_here, op, traced):
    w = tf.Variable([3e38])

    def faults():
        big = tf.constant([3e38])
        w.assign_add(big)
        image = tf.reshape(big, [1, 1, 1, 1])
        return tf.concat([tf.cast(big, tf.float16)] * 2, 0), tf.nn.conv2d(image, image, 1, "SAME"), tf.gather(big, [4])

    def program():
        with pytest.raises(tf.errors.InvalidArgumentError):
            (tf.function(faults) if traced else faults)()

    run = collect(program)[1][-1]
    reproduction = run.runtime.export(run, last(run, op), tmp_path)
    assert reproduction.shows_fault, reproduction.outcome


def test_an_op_that_cannot_run_alone_is_refused(tmp_path):
    wrapped, runs = watched(tf.function(lambda batches: next(batches)))
    wrapped(iter(tf.data.Dataset.range(2)))
    with pytest.raises(Unsupported, match="on its own"):
        runs[0].runtime.export(runs[0], last(runs[0], "IteratorGetNext"), tmp_path)
