"""The observer that decides when to stop, and stops by not returning."""

import os
import threading
import warnings
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.debugger.kept_runs import make_room
from tfdbg_cli.debugger.state import Debugger
from tfdbg_cli.debugger.stop_condition import FilterSearch, Stop, StopCondition
from tfdbg_cli.trace.control import Level, Plan, Rewind
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.garbage import Garbage
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Capability, Run

_INTERRUPTED = "Interrupted."


class Host(Protocol):
    """Whatever shows the debugger to a person."""

    def interact(self) -> None:
        """Take commands until one resumes the program."""

    def progress(self, label: str, done: int, total: int | None) -> None: ...

    def release(self) -> None:
        """The program has the terminal again."""


def plan_in_fork(run: Run) -> Plan:
    """Unwatched. Only a model's call is worth a notice: a data loader's workers run eager ops all the time."""
    if Capability.REVERSE in run.runtime.capabilities:
        warnings.warn("tfdbg: a forked process runs unwatched. Only the main process can be debugged.", stacklevel=2)
    return Plan()


@dataclass(slots=True)
class _UnderWay:
    level: Level  # as the debugger itself wants it; a companion may want more
    stepping: bool
    catch_up: int = -1  # the last position that a rewound run passes without stopping
    has_ended: bool = False  # once already, before it was rewound


