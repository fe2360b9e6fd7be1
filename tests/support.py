"""Ways to drive the debugger from a test."""

import io
import json
import subprocess
import sys

from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.trace.control import Level, Plan


def debug(target, commands, call, runtime=None, **options):
    """Wrap the target and make `call(wrapped)`. Returns its result, and the JSON record of each command."""
    stream = io.StringIO()
    session = Session(Options(commands=commands, json=True, stream=stream, **options))
    try:
        result = call(decorate(target, session.attach(), runtime))
    finally:
        session.close()
    records = [json.loads(line) for line in stream.getvalue().splitlines()]
    return result, records[: len(commands)]


def run_tfdbg(*argv, stdin="", **popen_options):
    command = [sys.executable, "-m", "tfdbg_cli", *map(str, argv)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=280, **popen_options)


def check(*argv):
    """The finding of `tfdbg check --json`."""
    done = run_tfdbg("check", "--json", *argv)
    assert done.stdout, done.stderr
    finding = json.loads(done.stdout)
    assert done.returncode == {"healthy": 0, "unchecked": 2}.get(finding["verdict"], 1), done.stderr
    return finding


class Collector:
    """An observer that keeps every run."""

    def __init__(self, plan=None):
        self.plan = plan or Plan(Level.VALUES)
        self.runs = []

    def run_starting(self, run):
        self.runs.append(run)
        run.number = len(self.runs)
        return self.plan

    def node_finished(self, run, execution):
        pass

    def run_finished(self, run):
        pass
