import gc
import os
import queue
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxruntime import InferenceSession

import tfdbg_cli
from tests.onnx_models import build, dense, floats, node
from tests.runtimes.onnx.watching import session_of, trace, value, watched
from tests.support import Collector, debug
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan


def two_outputs():
    return build([node("Neg", "a", ["x"]), node("Abs", "b", ["x"])], {"x": floats([-1, 2])}, outputs=["a_out", "b_out"])


def installed(collector, **attachment):
    return create_decorator(None).install(Attachment(collector, **attachment))


def test_wrapper_passes_for_the_session():
    session = dense().session
    wrapped, _ = watched(session)
    assert isinstance(wrapped, InferenceSession)
    assert wrapped.get_providers() == session.get_providers()
    assert [each.name for each in wrapped.get_inputs()] == ["x"]


def test_program_gets_the_exact_result():
    model = dense()
    wrapped, _ = watched(model.session)
    result = wrapped.run(output_names=None, input_feed=model.feed)
    assert type(result) is list
    assert result[0].tobytes() == model.run(model.session)[0].tobytes()


@pytest.mark.parametrize(
    ("fetches", "feed"),
    [
        (None, {}),
        (None, None),
        (None, {"x": np.zeros((2, 4))}),
        (None, {"x": floats([1])}),
        (None, {"x": floats(np.zeros((2, 4))), "other": floats(1)}),
        (["missing"], {"x": floats(np.zeros((2, 4)))}),
    ],
)
def test_refused_call_raises_as_it_does_unwrapped_and_blames_no_node(fetches, feed):
    session = dense().session
    wrapped, runs = watched(session)
    with pytest.raises(Exception) as plain:
        session.run(fetches, feed)
    with pytest.raises(plain.type) as ours:
        wrapped.run(fetches, feed)
    assert str(ours.value) == str(plain.value)
    assert not any(execution.error for run in runs for execution in run.executions)


def test_lists_are_fed_as_the_declared_dtype():
    run = trace(two_outputs().session, {"x": [1, -2]})
    assert value(run, "b_out").dtype == np.float32


def test_nested_fetches_come_back_in_their_shape():
    pair = namedtuple("pair", "left right")
    model = two_outputs()
    wrapped, _ = watched(model.session)
    result = wrapped.run({"both": pair("a_out", ["b_out"]), "one": "a_out"}, model.feed)
    assert_array_equal(result["both"].left, [1, -2])
    assert_array_equal(result["both"].right[0], [1, 2])
    assert_array_equal(result["one"], [1, -2])


def test_callable_runner_takes_feeds_by_position():
    wrapped, runs = watched(two_outputs().session)
    runner = wrapped.make_callable("b_out", ["x"])
    assert_array_equal(runner(floats([-3])), [3])
    assert runs[0].is_callable_runner
    with pytest.raises(TypeError, match="was given 0"):
        runner()


def test_ort_values_are_watched_and_can_be_edited():
    model = two_outputs()
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(model.feed["x"])}
    commands = ["break a", "continue", "inject a_out 7", "continue"]
    result, _ = debug(model.session, commands, lambda session: session.run_with_ort_values(["a_out"], feed))
    assert_array_equal(result[0].numpy(), [7, 7])


@pytest.mark.parametrize("patched", [False, True])
def test_run_async_calls_back_with_the_result_and_one_notice(patched):
    model, options, answers = two_outputs(), onnxruntime.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2  # it needs a pool
    session = onnxruntime.InferenceSession(model.proto.SerializeToString(), options)
    with tfdbg_cli.debug(commands=[]) if patched else nullcontext(), pytest.warns(UserWarning) as notices:
        tfdbg_cli.wrap(session, commands=[]).run_async(["a_out"], model.feed, lambda *given: answers.put(given), "mine")
        (result,), user_data, error = answers.get(timeout=60)
    assert (result.tolist(), user_data, error) == ([1, -2], "mine", "")
    assert ["cannot watch run_async" in str(each.message) for each in notices] == [True]


