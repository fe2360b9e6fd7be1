"""Comparisons across runtimes, and of runs that cannot be replayed."""

import copy
import json
import textwrap
from functools import cache

import numpy as np
import onnx
import pytest

from tests.analysis.diff import changes, detector
from tests.onnx_models import dense
from tests.support import run_tfdbg
from tfdbg_cli import diff
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.app.diff.comparison import compare_sides
from tfdbg_cli.app.diff.sides import Collector, SideRuns
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.runtimes.adapter import Attachment


@cache
def export(kind):
    pytest.importorskip("torch")
    from tests.analysis.diff import torch_models

    module, x = getattr(torch_models, kind)()
    return module, torch_models.exported(module, x, dynamo=kind == "transformer"), x


@pytest.mark.parametrize("kind", ["transformer", "convolutional", "fused"])
def test_a_module_is_the_same_as_its_export(kind):
    assert diff(*export(kind)).verdict == "same"


@pytest.mark.parametrize("kind", ["transformer", "convolutional"])
@pytest.mark.parametrize("seed", range(11))
def test_a_random_change_in_an_export_is_named(kind, seed):
    module, model, x = export(kind)
    changed, name, what = changes.changed(model, np.random.default_rng(seed))
    sides = (module, changed) if seed % 2 else (changed, module)
    assert diff(*sides, x).origin["node"] == name, what


@pytest.mark.parametrize(("name", "op"), [("/1/self_attn/Softmax", "LogSoftmax"), ("/0/Add_1", "Mul")])
def test_a_change_inside_a_fused_op_is_named_by_comparison_with_another_layer(name, op):
    module, model, x = export("fused")
    changed = copy.deepcopy(model)
    next(each for each in changed.graph.node if each.name == name).op_type = op
    assert diff(module, changed, x).origin["node"] == name


def test_a_module_in_bfloat16_is_the_same_until_a_weight_changes():
    module, _, x = export("transformer")
    narrow = copy.deepcopy(module).bfloat16()
    assert diff(module, narrow, x).verdict == "same"
    narrow[1].up.weight.data *= -1
    assert diff(narrow, module, x).origin["tensor"].replace("/", ".") == "1.up.weight"


def test_two_functions_part_at_the_line_that_differs():
    torch = pytest.importorskip("torch")

    def exact(x):
        return torch.nn.functional.gelu(x @ x.T).sin()

    def approximate(x):
        return torch.nn.functional.gelu(x @ x.T, approximate="tanh").sin()

    origin = diff(exact, approximate, np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)).origin
    assert (origin["op"], origin["line"]) == ("aten.gelu", approximate.__code__.co_firstlineno + 1)


def test_a_value_that_one_side_computes_twice_is_not_blamed():
    torch = pytest.importorskip("torch")

    def wide(x):
        return (x * 1e-4) / ((x * 1e-4) ** 2).mean().add(1e-7).sqrt() + ((x * 1e-4) ** 2) * 1e8

    def narrow(x):
        small = x.half() * 1e-4
        return small / (small**2).mean().add(1e-7).sqrt() + (small**2).float() * 1e8

    torch.manual_seed(0)
    assert diff(wide, narrow, torch.randn(4, 8)).origin["op"] == "aten.pow"


def test_a_jax_function_is_compared_with_a_model():
    jax = pytest.importorskip("jax")
    model = dense()
    w1, w2, bias = model.weights.values()
    assert diff(jax.jit(lambda x: jax.nn.relu(x @ w1) @ w2 + bias), model.proto, model.feed).verdict == "same"
    found = diff(jax.jit(lambda x: jax.numpy.tanh(x @ w1) @ w2 + bias), model.proto, model.feed)
    assert found.origin["node"] == "relu"


def test_a_tvm_build_is_the_same_as_its_model_and_parts_from_a_changed_one(tmp_path, capfd):
    pytest.importorskip("tvm")
    model = dense()
    path, *feed = model.save(tmp_path)
    assert main(["diff", str(path), "--tvm", *map(str, feed)]) == 0
    model.proto.graph.node[1].op_type = "Abs"
    onnx.save(model.proto, tmp_path / "changed.onnx")
    assert main(["diff", str(path), str(tmp_path / "changed.onnx"), "--tvm", *map(str, feed)]) == 1
    assert "diverge at relu " in capfd.readouterr().out


