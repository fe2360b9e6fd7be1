"""LiteRT beyond the contract suite: its files, unedited scripts, and `diff` against the Keras model."""

import json

import numpy as np
import pytest

from tests.onnx_models import floats
from tests.runtimes.contract.programs import litert_content
from tests.support import check
from tfdbg_cli import diff
from tfdbg_cli.app.cli import main

pytest.importorskip("ai_edge_litert")

BAD = floats([[1, 2, 3], [4, -5, 6]])


@pytest.fixture
def tflite(tmp_path):
    (tmp_path / "model.tflite").write_bytes(litert_content())
    np.savez(tmp_path / "bad.npz", x=BAD)
    return tmp_path / "model.tflite"


def test_a_file_is_checked(tflite, tmp_path, capfd):
    assert main(["check", str(tflite), "--feed", str(tmp_path / "bad.npz"), "--json"]) == 1
    origin = json.loads(capfd.readouterr().out)["origin"]
    assert (origin["node"], origin["index"]) == ("sqrt", [1, 1])


def test_a_file_that_is_cut_short_is_named(tflite, capfd):
    tflite.write_bytes(tflite.read_bytes()[:100])
    assert main(["check", str(tflite)]) == 2
    assert "model.tflite" in capfd.readouterr().err


def test_an_unedited_script_is_checked(tflite, tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(
        "import numpy\nfrom ai_edge_litert.interpreter import Interpreter\n"
        f"Interpreter({str(tflite)!r}).get_signature_runner()(x=numpy.float32({BAD.tolist()}))\n"
    )
    assert check(script)["origin"]["node"] == "sqrt"


@pytest.mark.parametrize("ruined", ["second", "third"])
def test_the_layer_that_int8_ruined_is_named_against_the_keras_model(ruined, tmp_path):
    tf = pytest.importorskip("tensorflow")
    keras, names = tf.keras, ["first", "second", "third", "last"]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16,)), *(keras.layers.Dense(16, "relu", name=name) for name in names)])
    # One unit is huge, which leaves the others a step or two of int8's range. The next layer ignores that unit.
    layer, following = model.get_layer(ruined), model.layers[names.index(ruined) + 1]
    layer.kernel.assign(layer.kernel.numpy() * floats([400] + [1] * 15))
    following.kernel.assign(following.kernel.numpy() * floats([0] + [1] * 15)[:, None])
    inputs = floats(np.random.default_rng(0).normal(size=(64, 16)))
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([row[None]] for row in inputs)
    (tmp_path / "int8.tflite").write_bytes(converter.convert())

    found = diff(model, tmp_path / "int8.tflite", inputs[:8])
    assert found.verdict == "diverge" and ruined in found.origin["node"], found.text
