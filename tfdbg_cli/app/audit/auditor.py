"""The observer behind `tfdbg audit` and `assert_sound`."""

import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import replace

from tfdbg_cli.analysis.audit.audit import PLAN, Audit
from tfdbg_cli.app.audit.limit import Limit
from tfdbg_cli.app.coverage import Coverage
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.debugger.controller import plan_in_fork
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.facts import JobFacts
from tfdbg_cli.trace.garbage import DroppedRuns
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run


class Auditor:
    """Passes a program's runs to an audit, one thread at a time, until the limit is reached.

    It then calls `stop` with the reason. If that returns, the rest of the program runs unwatched.
    """

    def __init__(
        self,
        audit: Audit,
        limit: Limit | None = None,
        stop: Callable[[str], object] = lambda reason: None,
        keeps_health: bool = False,
    ) -> None:
        self.audit = audit
        self.coverage = Coverage()
        self.health = HealthLog()  # filled only under `keeps_health`, since the figures take time to measure
        self._plan = replace(PLAN, health=keeps_health)
        self._facts = JobFacts()
        self._limit = limit
        self._stop = stop
        self._numbers = itertools.count(1)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._dropped_runs = DroppedRuns()

    def attachment(self, optimize: bool = True) -> Attachment:
        return Attachment(self, optimize, facts=self._facts, auditing=True)

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self._process:
            return plan_in_fork(run)
        with self._lock:
            if self._has_stopped(run):
                return Plan()
            run.number, run.facts = next(self._numbers), self._facts
            self.coverage.run_starting(run)
            self.audit.run_starting(run)
        return self._plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        if os.getpid() == self._process:
            with self._lock:
                if not self._has_stopped(run):  # some runs turn out to be steps only at their backward pass
                    self.audit.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            if self.audit.seen.stopped_early:
                return
            if reason := _why_ops_are_missing(run):
                run.missed(Unseen("the ops of some runs", reason, cut_short=True))
            self.audit.run_finished(run)
            self.coverage.run_finished(run)
            self.health.add(run)
            if self._limit:
                self._limit.run_finished(run)
            self._dropped_runs.add(run)

    def note_coverage(self) -> None:
        """Call once the program is over or stopped, to tell the audit which parts of it were not seen."""
        with self._lock:
            self.audit.unseen += self.coverage.unseen(ran_to_end=not self.audit.seen.stopped_early)

    def _has_stopped(self, run: Run) -> bool:
        seen = self.audit.seen
        if not seen.stopped_early and self._limit and (reason := self._limit.reason_to_stop(run)):
            seen.stopped_early = True
            self._stop(reason)
        return seen.stopped_early


def _why_ops_are_missing(run: Run) -> str | None:
    """`check` can still judge such a run by its results, but the rules need its ops."""
    if not run.watched:
        return " ".join(run.notices)
    replay_stopped = not run.error and any(execution.error for execution in run.executions[-1:])
    return run.disagreement if replay_stopped else None
