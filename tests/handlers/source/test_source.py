import io

import numpy as np
import pytest

from tests.handlers.viewer import BATCH, Viewer, add, new_run
from tfdbg_cli.shell.text import Style
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Capability, Runtime
from tfdbg_cli.trace.source import Frame, ResolvedStack

CODE = ["def forward(x):", "\th = x * 2  # doublé", "\treturn h.log()", "", "forward(data)"]
LIBRARY = Frame("/elsewhere/site-packages/library/model.py", 9, "call")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "my model.py"
    path.write_text("\r\n".join(CODE), encoding="utf-8-sig")
    return path


def run_from(path, carries_code=False):
    run = new_run()
    for name, line, value in (("mul", 2, 1.0), ("log", 3, np.nan)):
        frames = [Frame(str(path), at, "forward", code=CODE[at - 1] if carries_code else None) for at in (5, line)]
        node = Node(f"net/{name}", name, stack=ResolvedStack((frames[0], LIBRARY, frames[1])))
        node.scope_entries = lambda entered=frames[0]: [("net", entered)]
        add(run, f"{name}_out", np.array([value]), node=node)
    return run


def test_each_line_has_its_tensors_and_health_beside_it(path):
    viewer = Viewer(run_from(path))
    rows = viewer.text("ps my model.py").split("\n")[-5:]
    assert "h = x * 2  # doublé" in rows[1] and "mul_out" in rows[1] and "✗" not in rows[1]
    assert rows[2].startswith("✗ 3") and rows[2].endswith("log_out NaN")
    assert rows[4].endswith("log_out NaN  mul_out")
    assert viewer.styled("ps", Style.KEYWORD) == ["def", "return"]
    assert viewer.data(viewer.links("ps")["log_out"])["values"] == ["nan"]
    assert "f64[1]" in viewer.text(viewer.links("ps -m 1")["+1"])


def test_line_begin(path):
    viewer = Viewer(run_from(path), BATCH)
    assert "def forward" not in viewer.text("ps -b 3") and "h.log()" in viewer.text("ps -b 3")
    assert "no line 99" in viewer.error("ps -b 99")
    assert "Did you mean my model.py" in viewer.error("ps mymodel.py")


def test_source_comes_from_the_recording_or_the_model_when_the_file_is_gone_or_changed(path):
    recorded, exported = run_from(path), run_from(path, carries_code=True)
    recorded.sources[str(path)] = CODE
    path.write_text("something = 'else'\n" * 9)
    assert "def forward" in Viewer(recorded).text("ps")
    assert "has changed" in Viewer(exported).text("ps") and "h.log()" in Viewer(exported).text("ps")
    assert "cannot be read" in Viewer(run_from("/gone/model.py")).text("ps")


def test_a_fused_kernel_shares_its_time_among_its_lines(path):
    run = run_from(path)
    assert "run -p" in Viewer(run).error("ps --time_unit ms")
    timings = [Timing("fused", "Fused", ("net/mul", "net/log"), 0, 3000), Timing("log", "log", ("net/log",), 0, 500)]
    run.profile = Profile(4000, timings, "by hand")
    assert {row["line"]: row["time_us"] for row in Viewer(run).data("ps")["lines"]} == {2: 1500, 3: 2000, 5: 3500}
    assert "1.5 ms" in Viewer(run).text("ps --cost_type op_time --time_unit ms")


def test_list_source_puts_the_users_files_first(path):
    viewer = Viewer(run_from(path))
    assert [(row["file"], row["nodes"], row["nonfinite"]) for row in viewer.data("ls")] == [
        (str(path), 2, 1),
        (LIBRARY.file, 2, 1),
    ]
    assert [row["nodes"] for row in viewer.data("ls -p my -n net/mul")] == [1]
    assert all(viewer.text(command) for command in viewer.links("ls").values())


def test_backtrace_points_at_the_users_line_and_says_where_scopes_were_entered(path):
    viewer = Viewer(run_from(path))
    text = viewer.text("bt net/log")
    assert "→ my model.py:3 in forward\n      return h.log()" in text
    assert "net  entered at my model.py:5" in text
    assert "return h.log()" in viewer.text("ni net/log -t")


def test_pdb_opens_in_the_frame_that_is_waiting(monkeypatch, capsys):
    run = new_run()
    viewer = Viewer(run)
    assert "running program" in viewer.error("pdb")
    run.runtime, viewer.shell.debugger.live_run = Runtime("numpy", Capability.LIVE), run
    monkeypatch.setattr("sys.stdin", io.StringIO("p local * 2\ncontinue\n"))
    local = 21
    assert viewer.shell.execute("pdb", BATCH).ok
    assert f"(Pdb) {local * 2}" in capsys.readouterr().out
