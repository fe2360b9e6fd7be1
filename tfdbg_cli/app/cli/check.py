"""`tfdbg check TARGET`: `why` with no prompt, for CI."""

from argparse import Namespace
from contextlib import suppress
from typing import TextIO

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.findings import Finding
from tfdbg_cli.app.checker import Checker, FaultFound, LoopTooLong
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.launcher.script import ProgramExit
from tfdbg_cli.app.targets import TargetKind, run_target, target_kind, unattended
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.explain.why import finding_lines
from tfdbg_cli.handlers.render.layout import dim, wrapped
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.run import Run
from tfdbg_cli.ui.plain import print_lines, screen_of

_MAX_LINES = 20
_NO_RUN = "Nothing was checked: the program made no run on a runtime that tfdbg knows. Child processes are not watched."


def run(arguments: Namespace) -> int:
    kind = target_kind(arguments)
    with own_stdout(arguments.json) as stream:
        if kind is TargetKind.RECORDING:
            from tfdbg_cli.recording.opening import open_recording

            shown = open_recording(arguments.target).first_shown
            finding = Detectors(arguments.ignore).judge(shown)
            _report(finding, shown, f"the results of run #{shown.number}", arguments.json, stream)
            return int(finding.is_fault)
        # A model runs once, so every node can be watched. That also finds harmless NaNs and values close to overflow.
        try:
            checker, outcome = _check(arguments, Level.VALUES if kind is TargetKind.MODEL else Level.CHECK)
        except LoopTooLong:
            checker, outcome = _check(arguments, Level.CHECK)
        if isinstance(outcome.exception, KeyboardInterrupt):
            return outcome.status
        faulty_run, finding = checker.conclusion(outcome.exception)
        _report(finding, faulty_run, f"the results of {counted(checker.runs, 'run')}", arguments.json, stream)
        return 1 if finding.is_fault else 0 if finding.ignored else outcome.status


def _check(arguments: Namespace, level: Level) -> tuple[Checker, ProgramExit]:
    checker, outcome = Checker(arguments.strict, arguments.ignore, level), ProgramExit()
    with suppress(FaultFound):
        outcome = run_target(arguments, unattended(arguments, checker))
    return checker, outcome


def _report(finding: Finding, run: Run | None, subject: str, json: bool, stream: TextIO) -> None:
    lines = [RichLine(dumps(finding.to_json()))] if json else summary(finding, run, subject, screen_of(stream))
    print_lines(lines, stream)


def summary(finding: Finding, run: Run | None, subject: str, screen: Screen) -> list[RichLine]:
    """The finding as `why` shows it, cut to a length that suits a log."""
    if run is None:
        notes = finding.notes or [_NO_RUN]
        lines = [line for note in notes for line in wrapped(note, screen)]
    else:
        lines = finding_lines(finding, run, screen, subject)
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 1 :] = [RichLine(dim("… --json, or why at the prompt, gives the rest."))]
    return lines
