import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.onnx_models import dense
from tests.recording.support import commands_on, finding_in, is_fault, levels, rooted
from tests.support import debug
from tfdbg_cli import DebuggerStateRegistry
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.errors import BadInput, TfdbgError
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions, DebugTensorWatch
from tfdbg_cli.core.watches import read_watches, summarize_debug_tensor_watches
from tfdbg_cli.recording.debug_ops import parse_debug_op
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy
from tfdbg_cli.runtimes.adapter import Attachment


def options(name, *ops, urls=(), slot=0, tolerate=False):
    watch = DebugTensorWatch(node_name=name, output_slot=slot, debug_ops=ops, debug_urls=urls)
    watch.tolerate_debug_op_creation_failures = tolerate
    return DebugOptions(debug_tensor_watch_opts=[watch])


def on_each(feeds):
    return lambda session: [session.run(None, feed) for feed in feeds]


def test_summary_spells_out_every_watch():
    tolerant = options("dense", "DebugIdentity", urls=["file:///runs"], tolerate=True)
    plain = options("a/b", "DebugNanCount", "DebugIdentity", slot=2)
    watches = [*tolerant.debug_tensor_watch_opts, *plain.debug_tensor_watch_opts]
    expected = "(TOL)dense:0|DebugIdentity,@file:///runs,;a/b:2|DebugNanCount,DebugIdentity,@;"
    assert summarize_debug_tensor_watches(watches) == expected
    assert summarize_debug_tensor_watches([]) == ""


def test_watch_file_is_read_as_an_editor_on_windows_saves_it(tmp_path):
    text = '\ufeff# mine\r\ndebug_tensor_watch_opts {\r\n node_name: "é"\r\n debug_ops: "DebugNanCount"\r\n}\r\n'
    (tmp_path / "w").write_bytes(text.encode())
    assert read_watches(tmp_path / "w") == options("é", "DebugNanCount")


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"node_name: 3", b"debug_tensor_watch_opts {" * 5000, None])
def test_bad_watch_file_gets_one_message(tmp_path, content):
    if content is not None:
        (tmp_path / "w").write_bytes(content)
    with pytest.raises(BadInput, match=str(tmp_path)):
        read_watches(tmp_path / "w")


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.sampled_from(["DebugNumericSummary(", "DebugNanCount(", ""]), st.text("upper_bound=1e;() x", max_size=20))
def test_debug_op_parses_or_is_refused(start, rest):
    try:
        op = parse_debug_op(start + rest)
    except BadInput:
        return
    assert op.name == start[:-1]


def test_debug_ops_reach_their_url_and_leave_the_result_alone(tmp_path):
    model, feeds = rooted(), [{"x": np.float32([1, 4, 0, 9])}, {"x": np.float32([1, -1, np.inf, 9])}]
    watches = options("root", "DebugIdentity", "DebugNanCount", "DebugNumericSummary", urls=[f"file://{tmp_path}/a"])
    results, _ = debug(model.session, ["detach"], on_each(feeds), debug_options=watches)
    assert_array_equal(results, on_each(feeds)(model.session))
    first, second = open_recording(str(tmp_path / "a")).runs
    assert_array_equal(first.named("root_out")[0].value(), [2, 4, 0, 6])
    assert_array_equal(second.named("root_out:DebugNanCount")[0].value(), np.int64([1]), strict=True)
    summary = second.named("root_out:DebugNumericSummary")[0].value()
    assert_allclose(summary, [1, 4, 1, 0, 0, 0, 2, 1, 2, 6, 4, 4, 1, 1, 4])
    assert first.named("flip_out")[0].value_or_none() is None
    assert finding_in(tmp_path / "a")["origin"]["run"] == 2


def test_each_url_gets_only_its_own_watches(tmp_path):
    watches = options("scale", urls=[str(tmp_path / "a")])
    watches.MergeFrom(options("gain", urls=[str(tmp_path / "b")]))
    model = rooted()
    debug(model.session, ["detach"], model.run, debug_options=watches)
    for folder, expected in (("a", ["scale_out"]), ("b", ["gain"])):
        run = open_recording(str(tmp_path / folder)).first_shown
        assert [name for name in run.tensor_names() if run.named(name)[0].value_or_none() is not None] == expected


