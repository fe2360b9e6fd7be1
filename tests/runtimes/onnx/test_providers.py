"""What other providers and Windows need, as far as a Linux CPU can show it."""

from types import SimpleNamespace

import onnx
import pytest

from tests.onnx_models import dense
from tests.runtimes.onnx.watching import session_of, trace, watched
from tfdbg_cli.app.diff.sides import words_of
from tfdbg_cli.runtimes.onnx.model import source
from tfdbg_cli.runtimes.onnx.ort import profiler
from tfdbg_cli.runtimes.onnx.ort.session import note_provider_options, providers_of
from tfdbg_cli.trace.control import Level, Plan


def session_on(provider, reported):
    return SimpleNamespace(get_providers=lambda: [provider], get_provider_options=lambda: {provider: reported})


def test_our_sessions_share_no_cache_and_no_captured_graph():
    shapes, kept = {"trt_profile_min_shapes": "x:1x4"}, {"trt_fp16_enable": "1", "device_id": "1"}
    private = {"trt_engine_cache_enable": "1", "trt_timing_cache_path": "cache", "trt_cuda_graph_enable": "1"}
    session = session_on("TensorrtExecutionProvider", shapes | kept | private)
    assert providers_of(session)[0][1] == shapes | kept
    assert providers_of(session, one_node=True)[0][1] == kept


def test_options_that_a_provider_does_not_report_come_from_the_constructor():
    name, options = "CoreMLExecutionProvider", {"MLComputeUnits": "CPUOnly"}
    for arguments in ([[(name, options), "CPUExecutionProvider"]], [[name], [options]]):
        session = session_on(name, {})
        note_provider_options(session, *arguments)
        assert providers_of(session) == [(name, options)]


def test_a_graph_that_cannot_be_saved_is_still_profiled(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("Unable to serialize model as it contains compiled nodes.")

    monkeypatch.setattr(profiler, "saving_session", refuse)
    model = dense()
    run = trace(model.session, model.feed, Plan(Level.VALUES, profile=True))
    assert "hidden" in {name for timing in run.profile.timings for name in timing.nodes}


def test_a_gpu_kernel_takes_its_time_from_the_device():
    launch = {"cat": "Node", "name": "mm_kernel_time", "ts": 10, "dur": 3, "args": {}}
    kernel = {"cat": "Kernel", "name": "sgemm", "ts": 12, "dur": 40, "args": {"parent_name": "mm_kernel_time"}}
    assert profiler._device_times([kernel | {"ts": 1}, launch, kernel, kernel], 10) == {"mm_kernel_time": 80}


def test_a_windows_path_keeps_its_backslashes():
    assert words_of(r'src\train.py --data "C:\my data\x"', "\\") == [r"src\train.py", "--data", r"C:\my data\x"]
    assert words_of(r"train.py a\ b #1", "/") == ["train.py", "a b", "#1"]


def test_on_windows_the_model_is_not_held_open(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "HOLDS_FILES", False)
    model, path = dense(), tmp_path / "model.onnx"
    onnx.save(model.proto, path)
    trace(session_of(path), model.feed)
    wrapped, runs = watched(session_of(path))
    path.unlink()
    assert wrapped.run(None, model.feed)[0] == pytest.approx(model.run(model.session)[0])
    assert "deleted or moved" in runs[0].notices[0]
