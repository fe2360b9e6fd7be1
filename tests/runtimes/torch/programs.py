"""Runs programs under tfdbg in this process, since importing torch again takes seconds."""

import io
import json
import textwrap

from tests.support import Collector
from tfdbg_cli.app.checker import Checker
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.runtimes.adapter import Attachment

HEAD = "import numpy as np, torch, tfdbg_cli; from torch import nn; F = nn.functional; torch.manual_seed(0)\n"


def write(folder, source):
    path = folder / "program.py"
    path.write_text(HEAD + textwrap.dedent(source))
    return path


def marked_line(path):
    return next(number for number, line in enumerate(path.read_text().splitlines(), 1) if "# origin" in line)


def check(path, light=False):
    """The run and the finding of `tfdbg check`."""
    checker = Checker()
    ending = run_script(str(path), [], Attachment(checker, light=light))
    return checker.conclusion(ending.exception)


def runs_of(path, plan=None, light=False):
    collector = Collector(plan)
    assert run_script(str(path), [], Attachment(collector, light=light)).exception is None
    return collector.runs


def debug_script(path, commands):
    """The JSON record of each command."""
    stream = io.StringIO()
    session = Session(Options(commands=commands, json=True, stream=stream))
    try:
        assert run_script(str(path), [], session.attach()).exception is None
    finally:
        session.close()
    return [json.loads(line) for line in stream.getvalue().splitlines()][: len(commands)]


def watched(target, plan=None):
    """The wrapped target, and the list to which its runs are added."""
    collector = Collector(plan)
    return decorate(target, Attachment(collector), "torch"), collector.runs
