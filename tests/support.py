"""Ways to drive the debugger from a test."""

import io
import itertools
import json
import subprocess
import sys

from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.trace.control import Level, Plan, next_number
from tfdbg_cli.trace.health import earlier_entries
from tfdbg_cli.trace.run import Run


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


def one_for_each_step(runs):
    """With a run of its own for each training step that was reported together with a later one."""
    for run in runs:
        for step, number, health, _ in earlier_entries(run):
            yield Run(run.runtime, label=run.label, number=number, kind=run.kind, step=step, light=True, health=health)
        yield run


class Collector:
    """An observer that keeps every run."""

    def __init__(self, plan=None):
        self.plan = plan or Plan(Level.VALUES)
        self.runs, self._numbers = [], itertools.count(1)

    def run_starting(self, run):
        self.runs.append(run)
        run.number = next_number(self._numbers, run)
        return self.plan

    def node_finished(self, run, execution):
        pass

    def run_finished(self, run):
        pass
