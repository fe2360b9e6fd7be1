"""check, diff and the assertions over a set of inputs, and the guilty nodes that diff exports."""

import json
import tracemalloc
from contextlib import ExitStack

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.onnx_models import build, floats, node
from tfdbg_cli import TfdbgError, diff
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.app.diff.python_feeds import as_feed_set
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.runtimes.onnx import files
from tfdbg_cli.testing import assert_healthy, assert_same


def clipped(top=100.0, bottom=-100.0):
    """With tighter bounds, `top` is wrong only for a large input, and `bottom` only for a negative one."""
    nodes = [node("Min", "top", ["x", "high"]), node("Max", "bottom", ["top_out", "low"])]
    return build(nodes, {"x": floats([1, 1])}, {"high": floats(top), "low": floats(bottom)}).proto


def rooted():
    return build([node("Sqrt", "root", ["x"]), node("Log", "log", ["root_out"])], {"x": floats([1, 1])}).proto


# `bottom` has the largest error on one input, but `top` has more over the set.
INPUTS = [[1, 1], [4, 1], [1, -5], [4, 1], [0.5, 1], [4, 4]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {"a": clipped(), "b": clipped(2, -1), "root": rooted()}.items():
        onnx.save(model, f"{name}.onnx")
    (tmp_path / "set").mkdir()
    for index, values in enumerate(INPUTS):
        np.save(f"set/{index}.npy", floats(values))
    return tmp_path


def relative_error(values):
    wanted = floats(values)
    return np.linalg.norm(np.clip(wanted, -1, 2) - wanted) / np.linalg.norm(wanted)


def test_diff_ranks_over_the_set_and_names_the_worst_input(folder, capsys):
    assert main(["diff", "a.onnx", "b.onnx", "--feed", "set", "--save-nodes", "nodes.json"]) == 1
    text = capsys.readouterr().out
    assert "diverge on 4 of 6 inputs" in text and "The worst input is set/2.npy" in text
    found = diff("a.onnx", "b.onnx", folder / "set").json
    assert (found["inputs"]["faulty"], found["inputs"]["worst_index"]) == (4, 2)
    assert found["error"] == pytest.approx(relative_error(INPUTS[2]))
    assert found["inputs"]["worst_origin"]["node"] == "bottom"
    assert [(entry["node"], entry["origin_on"]) for entry in found["ranked"]] == [("top", 3), ("bottom", 1)]
    squares = sum(relative_error(values) ** 2 for values in INPUTS if max(values) > 2)
    assert found["origin"]["effect"] == pytest.approx((squares / len(INPUTS)) ** 0.5, rel=1e-4)
    assert json.loads((folder / "nodes.json").read_text()) == found["guilty_nodes"] == ["top", "bottom"]


def test_the_prompt_opens_on_the_worst_input(folder, capsys):
    words = ["diff", "a.onnx", "b.onnx", "--feed", *(f"set/{index}.npy" for index in range(6)), "-x", "pt x"]
    assert main(words) == 1
    assert "-5" in capsys.readouterr().out.partition("tfdbg> pt x")[2]


def test_check_counts_the_faulty_inputs_and_shows_the_worst(folder, capsys):
    np.save("set/10.npy", floats([-1, -2]))
    np.save("set/11.npy", floats([0, 1]))
    assert main(["check", "root.onnx", "--feed", "set/*.npy"]) == 1
    text = capsys.readouterr().out
    assert "3 of 8 inputs are faulty" in text and "The worst input is set/10.npy" in text and "born at root" in text
    assert main(["check", "root.onnx", "--feed", "set/[01].npy"]) == 0
    assert "No fault in 2 inputs" in capsys.readouterr().out
    (folder / "set/3.npy").write_text("oops")
    assert main(["check", "root.onnx", "--feed", "set"]) == 2
    assert "set/3.npy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "summary"),
    [("diff a.onnx b.onnx", "diverge on 4 of 6 inputs"), ("check root.onnx", "1 of 6 inputs is faulty")],
)
def test_a_report_covers_the_set_and_can_leave_out_its_file_names(words, summary, folder):
    for flags in ([], ["--no-source", "--no-values"]):
        assert main([*words.split(), "--feed", "set", "--report", "r.html", *flags]) == 1
        page = (folder / "r.html").read_text(encoding="utf-8")
        assert summary in page and ("2.npy" in page) is not bool(flags)