def test_recordings_without_values_are_compared_by_their_statistics(tmp_path):
    for op in ("Relu", "Abs"):
        model = dense()
        model.proto.graph.node[1].op_type = op
        assert main(["record", "-o", str(tmp_path / op), "--no-values", *map(str, model.save(tmp_path))]) == 0
    found = diff(tmp_path / "Relu", tmp_path / "Abs")
    assert found.origin["node"] == "relu"
    assert "were not kept" in found.text


def test_training_in_bfloat16_parts_at_the_update_that_is_too_small_for_it():
    torch = pytest.importorskip("torch")

    def train(dtype):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(8, 8, bias=False).to(dtype), torch.randn(16, 8).to(dtype)
        optimizer = torch.optim.SGD(layer.parameters(), lr=2e-3)
        with watching_all_runtimes(Attachment(collector := Collector())):
            for _ in range(120):
                optimizer.zero_grad()
                layer(x).float().square().mean().backward()
                optimizer.step()
        return SideRuns(str(dtype), collector.runs)

    origin = compare_sides(train(torch.float32), train(torch.bfloat16), Tolerance()).to_json()["origin"]
    assert (origin["phase"], origin["tensor"].endswith("weight")) == ("optimizer", True)


def test_recordings_of_two_models_part_where_the_models_do(tmp_path):
    for name in ("plain", "quantised"):
        (tmp_path / name).mkdir()
        arguments = detector.build_detector(name == "quantised").save(tmp_path / name)
        assert main(["record", "-o", str(tmp_path / name / "recording"), *map(str, arguments)]) == 0
    found = diff(tmp_path / "quantised" / "recording", tmp_path / "plain" / "recording")
    assert found.origin["node"] == "join_q"


def test_two_scripts_part_at_the_cast_whose_rounding_is_amplified_later(tmp_path):
    pytest.importorskip("torch")
    source = """\
        import sys, torch
        dtype = getattr(torch, sys.argv[1])
        torch.manual_seed(0)
        h = torch.tanh(torch.randn(1024, 4).to(dtype) @ torch.randn(4, 4).to(dtype))
        positions = torch.arange(1024).to(dtype)
        angles = positions.float()[:, None] * torch.tensor([1.0, 0.5, 0.25, 0.125])
        print((h * angles.cos().to(dtype)).float().abs().mean().item())
    """
    (tmp_path / "rotary.py").write_text(textwrap.dedent(source))
    done = run_tfdbg("diff", "--json", "rotary.py bfloat16", "rotary.py float32", cwd=tmp_path)
    origin = json.loads(done.stdout)["origin"]
    assert (done.returncode, origin["op"], origin["line"], origin["side"]) == (1, "aten._to_copy", 5, "A")


def test_a_script_that_fails_is_reported_with_its_output(tmp_path, capfd):
    (tmp_path / "broken.py").write_text("raise KeyError('no such setting')")
    assert main(["diff", str(tmp_path / "broken.py"), str(tmp_path / "broken.py")]) == 2
    assert "no such setting" in capfd.readouterr().err


def layer_norm_in(runtime, weight, epsilon):
    if runtime == "torch":
        import torch

        return lambda x: torch.nn.functional.layer_norm(torch.tanh(x @ torch.from_numpy(weight)), [16], eps=epsilon)
    if runtime == "jax":
        import jax.numpy as jnp
        from jax import jit

        def spelt_out(x):
            hidden = jnp.tanh(x @ weight)
            return (hidden - hidden.mean(-1, keepdims=True)) / jnp.sqrt(hidden.var(-1, keepdims=True) + epsilon)

        return jit(spelt_out)
    import keras

    dense = keras.layers.Dense(16, "tanh", use_bias=False)
    model = keras.Sequential([keras.Input((8,)), dense, keras.layers.LayerNormalization(epsilon=epsilon)])
    dense.set_weights([weight])
    return model


@pytest.mark.parametrize("runtime", ["jax", "tensorflow"])
def test_a_port_with_another_epsilon_is_told_so(runtime):
    pytest.importorskip(runtime)
    random = np.random.default_rng(0)
    weight, x = random.normal(size=(8, 16)).astype(np.float32), random.normal(size=(4, 8)).astype(np.float32)
    original = layer_norm_in("torch", weight, 1e-5)
    assert diff(original, layer_norm_in(runtime, weight, 1e-5), x).verdict == "same"
    assert diff(original, layer_norm_in(runtime, weight, 1e-2), x).origin["cause"] == (
        "Its epsilon is 0.01 in B, and 1e-05 in A."
    )
