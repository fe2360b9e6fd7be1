"""Keeps track of where this rank is, from a thread of its own, so that it can tell while the program is stuck."""

import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType

from tfdbg_cli.app.plugins import collectives_of
from tfdbg_cli.core.collective import Store
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import STALL_SECONDS, Activity, RankState
from tfdbg_cli.runtimes.declaration import Collectives
from tfdbg_cli.service.hidden_threads import start_hidden_thread
from tfdbg_cli.trace.control import Observer, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame, is_user_file

TICK_SECONDS = 0.5
_AFTERMATH_SECONDS = 5  # a rank that fails in a collective this soon after a stall has failed because of it

_collectives: list[Collectives] = []


def runtime_imported(package: str, undo: ExitStack, share_store: Callable[[Store | None], None]) -> None:
    """Call on the thread that imported it. An import on the monitor's thread could deadlock with the program's."""
    with suppress(Exception):
        if collectives := collectives_of(package):
            _collectives[:] = [collectives]
            collectives.share_store(undo, share_store)


class Monitor:
    """Samples the thread that made it, twice a second, and passes each state to `listeners`."""

    def __init__(self) -> None:
        self.place = RankInfo.of_this_process()
        self.listeners: list[Callable[[RankState], None]] = []
        self.is_paused: Callable[[], bool] = lambda: False
        self.runs = 0
        self.run: Run | None = None  # the one that is open
        self.step: int | None = None
        self._thread = threading.get_ident()
        self._progress: object = None
        self._progressed = time.monotonic()
        self._last_stall: RankState | None = None
        self._final: RankState | None = None
        self._stopped = threading.Event()
        self._sampling = threading.RLock()

    def start(self) -> None:
        if os.name == "posix":
            start_hidden_thread(self._keep_reporting)

    def stop(self) -> None:
        self._stopped.set()

    def report(self) -> None:
        state = self.state()
        for listener in self.listeners:
            with suppress(Exception):  # the program must come to no harm
                listener(state)

    def state(self) -> RankState:
        with self._sampling:
            return self._final or self._sample()

    def program_ended(self, status: int, error: BaseException | None) -> RankState:
        with self._sampling:
            if self._final is None:
                state = replace(self._sample(), frame=None, collective=None, stalled=0, activity=Activity.ENDED)
                self._final = self._failed(state, error) if status else state
            return self._final

    def _failed(self, state: RankState, error: BaseException | None) -> RankState:
        if error:
            state = replace(state, frame=_user_frame(reversed(list(traceback.walk_tb(error.__traceback__)))))
            for collectives in _collectives:
                with suppress(Exception):
                    state = replace(state, collective=collectives.failed_in(error))
        stall = self._last_stall
        if state.collective and stall and state.time - stall.time < _AFTERMATH_SECONDS:
            state = replace(stall, time=state.time)
        return replace(state, activity=Activity.FAILED)

    def _keep_reporting(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            self.report()

    def _sample(self) -> RankState:
        innermost = sys._current_frames().get(self._thread)
        run, now, is_paused = self.run, time.monotonic(), self.is_paused()
        self.step = (run.step if run else None) or self.step
        progress: object = self.runs
        collective = None
        for collectives in _collectives:
            with suppress(Exception):  # the program may be making or destroying a process group
                if place := collectives.place():
                    self.place = replace(self.place, rank=place[0], world_size=place[1])
                progress = self.runs, collectives.started()
                # A collective that has only just started is not worth the time that it takes to look it up.
                if innermost and progress == self._progress and now - self._progressed >= TICK_SECONDS:
                    collective = collectives.waited_in(innermost)
        if progress != self._progress or is_paused:
            self._progress, self._progressed = progress, now
        state = RankState(
            self.place.rank or 0,
            self.place.world_size,
            self.step,
            _user_frame(traceback.walk_stack(innermost)) if innermost else None,
            collective,
            Activity.PAUSED if is_paused else Activity.RUNNING,
            now - self._progressed,
            time.time(),
        )
        if state.stalled >= STALL_SECONDS:
            self._last_stall = state
        return state


def _user_frame(innermost_first: Iterable[tuple[FrameType, int]]) -> Frame | None:
    for frame, line in innermost_first:
        file = frame.f_code.co_filename
        if line and is_user_file(file) and not file.startswith("<"):
            return Frame(file, line, frame.f_code.co_qualname, code=linecache.getline(file, line).strip() or None)
    return None


class MonitoredObserver:
    """Passes every run on to another observer, and tells the monitor of it."""

    def __init__(self, observer: Observer, monitor: Monitor) -> None:
        self._observer, self._monitor = observer, monitor

    def run_starting(self, run: Run) -> Plan:
        monitor = self._monitor
        monitor.runs += 1
        monitor.run = run
        if run.rank is None and monitor.place.world_size != 1:
            run.rank = monitor.place.rank
        return self._observer.run_starting(run)

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._observer.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        monitor = self._monitor
        monitor.step = run.step or monitor.step
        if monitor.run is run:
            monitor.run = None
        self._observer.run_finished(run)