def test_registered_state_hears_of_every_run():
    heard = []

    class State:
        def publish(self, run, watched):
            heard.append((run.number, watched[0].value()[0]))

        def close(self):
            heard.append("closed")

    DebuggerStateRegistry.register_factory("heard", lambda options: State())
    debug(rooted().session, ["detach"], on_each(levels(1, 4)), debug_options=options("root", urls=["heard://x"]))
    assert heard == [(1, 2), (2, 4), "closed"]


BAD_WATCHES = [
    ({"name": "relv"}, "Did you mean relu"),
    ({"name": "relu", "slot": 1}, "slot 0"),
    ({"name": "relu", "urls": ["grpc://nowhere"]}, "grpc"),
]


@pytest.mark.parametrize(("watch", "message"), BAD_WATCHES)
def test_watch_that_cannot_be_set_is_an_error_or_if_tolerant_a_warning(watch, message):
    model = dense()
    with pytest.raises(TfdbgError, match=message):
        debug(model.session, ["run"], model.run, debug_options=options(**watch))
    with pytest.warns(RuntimeWarning, match=message):
        result, _ = debug(model.session, ["run"], model.run, debug_options=options(**watch, tolerate=True))
    assert_array_equal(result, model.run(model.session))


def test_watch_and_unwatch_at_the_prompt():
    commands = ["watch nosuch", "watch root -o DebugNan", "watch root:0 -o DebugNanCount", "watch x", "unwatch x"]
    commands += ["run", "pt root_out:DebugNanCount", "unwatch x", "unwatch"]
    _, records = debug(rooted().session, commands, on_each(levels(-1)))
    assert [record["ok"] for record in records] == [False, False, True, True, True, True, True, False, True]
    assert [(watch["node_name"], watch["debug_ops"]) for watch in records[4]["data"]] == [("root", ["DebugNanCount"])]
    assert "4" in records[6]["text"].splitlines()[-1]
    assert records[-1]["data"] == []


def test_history_sees_a_watched_tensor_explode_before_it_overflows(tmp_path):
    steady = 1 + 0.05 * np.random.default_rng(0).normal(size=20)
    feeds = levels(*steady, 10, 1e5, 1e20, 3e38)
    commands = [
        "watch scale",
        "run -t 24",
        "history scale -w 5",
        "runs",
        "runs 3",
        "pt scale_out",
        f"save {tmp_path}/r",
    ]
    _, (_, _, history, runs, _, printed, saved) = debug(rooted().session, commands, on_each(feeds))
    assert (history["data"]["left_band"], history["data"]["first_nonfinite"]) == ([21], 24)
    points = history["data"]["points"]
    assert_allclose([point["value"] for point in points[:20]], 4 * steady, rtol=1e-6)
    assert math.isclose(points[9]["average"], 4 * steady[5:10].mean(), rel_tol=1e-6)
    assert [run["run"] for run in runs["data"] if run["trouble"]] == [24]
    assert f"{4 * steady[2]:.3f}"[:-1] in printed["text"]
    assert saved["data"]["runs"] == 24
    assert commands_on(tmp_path / "r", "history scale -w 5")[0]["data"] == history["data"]


def test_tolerant_watch_waits_for_the_graph_that_has_its_node(tmp_path):
    watcher, first, second = Watcher(options("root", urls=[str(tmp_path)], tolerate=True)), dense(), rooted()
    attachment = Attachment(FlightRecorder(str(tmp_path.with_suffix(".all")), Policy(), is_fault, watcher))
    with pytest.warns(RuntimeWarning, match="no such node"):
        first.run(decorate(first.session, attachment))
    second.run(decorate(second.session, attachment))
    assert_array_equal(open_recording(str(tmp_path)).first_shown.named("root_out")[0].value(), [2] * 4)


def test_history_of_a_steady_climb_gives_its_ends():
    _, (*_, history) = debug(
        rooted().session, ["watch scale", "run -t 12", "history scale"], on_each(levels(*range(8, 20)))
    )
    assert "from 32 at run #1 to 76 at run #12" in history["text"]
