"""`tfdbg check TARGET`: `why` with no prompt, for CI."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TextIO, TypeVar

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.analysis.ranks.hangs import HangFinding, find_hang
from tfdbg_cli.app.attach.unattended import attachable
from tfdbg_cli.app.checker import Checker, FaultFound, LoopTooLong
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.cli.progress import progress_on_stderr
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.launcher.script import ProgramExit
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.ranks.job_check import JobCheck
from tfdbg_cli.app.sharing import Sharing
from tfdbg_cli.app.targets import (
    ModelWithFeeds,
    TargetKind,
    call_model,
    open_model_target,
    run_target,
    target_kind,
    unattended,
)
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.explain.input_set import input_set_lines
from tfdbg_cli.handlers.explain.why import Explained, finding_lines, not_seen
from tfdbg_cli.handlers.ranks.screens import hang_report
from tfdbg_cli.handlers.render.layout import dim, wrapped
from tfdbg_cli.runtimes.feed_sets import NamedFeed
from tfdbg_cli.runtimes.models import OpenedModel
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.checkpoints import is_checkpoint
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.trace.run import Run
from tfdbg_cli.ui.plain import print_lines, screen_of

Result = TypeVar("Result")

_MAX_LINES = 20


@dataclass(frozen=True)
class _Reporter:
    """Prints the answer, and then shares it."""

    as_json: bool
    stream: TextIO
    sharing: Sharing

    def report(self, explained: Explained, health: HealthLog | None = None) -> None:
        answer = explained.finding.to_json()
        print_lines([RichLine(dumps(answer))] if self.as_json else self.lines(explained), self.stream)
        self.sharing.share(answer, explained, health)

    def lines(self, explained: Explained) -> list[RichLine]:
        return summary(*explained, screen_of(self.stream))


def run(arguments: Namespace) -> int:
    kind = target_kind(arguments)
    if arguments.true_float16 and kind is not TargetKind.MODEL:
        raise BadArguments("--true-float16 is for a model file. Give the model, and its inputs after --feed.")
    with own_stdout(arguments.json) as stream:
        reporter = _Reporter(arguments.json, stream, Sharing("check", arguments, stream))
        if kind is TargetKind.RECORDING:
            return _check_recording(arguments, reporter)
        if kind is TargetKind.SCRIPT:
            return _check(arguments, None, Level.CHECK, reporter)
        opened = open_model_target(arguments)
        if arguments.true_float16:
            opened = replace(opened, model=opened.model.in_true_float16())
        if isinstance(opened, ModelWithFeeds):
            return _check_set(arguments, opened, reporter)
        return _watching_every_node(lambda level: _check(arguments, opened, level, reporter))


def _watching_every_node(check: Callable[[Level], Result]) -> Result:
    """For a model. Watching its nodes also finds harmless NaNs and values close to overflow."""
    try:
        return check(Level.VALUES)
    except LoopTooLong:
        return check(Level.CHECK)


def _checker(arguments: Namespace, level: Level, keeps_health: bool = False) -> Checker:
    # A float16 overflow often ends as a wrong finite number, which only a strict check finds.
    return Checker(arguments.strict or arguments.true_float16, arguments.ignore, level, keeps_health)


def _check_set(arguments: Namespace, opened: ModelWithFeeds, reporter: _Reporter) -> int:
    from tfdbg_cli.app.input_sets import Checked, check_each

    def check(feed: NamedFeed, level: Level) -> Checked:
        checker, outcome = _checker(arguments, level), ProgramExit()
        with suppress(FaultFound), checker.coverage.collecting():
            outcome = call_model(OpenedModel(opened.model, feed.values, feed.notices), checker)
        return checker.conclusion(outcome.exception)

    feeds = opened.feeds
    shown, finding = check_each(
        feeds.named(), len(feeds), lambda feed: _watching_every_node(partial(check, feed)), feeds.notes
    )
    reporter.report(Explained(finding, shown, "the results"))
    return _status(finding)


def _check_recording(arguments: Namespace, reporter: _Reporter) -> int:
    from tfdbg_cli.recording.opening import open_recording

    recording = open_recording(arguments.target)
    shown = recording.first_shown
    health = recording.health() if reporter.sharing.wants_report else None
    with progress_on_stderr():
        finding = Detectors(arguments.ignore).judge(shown)
    # A rank that gave up waiting has raised, but is not the cause.
    if finding.verdict is not Verdict.NONFINITE and (hang := find_hang(recording.rank_states())):
        reporter.report(Explained(hang, None, ""), health)
        return 1
    crashed_at_known_fault = finding.ignored and shown.error
    if recording.crash and not (finding.is_fault or crashed_at_known_fault):
        crash = Finding(Verdict.ERROR, notes=[f"The job crashed outside any op: {recording.crash}"])
        reporter.report(Explained(crash.with_unseen(shown.unseen), None, ""), health)
        return 1
    runs = counted(shown.number, "run") if recording.is_light else f"run #{shown.number}"
    subject = counted(len(shown.results), "weight") if is_checkpoint(shown) else f"the results of {runs}"
    reporter.report(Explained(finding, shown, subject), health)
    return _status(finding)


def _check(arguments: Namespace, model: OpenedModel | None, level: Level, reporter: _Reporter) -> int:
    """Check one run of the model or, without one, the script."""
    sharing = reporter.sharing
    checker, outcome = _checker(arguments, level, sharing.wants_report and not model), ProgramExit()
    job = current_job()
    job_check = JobCheck(job, arguments.json, reporter.stream, sharing) if job else None

    def conclude(status: int, uncaught: BaseException | None = None) -> int:
        shown, finding = checker.conclusion(uncaught)
        if status and not (uncaught or finding.is_fault):
            finding = replace(finding, notes=[f"The program exited with status {status}.", *finding.notes])
        explained = Explained(finding, shown, f"the results of {counted(checker.runs, 'run')}")
        own_status = 0 if uncaught else status  # an uncaught exception that is no fault was ignored
        if job and job_check and not job.is_alone:
            job.program_ended(status, uncaught)
            page = sharing.page_of(finding.verdict.value, explained, checker.health)
            status = job_check.give(finding, reporter.lines(explained), page, checker.runs, own_status)
        else:
            reporter.report(explained, checker.health)
            status = _status(finding) or own_status
        if finding.is_fault:
            ending.abandon_program()
        return status

    with suppress(FaultFound), checker.coverage.collecting(), ending.if_cut_off(conclude):
        if model:
            outcome = call_model(model, checker)
        else:
            with attachable(arguments, checker, "check") as observer:
                outcome = run_target(arguments, unattended(arguments, observer))
    if isinstance(outcome.exception, KeyboardInterrupt):
        return outcome.status
    return conclude(outcome.status, outcome.exception)


def _status(finding: Finding) -> int:
    return 2 if finding.verdict is Verdict.UNCHECKED else int(finding.is_fault)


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
    return [*input_set_lines(finding.inputs, screen), *lines] if finding.inputs else lines
