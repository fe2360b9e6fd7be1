"""The observer behind `tfdbg check`: it looks at every run's results, and never stops to ask."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.app.coverage import Coverage
from tfdbg_cli.app.launcher import interrupts
from tfdbg_cli.core.errors import causes, describe_exception
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.debugger.controller import plan_in_fork
from tfdbg_cli.trace.control import Level, Plan, next_number
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run

_WATCHED_BUDGET = 128 << 20  # enough values that explaining a fault seldom needs to run the model again
_MAX_LOOP_EXECUTIONS = 10_000


class FaultFound(SystemExit):
    """Ends the program at the first fault. As a SystemExit, it lets the program's own clean-up run."""


class LoopTooLong(BaseException):
    """Abandons a run whose loops are too slow to watch node by node. The caller reruns it, checking only results."""


class Checker:
    """An `Observer` that raises FaultFound at the first fault. Call `conclusion` once the program is over."""

    def __init__(
        self, strict: bool = False, ignore: Sequence[str] = (), level: Level = Level.CHECK, keeps_health: bool = False
    ) -> None:
        self.runs = 0
        self.health = HealthLog()  # it stays empty without `keeps_health`
        self.coverage = Coverage()
        self.last_run: Run | None = None
        budget = _WATCHED_BUDGET if level > Level.CHECK else None
        self._plan = Plan(
            level, strict=strict, budget=budget, health=keeps_health, counts_repeats=True, faults_only=not keeps_health
        )
        self._detectors = Detectors(ignore)
        self._loop_executions = 0
        self._numbers = itertools.count(1)
        self._process = os.getpid()
        self._fault: tuple[Run, Finding] | None = None
        self._raised: tuple[Run, Finding] | None = None
        self._healthy: tuple[Run, Finding] | None = None  # the latest healthy run that was searched for a fault
        self._notices: dict[str, None] = {}

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self._process:
            return plan_in_fork(run)
        if self._fault:  # another thread found it, or the program caught FaultFound
            _stop_program()
        run.number = self.runs = next_number(self._numbers, run)
        self.coverage.run_starting(run)
        return self._plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._loop_executions += bool(execution.iteration)
        if self._loop_executions > _MAX_LOOP_EXECUTIONS and self._plan.level > Level.CHECK:
            raise LoopTooLong

    def run_finished(self, run: Run) -> None:
        if self._fault or os.getpid() != self._process:
            return
        self.last_run = run
        if self._plan.health:
            self.health.add(run)
        if run.notices:
            self._notices |= dict.fromkeys(run.notices)
        self.coverage.run_finished(run)
        try:
            if not (self._detectors.may_be_faulty(run) or self._plan.level > Level.CHECK):
                return
            finding = self._detectors.judge(run)
        except Exception as error:
            reason = f"The search for a fault in run #{run.number} failed: {describe_exception(error)}"
            run.missed(Unseen(f"run #{run.number}", reason, cut_short=True))
            self.coverage.run_finished(run)
            return
        if finding.verdict is Verdict.ERROR:
            self._raised = run, finding  # this is a fault only if the program does not catch the exception
        elif finding.is_fault:
            self._fault = run, finding
            _stop_program()
        else:
            self._healthy = run, finding

    def conclusion(self, uncaught: BaseException | None) -> tuple[Run | None, Finding]:
        """The run to show, and what was found. `uncaught` is the exception that ended the program, if one did."""
        run, finding = self._verdict_on_what_was_seen(uncaught)
        return run, finding.with_unseen(self.coverage.unseen(ran_to_end=not finding.is_fault))

    def _verdict_on_what_was_seen(self, uncaught: BaseException | None) -> tuple[Run | None, Finding]:
        if self._fault:
            return self._fault
        if uncaught is None:
            run, finding = self._healthy or (self.last_run, Finding(Verdict.HEALTHY))
            return run, replace(finding, notes=list(dict.fromkeys([*finding.notes, *self._notices])))
        if self._raised and self._raised[0].exception in causes(uncaught):
            return self._raised
        if self._healthy and self._healthy[0].exception in causes(uncaught):
            return self._healthy
        return None, Finding(
            Verdict.ERROR, notes=[f"The program raised outside any op: {describe_exception(uncaught)}"]
        )


def _stop_program() -> NoReturn:
    request = FaultFound(1)
    interrupts.stop_program(request)
    raise request
