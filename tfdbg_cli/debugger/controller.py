"""The observer that decides when to stop, and stops by not returning."""

import os
import threading
from typing import Protocol

from tfdbg_cli.analysis.origin.search import find_fault, may_have_fault
from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.debugger.goal import FilterSearch, Goal, Stop
from tfdbg_cli.debugger.kept_runs import make_room
from tfdbg_cli.debugger.state import Debugger
from tfdbg_cli.trace.control import Level, Plan, Rewind
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Capability, Run


class Host(Protocol):
    """Whatever shows the debugger to a person."""

    def interact(self) -> None:
        """Take commands until one resumes the program."""

    def progress(self, label: str, done: int, total: int | None) -> None: ...

    def release(self) -> None:
        """The program has the terminal again."""


class Controller:
    """Threads run freely, and take turns at the prompt."""

    def __init__(self, debugger: Debugger, host: Host, *, strict: bool = False, same_feed: bool = False) -> None:
        """`same_feed` says that every run gets the same input, so waiting for a different outcome is futile."""
        self.debugger = debugger
        self.interrupted = False
        self._host = host
        self._strict = strict
        self._same_feed = same_feed
        self._lock = threading.RLock()
        self.process = os.getpid()
        self._count = 0
        self._kept: list[Run] = []
        self._levels: dict[Run, Level] = {}  # of the runs under way, as the debugger itself wants them
        self._catch_up: dict[Run, int] = {}  # positions that a rewound run passes without stopping
        self._holds_terminal = False
        debugger.runs = self._kept

    def run_starting(self, run: Run) -> Plan:
        if os.getpid() != self.process:  # a forked worker shares our terminal, and perhaps a held lock
            return Plan()
        debugger = self.debugger
        with self._lock:
            if debugger.paused:  # called from the prompt, by a user's handler
                return Plan()
            self._count += 1
            run.number = self._count
            if self.interrupted:
                self._pause(run, Stop.RUN_START, "Interrupted.")
            elif debugger.goal.at_start and not debugger.goal.unwatched_runs:
                self._pause(run, Stop.RUN_START)
            plan = self._plan(run)
            self._levels[run] = plan.level
            if plan.level > Level.CHECK:
                make_room(self._kept)
            else:
                self._release()
        for companion in debugger.companions:
            plan |= companion.run_starting(run)
        return plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        if run not in self._levels:
            return
        if run not in self._kept:
            for companion in self.debugger.companions:
                companion.node_finished(run, execution)
        if self._levels[run] <= Level.CHECK or execution.position <= self._catch_up.get(run, -1):
            return
        with self._lock:
            goal = self.debugger.goal
            if goal.level is Level.UNWATCHED:
                return
            if goal.search and not goal.search.passed:
                self._search(goal.search, execution)
            reason = self._breakpoint_hit(execution) if goal.breakpoints else None
            if reason or (goal.at_node and (execution.error or goal.at_node(execution))):
                self._pause(run, Stop.NODE, reason, execution)
            else:
                total = len(run.graph.nodes)
                self._host.progress("Running", execution.position, total if execution.position < total else None)

    def run_finished(self, run: Run) -> None:
        level = self._levels.get(run)
        if level is None:
            return
        rewound = False
        try:
            self._finish(run, level)
        except Rewind:
            rewound = True
            raise
        finally:
            if not rewound:
                del self._levels[run]
                self._catch_up.pop(run, None)
                with self._lock:
                    self._release()

    def program_ended(self) -> None:
        """Offer a last look if the person is still waiting for a stop."""
        debugger = self.debugger
        with self._lock:
            if debugger.goal.level > Level.CHECK and self._kept and self._kept[-1] is not debugger.current_run:
                self._pause(self._kept[-1], Stop.NO_PROGRAM, "The program ended before the next stop.")
            self._release()

    def _finish(self, run: Run, level: Level) -> None:
        debugger = self.debugger
        if run not in self._kept:
            for companion in debugger.companions:
                companion.run_finished(run)
        faulty = level > Level.UNWATCHED and may_have_fault(run) and find_fault(run, debugger.ignore).is_fault
        with self._lock:
            goal = debugger.goal
            if run not in self._kept and (faulty or level > Level.CHECK or debugger.watcher.watches):
                if level <= Level.CHECK:
                    make_room(self._kept)
                self._kept.append(run)
            if level is Level.UNWATCHED or goal.level is Level.UNWATCHED:
                return
            reason = self._search_outcome(goal.search, run) if goal.search else None
            if reason or run.error or (faulty and goal.at_fault):
                self._pause(run, Stop.RUN_END, reason)
            elif goal.watched_runs:
                goal.watched_runs -= 1
            elif goal.at_end and level > Level.CHECK:
                self._pause(run, Stop.RUN_END)
            elif self._same_feed:
                self._pause(run, Stop.RUN_END, "Nothing stopped this run, and the next would get the same feed.")

    def _plan(self, run: Run) -> Plan:
        debugger, goal = self.debugger, self.debugger.goal
        if goal.unwatched_runs:
            goal.unwatched_runs -= 1
            return Plan()
        if goal.level is Level.UNWATCHED:
            return Plan()
        stepping = Capability.STEP in run.runtime.capabilities and bool(goal.at_node or debugger.breakpoints)
        level = Level.VALUES if self._same_feed else goal.level  # it will stop at the end of this run regardless
        return Plan(level, stepping, self._strict, goal.profile, goal.selects, debugger.budget)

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
        selects = self.debugger.goal.selects
        if search.exclude and search.exclude.match(execution.node.name):
            return
        for tensor in execution.outputs:
            if selects is None or selects(execution.node, tensor):
                try:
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
            debugger.resume(Goal.detached())
            self._release()
            raise
        if debugger.goal.level is Level.UNWATCHED:
            self._release()
        if debugger.must_rewind:
            debugger.must_rewind = False
            done = [each for each in run.executions if not each.error]
            self._catch_up[run] = len(done) - 1
            self._levels[run] = Level.VALUES
            raise Rewind

    def _release(self) -> None:
        if self._holds_terminal:
            self._holds_terminal = False
            self._host.release()
