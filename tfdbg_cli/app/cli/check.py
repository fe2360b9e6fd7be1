"""`tfdbg check TARGET`: `why` with no prompt, for CI."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.analysis.ranks.hangs import HangFinding, find_hang
from tfdbg_cli.app.attach.unattended import attachable
from tfdbg_cli.app.checker import Checker, FaultFound, LoopTooLong
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.launcher.script import ProgramExit
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.ranks.job_check import JobCheck
from tfdbg_cli.app.targets import TargetKind, call_model, open_model_target, run_target, target_kind, unattended
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.explain.why import finding_lines, not_seen
from tfdbg_cli.handlers.ranks.screens import hang_report
from tfdbg_cli.handlers.render.layout import dim, wrapped
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.run import Run
from tfdbg_cli.ui.plain import print_lines, screen_of

_MAX_LINES = 20


def run(arguments: Namespace) -> int:
    kind = target_kind(arguments)
    if arguments.true_float16 and kind is not TargetKind.MODEL:
        raise BadArguments("--true-float16 is for a model file. Give the model, and its inputs after --feed.")
    with own_stdout(arguments.json) as stream:
        if kind is TargetKind.RECORDING:
            return _check_recording(arguments, stream)
        # A model runs once, so every node can be watched. That also finds harmless NaNs and values close to overflow.
        try:
            return _check(arguments, Level.VALUES if kind is TargetKind.MODEL else Level.CHECK, stream)
        except LoopTooLong:
            return _check(arguments, Level.CHECK, stream)


def _check_recording(arguments: Namespace, stream: TextIO) -> int:
    from tfdbg_cli.recording.opening import open_recording

    recording = open_recording(arguments.target)
    shown = recording.first_shown
    finding = Detectors(arguments.ignore).judge(shown)
    # A rank that gave up waiting has raised, but is not the cause.
    if finding.verdict is not Verdict.NONFINITE and (hang := find_hang(recording.rank_states())):
        _report(hang, None, "", arguments.json, stream)
        return 1
    crashed_at_known_fault = finding.ignored and shown.error
    if recording.crash and not (finding.is_fault or crashed_at_known_fault):
        crash = Finding(Verdict.ERROR, notes=[f"The job crashed outside any op: {recording.crash}"])
        _report(crash.with_unseen(shown.unseen), None, "", arguments.json, stream)
        return 1
    runs = counted(shown.number, "run") if recording.is_light else f"run #{shown.number}"
    _report(finding, shown, f"the results of {runs}", arguments.json, stream)
    return _status(finding)


def _check(arguments: Namespace, level: Level, stream: TextIO) -> int:
    # A float16 overflow often ends as a wrong finite number, which only a strict check finds.
    checker, outcome = Checker(arguments.strict or arguments.true_float16, arguments.ignore, level), ProgramExit()
    job = current_job()
    job_check = JobCheck(job, arguments.json, stream) if job else None

    def conclude(status: int, uncaught: BaseException | None = None) -> int:
        shown, finding = checker.conclusion(uncaught)
        if status and not (uncaught or finding.is_fault):
            finding = replace(finding, notes=[f"The program exited with status {status}.", *finding.notes])
        subject = f"the results of {counted(checker.runs, 'run')}"
        own_status = 0 if uncaught else status  # an uncaught exception that is no fault was ignored
        if job and job_check and not job.is_alone:
            job.program_ended(status, uncaught)
            lines = summary(finding, shown, subject, screen_of(stream))
            status = job_check.give(finding, lines, checker.runs, own_status)
        else:
            _report(finding, shown, subject, arguments.json, stream)
            status = _status(finding) or own_status
        if finding.is_fault:
            ending.abandon_program()
        return status

    with suppress(FaultFound), checker.coverage.collecting(), ending.if_cut_off(conclude):
        if arguments.true_float16:
            opened = open_model_target(arguments)
            outcome = call_model(replace(opened, model=opened.model.in_true_float16()), checker)
        else:
            with attachable(arguments, checker, "check") as observer:
                outcome = run_target(arguments, unattended(arguments, observer))
    if isinstance(outcome.exception, KeyboardInterrupt):
        return outcome.status
    return conclude(outcome.status, outcome.exception)


def _status(finding: Finding) -> int:
    return 2 if finding.verdict is Verdict.UNCHECKED else int(finding.is_fault)


def _report(finding: Finding, run: Run | None, subject: str, json: bool, stream: TextIO) -> None:
    lines = [RichLine(dumps(finding.to_json()))] if json else summary(finding, run, subject, screen_of(stream))
    print_lines(lines, stream)


def summary(finding: Finding, run: Run | None, subject: str, screen: Screen) -> list[RichLine]:
    """The finding as `why` shows it, cut to a length that suits a log."""
    if isinstance(finding, HangFinding):
        lines = hang_report(finding, screen)
    elif run is None:
        first, *others = finding.notes if finding.is_fault else ["Unchecked.", *finding.notes]
        lines = [line for note in (first + not_seen(finding), *others) for line in wrapped(note, screen)]
    else:
        lines = finding_lines(finding, run, screen, subject)
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 1 :] = [RichLine(dim("… --json, or why at the prompt, gives the rest."))]
    return lines
