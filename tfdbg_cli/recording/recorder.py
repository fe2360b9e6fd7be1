"""The observer behind `tfdbg record`: it never stops the program, and never lets a failure of its own reach it."""

import os
import shlex
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from tfdbg_cli.core.names import counted
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.evidence import FaultTest
from tfdbg_cli.recording.format.folder import reason
from tfdbg_cli.recording.health_files import HealthWriter
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy, Writer, available_values
from tfdbg_cli.trace.control import Level, Plan, next_number
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.garbage import DroppedRuns
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.run_names import run_name

_SECONDS_BETWEEN_LIGHT_RUNS = 5.0
_MOST_UNSEEN_PARTS = 20


class FlightRecorder:
    """Watches every run and writes it when it ends. Any thread may report runs; a forked child's are ignored.

    Under a light policy a healthy run leaves only its health figures. One is written every few seconds all the same,
    with no tensors, so that the recording shows how far the job got.
    """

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
        self._writer = Writer(location, policy, is_fault, self._rank_info, may_be_faulty=may_be_faulty, live=True)
        self._health = HealthWriter(self._writer.folder, policy.values)
        self._location = self._writer.job_location
        self._policy = policy
        self._watcher = watcher
        self._extras = extras or Plan()
        light_plan = Plan(Level.CHECK, budget=policy.budget) | self._extras
        self._light_plan = replace(light_plan, counts_repeats=True, faults_only=True)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._state_lock = threading.Lock()
        self._has_made_way = False
        self._dropped_runs = DroppedRuns()
        self._numbers = count(1)
        self._finished = self._failures = 0
        self._unwritten: Run | None = None  # the newest run, if it was a light one that has no file
        self._next_light_run = 0.0
        self._unseen: dict[Unseen, None] = {}
        self._status = 0
        self._error: str | None = None

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self._process:  # a fork, such as a data loader's worker, would write over our files
            return Plan()
        run.number, run.rank = next_number(self._numbers, run), self._rank_info.rank
        if self._policy.light:
            return self._light_plan | self._watcher.run_starting(run) if self._watcher.watches else self._light_plan
        keeps_values = self._policy.values and self._policy.budget and not self._writer.values.outgrown
        plan = Plan(Level.VALUES, budget=self._policy.budget) if keeps_values else Plan(Level.STATISTICS)
        return plan | self._extras | self._watcher.run_starting(run)

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._watcher.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._finished += run.repeats or 1
            if run.unseen:
                self._note_unseen(run.unseen)
            try:
                try:
                    self._record(run)
                finally:
                    if run.health is not None:
                        self._health.add(run)
                        if self._writer.first_fault == run.number:
                            self._health.flush()
            except Exception as error:
                self._note_failure(run, error)
            if self._writer.first_fault == run.number:
                self._say(f"{run_name(run)} went wrong. To see why: tfdbg {shlex.quote(self._location)}")

    def _record(self, run: Run) -> None:
        is_brief = self._policy.light and not (run.executions or run.profile or self._watcher.watches)
        # Once weights are ruined every later step is faulty too, and only the first is worth a file.
        if is_brief and (self._writer.first_fault is not None or not may_have_fault(run)) and run.error is None:
            self._unwritten = run
            if time.monotonic() >= self._next_light_run:
                self._write_light_run()
            return
        self._unwritten = None
        try:
            watched = self._watcher.finish(run)
            if self._policy.light:
                wanted = available_values(run) if may_have_fault(run) else []
            else:
                # In a run that cannot be replayed, a value is cheap to load: it is a view, or the program's memory.
                wanted = available_values(run, recompute=run.replay is None and not self._writer.values.outgrown)
            self._writer.write(run, wanted, watched, time.time())
        finally:
            self._dropped_runs.add(run)

    def _write_light_run(self) -> None:
        run, self._unwritten = self._unwritten, None
        self._next_light_run = time.monotonic() + _SECONDS_BETWEEN_LIGHT_RUNS
        if run:
            self._writer.write_outline(run, time.time())

    def _note_failure(self, run: Run, error: Exception) -> None:
        self._failures += 1
        if self._failures == 1:
            self._say(f"{run_name(run)} could not be recorded in full: {reason(error)}. The job goes on.")
        with suppress(Exception):
            if self._writer.first_fault is None and may_have_fault(run):
                why = f"Run #{run.number} may have gone wrong, and could not be recorded."
                self._note_unseen([Unseen(f"run #{run.number}", why, cut_short=True)])

    def _note_unseen(self, parts: Iterable[Unseen]) -> None:
        for unseen in parts:
            is_full = len(self._unseen) >= _MOST_UNSEEN_PARTS
            if not is_full or (unseen.cut_short and not any(known.cut_short for known in self._unseen)):
                self._unseen[unseen] = None

    def write_state(self, state: RankState) -> None:
        """Note where this rank is. Any thread may call this, even while the program's own is stuck in a run."""
        with self._state_lock, suppress(OSError):  # the next one tries again
            self._writer.write_state(state)

    def make_way(self, rank_info: RankInfo) -> None:
        """Call before this process starts ranks. `rank_info` is its own place among them, and may have no rank."""
        with self._lock, self._state_lock:
            if self._rank_info.rank is None and not self._has_made_way:
                self._has_made_way = True
                try:
                    self._writer.move(rank_info)
                except OSError as error:
                    self._say(f"the recording could not make way for the ranks: {reason(error)}.")
                else:
                    self._health.folder, self._rank_info = self._writer.folder, rank_info

    def program_ended(self, status: int, error: str | None = None, unseen: Sequence[Unseen] = ()) -> None:
        """Say how the program ended, before `close`. `unseen` holds the unchecked parts that belong to no run."""
        self._status, self._error = status, error
        self._note_unseen(unseen)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._watcher.close()
        with self._lock:
            try:
                try:
                    self._write_light_run()
                    self._health.write_whole_log()
                finally:
                    self._writer.write_ending(self._status, self._error, list(self._unseen), self._finished)
            except OSError as error:
                if not self._failures:
                    self._say(f"the end of the job could not be recorded: {reason(error)}.")
            self._writer.close()

    def report(self) -> None:
        """Print one line on what was recorded. In a job of many ranks, only rank 0 reports success."""
        if os.getpid() != self._process:
            return
        if self._failures:
            self._say(f"{self._failures:,} of {counted(self._finished, 'run')} could not be recorded in full.")
        elif self._has_made_way and self._rank_info.rank is None:
            return  # rank 0 has reported
        elif not self._finished:
            self._say("nothing was recorded: this process finished no run on a runtime that tfdbg knows.")
        elif not self._rank_info.rank:
            self._say(f"recorded {counted(self._finished, 'run')} in {self._location}")

    def _say(self, text: str) -> None:
        rank = "" if self._rank_info.rank is None else f" (rank {self._rank_info.rank})"
        print_to_stderr(f"tfdbg{rank}: {text}")
