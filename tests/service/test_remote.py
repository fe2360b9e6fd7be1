"""A real front end in another process, joined to the debugger by nothing but JSON."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from tests import onnx_models
from tests.service.wire import RemoteFrontend
from tests.terminal import ROOT
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate

FEED = {"x": np.float32([[1, -2, 3]])}
COMMANDS = ["break log", "continue", "pt x", "nonsense", "/zzz", "reverse_step", "delete 1", "run", "why", "lt", "help"]


def run_model(session):
    model = onnx_models.build([onnx_models.node("Log", "log", ["x"])], FEED)
    return decorate(model.session, session.attach()).run(None, FEED)


@contextmanager
def remote_session(output, *arguments):
    """A session whose front end is a child process, which prints to the file `output`."""
    (events_in, events_out), (requests_in, requests_out) = os.pipe(), os.pipe()
    command = [sys.executable, "-m", "tests.service.wire", str(events_in), str(requests_out), *arguments]
    with output.open("w") as file:
        child = subprocess.Popen(command, pass_fds=[events_in, requests_out], stdout=file, cwd=ROOT)
    os.close(events_in)
    os.close(requests_out)
    session = Session(Options())
    session.frontend = RemoteFrontend(requests_in, events_out)
    try:
        yield session, child
    finally:
        session.close()
        child.wait(60)


@pytest.mark.parametrize("as_json", [False, True], ids=["transcript", "json"])
def test_front_end_in_another_process_prints_what_a_local_one_does(tmp_path, as_json):
    stream = io.StringIO()
    local = Session(Options(ui="batch", commands=COMMANDS, json=as_json, stream=stream))
    run_model(local)
    local.close()
    with remote_session(tmp_path / "out", "batch", *["--json"] * as_json, *COMMANDS) as (session, child):
        (result,) = run_model(session)
    printed = (tmp_path / "out").read_text()
    assert printed == stream.getvalue()
    assert "NaN was born at log" in printed
    assert child.returncode == 2  # "nonsense" failed
    np.testing.assert_allclose(result, [[0, np.nan, np.log(3)]], rtol=1e-6)


def test_exit_ends_the_program_and_not_the_front_end(tmp_path):
    with remote_session(tmp_path / "out", "batch", "--json", "exit") as (session, child), pytest.raises(SystemExit):
        run_model(session)
    assert (json.loads((tmp_path / "out").read_text())["command"], child.returncode) == ("exit", 0)
