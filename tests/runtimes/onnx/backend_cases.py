"""Puts the test cases that the onnx package generates through ONNX Runtime and through the stepper."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

from tfdbg_cli.runtimes.graph.replay import Replays
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend
from tfdbg_cli.runtimes.onnx.ort.session import OwnSession, new_options
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Graph, Run
from tfdbg_cli.trace.values import as_value, widened


@cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases()


def stepper_failure(case):
    """Why the stepper fails a case; "" if it passes, and None if ONNX Runtime itself does not."""
    inputs, expected = ([as_value(_plain(each)) for each in group] for group in case.data_sets[0])
    feed = dict(zip((info.name for info in case.model.graph.input), inputs, strict=False))
    try:
        options = new_options(intra_op_num_threads=1)
        backend = OrtBackend(OwnSession(case.model.SerializeToString(), options, enable_fallback=0))
        _assert_close(as_value(backend.run_values(feed)), expected, case)
    except Exception:
        return None
    try:
        _assert_close(_step_through(backend, feed), expected, case)
    except Exception as error:
        return " ".join(repr(error.__cause__ or error).split())
    return ""


def _step_through(backend, feed):
    """The stepper's own outputs: a wrapped session would return the runtime's."""
    call = OnnxCall(backend, backend.output_names(), feed, invoke=list)
    weights = {name: Tensor.of(name, value, Role.WEIGHT) for name, value in call.weights().items()}
    feeds = {name: Tensor.of(name, value, Role.FEED) for name, value in feed.items()}
    run = Run(call.runtime, feeds=feeds, load_graph=lambda: Graph(call.nodes(), weights))
    outputs = Replays(call).trace(run, Plan(Level.VALUES, stepping=True), None)
    return [outputs[name].value() for name in backend.output_names()]


def _plain(data):
    if isinstance(data, list):
        return [_plain(item) for item in data]
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _assert_close(actual, expected, case):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.dtype.kind == "O" and theirs.size and isinstance(theirs.flat[0], np.ndarray):
            _assert_close(ours, theirs, case)
        elif theirs.dtype.kind in "OU":
            assert ours.tolist() == theirs.tolist()
        else:
            assert ours.dtype == theirs.dtype
            np.testing.assert_allclose(widened(ours), widened(theirs), rtol=case.rtol, atol=case.atol)
