"""`profile kernel`: the graph that really ran."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.onnx_models import build, floats, node
from tests.support import debug
from tfdbg_cli.analysis.profile.costs import Metric, costs_of
from tfdbg_cli.analysis.profile.kernels import kernel_costs
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.trace.profile import Profile, Timing


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    nodes = [
        node("MatMul", "product", ["x", "w"]),
        node("Add", "bias", ["product_out", "b"]),
        node("Softmax", "softmax", ["bias_out"]),
    ]
    weights = {"w": floats(rng.normal(size=(256, 256))), "b": floats(rng.normal(size=256))}
    return build(nodes, {"x": floats(rng.normal(size=(64, 256)))}, weights)


def kernel_of(name, view):
    return next(kernel for kernel in view["data"]["children"] if name in kernel["nodes"])


def test_a_fused_kernel_lists_its_nodes_and_a_node_names_its_kernel(model):
    model.proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 256
    _, (_, view, info) = debug(model.session, ["run -p", "profile kernel", "ni bias"], model.run)
    fused = kernel_of("bias", view)
    assert (fused["op"], fused["nodes"], fused["dtype"]) == ("Gemm", ["product", "bias"], "float32")
    assert fused["flops"] >= 2 * 64 * 256 * 256 and "2 nodes were fused into 1" in view["text"]
    assert info["data"]["kernel"] == fused["name"] and "Gemm, with 1 other node" in info["text"]


def test_a_quantised_model_shows_what_stayed_in_float_even_from_a_recording(model, tmp_path):
    quantize_dynamic(model.save(tmp_path)[0], tmp_path / "int8.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "int8.onnx")
    _, (_, view, _) = debug(session, ["run -p", "profile kernel", f"save {tmp_path}/kept"], model.run)
    assert kernel_of("softmax", view)["dtype"] == "float32"
    assert [kernel["dtype"] for kernel in view["data"]["children"] if "MatMul" in kernel["op"]] == ["int8"]
    recording = open_recording(str(tmp_path / "kept"))
    assert {timing.dtype for timing in recording.first_shown.profile.timings} >= {"int8", "float32"}


def runs_of(model, count):
    commands = ["run"] * count
    return debug(
        model.session, commands, lambda wrapped: [(model.run(wrapped), wrapped.current_run)[1] for _ in commands]
    )[0]


def test_one_slow_run_does_not_move_a_kernels_time(model):
    runs = runs_of(model, 3)
    for run, micros in zip(runs, (10, 900, 12), strict=True):
        run.profile = Profile(1000, [Timing("fused", "Gemm", ("product", "bias"), 0, micros)], "a test's")
    assert kernel_costs(costs_of(runs)).figures[:, Metric.MICROS].tolist() == [12]


def test_a_gather_reads_only_its_rows():
    table = floats(np.ones((1000, 64)))
    model = build([node("Gather", "look_up", ["table", "ids"])], {"ids": np.arange(5)}, {"table": table})
    assert costs_of(runs_of(model, 1)).figures[0, Metric.READ_BYTES] == table[:5].nbytes + 5 * 8
