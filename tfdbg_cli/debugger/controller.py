"""The observer that decides when the program stops. It pauses the program by not returning from a callback."""

import os
import threading
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Protocol
from weakref import WeakKeyDictionary

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import warn
from tfdbg_cli.debugger.kept_runs import make_room, note_passed
from tfdbg_cli.debugger.state import Debugger
from tfdbg_cli.debugger.stop_condition import FilterSearch, Stop, StopCondition
from tfdbg_cli.trace.control import Level, Plan, Rewind
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.garbage import DroppedRuns
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Capability, Run

_INTERRUPTED = "Interrupted."
_UNWATCHED = Plan(counts_repeats=True)


class UserInterface(Protocol):
    """What the controller needs in order to show a stop. Its methods are called on the program's own threads."""

    def interact(self) -> None:
        """Take commands until one resumes the program. Raises SystemExit if one ends it."""

    def progress(self, label: str, done: int, total: int | None) -> None:
        """Report how far a watched run has come. It is called for each node, so it must be cheap."""

    def release(self) -> None:
        """Give the terminal back to the program."""


def plan_in_fork(run: Run) -> Plan:
    """The plan for a run in a forked process, which is never watched.

    Only a graph call gets a warning, because a data loader's workers run eager ops all the time.
    """
    if Capability.REVERSE in run.runtime.capabilities:
        warn("a forked process runs unwatched. Only the main process can be debugged.")
    return Plan()


def _joined(plan: Plan, other: Plan) -> Plan:
    """`plan | other`, without its cost when one of them asks for nothing, as is usual at every step of a long job."""
    if other.level is Level.UNWATCHED:
        return plan
    return _with_health(other) if plan is _UNWATCHED else plan | other


@lru_cache(maxsize=4)
def _with_health(plan: Plan) -> Plan:
    """Somebody may attach, and ask for the health figures."""
    return replace(plan, health=True)


@dataclass(slots=True)
class _RunState:
    """What the controller remembers about a run that has started and not yet finished."""

    level: Level  # what the debugger asked for; another observer may have asked for more
    stepping: bool
    replay_until: int = -1  # a rewound run does not stop at or before this position
    has_ended: bool = False  # the run reached its end once, and was then rewound