class Controller:
    """Threads run freely, and take turns at the prompt."""

    def __init__(self, debugger: Debugger, host: Host, *, strict: bool = False, same_feed: bool = False) -> None:
        """`same_feed` says that every run gets the same input, so waiting for a different outcome is futile."""
        self.debugger = debugger
        self.interrupted = False
        self.process = os.getpid()
        self._host = host
        self._strict = strict
        self._same_feed = same_feed
        self._lock = threading.RLock()
        self._count = 0
        self._kept: list[Run] = []
        self._garbage = Garbage()
        self._under_way: WeakKeyDictionary[Run, _UnderWay] = WeakKeyDictionary()
        self._holds_terminal = False
        debugger.runs = self._kept

    @property
    def is_busy(self) -> bool:
        """Whether the person is waiting for a stop that may be long in coming."""
        watching = any(state.level > Level.CHECK for state in list(self._under_way.values()))
        return watching or self.debugger.stop_condition.is_open_ended

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self.process:  # a forked worker shares our terminal, and perhaps a held lock
            return plan_in_fork(run)
        debugger = self.debugger
        with self._lock:
            if debugger.paused:  # called from the prompt, by a user's handler
                return Plan()
            self._count += 1
            run.number = self._count
            if self.interrupted or (debugger.stop_condition.at_start and not debugger.stop_condition.unwatched_runs):
                self._pause(run, Stop.RUN_START, _INTERRUPTED if self.interrupted else None)
            plan = self._plan(run)
            self._under_way[run] = _UnderWay(plan.level, plan.stepping)
            if plan.level > Level.CHECK:
                make_room(self._kept, self._garbage)
            else:
                self.release_terminal()
        try:
            for companion in debugger.companions:
                plan |= companion.run_starting(run)
        except BaseException:
            self.release_terminal()
            raise
        return plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        state = self._under_way.get(run)
        if state is None or execution.position <= state.catch_up:
            return
        for companion in () if state.has_ended else self.debugger.companions:
            companion.node_finished(run, execution)
        if state.level <= Level.CHECK:
            return
        with self._lock:
            stop_condition = self.debugger.stop_condition
            if stop_condition.level is Level.UNWATCHED:
                return
            if stop_condition.search and not stop_condition.search.passed:
                self._search(stop_condition.search, execution)
            reason = self._breakpoint_hit(execution)
            if self.interrupted and (state.stepping or Capability.REVERSE in run.runtime.capabilities):
                # A run that was not stepping may have computed ahead, and would not see an edit.
                self.debugger.must_rewind = not state.stepping
                reason = _INTERRUPTED
            if reason or (stop_condition.at_node and (execution.error or stop_condition.at_node(execution))):
                self._pause(run, Stop.NODE, reason, execution)
            else:
                total, self._holds_terminal = len(run.graph.nodes), True
                self._host.progress("Running", execution.position, total if execution.position < total else None)

    def run_finished(self, run: Run) -> None:
        if (state := self._under_way.get(run)) is None:
            return
        if not state.has_ended:
            for companion in self.debugger.companions:
                companion.run_finished(run)
        faulty = state.level > Level.UNWATCHED and self._is_faulty(run)
        with self._lock:
            if not state.has_ended and (faulty or state.level > Level.CHECK or self.debugger.watcher.watches):
                if state.level <= Level.CHECK:
                    make_room(self._kept, self._garbage)
                self._kept.append(run)
            state.has_ended = True
            if state.level > Level.UNWATCHED and self.debugger.stop_condition.level > Level.UNWATCHED:
                self._stop_if_due(run, state.level > Level.CHECK, faulty)
            del self._under_way[run]
            self.release_terminal()

    def program_ended(self) -> None:
        """Offer a last look if the person is still waiting for a stop."""
        debugger = self.debugger
        with self._lock:
            if (
                debugger.stop_condition.level > Level.CHECK
                and self._kept
                and not self._has_shown_the_end_of(self._kept[-1])
            ):
                self._pause(self._kept[-1], Stop.NO_PROGRAM, "The program ended before the next stop.")
            self.release_terminal()

    def release_terminal(self) -> None:
        if self._holds_terminal:
            self._holds_terminal = False
            self._host.release()

    def _has_shown_the_end_of(self, run: Run) -> bool:
        return self.debugger.live_run is run and self.debugger.stop is Stop.RUN_END

    def _is_faulty(self, run: Run) -> bool:
        try:
            return may_have_fault(run) and self.debugger.judge(run).is_fault
        except Exception as error:
            run.notice(f"The search for a fault failed: {describe_exception(error)}")
            return True

    def _stop_if_due(self, run: Run, watched: bool, faulty: bool) -> None:
        stop_condition = self.debugger.stop_condition
        reason = self._search_outcome(stop_condition.search, run) if stop_condition.search else None
        if watched and self.interrupted:
            reason = reason or _INTERRUPTED
        if reason or (faulty and (stop_condition.at_fault or run.error)):
            self._pause(run, Stop.RUN_END, reason)
        elif stop_condition.watched_runs:
            stop_condition.watched_runs -= 1
        elif stop_condition.at_end and watched:
            self._pause(run, Stop.RUN_END)
        elif self._same_feed and not stop_condition.at_start:
            self._pause(run, Stop.RUN_END, "Nothing stopped this run, and the next would get the same feed.")

    def _plan(self, run: Run) -> Plan:
        debugger, stop_condition = self.debugger, self.debugger.stop_condition
        if stop_condition.unwatched_runs:
            stop_condition.unwatched_runs -= 1
            return Plan()
        if stop_condition.level is Level.UNWATCHED:
            return Plan()
        stepping = Capability.STEP in run.runtime.capabilities and bool(stop_condition.at_node or debugger.breakpoints)
        level = (
            Level.VALUES if self._same_feed else stop_condition.level
        )  # it will stop at the end of this run regardless
        return Plan(level, stepping, self._strict, stop_condition.profile, stop_condition.selects, debugger.budget)

    def _breakpoint_hit(self, execution: Execution) -> str | None:
        for each in self.debugger.breakpoints:
            try:
                if not each.stops(execution):
                    continue
            except Exception as error:
                return f"Breakpoint {each.number} ({each}) could not be tested: {describe_exception(error)}"
            each.hits += 1
            return f"Breakpoint {each.number}: {each}"
        return None

    def _search(self, search: FilterSearch, execution: Execution) -> None:
        if search.exclude and search.exclude.match(execution.node.name):
            return
        for tensor in execution.outputs:
            try:
                if tensor.listed:
                    search.passed |= self.debugger.passes(search.name, tensor)
                    search.worked = True
            except Exception as error:
                search.error = f"The filter {search.name} raised on {tensor.name}: {describe_exception(error)}"

    @staticmethod
    def _search_outcome(search: FilterSearch, run: Run) -> str | None:
        if search.error:
            run.notice(search.error)
        if search.passed:
            return f"A tensor passed the filter {search.name}."
        # A filter may well fail on a string or an empty tensor; one that fails on all would never stop.
        return "The filter raised on every tensor." if search.error and not search.worked else None

    def _pause(self, run: Run, stop: Stop, reason: str | None = None, execution: Execution | None = None) -> None:
        debugger = self.debugger
        if run is not debugger.live_run:
            debugger.injections = []
        debugger.live_run = None if stop is Stop.NO_PROGRAM else run
        debugger.stop, debugger.reason, debugger.execution = stop, reason, execution
        debugger.show(run)
        debugger.paused = self._holds_terminal = True
        self.interrupted = False
        try:
            self._host.interact()
        except BaseException:
            debugger.resume(StopCondition.detached())
            raise
        finally:
            if debugger.stop_condition.level is Level.UNWATCHED:
                self.release_terminal()
        if debugger.must_rewind:
            debugger.must_rewind = False
            state = self._under_way[run]
            state.level, state.stepping = Level.VALUES, True
            state.catch_up = sum(not each.error for each in run.executions) - 1
            raise Rewind
