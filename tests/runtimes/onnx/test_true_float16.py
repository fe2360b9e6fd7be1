"""A float16 overflow that the CPU hides, with and without --true-float16."""

import json

import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx_models import build, floats, node
from tfdbg_cli.app.cli.entry import main


def root_of_square(dtype=np.float16):
    return build([node("Mul", "square", ["x", "x"]), node("Sqrt", "root", ["square_out"])], {"x": dtype([1, 300])})


def rms_norm():
    """On a device the square is Inf, and the result is 0: wrong, but finite."""
    nodes = [
        node("Mul", "square", ["x", "x"]),
        node("ReduceMean", "mean", ["square_out"]),
        node("Sqrt", "root", ["mean_out"]),
        node("Div", "scale", ["x", "root_out"]),
    ]
    return build(nodes, {"x": np.float16([1, 300])})


def masked_softmax(fill):
    nodes = [
        node("Mul", "fill", ["hidden", "large"]),
        node("Cast", "narrow", ["fill_out"], to=TensorProto.FLOAT16),
        node("Add", "mask", ["x", "narrow_out"]),
        node("Softmax", "weights", ["mask_out"]),
    ]
    return build(nodes, {"x": np.float16([1, 2, 3]), "hidden": floats([0, 0, 1])}, {"large": floats(fill)})


@pytest.fixture
def tfdbg(capfd):
    def run(*words):
        status = main(list(map(str, words)))
        return status, capfd.readouterr().out

    return run


@pytest.mark.parametrize("command", ["check", "diff"])
@pytest.mark.parametrize("make", [root_of_square, rms_norm])
def test_it_fails_at_the_overflow(tfdbg, tmp_path, command, make):
    status, text = tfdbg(command, *make().save(tmp_path), "--true-float16", "--json")
    assert (status, json.loads(text)["origin"]["node"]) == (1, "square")


def test_against_float32_only_true_float16_diverges_and_the_cpu_gets_a_warning(tfdbg, tmp_path):
    (tmp_path / "wide").mkdir()
    sides = root_of_square(np.float32).save(tmp_path / "wide")[0], *root_of_square().save(tmp_path)
    status, text = tfdbg("diff", *sides)
    assert status == 0 and text.startswith("B: square_out overflows float16")
    status, text = tfdbg("diff", *sides, "--true-float16")
    assert status == 1 and "diverge at square" in text


def test_a_hidden_overflow_leads_the_screen_and_is_not_harmless(tfdbg, tmp_path):
    model = root_of_square().save(tmp_path)
    status, text = tfdbg("check", *model)
    assert status == 0 and text.startswith("square_out overflows float16") and "Harmless" not in text
    finding = json.loads(tfdbg("check", *model, "--json")[1])
    assert not finding["harmless"] and "--true-float16" in finding["notes"][0]


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -1e9])
@pytest.mark.parametrize("flags", [[], ["--true-float16"]])
def test_a_mask_gives_no_warning(tfdbg, tmp_path, fill, flags):
    status, text = tfdbg("check", *masked_softmax(fill).save(tmp_path), *flags)
    assert status == 0 and "overflows" not in text


def test_a_script_is_refused(tfdbg, tmp_path):
    (tmp_path / "serve.py").write_text("")
    assert tfdbg("check", "--true-float16", tmp_path / "serve.py")[0] == 2