class Controller:
    """The `Observer` behind the prompt. It numbers runs, plans how much of each to watch, keeps them, and pauses.

    Any thread may report a run. A lock is held during a pause, so other threads wait at their next report and the
    prompt serves one at a time. Setting `interrupted`, which a signal handler may do, asks for the earliest stop.
    """

    def __init__(
        self, debugger: Debugger, interface: UserInterface, *, strict: bool = False, same_feed: bool = False
    ) -> None:
        """`same_feed` says that every run gets the same input, so there is no point in waiting for another outcome."""
        self.debugger = debugger
        self.interrupted = False
        self.defers_interrupt = False  # the next run is to start, since other ranks may have started theirs
        self.process = os.getpid()
        self.interface = interface
        self._strict = strict
        self._same_feed = same_feed
        self.lock = threading.RLock()
        self._count = 0
        self._repeated_plan = _UNWATCHED  # for the runs that are reported only after they have begun
        self._kept: list[Run] = []
        self._dropped_runs = DroppedRuns()
        self._active_runs: WeakKeyDictionary[Run, _RunState] = WeakKeyDictionary()
        self._holds_terminal = False
        debugger.runs = self._kept

    @property
    def is_busy(self) -> bool:
        """Whether the person is waiting for a stop that may be long in coming."""
        watching = any(state.level > Level.CHECK for state in list(self._active_runs.values()))
        return watching or self.debugger.stop_condition.is_open_ended

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self.process:  # a forked worker shares our terminal, and perhaps a held lock
            return plan_in_fork(run)
        debugger = self.debugger
        with self.lock:
            if debugger.paused:  # a user's own command is running the model from the prompt
                return Plan()
            self._count += run.repeats or 1
            run.number = self._count
            if run.repeats:
                plan = self._repeated_plan
            else:
                is_interrupted = self.interrupted and not self.defers_interrupt
                if is_interrupted or (debugger.stop_condition.at_start and not debugger.stop_condition.unwatched_runs):
                    self._pause(run, Stop.RUN_START, _INTERRUPTED if self.interrupted else None)
                plan = self._plan(run)
                if plan.counts_repeats:
                    self._repeated_plan = plan
            self._active_runs[run] = _RunState(plan.level, plan.stepping)
            if plan.level > Level.CHECK:
                make_room(self._kept, self._dropped_runs)
            else:
                self.release_terminal()
        try:
            for observer in debugger.observers:
                plan = _joined(plan, observer.run_starting(run))
        except BaseException:
            self.release_terminal()
            raise
        return plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        state = self._active_runs.get(run)
        if state is None or execution.position <= state.replay_until:
            return
        if not state.has_ended:
            for observer in self.debugger.observers:
                observer.node_finished(run, execution)
        if state.level <= Level.CHECK:
            return
        with self.lock:
            stop_condition = self.debugger.stop_condition
            if stop_condition.level is Level.UNWATCHED or stop_condition.skips or self.debugger.is_joining_retry:
                return
            if stop_condition.search and not stop_condition.search.passed:
                self._search(stop_condition.search, execution)
            reason = self._breakpoint_hit(execution)
            if self.interrupted and (state.stepping or Capability.REVERSE in run.runtime.capabilities):
                # Unless it was stepping, the runtime may be past this node, and an injected value would be missed.
                self.debugger.must_rewind = not state.stepping
                reason = _INTERRUPTED
            if reason or (stop_condition.at_node and (execution.error or stop_condition.at_node(execution))):
                self._pause(run, Stop.NODE, reason, execution)
            else:
                total, self._holds_terminal = len(run.graph.nodes), True
                self.interface.progress("Running", execution.position, total if execution.position < total else None)

    def run_finished(self, run: Run) -> None:
        if (state := self._active_runs.get(run)) is None:
            return
        self.debugger.health.add(run)
        if not state.has_ended:
            for observer in self.debugger.observers:
                observer.run_finished(run)
        note_passed(self.debugger.passed_runs, run)
        faulty = state.level > Level.UNWATCHED and not self._is_same_fault(run) and self.is_faulty(run)
        with self.lock:
            if not state.has_ended and (faulty or state.level > Level.CHECK or self.debugger.watcher.watches):
                if state.level <= Level.CHECK:
                    make_room(self._kept, self._dropped_runs)
                self._kept.append(run)
            state.has_ended = True
            if state.level > Level.UNWATCHED and self.debugger.stop_condition.level > Level.UNWATCHED:
                self._stop_if_due(run, state.level > Level.CHECK, faulty)
            del self._active_runs[run]
            self.release_terminal()

    def pause_after(self, run: Run) -> None:
        """Stop at the end of a run that has just finished with no stop. It cannot be run again."""
        with self.lock:
            self._interact(run, Stop.RUN_END, _INTERRUPTED, None)
            self.debugger.must_rewind = False

    def program_ended(self) -> None:
        """Open the prompt on the last run, if the person is still waiting for a stop that will now never come."""
        debugger = self.debugger
        with self.lock:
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
            self.interface.release()

    def _has_shown_the_end_of(self, run: Run) -> bool:
        return self.debugger.live_run is run and self.debugger.stop is Stop.RUN_END

    def _is_same_fault(self, run: Run) -> bool:
        """Ruined weights make every later step faulty. Those steps are neither searched nor stopped at."""
        stop_condition = self.debugger.stop_condition
        if stop_condition.passes_faults and run is not self.debugger.live_run:
            stop_condition.passes_faults = may_have_fault(run) and not run.error
            return stop_condition.passes_faults
        return stop_condition.passes_faults

    def is_faulty(self, run: Run) -> bool:
        try:
            return self.debugger.fault(run) is not None
        except Exception as error:
            run.notice(f"The search for a fault failed: {describe_exception(error)}")
            return True

    def _stop_if_due(self, run: Run, watched: bool, faulty: bool) -> None:
        stop_condition = self.debugger.stop_condition
        reason = self._search_outcome(stop_condition.search, run) if stop_condition.search else None
        if watched and self.interrupted:
            reason = reason or _INTERRUPTED
        if stop_condition.skips and run is self.debugger.live_run:
            self.debugger.drop_update()
            self._pause(run, Stop.RUN_END)
        elif reason or (faulty and (stop_condition.at_fault or run.error)):
            self._pause(run, Stop.RUN_END, reason)
        elif stop_condition.watched_runs:
            stop_condition.watched_runs -= 1
        elif stop_condition.at_end and watched:
            self._pause(run, Stop.RUN_END)
        elif self._same_feed and not stop_condition.at_start:
            self._pause(
                run,
                Stop.RUN_END,
                "This run hit no breakpoint and no fault, and the next run would get the same inputs.",
            )

    def _plan(self, run: Run) -> Plan:
        debugger, stop_condition = self.debugger, self.debugger.stop_condition
        if stop_condition.unwatched_runs:
            stop_condition.unwatched_runs -= 1
            return Plan()
        if stop_condition.level is Level.UNWATCHED:
            return Plan() if stop_condition.at_start else _UNWATCHED
        stepping = Capability.STEP in run.runtime.capabilities and bool(stop_condition.at_node or debugger.breakpoints)
        # With the same feed every run ends in a stop, where its values will be wanted.
        level = Level.VALUES if self._same_feed else stop_condition.level
        suspects = self._has_spike if debugger.spikes and stop_condition.at_fault else None
        return Plan(
            level,
            stepping,
            self._strict,
            stop_condition.profile,
            stop_condition.selects,
            debugger.budget,
            suspects,
            counts_repeats=level is Level.CHECK and not stop_condition.at_start,
        )

    def _has_spike(self, run: Run) -> bool:
        assert self.debugger.spikes
        self.debugger.health.add(run)
        return self.debugger.spikes.may_be_faulty(run)

    def _breakpoint_hit(self, execution: Execution) -> str | None:
        for breakpoint in self.debugger.breakpoints:
            try:
                if not breakpoint.stops(execution):
                    continue
            except Exception as error:
                problem = describe_exception(error)
                return f"Breakpoint {breakpoint.number} ({breakpoint}) could not be tested: {problem}"
            breakpoint.hits += 1
            return f"Breakpoint {breakpoint.number}: {breakpoint}"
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
        # A sound filter may raise on a string or an empty tensor. One that raises on every tensor is broken, so stop.
        return "The filter raised an exception on every tensor." if search.error and not search.worked else None

    def _pause(self, run: Run, stop: Stop, reason: str | None = None, execution: Execution | None = None) -> None:
        """Take commands until one resumes the program. Raises Rewind if the run must first start again."""
        self._interact(run, stop, reason, execution)
        debugger = self.debugger
        if debugger.must_rewind:
            debugger.must_rewind = False
            state = self._active_runs[run]
            state.level, state.stepping = Level.VALUES, True
            state.replay_until = sum(not done.error for done in run.executions) - 1
            if run.pending:
                run.pending.on_restart = partial(self._restarted, run) if debugger.stop_condition.retries else None
            raise Rewind

    def _restarted(self, run: Run) -> None:
        """Stop at the start of a retried step, whose state has been put back."""
        with self.lock:
            if self.debugger.stop_condition.retries:  # unless the client that asked for it has gone
                reason = f"Step {run.step} is back at its start. Its update will use this pass."
                self._pause(run, Stop.RUN_START, reason)

    def _interact(self, run: Run, stop: Stop, reason: str | None, execution: Execution | None) -> None:
        debugger = self.debugger
        if run is not debugger.live_run:
            debugger.injections, debugger.skipped_run = [], None
        debugger.live_run = None if stop is Stop.NO_PROGRAM else run
        debugger.stop, debugger.reason, debugger.execution = stop, reason, execution
        debugger.show(run)
        debugger.paused = self._holds_terminal = True
        self.interrupted = False
        try:
            self.interface.interact()
        except BaseException:
            debugger.resume(StopCondition.detached())
            raise
        finally:
            if debugger.stop_condition.level is Level.UNWATCHED:
                self.release_terminal()