def test_the_debugger_and_record_make_a_run_for_each_input(folder, capsys):
    main(["--stop", "fault", "root.onnx", "--feed", "set", "-x", "why", "-x", "exit"])
    assert "Input 3 of 6 is set/2.npy" in capsys.readouterr().out
    main(["record", "-o", "recorded", "root.onnx", "--feed", "set"])
    recording = open_recording("recorded")
    assert (len(recording.runs), recording.first_shown.number) == (6, 3)


@pytest.mark.parametrize("form", [list, iter, lambda feeds: [{"x": feed} for feed in feeds]])
def test_any_iterable_is_a_set_and_each_model_is_loaded_once(form, monkeypatch):
    loads, load = [], files.load_model
    monkeypatch.setattr(files, "load_model", lambda *arguments: loads.append(1) or load(*arguments))
    found = diff(clipped(), clipped(2, -1), form([floats(values) for values in INPUTS]))
    assert (found.json["inputs"]["worst"], found.origin["node"], len(loads)) == ("feed[2]", "top", 2)


def test_a_generator_can_be_kept_for_many_passes():
    with ExitStack() as cleanup:
        feeds = as_feed_set(files.load_model(rooted()), (np.array(values, float) for values in INPUTS), cleanup)
        assert [feed.values["x"].tolist() for feed in (*feeds, *feeds[:2])] == INPUTS + INPUTS[:2]


def test_a_list_that_fits_the_inputs_is_still_one_feed():
    model = build([node("Sub", "minus", ["a", "b"])], {"a": floats([0]), "b": floats([0])}).proto
    a, b = floats([3]), floats([1])
    assert "inputs" not in diff(model, lambda a, b: a - b, [a, b]).json
    assert diff(model, lambda a, b: a - b, [(a, b), (b, a)]).json["inputs"]["count"] == 2
    assert "inputs" not in diff(*[lambda weights, state: weights["w"] + state["w"]] * 2, [{"w": a}, {"w": b}]).json


def test_the_assertions_take_a_set():
    feeds = [floats(values) for values in INPUTS]
    assert_same(clipped(), clipped(), iter(feeds))
    assert_healthy(rooted(), iter(feeds[:2]))
    with pytest.raises(AssertionError, match=r"(?s)4 of 6 inputs.*feed\[2\]"):
        assert_same(clipped(), clipped(2, -1), iter(feeds))
    with pytest.raises(AssertionError, match=r"(?s)1 of 6 inputs is faulty.*feed\[2\].*root"):
        assert_healthy(rooted(), iter(feeds))
    with pytest.raises(TfdbgError, match="empty"):
        assert_healthy(rooted(), iter([]))
    with pytest.raises(TfdbgError, match=r"feed\[1\]"):
        assert_healthy(rooted(), iter([feeds[0], np.ones((2, 2), np.float32)]))


def test_memory_does_not_grow_with_the_set():
    def peak(count):
        tracemalloc.start()
        diff(clipped(), clipped(2), (np.full(400_000, 3 + index, np.float32) for index in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(9) < 1.2 * peak(3)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_leaving_the_guilty_nodes_out_of_the_quantisation_removes_the_error(form, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    rng = np.random.default_rng(0)
    weights = {f"w{layer}": floats(rng.normal(size=(16, 16)) / 4) for layer in range(4)}
    weights["w1"][:, 0] *= 300  # an outlier channel, which the next layer does not read
    weights["w2"][0] = 0
    names = ["x", *(f"layer{layer}_out" for layer in range(4))]
    nodes = [node("MatMul", f"layer{layer}", [names[layer], f"w{layer}"]) for layer in range(4)]
    feeds = [{"x": floats(rng.normal(size=(8, 16)))} for _ in range(3)]
    wide, narrow = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(build(nodes, feeds[0], weights).proto, wide)

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = iter(feeds)

        def get_next(self):
            return next(self.left, None)

    def error_without(excluded):
        if form == "dynamic":
            quantization.quantize_dynamic(wide, narrow, nodes_to_exclude=excluded, reduce_range=True)
        else:
            kind = quantization.QuantFormat[form]
            quantization.quantize_static(wide, narrow, Reader(), kind, nodes_to_exclude=excluded)
        wanted, got = (onnxruntime.InferenceSession(path).run(None, feeds[0])[0] for path in (wide, narrow))
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)

    assert error_without([]) > 0.3
    guilty = diff(wide, narrow, feeds).json["guilty_nodes"]
    assert sorted(guilty) == ["layer1", "layer2"]
    assert error_without(guilty) < 0.06
