"""Runs the rules over the runs of one job, and makes one result of what they report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from tfdbg_cli.analysis.audit.findings import AuditFinding
from tfdbg_cli.analysis.audit.ignoring import Ignored
from tfdbg_cli.analysis.audit.result import RankReport, Result, Seen
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.analysis.findings import NonFinite
from tfdbg_cli.analysis.origin.elements import holds
from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.run_names import run_name

# Every op is reported, but none is measured or copied: each rule reads the few values that it needs.
PLAN = Plan(Level.STATISTICS, selects=lambda node, tensor: False, health=False)


class Audit:
    """Tells each rule of each run of one rank. A rule that raises is switched off, and is listed as unseen.

    Whoever drives it may add to `unseen` and `remarks`, until it reads `report` or calls `conclude`.
    """

    def __init__(self, rules: Iterable[type[Rule]], ignored: Ignored | None = None) -> None:
        self.seen = Seen()
        self.steps: set[int | None] = set()  # the numbers of the training steps that were heard
        self.unseen: list[Unseen] = []
        self.remarks: list[str] = []
        self.crashes: dict[str, Exception] = {}
        self.rules: list[Rule] = []
        self._ignored = ignored or Ignored((), ())
        self._op_readers: list[Rule] = []
        self._met_nan = self._studies_kept_runs = False
        for rule_class in rules:
            # An ignored cause still accounts for its symptoms, so a rule that explains others has to run.
            if rule_class.explains or rule_class.name not in self._ignored.rules:
                try:
                    self.rules.append(rule_class())
                except Exception as error:
                    self._switch_off(rule_class.name, error)
        self._op_readers = [rule for rule in self.rules if type(rule).node_finished is not Rule.node_finished]

    def run_starting(self, run: Run) -> None:
        self._tell_all(lambda rule: rule.run_starting(run))

    def node_finished(self, run: Run, execution: Execution) -> None:
        for rule in self._op_readers:
            try:
                rule.node_finished(run, execution)
            except Exception as error:
                self._switch_off(rule.name, error)

    def run_finished(self, run: Run) -> None:
        self.seen.runs += 1
        if run.kind is RunKind.TRAINING:
            self.steps.add(run.step)
            self.seen.steps = len(self.steps)
        elif any(execution.node.kind in LINEAR_KINDS for execution in run.executions):
            self.seen.evaluations += run.kind is RunKind.EVALUATION
        if not self._met_nan and any(result.is_nonfinite() and holds(result, NonFinite.NAN) for result in run.results):
            self._met_nan = True
            self.remarks.append(f"A result of {run_name(run)} holds a NaN. tfdbg check finds where it was made.")
        self._tell_all(lambda rule: rule.run_finished(run))

    def study(self, run: Run) -> None:
        """Hear a run that is already over."""
        self._studies_kept_runs = True
        self.run_starting(run)
        for execution in run.executions:
            self.node_finished(run, execution)
        self.run_finished(run)
        self.unseen += run.unseen

    def needs_more_steps(self) -> bool:
        answers: list[bool] = []
        self._tell_all(lambda rule: answers.append(rule.needs_more_steps()))
        return any(answers)

    @cached_property
    def report(self) -> RankReport:
        """What this rank has found. Reading it ends the audit."""
        shared: dict[str, object] = {}
        for rule in self.rules:
            rule.cut_short = self.seen.stopped_early or self._studies_kept_runs
        self._tell_all(lambda rule: rule.conclude())
        self._tell_all(lambda rule: shared.update({rule.name: rule.for_other_ranks()}))
        return RankReport(self._findings(), self._unseen(), self.remarks, shared)

    def conclude(self, others: Mapping[int, RankReport] | None = None, rank: int = 0) -> Result:
        """The result for the whole job, given the reports of the other ranks."""
        reports = {rank: self.report, **(others or {})}

        def compare_ranks(rule: Rule) -> None:
            shared = {number: report.shared.get(rule.name) for number, report in reports.items()}
            given = {number: facts for number, facts in sorted(shared.items()) if facts is not None}
            if len(given) > 1:
                rule.compare_ranks(given)

        self._tell_all(compare_ranks)
        self.seen.ranks = len(reports)
        found = [*self._findings(), *(finding for report in reports.values() for finding in report.findings)]
        unseen = [*self._unseen(), *(part for report in reports.values() for part in report.unseen)]
        causes = [finding for finding in found if not self._is_symptom(finding, found)]
        shown = [finding for finding in causes if not self._ignored.covers(finding)]
        return Result(
            self.seen,
            findings=_once_each(finding for finding in shown if not finding.is_note),
            notes=_once_each(finding for finding in shown if finding.is_note),
            ignored=_once_each(finding for finding in causes if not (finding.is_note or finding in shown)),
            unseen=[part for part in dict.fromkeys(unseen) if part.part not in self._ignored.rules],
            remarks=[remark for report in reports.values() for remark in report.remarks],
        )

    def _findings(self) -> list[AuditFinding]:
        return [finding for rule in self.rules for finding in rule.findings]

    def _unseen(self) -> list[Unseen]:
        return [*self.unseen, *(part for rule in self.rules for part in rule.unseen)]

    def _is_symptom(self, finding: AuditFinding, found: Sequence[AuditFinding]) -> bool:
        """Whether a proved finding accounts for this one. A rule's finding also accounts for its own note."""
        explaining = {rule.name for rule in self.rules if finding.rule in rule.explains}
        if finding.is_note:
            explaining.add(finding.rule)
        return any(not cause.is_note and cause.rule in explaining and _overlap(cause, finding) for cause in found)

    def _tell_all(self, tell: Callable[[Rule], object]) -> None:
        for rule in self.rules:
            if rule.name not in self.crashes:
                try:
                    tell(rule)
                except Exception as error:
                    self._switch_off(rule.name, error)

    def _switch_off(self, name: str, error: Exception) -> None:
        self.crashes[name] = error
        self.unseen.append(Unseen(name, f"The rule {name} failed, and was switched off: {describe_exception(error)}"))
        self._op_readers = [rule for rule in self._op_readers if rule.name != name]


def _overlap(first: AuditFinding, second: AuditFinding) -> bool:
    lines = {place.line for place in first.places} & {place.line for place in second.places}
    return bool(lines - {(None, None)} or set(first.subjects) & set(second.subjects))


def _once_each(findings: Iterable[AuditFinding]) -> list[AuditFinding]:
    first: dict[object, AuditFinding] = {}
    for finding in findings:
        first.setdefault(finding.identity, finding)
    return list(first.values())
