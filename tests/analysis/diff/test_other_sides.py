"""Plain functions and saved outputs as sides of diff, and the files that are refused because loading runs code."""

import json
import pickle  # noqa: TID251 (it writes the file that must be refused)

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

from tests.onnx_models import dense, floats
from tfdbg_cli import TfdbgError, diff
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.testing import assert_healthy

MODEL = dense()
X = MODEL.feed["x"]


def reference(x, shift=0):
    return np.maximum(x @ MODEL.weights["w1"], 0) @ MODEL.weights["w2"] + MODEL.weights["bias"] + floats(shift)


class Service:
    def __init__(self):
        self.session = MODEL.session

    def __call__(self, **feed):
        return {"scores": self.session.run(None, feed)[0].tolist(), "debug": None}


@pytest.mark.parametrize("function", [reference, Service(), lambda **feed: [reference(feed["x"])]])
def test_any_callable_is_compared_by_its_results(function):
    assert diff(MODEL.proto, function, MODEL.feed).verdict == diff(function, MODEL.proto, MODEL.feed).verdict == "same"


def test_a_wrong_function_is_reported_and_no_node_is_guessed():
    found = diff(MODEL.proto, lambda x: reference(x, 0.5), X)
    assert (found.verdict, found.origin["node"], found.origin["code"]) == ("diverge", None, "different_result")
    assert found.json["results"][0]["absolute"] == pytest.approx(0.5, rel=1e-4)
    assert "Only the results" in found.text and not found.json["guilty_nodes"]


def test_a_dict_feed_is_given_by_keyword_and_cannot_be_changed():
    def careless(a, b):
        a -= b
        return a

    feed = {"b": floats([1]), "a": floats([5])}
    assert diff(careless, lambda *, a, b: a - b, feed).verdict == "same"
    assert feed["a"] == 5
    with pytest.raises(AssertionError, match="NaN"):
        assert_healthy(lambda a, b: a * np.nan, feed)


def test_a_numpy_function_is_compared_with_a_module_and_so_is_what_follows_the_last_op():
    torch = pytest.importorskip("torch")
    x = torch.tensor([-1.0, 2.0])
    assert diff(torch.nn.ReLU(), lambda x: np.maximum(x.astype(np.float32), 0), x).verdict == "same"
    assert diff(torch.nn.ReLU(), lambda x: torch.relu(x).numpy() + 1, x).verdict == "diverge"
    assert "abs" in diff(lambda x: x.relu(), lambda x: x.abs(), x.numpy()).origin["node"]
    assert diff(lambda x: torch.from_numpy(x).relu().numpy(), np.abs, x.numpy()).verdict == "diverge"


SAVERS = {
    "out.npy": np.save,
    "out.npz": lambda path, value: np.savez(path, add_bias_out=value),
    "out.safetensors": lambda path, value: safetensors.numpy.save_file({"y": value}, path),
    "out.json": lambda path, value: path.write_text(json.dumps({"y": value.tolist()})),
    "out.pb": lambda path, value: path.write_bytes(numpy_helper.from_array(value).SerializeToString()),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(("shift", "status"), [(0, 0), (0.1, 1)])
def test_saved_outputs_are_a_side(name, shift, status, tmp_path, capsys):
    model, *feed = map(str, MODEL.save(tmp_path))
    SAVERS[name](tmp_path / name, reference(X, shift))
    assert main(["diff", str(tmp_path / name), model, *feed]) == status
    assert diff(MODEL.proto, tmp_path / name, X).verdict == ["same", "diverge"][status]
    assert main(["diff", model, str(tmp_path / name)]) == 2
    assert "--feed" in capsys.readouterr().err


def test_onnx_test_data_brings_its_inputs_and_outputs(tmp_path, capsys):
    onnx.save(MODEL.proto, tmp_path / "model.pb")
    for number in range(3):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        SAVERS["out.pb"](folder / "input_0.pb", X + number)
        SAVERS["out.pb"](folder / "output_0.pb", reference(X + number, shift=number == 1))
    assert main(["diff", str(tmp_path), str(tmp_path / "model.pb")]) == 1
    assert f"1 of 3 inputs.\nThe worst input is {tmp_path / 'test_data_set_1'}" in capsys.readouterr().out
    with pytest.raises(TfdbgError, match="outputs of 3 inputs"):
        diff(MODEL.proto, tmp_path, iter([X, X]))


def loaded_by_the_advice(path, capsys):
    assert main(["check", str(path)]) == 2
    message = capsys.readouterr().err
    assert path.name in message and "can run code" in message
    names = {}
    exec("\n".join(line.strip() for line in message.splitlines()[-2:]), names)
    return names.get("model", names.get("loaded"))


def test_a_pickle_is_refused_unopened_with_lines_that_load_it(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    path = tmp_path / 'it\'s "a" \\model.pkl'
    path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(TfdbgError, match="can run code"):
        diff(path, MODEL.proto)
    assert not (tmp_path / "sprung").exists()
    loaded_by_the_advice(path, capsys)
    assert (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["m.pt", "m.PTH", "m.ckpt", "m.bin", "m.pkl"])
def test_a_pytorch_file_is_refused_with_lines_that_load_it(name, tmp_path, capsys):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.ReLU(), tmp_path / name)
    assert isinstance(loaded_by_the_advice(tmp_path / name, capsys), torch.nn.ReLU)


@pytest.mark.parametrize(
    ("file", "target", "call"),
    [
        ("m.pt2", "m.pt2", "torch.export.load"),
        ("m.h5", "m.h5", "load_model"),
        ("m/saved_model.pb", "m", "saved_model.load"),
    ],
)
def test_other_formats_that_run_code_are_refused_by_name(file, target, call, tmp_path, capsys):
    (tmp_path / "m").mkdir()
    (tmp_path / file).write_text("unread")
    for words in (["diff", str(tmp_path / target), str(tmp_path / target)], [str(tmp_path / target)]):
        assert main(words) == 2
        assert f"{call}({str(tmp_path / target)!r}" in capsys.readouterr().err
