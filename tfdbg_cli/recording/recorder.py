"""The observer behind `tfdbg record`: it never stops the program, and never lets a failure of its own reach it."""

import os
import shlex
import sys
import threading
import time
from contextlib import suppress

from tfdbg_cli.core.names import counted
from tfdbg_cli.recording.evidence import FaultTest
from tfdbg_cli.recording.format.folder import reason
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy, RankInfo, Writer, available_values
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.garbage import DroppedRuns
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run


class FlightRecorder:
    """Watches every run and writes it when it ends. Any thread may report runs; a forked child's are ignored."""

    def __init__(
        self,
        location: str,
        policy: Policy,
        is_fault: FaultTest,
        watcher: Watcher,
        extras: Plan | None = None,
        *,
        may_be_faulty: FaultTest = may_have_fault,
    ) -> None:
        """`extras` adds strictness or profiling to every run. The two tests are the Writer's."""
        self._rank_info = RankInfo.of_this_process()
        self._writer = Writer(location, policy, is_fault, self._rank_info, may_be_faulty=may_be_faulty)
        self._location = location
        self._policy = policy
        self._watcher = watcher
        self._extras = extras or Plan()
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._dropped_runs = DroppedRuns()
        self._started = self._recorded = self._failures = 0

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self._process:  # a fork, such as a data loader's worker, would write over our files
            return Plan()
        with self._lock:
            self._started += 1
            run.number, run.rank = self._started, self._rank_info.rank
        keeps_values = self._policy.values and self._policy.budget and not self._writer.values.outgrown
        plan = Plan(Level.VALUES, budget=self._policy.budget) if keeps_values else Plan(Level.STATISTICS)
        return plan | self._extras | self._watcher.run_starting(run)

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._watcher.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            try:
                watched = self._watcher.finish(run)
                # In a run that cannot be replayed, loading a value is cheap: it reads a view or the program's memory.
                cheap = run.replay is None and not self._writer.values.outgrown
                self._writer.write(run, available_values(run, recompute=cheap), watched, time.time())
                self._recorded += 1
            except Exception as error:
                self._failures += 1
                if self._failures == 1:
                    self._say(f"run #{run.number} could not be recorded in full: {reason(error)}. The job goes on.")
            self._dropped_runs.add(run)
            if self._writer.first_fault == run.number:
                self._say(f"run #{run.number} went wrong. To see why: tfdbg {shlex.quote(self._location)}")

    def close(self) -> None:
        if os.getpid() == self._process:
            self._watcher.close()
            self._writer.close()

    def report(self) -> None:
        """Print one line on what was recorded. In a job of many ranks, only rank 0 reports success."""
        if os.getpid() != self._process:
            return
        if self._failures:
            total = counted(self._recorded + self._failures, "run")
            self._say(f"{self._failures:,} of {total} could not be recorded in full.")
        elif not self._recorded:
            self._say("nothing was recorded: this process finished no run on a runtime that tfdbg knows.")
        elif not self._rank_info.rank:
            self._say(f"recorded {counted(self._recorded, 'run')} in {self._location}")

    def _say(self, text: str) -> None:
        rank = "" if self._rank_info.rank is None else f" (rank {self._rank_info.rank})"
        with suppress(OSError, ValueError):  # standard error may be on the disk that is full
            print(f"tfdbg{rank}: {text}", file=sys.stderr, flush=True)
