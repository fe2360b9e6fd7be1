"""Ways to run a TensorFlow program under the debugger, in this process."""

import inspect
import io
import json
from contextlib import suppress

from tests.support import Collector
from tfdbg_cli.app.checker import Checker, FaultFound
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tensorflow.adapter import create_decorator


def watched(target, plan=None, optimize=True):
    """The wrapped target, and the list that its runs go to."""
    collector = Collector(plan)
    return create_decorator(None).decorate(target, Attachment(collector, optimize)), collector.runs


def collect(program, plan=None, optimize=True):
    """Run a whole program as `tfdbg script.py` would. Returns its result and its runs."""
    collector = Collector(plan)
    with create_decorator(None).install(Attachment(collector, optimize)):
        return program(), collector.runs


def check(program):
    """What `tfdbg check --json` would print."""
    checker, uncaught = Checker(), None
    try:
        with suppress(FaultFound), create_decorator(None).install(Attachment(checker)):
            program()
    except Exception as error:
        uncaught = error
    run, finding = checker.conclusion(uncaught)
    assert not (run and run.disagreement), run.disagreement
    return finding.to_json()


def debug_program(program, commands, **options):
    """Returns the program's result, and the JSON record of each command."""
    stream = io.StringIO()
    session = Session(Options(commands=commands, json=True, stream=stream, **options))
    try:
        with create_decorator(None).install(session.attach()):
            result = program()
    finally:
        session.close()
    return result, succeeded([json.loads(line) for line in stream.getvalue().splitlines()][: len(commands)])


def succeeded(records):
    assert all(record["ok"] for record in records), [record["text"] for record in records if not record["ok"]]
    return records


def marked_line(function, mark="# origin"):
    lines, first = inspect.getsourcelines(function)
    return first + next(offset for offset, line in enumerate(lines) if line.rstrip().endswith(mark))


def assert_faithful(run):
    assert not (run.notices or run.disagreement), (run.notices, run.disagreement)
    assert run.executions