@pytest.mark.parametrize("external", [False, True])
def test_model_may_be_deleted_and_the_folder_changed(tmp_path, monkeypatch, external):
    weight = floats(np.arange(1024).reshape(32, 32))
    model = build([node("MatMul", "m", ["x", "w"])], {"x": floats(np.eye(32))}, {"w": weight})
    monkeypatch.chdir(tmp_path)
    onnx.save(model.proto, "model.onnx", save_as_external_data=external, location="model.onnx.data")
    wrapped, runs = watched(session_of("model.onnx"))
    for file in tmp_path.iterdir():
        file.unlink()
    os.chdir("/")
    model.run(wrapped)
    assert_array_equal(value(runs[0], "w"), weight)
    assert len(runs[0].executions) == 1


def test_overwritten_model_runs_unwatched_with_a_notice(tmp_path):
    model = dense()
    onnx.save(model.proto, tmp_path / "model.onnx")
    wrapped, runs = watched(session_of(tmp_path / "model.onnx"))
    onnx.save(two_outputs().proto, tmp_path / "model.onnx")
    assert_array_equal(model.run(wrapped)[0], model.run(model.session)[0])
    assert "overwritten" in runs[0].notices[0]
    assert not runs[0].executions


def test_optimization_can_be_turned_off_without_touching_the_target():
    session = dense().session
    wrapped, _ = watched(session, optimize=False)
    levels = onnxruntime.GraphOptimizationLevel
    assert wrapped.get_session_options().graph_optimization_level == levels.ORT_DISABLE_ALL
    assert session.get_session_options().graph_optimization_level == levels.ORT_ENABLE_ALL


def test_threads_each_get_their_own_result():
    wrapped, runs = watched(two_outputs().session)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: wrapped.run(["a_out"], {"x": floats([n])})[0][0], range(24)))
    assert results == [-n for n in range(24)]
    assert all(value(run, "a_out") == -value(run, "x") for run in runs)


def test_patch_watches_sessions_however_imported_and_leaves_nothing():
    model, collector = dense(), Collector()
    before, earlier = dict(vars(InferenceSession)), model.session
    with installed(collector):
        model.run(InferenceSession(model.proto.SerializeToString()))
        model.run(earlier)
    model.run(earlier)
    assert [len(run.executions) for run in collector.runs] == [4, 4]
    assert dict(vars(InferenceSession)) == before


def test_session_wrapped_under_the_patch_is_reported_once():
    model, collector = dense(), Collector()
    with installed(collector):
        wrapped, runs = watched(model.session)
        model.run(wrapped)
    assert (len(runs), len(collector.runs)) == (1, 0)


def test_patch_keeps_no_session_alive():
    model = dense()
    collector = Collector(Plan(Level.CHECK))
    with installed(collector):
        session = model.session
        model.run(session)
        reference = weakref.ref(session)
        del session, collector.runs[:]
        gc.collect()
        assert reference() is None


def test_patch_turns_optimization_off_but_leaves_the_options_alone():
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    with installed(Collector(), optimize=False):
        session = InferenceSession(dense().proto.SerializeToString(), sess_options=options)
    assert session.get_session_options().graph_optimization_level == levels.ORT_DISABLE_ALL
    assert options.graph_optimization_level == levels.ORT_ENABLE_ALL


def test_reference_evaluator_is_watched_with_its_custom_ops():
    class Triple(OpRun):
        op_domain = "mine"

        def _run(self, x):
            return (3 * x,)

    model = build([node("Neg", "t", ["x"]), node("Exp", "e", ["t_out"])], {"x": floats([1, 2])})
    model.proto.graph.node[0].CopyFrom(node("Triple", "t", ["x"], domain="mine"))
    model.proto.opset_import.add(domain="mine", version=1)
    run = trace(ReferenceEvaluator(model.proto, new_ops=[Triple]), model.feed)
    assert_array_equal(value(run, "t_out"), [3, 6])
    assert_allclose(value(run, "e_out"), np.exp([3, 6]), rtol=1e-6)
