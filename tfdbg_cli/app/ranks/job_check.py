"""Makes one verdict of those that `tfdbg check` reaches on each rank."""

from collections.abc import Sequence
from typing import Any, TextIO

from tfdbg_cli.analysis.findings import CauseCode, Finding, Verdict
from tfdbg_cli.analysis.ranks.hangs import find_hang, ranks_named, unreported
from tfdbg_cli.app.ranks.answers import Answer, Answers
from tfdbg_cli.app.ranks.job import Job
from tfdbg_cli.app.sharing import Sharing
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.ranks.screens import hang_report
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.plain import print_lines, screen_of


class JobCheck:
    def __init__(self, job: Job, as_json: bool, stream: TextIO, sharing: Sharing) -> None:
        self._job, self._as_json, self._stream, self._sharing = job, as_json, stream, sharing
        self._answers = Answers(job, self._speak)

    def give(self, finding: Finding, lines: Sequence[RichLine], page: str | None, runs: int, status: int) -> int:
        """Hand in this process's finding as data, as lines and as a report. Returns the status to exit with."""
        job = self._job
        was_sent = bool(finding.origins) and finding.origins[0].cause.code is CauseCode.OTHER_RANK
        # A launcher raises because a rank has, and so does a rank that loses its peer in a collective.
        is_effect = finding.verdict is Verdict.ERROR and (job.is_launcher or job.monitor.state().collective is not None)
        content = {
            "finding": finding.to_json(),
            "lines": [line.text for line in lines],
            "page": page,
            "runs": runs,
            "status": status,
            "is_fault": finding.is_fault,
        }
        has_cause = finding.is_fault and not (was_sent or is_effect)
        own_status = 1 if finding.is_fault else status
        return self._answers.give(content, own_status, ends_job=finding.is_fault, has_cause=has_cause)

    def _speak(self, answers: Sequence[Answer], states: Sequence[RankState]) -> int:
        chosen = _most_telling(answers)
        finding, is_fault = chosen.content["finding"], chosen.content["is_fault"]
        is_explained = chosen.has_cause or finding["verdict"] == Verdict.NONFINITE
        if not is_explained and (hang := find_hang(states)):
            self._print(dict(hang.to_json()), hang_report(hang, screen_of(self._stream)))
            return 1
        notes: list[str] = []
        if not is_fault:
            finding, notes = _covering_all(finding, answers, states)
        heading = []
        if chosen.rank is not None:
            ranks = counted(len({answer.rank for answer in answers} - {None}), "rank")
            text = f"On rank {chosen.rank}:" if is_fault else f"Checked {ranks}. On rank {chosen.rank}:"
            if finding["verdict"] != chosen.content["finding"]["verdict"]:
                text = f"Unchecked. {notes.pop(0)} On rank {chosen.rank}:"
            heading = [RichLine(Span(text, Style.BOLD))]
        closing = [line for note in notes for line in wrapped(note, screen_of(self._stream), style=Style.WARNING)]
        # One rank's report explains its fault, but cannot say that the whole job is healthy.
        page = chosen.content["page"] if finding == chosen.content["finding"] else None
        self._print(finding, [*heading, *map(RichLine, chosen.content["lines"]), *closing], page)
        if is_fault or finding["verdict"] == Verdict.UNCHECKED:
            return 1 if is_fault else 2
        return next(filter(None, (answer.content["status"] for answer in reversed(answers))), 0)

    def _print(self, finding: dict[str, Any], lines: list[RichLine], page: str | None = None) -> None:
        print_lines([RichLine(dumps(finding))] if self._as_json else lines, self._stream)
        self._sharing.share_page(finding, page or self._sharing.page_of(finding["verdict"], lines))


def _most_telling(answers: Sequence[Answer]) -> Answer:
    """The fault that caused the others. With no fault, the answer of a process that ran the model."""

    def order_of_faults(answer: Answer) -> tuple[bool, bool, float]:
        return not answer.has_cause, answer.rank is None, answer.time

    if faults := [answer for answer in answers if answer.content["is_fault"]]:
        first = min(faults, key=order_of_faults)
        # Ranks find a NaN at about the same time, so of those with its cause the earliest step decides.
        alike = [answer for answer in faults if answer.has_cause and _step_of(answer) < _step_of(first)]
        return min(alike, key=_step_of) if alike and first.content["finding"]["origin"] else first
    active = [answer for answer in answers if answer.content["runs"]] or answers
    return min(active, key=lambda answer: (answer.content["finding"]["verdict"] == Verdict.HEALTHY, answer.rank or 0))


def _step_of(answer: Answer) -> float:
    return float((answer.content["finding"]["origin"] or {}).get("step") or "inf")


def _covering_all(
    finding: dict[str, Any], answers: Sequence[Answer], states: Sequence[RankState]
) -> tuple[dict[str, Any], list[str]]:
    """A finding of no fault, with all that any rank left unseen. Also the notes that this adds."""
    unseen, notes, verdict = list(finding["unseen"]), [], finding["verdict"]
    if lost := {state.rank for state in states} - {answer.rank for answer in answers}:
        unseen.append(ranks_named(lost))
        notes.append(f"No answer came from {ranks_named(lost)}, which may have been killed.")
        verdict = Verdict.UNCHECKED.value
    if absent := unreported(states):
        unseen.append(ranks_named(absent))
        notes.append(f"Not seen: {ranks_named(absent)}, out of reach or not under tfdbg.")
    for answer in answers:
        theirs = [part for part in answer.content["finding"]["unseen"] if part not in (*unseen, "any run")]
        if theirs:
            unseen += theirs
            where = "in the launcher" if answer.rank is None else f"on rank {answer.rank}"
            notes.append(f"Not seen {where}: {', '.join(theirs)}.")
    return {**finding, "verdict": verdict, "unseen": unseen, "notes": [*finding["notes"], *notes]}, notes
