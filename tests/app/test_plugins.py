"""A plug-in adds a file format and a variant for `diff` by declaring them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfdbg_cli
from examples import numpy_runtime
from tfdbg_cli.app.cli import main
from tfdbg_cli.plugin import drive
from tfdbg_cli.runtimes.declaration import Plugin
from tfdbg_cli.runtimes.models import ModelFormat, OpenedModel, RunnableModel, Variant


class Chain(RunnableModel):
    """A file of numpy function names, each applied to the result of the one before."""

    name = "chain"

    def __init__(self, path, replaced=()):
        ops = [dict(replaced).get(op, op) for op in Path(path).read_text().split()]
        nodes = [(f"t{index + 1}", op, [f"t{index}"]) for index, op in enumerate(ops)]
        self.program = numpy_runtime.Program(nodes, {})

    def required_inputs(self):
        return ["t0"]

    def read_feed(self, files, notices):
        return {}

    def complete_feed(self, given, shapes, notices):
        return {"t0": np.array([0.5, 2.0, 3.0])}

    def fit_feed(self, label, feed, notices):
        return dict(feed)

    def run(self, feed, observer, notices=()):
        return drive(numpy_runtime.Call(self.program, feed), observer)


class ChainFormat(ModelFormat):
    description = "a chain"
    suffixes = (".chain", ".engine")  # a suffix that is otherwise refused may be declared too

    def open(self, path, feeds, shapes, optimize):
        model = self.load(path)
        return OpenedModel(model, model.complete_feed({}, shapes, []))

    def load(self, target, optimize=True):
        return Chain(target)


@pytest.fixture
def write(monkeypatch, tmp_path):
    chains = ChainFormat()
    sloppy = Variant("sloppy", chains, lambda path, optimize: Chain(path, {"sin": "tanh"}), "use tanh for sin")
    plugin = Plugin(numpy_runtime.Decorator, [chains], [sloppy])
    monkeypatch.setattr(tfdbg_cli.DebugGraphDecoratorRegistry, "_factories", {"chains": plugin})

    def write(name, text):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("name", ["model.chain", "model.engine"])
def test_a_declared_file_is_checked(write, capfd, name):
    assert main(["check", "--json", write(name, "negative log exp")]) == 1
    assert json.loads(capfd.readouterr().out)["origin"]["node"] == "t2"


def test_a_declared_variant_is_a_flag_of_diff(write, capfd):
    assert main(["diff", "--json", "--sloppy", write("model.chain", "exp sin square")]) == 1
    assert json.loads(capfd.readouterr().out)["origin"]["node"] == "t2"


def test_declared_files_are_sides_of_diff_in_python(write):
    assert tfdbg_cli.diff(write("a.chain", "exp sin"), write("b.chain", "exp sin")).verdict == "same"
    assert tfdbg_cli.diff(write("a.chain", "exp sin"), write("b.chain", "exp cos")).origin["node"] == "t2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Only an ONNX model can be compared with itself"),
        (["--tvm"], "--tvm and --openvino need an ONNX model as B"),
        (["--tvm", "--sloppy"], "--tvm and --sloppy each say how to run B"),
    ],
)
def test_a_variant_is_only_for_its_own_format(write, capfd, flags, message):
    assert main(["diff", *flags, write("model.chain", "exp")]) == 2
    assert message in capfd.readouterr().err


def test_reading_the_declarations_imports_no_framework():
    code = "import sys; from tfdbg_cli.app.plugins import variants; variants(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "onnx", "onnxruntime", "torch", "jax", "tensorflow", "tvm"}.isdisjoint(loaded)
    assert {"openvino", "ai_edge_litert", "keras"}.isdisjoint(loaded)
