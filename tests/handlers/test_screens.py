"""The stepper, the profile and run_info, as they look on a small screen."""

import numpy as np

from tests.handlers.viewer import BATCH, FULL_SCREEN, Viewer, add, new_run, text_of
from tests.onnx_models import build, dense, floats, node
from tests.support import debug
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.source import Frame, ResolvedStack


def shown(run, line):
    output = Shell(Debugger.of_runs([run], run), all_commands()).execute(line, FULL_SCREEN)
    assert output.ok, text_of(output)
    return text_of(output)


def profiled(nodes):
    run = new_run()
    for entry in nodes:
        add(run, f"{entry.name}_out", np.ones(2), node=entry)
    timings = [Timing(entry.name, entry.op, (entry.name,), at, 10 + at) for at, entry in enumerate(nodes)]
    run.profile = Profile(1000, timings, "Given")
    return run


def test_the_code_view_leaves_out_library_frames_that_only_pass_the_call_on():
    launcher, call = Frame("<frozen runpy>", 88, "_run_code"), Frame("/x/site-packages/module.py", 7, "_call_impl")
    main, kernel = Frame("/project/train.py", 30, "<module>"), Frame("/x/site-packages/linear.py", 5, "linear")
    stacks = [(launcher, main, call, Frame("/project/model.py", line, "forward"), call, kernel) for line in (11, 12)]
    run = profiled([Node(f"n{at}", "Op", stack=ResolvedStack(stack)) for at, stack in enumerate(stacks)])
    names = [row.split()[1] for row in shown(run, "profile code").split("\n") if "▾" in row]
    assert names == ["(total)", "train.py:30", "model.py:12", "model.py:11"]
    assert "linear.py:5" in shown(run, "profile code")


def test_the_slowest_nodes_can_be_told_apart_at_80_columns():
    run = profiled([Node(f"/encoder/layer.{at}/attention/output/dense/MatMul", "MatMul") for at in (3, 4)])
    slowest = next(row for row in shown(run, "profile").split("\n") if row.startswith("Slowest"))
    assert len(slowest) <= 80
    assert slowest.index(".4") < slowest.index(".3")


def test_a_recording_offers_no_way_to_go_on_and_shows_a_bad_feed():
    text = shown(new_run({"x": floats([1, 3, np.nan])}), "run_info")
    assert "1 … 3  1 NaN" in text
    assert "What to type next" not in text


def test_a_long_list_of_nodes_points_at_the_current_one():
    nodes = [node("Neg", f"n{at}", [f"n{at - 1}_out" if at else "x"]) for at in range(300)]
    model = build(nodes, {"x": floats([1])})
    _, records = debug(model.session, ["step 62", "lsn", "lsn -l 1"], model.run)
    for record in records:
        assert [row.split()[:3] for row in record["text"].split("\n") if "-->" in row] == [["-->", "62", "n61"]]


def test_readers_are_right_after_stepping_on_and_back():
    model = dense()
    commands = ["step", "lo hidden", "step", "lo -r hidden", "reverse_step", "lo -r hidden"]
    _, records = debug(model.session, commands, model.run)
    before, after, back = records[1::2]
    assert [entry["node"] for entry in before["data"]] == ["relu"]
    assert [entry["node"] for entry in after["data"]][:3] == ["relu", "project", "add_bias"]
    assert back["data"] == after["data"]
    assert (after["text"].count("f32["), back["text"].count("f32[")) == (2, 1)


def test_a_line_of_a_long_file_is_shown_with_its_neighbours_only_where_nothing_scrolls(tmp_path):
    path = tmp_path / "long.py"
    path.write_text("".join(f"x{line} = 0\n" for line in range(1, 501)))
    run = new_run()
    add(run, "y", np.ones(1), node=Node("make", "Op", stack=ResolvedStack((Frame(str(path), 250),))))
    text = Viewer(run, BATCH).text("ps long.py:250")
    assert "x250 " in text and "x240 " in text and "x100 " not in text and "x400 " not in text
    assert "x400 " in Viewer(run, BATCH).text("ps long.py -b 1")
    assert "x400 " in Viewer(run).text("ps long.py:250")
