"""diff, precision and repro at the prompt."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.analysis.diff import conversion, detector
from tests.onnx_models import build, dense, floats, node
from tests.support import debug, run_tfdbg


def records_of(model, *commands):
    return debug(model.session, ["run", *commands], model.run)[1][1:]


def test_two_runs_with_other_feeds_part_at_the_feed():
    model = dense()

    def twice(session):
        for offset in (0, 1):
            session.run(None, {"x": model.feed["x"] + np.float32(offset)})

    origin = debug(model.session, ["run", "run", "diff"], twice)[1][-1]["data"]["origin"]
    assert (origin["tensor"], origin["node"]) == ("x", "hidden")


@pytest.mark.parametrize("variant", ["optimized", "unoptimized", "reference"])
def test_a_model_is_the_same_however_it_is_run(variant):
    assert records_of(dense(), f"diff {variant}")[0]["data"]["verdict"] == "same"


def test_a_pair_is_shown_side_by_side_with_both_values(tmp_path):
    plain, quantised = detector.build_detector(False), detector.build_detector(True)
    onnx.save(plain.proto, tmp_path / "plain.onnx")
    _, shown, listed, lonely = records_of(
        quantised, f"diff {tmp_path / 'plain.onnx'}", "diff -t scores_out[3] -o", "diff -l", "diff -t join_q_out"
    )
    scores = plain.run(plain.session)[1]
    assert [(each["index"], each["A"], each["B"]) for each in shown["data"]["elements"]] == [
        ([3, column], pytest.approx(scores[3, column]), 0) for column in range(3)
    ]
    assert {"A": "join_out", "B": "join_dq_out"}.items() <= listed["data"][-3].items()
    assert not lonely["ok"]


def test_diff_says_what_it_needs():
    model = dense()
    early, _, alone = debug(model.session, ["diff", "run", "diff"], model.run)[1]
    assert "run first" in early["text"]
    assert "No earlier run" in alone["text"]


def test_the_command_line_opens_the_stepper_at_the_origin_and_writes_it_out(tmp_path):
    arguments = detector.build_detector(True).save(tmp_path)
    onnx.save(detector.build_detector(False).proto, tmp_path / "plain.onnx")
    commands = ["-x", f"repro {tmp_path / 'cut'}", "-x", "invoke_stepper join_q", "-x", "step", "-x", "pt join_dq_out"]
    done = run_tfdbg("diff", "--json", *commands, *arguments, tmp_path / "plain.onnx")
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert all(each["ok"] for each in records)
    assert records[0]["data"]["shows_fault"]
    assert [each.name for each in onnx.load(tmp_path / "cut" / "model.onnx").graph.node] == ["join_q", "join_dq"]


def root_of_negative():
    nodes = [node("Neg", "negate", ["x"]), node("Sqrt", "root", ["negate_out"]), node("Exp", "grow", ["root_out"])]
    return build(nodes, {"x": floats([-1, 4])})


def test_repro_writes_the_origin_and_what_it_wrote_fails_alone(tmp_path):
    (record,) = records_of(root_of_negative(), f"repro {tmp_path / 'cut'}")
    assert (record["data"]["node"], record["data"]["shows_fault"]) == ("root", True)
    done = subprocess.run([sys.executable, tmp_path / "cut" / "repro.py"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "NaN" in done.stderr


def test_repro_admits_that_a_sound_node_shows_no_fault(tmp_path):
    (record,) = records_of(root_of_negative(), f"repro negate {tmp_path / 'cut'}")
    assert not record["data"]["shows_fault"]
    assert "does not show" in record["text"]


def test_repro_never_overwrites(tmp_path):
    (tmp_path / "repro.py").write_text("mine")
    (record,) = records_of(root_of_negative(), f"repro {tmp_path}")
    assert not record["ok"]
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("repro.py", "mine")]


def feed_forward():
    """As in T5: the second product outgrows float16, and a normalisation brings it back."""
    rng = np.random.default_rng(0)
    weights = {name: floats(rng.normal(size=(16, 16)) * scale) for name, scale in (("up", 30), ("down", 200), ("w", 1))}
    nodes = [
        node("MatMul", "widen", ["x", "up"]),
        node("Relu", "relu", ["widen_out"]),
        node("MatMul", "narrow", ["relu_out", "down"]),
        node("Mul", "square", ["narrow_out", "narrow_out"]),
        node("ReduceMean", "variance", ["square_out"], axes=[-1]),
        node("Sqrt", "root", ["variance_out"]),
        node("Div", "normalise", ["narrow_out", "root_out"]),
        node("MatMul", "head", ["normalise_out", "w"]),
    ]
    return build(nodes, {"x": floats(rng.normal(size=(8, 16)))}, weights)


def test_the_list_from_precision_makes_a_float16_conversion_finite_and_close(tmp_path):
    model = feed_forward()
    (record,) = records_of(model, f"precision float16 {tmp_path / 'keep.json'}")
    keep = json.loads((tmp_path / "keep.json").read_text())
    assert conversion.float16_error(model.proto, model.feed, []) == np.inf
    assert conversion.float16_error(model.proto, model.feed, keep) < 0.005
    assert not {"widen", "relu", "head"} & set(keep)
    largest = np.abs(ReferenceEvaluator(model.proto).run(["narrow_out"], model.feed)[0]).max()
    row = next(each for each in record["data"]["tensors"] if each["node"] == "narrow")
    assert (row["risk"], row["headroom"]) == ("overflow", pytest.approx(65504 / largest, rel=1e-4))


def test_what_overflows_float16_fits_bfloat16():
    assert records_of(feed_forward(), "precision bfloat16")[0]["data"]["keep"] == []


def test_precision_lists_what_would_flush_to_zero():
    nodes = [node("Mul", "shrink", ["x", "small"]), node("Mul", "again", ["shrink_out", "small"])]
    model = build(nodes, {"x": floats([1, 2, 3])}, {"small": floats(2**-14)})
    rows = records_of(model, "precision float16")[0]["data"]["tensors"]
    assert [(each["name"], each["risk"], each["zeroed"]) for each in rows] == [("again_out", "flush", 1)]


def test_precision_keeps_a_steep_function_with_what_feeds_it():
    nodes = [node("Mul", "angle", ["x", "rate"]), node("Cos", "cos", ["angle_out"]), node("Tanh", "tanh", ["cos_out"])]
    model = build(nodes, {"x": floats(np.arange(200))}, {"rate": floats(7.3)})
    assert records_of(model, "precision bfloat16")[0]["data"]["keep"] == ["angle", "cos"]


def test_precision_finds_the_channels_that_one_int8_scale_would_wipe_out():
    rows = records_of(detector.build_detector(False), "precision int8")[0]["data"]["tensors"]
    assert {each["node"] for each in rows} == {"join", "detections"}


def test_precision_warns_of_a_run_that_survives_by_widening():
    nodes = [node("Mul", "square", ["x", "x"]), node("Sqrt", "root", ["square_out"])]
    (record,) = records_of(build(nodes, {"x": np.array([300], np.float16)}), "precision")
    assert record["data"]["widened"] == ["square_out"]


def test_precision_never_overwrites(tmp_path):
    (tmp_path / "keep.json").write_text("mine")
    assert not records_of(feed_forward(), f"precision float16 {tmp_path / 'keep.json'}")[0]["ok"]
    assert (tmp_path / "keep.json").read_text() == "mine"
