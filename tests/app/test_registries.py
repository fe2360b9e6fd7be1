import os

import pytest

from tests.app.test_packaging import ROOT
from tests.onnx_models import dense
from tests.support import run_tfdbg
from tfdbg_cli import DebuggerStateRegistry, DebugGraphDecoratorRegistry, DebugOptions, TfdbgError, wrap


@pytest.fixture(autouse=True)
def own_factories(monkeypatch):
    for registry in (DebuggerStateRegistry, DebugGraphDecoratorRegistry):
        monkeypatch.setattr(registry, "_factories", {})


def watching(url):
    return DebugOptions(debug_tensor_watch_opts=[{"node_name": "relu", "debug_urls": [url]}])


def test_a_later_factory_replaces_the_earlier():
    options = watching("mine://somewhere")
    for answer in ("first", "second"):
        DebuggerStateRegistry.register_factory("mine", lambda given, answer=answer: (answer, given))
        DebugGraphDecoratorRegistry.register_factory("onnxruntime", lambda given, answer=answer: (answer, given))
    assert DebuggerStateRegistry.create_state(options) == ("second", options)
    assert DebugGraphDecoratorRegistry.create_decorator(options, "onnxruntime") == ("second", options)


def test_a_missing_factory_says_what_to_install():
    with pytest.raises(TfdbgError, match=r"pigeon://.*Install"):
        DebuggerStateRegistry.create_state(watching("pigeon://loft"))
    with pytest.raises(TfdbgError, match=r"abacus.*Install"):
        DebugGraphDecoratorRegistry.create_decorator(DebugOptions(), "abacus")
    with pytest.raises(TfdbgError, match=r"no adapter for builtins\.dict"):
        wrap({})


def test_a_users_state_hears_each_watched_run():
    heard = []

    class State:
        def __init__(self, options):
            pass

        def publish(self, run, tensors):
            heard.append((run.number, [tensor.name for tensor in tensors]))

        def close(self):
            pass

    DebuggerStateRegistry.register_factory("mine", State)
    model = dense()
    session = wrap(model.session, stop="fault", debug_options=watching("mine://"))
    model.run(session), model.run(session)
    assert heard == [(1, ["relu_out"]), (2, ["relu_out"])]


def test_a_third_partys_runtime_is_found_through_its_entry_point(tmp_path):
    installed = tmp_path / "numpy_runtime-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: numpy_runtime\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[tfdbg.runtimes]\nnumpy_runtime = numpy_runtime:Decorator\n")
    (tmp_path / "program.py").write_text(
        "import numpy as np, numpy_runtime, tfdbg_cli\n"
        "tfdbg_cli.wrap(numpy_runtime.Program([('y', 'log', ['x'])], {})).run(x=np.array([-1.0]))\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "examples")])}
    done = run_tfdbg("check", tmp_path / "program.py", env=environment)
    assert "NaN was born at y (log, float64)" in done.stdout, done.stderr
