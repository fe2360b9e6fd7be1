"""Making and reading recordings from a test, in this process."""

import io
import json

import numpy as np

from tests.onnx_models import build, floats, node
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy
from tfdbg_cli.runtimes.adapter import Attachment


def is_fault(run):
    return find_fault(run).is_fault


def recorder_for(folder, **policy):
    return FlightRecorder(str(folder), Policy(**policy), is_fault, Watcher())


def record(folder, model, feeds=None, **policy):
    """Run an ONNX model on each feed under `tfdbg record`'s observer, and return what the program got."""
    recorder = recorder_for(folder, **policy)
    session = decorate(model.session, Attachment(recorder))
    results = [session.run(None, feed) for feed in feeds or [model.feed]]
    recorder.close()
    return results


def commands_on(folder, *commands):
    """The JSON record of each command, as `tfdbg DIR --json -x ...` prints them."""
    recording, stream = open_recording(str(folder)), io.StringIO()
    debugger = Debugger.of_runs(recording.runs, recording.first_shown)
    session = Session(Options(commands=list(commands), json=True, stream=stream), debugger)
    try:
        session.interact()
    finally:
        session.close()
    return [json.loads(line) for line in stream.getvalue().splitlines()][: len(commands)]


def finding_in(folder):
    return find_fault(open_recording(str(folder)).first_shown).to_json()


def rooted(size=4):
    """-sqrt(x * gain), through the nodes scale, root and flip: NaN wherever x is negative."""
    nodes = [
        node("Mul", "scale", ["x", "gain"]),
        node("Sqrt", "root", ["scale_out"]),
        node("Neg", "flip", ["root_out"]),
    ]
    return build(nodes, {"x": np.ones(size, np.float32)}, {"gain": floats(np.full(size, 4))})


def levels(*values, size=4):
    """A feed of `rooted` for each value."""
    return [{"x": np.full(size, value, np.float32)} for value in values]


def bytes_in(folder, pattern="*"):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob(pattern)) if path.is_file())
