import io
import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tests.shell.toy import stop_twice
from tests.terminal import ROOT
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.ui.choose import open_frontend

pytestmark = pytest.mark.usefixtures("shell")


def answers(commands):
    stream = io.StringIO()
    frontend = open_frontend("auto", commands, json=True, stream=stream)
    stop_twice(frontend)
    return [json.loads(line) for line in stream.getvalue().splitlines()], frontend.failed


def test_transcript_shows_each_stop_and_command(capsys):
    frontend = open_frontend("auto", ["show a", "run", "show b"])
    stop_twice(frontend)
    assert capsys.readouterr().out.splitlines() == [
        *("stop 1", "welcome to the names", "tfdbg> show a", "showing <a>", "tfdbg> run"),
        *("stop 2", "welcome to the names", "tfdbg> show b", "showing <b>"),
    ]
    assert not frontend.failed


def test_standard_input_is_read_as_people_save_it(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffshow a\r\n\r\n  # a comment\r\nshow b", newline=""))
    objects, failed = answers(None)
    assert ([record["command"] for record in objects], failed) == (["show a", "show b"], False)


def test_resuming_command_is_answered_by_the_next_stop_or_at_the_end():
    objects, _ = answers(["run", "count 2", "r"])
    assert [(record["command"], record["data"]) for record in objects] == [
        ("run", {"stopped": True}),
        ("count 2", {"lines": 2}),
        ("r", None),
    ]
    assert objects[1] == {
        "command": "count 2",
        "ok": True,
        "text": "row 0 at width 120\nrow 1 at width 120",
        "data": {"lines": 2},
    }


@pytest.mark.parametrize("line", ["fail politely", "fail badly", "fail late", "nonsense"])
def test_failure_is_recorded_and_the_rest_still_runs(line):
    objects, failed = answers([line, "show a"])
    assert ([record["ok"] for record in objects], failed) == ([False, True], True)


def test_exit_is_answered(capsys):
    with pytest.raises(SystemExit):
        stop_twice(open_frontend("auto", ["exit", "show a"], json=True))
    assert json.loads(capsys.readouterr().out)["command"] == "exit"


def test_numpy_values_and_non_finite_numbers_are_valid_json():
    values = [np.float16("inf"), np.float64("nan"), ml_dtypes.bfloat16(-np.inf), np.int64(3), np.True_]
    text = dumps({(1, 2): values, "array": np.array([[0.5, np.nan]]), "other": [b"\xff", 1j, np.longdouble(2)]})
    assert json.loads(text, parse_constant=pytest.fail) == {
        "[1, 2]": ["inf", "nan", "-inf", 3, True],
        "array": [[0.5, "nan"]],
        "other": ["\\xff", "1j", "2.0"],
    }


def test_reader_that_leaves_early_does_not_end_the_program():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "tests.shell.toy", "auto", "-x", "count"]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_stream_that_cannot_encode_a_name_gets_a_placeholder():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    stop_twice(open_frontend("batch", ["show 層"], stream=stream))
    assert b"showing <??>" in stream.buffer.getvalue()


def test_stream_that_fails_detaches_and_says_why(capsys):
    stream = io.StringIO()
    stream.close()
    frontend = open_frontend("batch", ["show a"], stream=stream)
    stop_twice(frontend)
    assert frontend.failed
    assert capsys.readouterr().err.count("tfdbg is detaching") == 1


def test_line_mode_without_a_terminal_cuts_long_output(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("count\n"))
    stop_twice(open_frontend("readline"))
    assert "row 999 at width 120\nLines 1-1,000 of 100,000,000." in capsys.readouterr().out
