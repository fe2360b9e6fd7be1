"""`tfdbg audit SCRIPT`: proves the mistakes that spoil training and never make a NaN."""

import linecache
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import NoReturn, TextIO

from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.catalog import all_rules
from tfdbg_cli.analysis.audit.ignoring import Ignored, SourceLines
from tfdbg_cli.analysis.audit.kept_runs import audit_kept_runs
from tfdbg_cli.analysis.audit.result import EXIT_STATUS, RankReport, Result, Seen
from tfdbg_cli.analysis.ranks.hangs import ranks_named, unreported
from tfdbg_cli.app.audit.auditor import Auditor
from tfdbg_cli.app.audit.limit import Limit
from tfdbg_cli.app.audit.ranks import WAIT_SECONDS, Mailbox
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.ranks.answers import Answer, Answers
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.sharing import Sharing
from tfdbg_cli.app.targets import TargetKind, optimizes, run_target, target_kind
from tfdbg_cli.core.errors import BadArguments, describe_exception
from tfdbg_cli.core.names import did_you_mean, first_few
from tfdbg_cli.core.streams import flush_standard_streams, print_to_stderr
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.handlers.explain.audit_screen import answer_lines, manual_lines
from tfdbg_cli.handlers.report.audit import Audited
from tfdbg_cli.handlers.source.source_text import file_lines
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.ui.plain import print_lines, screen_of

_MOST_RANKS_NAMED = 4
_WAIT_AFTER_CRASH = 2  # seconds; the other ranks may be waiting in a collective for this one


def run(arguments: Namespace) -> int:
    with own_stdout(arguments.json) as stream:
        if arguments.explain:
            return _explain(arguments.explain, stream)
        sharing = Sharing("audit", arguments, stream)
        if target_kind(arguments) is TargetKind.RECORDING:
            from tfdbg_cli.recording.opening import open_recording

            recording = open_recording(arguments.target)
            result, shown = audit_kept_runs(recording.runs, arguments.ignore), recording.first_shown
            health = recording.health()
            return _print(result, arguments, stream, sharing, health, partial(file_lines, shown))
        return _Command(arguments, stream, sharing).run()


class _Command:
    """One process's audit of a program. It answers once: when the program ends, or is stopped."""

    def __init__(self, arguments: Namespace, stream: TextIO, sharing: Sharing) -> None:
        self._arguments, self._stream, self._sharing = arguments, stream, sharing
        rules, broken = all_rules()
        self._ignored = Ignored(arguments.ignore, rules)
        self._audit = Audit(rules.values(), self._ignored)
        self._audit.unseen += broken
        place, job = RankInfo.of_this_process(), current_job()
        limit = Limit(self._audit, arguments.steps, place.world_size)
        self._auditor = Auditor(self._audit, limit, self._stop, keeps_health=sharing.wants_report)
        # Ranks that a launcher such as torchrun started may be on other machines. Those that a script started are not.
        self._mailbox, self._job = None, job
        if place.rank is not None and place.world_size > 1 and not (job and job.is_followed):
            self._mailbox = Mailbox(place.rank, place.world_size)
        elif job:
            self._answers = Answers(job, self._speak)
            job.before_first_child.append(lambda place: limit.ignore_time())

    def run(self) -> int:
        with self._auditor.coverage.collecting(), ending.if_cut_off(self._program_ended):
            outcome = run_target(self._arguments, self._auditor.attachment(optimizes(self._arguments)))
        if isinstance(outcome.exception, KeyboardInterrupt):
            return outcome.status
        return self._program_ended(outcome.status, outcome.exception)

    def _stop(self, reason: str) -> NoReturn:
        status = 2
        try:
            self._audit.remarks.append(f"The script was stopped {reason}.")
            status = self._answer()
        except Exception as error:
            print_to_stderr(f"tfdbg: the audit could not give its answer: {describe_exception(error)}")
        finally:
            ending.cut_off(status)

    def _program_ended(self, status: int, uncaught: BaseException | None = None) -> int:
        if status:
            how = f"raised {describe_exception(uncaught)}" if uncaught else f"exited with status {status}."
            self._audit.unseen.append(Unseen("the rest of the program", f"The program {how}", cut_short=True))
            ending.abandon_program()
        return self._answer(crashed=bool(status))

    def _answer(self, crashed: bool = False) -> int:
        audit, mailbox = self._audit, self._mailbox
        self._auditor.note_coverage()
        if mailbox is None and self._job and not self._job.is_alone:
            content = {"report": asdict(audit.report), "seen": asdict(audit.seen)}
            ends_job = crashed or audit.seen.stopped_early
            return self._answers.give(content, 2 if crashed else 0, ends_job=ends_job, has_cause=crashed)
        if mailbox is None:
            return self._print(audit.conclude())
        report = audit.report
        if mailbox.rank and not crashed and mailbox.send(report):
            if audit.seen.stopped_early:
                mailbox.wait_until_read()
            return 0  # at any other status, the launcher would end rank 0 before it had printed
        others = {} if mailbox.rank else mailbox.collect(_WAIT_AFTER_CRASH if crashed else WAIT_SECONDS)
        if missing := [str(rank) for rank in range(mailbox.ranks) if rank != mailbox.rank and rank not in others]:
            named = f"rank{'s' if len(missing) > 1 else ''} {first_few(missing, _MOST_RANKS_NAMED)}"
            advice = "Every rank must run under tfdbg audit, and share its cache folder (XDG_CACHE_HOME)."
            audit.unseen.append(Unseen(named, f"This answer leaves out {named}. {'' if crashed else advice}".strip()))
        return self._print(audit.conclude(others, mailbox.rank))

    def _speak(self, answers: Sequence[Answer], states: Sequence[RankState]) -> int:
        """Answer for the ranks that the script started. This process may be one of them, or only their launcher."""
        has_ranks = any(answer.rank is not None for answer in answers)
        counted = [answer for answer in answers if answer.rank is not None or answer.ends_job or not has_ranks]
        reports: dict[int, RankReport] = {}
        for answer in counted:  # a rank answers twice if the script starts its ranks twice
            number = answer.rank if answer.rank is not None and answer.rank not in reports else -1 - len(reports)
            reports[number] = RankReport.from_fields(answer.content["report"])
        audit = Audit(all_rules()[0].values(), self._ignored)
        audit.seen = Seen(**max((answer.content["seen"] for answer in counted), key=lambda seen: seen["runs"]))
        if missing := {*unreported(states), *(state.rank for state in states)} - set(reports):
            audit.unseen.append(Unseen(ranks_named(missing), f"This answer leaves out {ranks_named(missing)}."))
        return self._print(audit.conclude(reports, min(reports)))

    def _print(self, result: Result) -> int:
        return _print(result, self._arguments, self._stream, self._sharing, self._auditor.health)


def _print(
    result: Result,
    arguments: Namespace,
    stream: TextIO,
    sharing: Sharing,
    health: HealthLog | None,
    source: SourceLines = linecache.getlines,
) -> int:
    answer = result.to_json()
    flush_standard_streams()  # what the program has printed comes first
    print_lines(
        [RichLine(dumps(answer))] if arguments.json else answer_lines(answer, screen_of(stream), source), stream
    )
    sharing.share(answer, Audited(answer, source), health)
    return EXIT_STATUS[result.verdict]


def _explain(name: str, stream: TextIO) -> int:
    rules, _ = all_rules()
    if name not in rules:
        raise BadArguments(f'No rule "{name}".{did_you_mean(name, rules)} The rules are: {", ".join(rules)}.')
    print_lines(manual_lines(rules[name], screen_of(stream)), stream)
    return 0
