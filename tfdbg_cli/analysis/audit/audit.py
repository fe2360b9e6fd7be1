"""Runs the rules over the runs of one job."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tfdbg_cli.analysis.audit.findings import AuditFinding
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run, RunKind

# Every op is reported, but none is measured or copied: each rule reads the few values that it needs.
PLAN = Plan(Level.STATISTICS, selects=lambda node, tensor: False, health=False)


@dataclass
class Result:
    findings: list[AuditFinding] = field(default_factory=list)
    notes: list[AuditFinding] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)


class Audit:
    """Tells each rule of each run. A rule that raises is switched off, and its exception is kept in `crashes`."""

    def __init__(self, rules: Iterable[type[Rule]]) -> None:
        self.rules = [rule() for rule in rules]
        self.crashes: dict[str, Exception] = {}
        self.runs: Counter[RunKind] = Counter()
        self._op_readers = [rule for rule in self.rules if type(rule).node_finished is not Rule.node_finished]

    def run_starting(self, run: Run) -> None:
        self._tell_all(lambda rule: rule.run_starting(run))

    def node_finished(self, run: Run, execution: Execution) -> None:
        for rule in self._op_readers:
            try:
                rule.node_finished(run, execution)
            except Exception as error:
                self._switch_off(rule, error)

    def run_finished(self, run: Run) -> None:
        self.runs[run.kind] += 1
        self._tell_all(lambda rule: rule.run_finished(run))

    def conclude(self) -> Result:
        self._tell_all(lambda rule: rule.conclude())
        found = [finding for rule in self.rules for finding in rule.findings]
        unseen = [unseen for rule in self.rules for unseen in rule.unseen]
        unseen += [Unseen(name, f"{name} failed: {describe_exception(error)}") for name, error in self.crashes.items()]
        return Result([one for one in found if not one.is_note], [one for one in found if one.is_note], unseen)

    def _tell_all(self, tell: Callable[[Rule], object]) -> None:
        for rule in self.rules:
            if rule.name not in self.crashes:
                try:
                    tell(rule)
                except Exception as error:
                    self._switch_off(rule, error)

    def _switch_off(self, rule: Rule, error: Exception) -> None:
        self.crashes[rule.name] = error
        self._op_readers = [other for other in self._op_readers if other is not rule]
