"""Strict runs, profiles and reproductions."""

import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from tests import real_models
from tests.onnx_models import build, countdown, floats, node
from tests.runtimes.onnx.watching import session_of, trace, value, watched
from tfdbg_cli.trace.control import Level, Plan

STRICT = Plan(Level.CHECK, strict=True)
PROFILE = Plan(Level.STATISTICS, profile=True)


@pytest.fixture(autouse=True)
def no_files_left(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(folder)
    yield
    assert not list(folder.iterdir())


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_strict_replays_only_the_call_that_swallowed_a_nan(dtype):
    nodes = [node("Sqrt", "root", ["x"]), node("Mul", "twice", ["root_out", "two"])]
    model = build([*nodes, node("Greater", "test", ["twice_out", "two"])], {"x": dtype([1])}, {"two": dtype(2)})
    wrapped, runs = watched(model.session, STRICT)
    for number in (1, 2, 3, -4, 5):
        wrapped.run(None, {"x": dtype([9, number])})
    assert [run.watched for run in runs[2:]] == [False, True, False]
    assert np.isnan(value(runs[3], "root_out")[1])


def test_strict_is_bit_identical_on_minilm():
    session = session_of(real_models.minilm())
    wrapped, runs = watched(session, STRICT)
    for length in (8, 8, 24):
        feed = real_models.minilm_feed(2, length)
        assert wrapped.run(None, feed)[0].tobytes() == session.run(None, feed)[0].tobytes()
    assert not runs[-1].watched


def test_fused_kernels_of_minilm_map_to_the_nodes_they_replace():
    run = trace(session_of(real_models.minilm()), real_models.minilm_feed(1, 32), PROFILE)
    ops = {each.name: each.op for each in run.graph.nodes}
    timings = run.profile.timings
    assert all(timing.nodes for timing in timings)
    assert {name for name in ops if ops[name] == "MatMul"} <= {name for timing in timings for name in timing.nodes}
    gelu = next(timing for timing in timings if "Gelu" in timing.op)
    assert "Erf" in [ops[name] for name in gelu.nodes]
    assert sum(timing.duration_us for timing in timings) <= run.profile.wall_us


def test_convolutions_keep_their_names_through_a_change_of_layout():
    weights = {name: floats(np.ones((16, 16, 3, 3))) for name in ("w1", "w2")}
    nodes = [node("Conv", "c1", ["x", "w1"]), node("Relu", "r1", ["c1_out"]), node("Conv", "c2", ["r1_out", "w2"])]
    model = build(nodes, {"x": floats(np.ones((1, 16, 8, 8)))}, weights)
    timings = trace(model.session, model.feed, PROFILE).profile.timings
    assert [timing.nodes for timing in timings if "Conv" in timing.op] == [("c1", "r1"), ("c2",)]


def test_loop_does_not_count_its_body_twice():
    model = countdown(trips=5)
    profile = trace(model.session, model.feed, PROFILE).profile
    assert [timing.nodes for timing in profile.timings].count(("sampler/body/root",)) == 5
    assert sum(timing.duration_us for timing in profile.timings) <= profile.wall_us


def export(run, name, folder, occurrence=0):
    execution = [each for each in run.executions if each.node.name == name][occurrence]
    return run.runtime.export(run, execution, folder)


def test_node_in_a_body_is_cut_out_with_the_values_of_its_iteration(tmp_path):
    model = countdown()
    reproduction = export(trace(model.session, model.feed), "sampler/body/root", tmp_path, 5)
    assert reproduction.shows_fault
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert np.load(tmp_path / "inputs.npz")["lower_out"] == pytest.approx(1 - 6 * 0.18, abs=1e-6)
    assert "tfdbg" not in (tmp_path / "repro.py").read_text()
    assert subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True).returncode == 1


def test_whole_loop_is_cut_out_with_what_its_body_captures(tmp_path):
    model = countdown()
    assert export(trace(model.session, model.feed), "sampler", tmp_path).shows_fault


def test_node_that_raises_is_reproduced_whatever_its_name(tmp_path):
    name = 'odd"\n{name}'
    model = build([node("Reshape", name, ["x", "shape"])], {"x": floats(np.ones(6))}, {"shape": np.array([4])})
    wrapped, runs = watched(model.session)
    with pytest.raises(Exception, match="cannot be reshaped"):
        model.run(wrapped)
    assert export(runs[0], name, tmp_path).shows_fault


def test_healthy_node_is_not_said_to_show_a_fault(tmp_path):
    model = countdown()
    assert not export(trace(ReferenceEvaluator(model.proto), model.feed), "prepare", tmp_path).shows_fault


def test_bfloat16_output_is_reproduced_for_plain_numpy(tmp_path):
    nodes = [node("Cast", "narrow", ["x"], to=TensorProto.BFLOAT16)]
    nodes.append(helper.make_node("Cast", ["narrow_out"], ["y"], to=TensorProto.FLOAT))
    model = build(nodes, {"x": floats([3.4e38])})
    assert export(trace(model.session, model.feed), "narrow", tmp_path).shows_fault
