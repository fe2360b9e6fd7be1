"""ONNX Runtime on a GPU. These lie beside PyTorch's so that one command runs every test that needs one."""

import pytest

onnxruntime = pytest.importorskip("onnxruntime")

from tests.onnx_models import build, floats, node  # noqa: E402
from tests.runtimes.onnx.watching import value, watched  # noqa: E402
from tfdbg_cli.analysis.origin.search import find_fault  # noqa: E402
from tfdbg_cli.trace.control import Level, Plan  # noqa: E402

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


def session_on(provider, options):
    nodes = [
        node("Add", "sum", ["x", "x"]),
        node("Mul", "product", ["x", "sum_out"]),
        node("Sqrt", "root", ["sum_out"]),
    ]
    model = build(nodes, {"x": floats([1, 3])}, outputs=["product_out", "root_out"]).proto.SerializeToString()
    if provider not in onnxruntime.get_available_providers():
        pytest.skip(f"needs {provider}")
    session = onnxruntime.InferenceSession(model, providers=[(provider, options)])
    if provider not in session.get_providers():
        pytest.skip("needs a CUDA device")
    return session


@pytest.mark.parametrize("captured", ["0", "1"])
def test_a_nan_from_a_buffer_on_the_device_is_traced(captured):
    wrapped, runs = watched(session_on(CUDA, {"enable_cuda_graph": captured}), Plan(Level.CHECK))
    x, y = (onnxruntime.OrtValue.ortvalue_from_numpy(floats([1, -3]), "cuda", 0) for _ in range(2))
    binding = wrapped.io_binding()
    binding.bind_input("x", "cuda", 0, floats(0).dtype, x.shape(), x.data_ptr())
    binding.bind_ortvalue_output("root_out", y)
    wrapped.run_with_iobinding(binding)
    assert find_fault(runs[0]).origins[0].execution.node.name == "root"


def test_tensorrt_is_replayed_and_profiled_without_touching_its_cache(tmp_path):
    session = session_on(TENSORRT, {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(tmp_path)})
    session.run(None, {"x": floats([1, 3])})
    cached = sorted(tmp_path.iterdir())
    wrapped, runs = watched(session, Plan(Level.VALUES, profile=True))
    wrapped.run(None, {"x": floats([1, 3])})
    assert value(runs[0], "product_out").tolist() == [2, 18] and runs[0].disagreement is None
    assert runs[0].profile.timings and sorted(tmp_path.iterdir()) == cached
