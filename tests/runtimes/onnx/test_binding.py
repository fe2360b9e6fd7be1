"""run_with_iobinding, on a wrapper and in a program that was not edited."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

from tests.onnx_models import build, floats, node
from tests.runtimes.onnx.watching import value, watched
from tests.support import Collector, debug
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.ort.patch import watch_all_sessions
from tfdbg_cli.trace.control import Level, Plan

BINDERS = {
    "array": lambda binding, x: binding.bind_cpu_input("x", x),
    "OrtValue": lambda binding, x: binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x)),
    "address": lambda binding, x: binding.bind_input("x", "cpu", 0, x.dtype, shape=x.shape, buffer_ptr=x.ctypes.data),
}


def roots():
    nodes = [node("Neg", "flip", ["x"]), node("Sqrt", "root", ["flip_out"])]
    return build(nodes, {"x": floats([-4, -9])}, outputs=["flip_out", "root_out"])


@pytest.mark.parametrize("binder", BINDERS)
def test_a_program_that_refills_its_buffer_is_checked_each_time(binder):
    collector, x = Collector(Plan(Level.CHECK)), floats([-4, -9])
    with watch_all_sessions(Attachment(collector)):
        session = roots().session
        binding = onnxruntime.IOBinding(session)
        BINDERS[binder](binding, x)
        binding.bind_output("root_out")
        binding.bind_output("flip_out")
        assert session.run_with_iobinding(binding) is None
        assert_array_equal(binding.copy_outputs_to_cpu(), [[2, 3], [4, 9]])
        x[1] = 1
        session.run_with_iobinding(binding)
    assert not find_fault(collector.runs[0]).is_fault
    assert find_fault(collector.runs[1]).origins[0].execution.node.name == "root"


@pytest.mark.parametrize("binder", BINDERS)
def test_a_wrapper_sees_the_input_that_its_output_overwrites(binder):
    (wrapped, runs), x = watched(roots().session, Plan(Level.CHECK)), floats([-4, 1])
    binding = wrapped.io_binding()
    BINDERS[binder](binding, x)
    binding.bind_output("root_out", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    wrapped.run_with_iobinding(binding)
    assert_array_equal(x, [2, np.nan])
    assert_array_equal(value(runs[0], "flip_out"), [4, -1])


def test_an_injected_value_reaches_the_bound_buffer():
    result = floats([0, 0])

    def call(wrapped):
        binding = wrapped.io_binding()
        binding.bind_cpu_input("x", floats([-4, -9]))
        binding.bind_output("root_out", "cpu", 0, result.dtype, result.shape, result.ctypes.data)
        wrapped.run_with_iobinding(binding)

    debug(roots().session, ["break flip", "continue", "inject flip_out 25", "continue"], call)
    assert_array_equal(result, [5, 5])


def test_an_address_that_was_bound_unseen_is_reported():
    session, x = roots().session, floats([-4, -9])
    (wrapped, runs), binding = watched(session), session.io_binding()
    BINDERS["address"](binding, x)
    binding.bind_output("root_out")
    with pytest.warns(UserWarning, match="runs unwatched"):
        wrapped.run_with_iobinding(binding)
    assert_array_equal(binding.copy_outputs_to_cpu(), [[2, 3]])
    assert not runs
