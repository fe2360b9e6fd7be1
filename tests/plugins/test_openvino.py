"""OpenVINO beyond the contract suite: its files, unedited scripts, and `diff` against the ONNX model."""

import json

import numpy as np
import onnx
import pytest

from tests import real_models
from tests.onnx_models import floats
from tests.runtimes.contract.programs import onnx_model
from tests.support import check
from tfdbg_cli import diff
from tfdbg_cli.app.cli import main

ov = pytest.importorskip("openvino")

BAD = floats([[1, 2, 3], [4, -5, 6]])


@pytest.fixture
def xml(tmp_path):
    model = ov.Core().read_model(onnx_model().proto.SerializeToString())
    ov.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    np.savez(tmp_path / "bad.npz", x=BAD)
    return tmp_path / "model.xml"


def answer(capfd, *words):
    status = main([str(word) for word in (*words, "--json")])
    return status, json.loads(capfd.readouterr().out)


def test_a_file_is_checked(xml, tmp_path, capfd):
    status, finding = answer(capfd, "check", xml, "--feed", tmp_path / "bad.npz")
    assert (status, finding["origin"]["node"], finding["origin"]["index"]) == (1, "sqrt", [1, 1])


def test_missing_weights_are_named(xml, capfd):
    xml.with_suffix(".bin").unlink()
    assert main(["check", str(xml)]) == 2
    assert "model.bin, which is not beside it" in capfd.readouterr().err


def test_an_unedited_script_is_checked(xml, tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(f"import numpy, openvino\nopenvino.compile_model({str(xml)!r})(numpy.float32({BAD.tolist()}))\n")
    assert check(script)["origin"]["node"] == "sqrt"


def test_a_model_is_the_same_on_both_runtimes(tmp_path, capfd):
    status, found = answer(capfd, "diff", *onnx_model().save(tmp_path), "--openvino")
    assert (status, found["sides"]["B"]["runtime"]) == (0, "OpenVINO")


def test_a_change_planted_in_a_real_model_is_named_across_runtimes():
    changed = onnx.load(real_models.minilm())
    planted = [node for node in changed.graph.node if node.op_type == "Erf"][3]
    planted.op_type = "Tanh"
    on_openvino = ov.Core().read_model(changed.SerializeToString())
    found = diff(real_models.minilm(), on_openvino, real_models.minilm_feed(length=16))
    assert (found.verdict, found.origin["node"]) == ("diverge", planted.name)
