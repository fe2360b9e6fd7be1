"""Lends a program's stops to a client in another process.

The client's requests arrive on its connection's thread. Those that need a pause must run on the program's stopped
thread, which has its frames and its framework's thread-local state, so they are handed over as tasks.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.progress import progress_to
from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.debugger.stop_condition import Stop, StopCondition
from tfdbg_cli.service.job_socket import Peer
from tfdbg_cli.trace.control import Level

if TYPE_CHECKING:
    from tfdbg_cli.debugger.breakpoints import Breakpoint
    from tfdbg_cli.service.server import Pause
    from tfdbg_cli.trace.run import Run

_POLL_SECONDS = 0.1
_Progress = tuple[str, int, int | None]


class _Cancelled(KeyboardInterrupt):
    """The client's Ctrl-C, as opposed to one that was meant for the program."""


@dataclass
class _Task:
    work: Callable[[], object]
    result: object = None
    error: Exception | None = None
    thread: int | None = None  # the thread that runs it, for as long as it may be cancelled
    is_done: bool = False


@dataclass(frozen=True)
class _Mode:
    """What the job was doing before a client took it."""

    stop_condition: StopCondition
    breakpoints: "list[Breakpoint]"
    shown: "Run | None"


class Handover:
    """At most one client, the holder, gets the program's stops. When it leaves, the job goes on as it did before.

    `serve` and `at_own_prompt` are for the program's threads. The rest is for the threads of connections.
    """

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.holder: Peer | None = None
        self.stop: Pause | None = None  # the stop that is open to a client now
        self.is_at_fault = False  # that stop is at the end of a faulty run
        self._is_at_own_prompt = False
        self._changed = threading.Condition()
        self._tasks: deque[_Task] = deque()
        self._mode: _Mode | None = None
        self._shown_before: Run | None = None
        self._is_leaving = False
        self._progress: _Progress | None = None

    # On the program's thread

    def serve(self, stop: "Pause", wait: float = 0) -> bool:
        """Run the holder's commands until one resumes the program. Raises SystemExit if one ends it.

        False if the stop is still the job's own to deal with: no client took it in `wait` seconds, or the holder left
        without seeing a fault at which the job would have stopped by itself.
        """
        debugger = self.controller.debugger
        self.is_at_fault, was_seen = self._is_at_fault(), False
        try:
            with self._changed:
                was_asked_for = self.holder is not None
                self.stop = stop
                self._changed.notify_all()
                if not self._changed.wait_for(lambda: self.holder, min(wait, threading.TIMEOUT_MAX)):
                    return False
                self._mode = self._mode or self._present_mode(was_asked_for)
            with progress_to(self._note_progress):
                while self.stop and (task := self._next_task()):
                    was_seen = True
                    self._run(task)
                    with self._changed:
                        if stop.exit or not debugger.paused:
                            self.stop = None
                        task.is_done = True
                        self._changed.notify_all()
            if stop.exit:
                raise stop.exit
            return not debugger.paused or self._leave_stop(was_seen)
        finally:
            with self._changed:
                self.stop = None
                self._changed.notify_all()

    @contextmanager
    def at_own_prompt(self) -> Iterator[None]:
        """Encloses a stop that the job's own front end has."""
        self._is_at_own_prompt = True
        try:
            yield
        finally:
            self._is_at_own_prompt = False

    def _note_progress(self, label: str, done: int, total: int | None) -> None:
        self._progress = label, done, total

    def _present_mode(self, was_asked_for: bool) -> _Mode:
        debugger = self.controller.debugger
        stop_condition = debugger.stop_condition
        if not was_asked_for and stop_condition.level is not Level.CHECK:
            stop_condition = StopCondition.detached()  # this is the one stop that the job was heading for
        return _Mode(stop_condition, debugger.breakpoints.copy(), self._shown_before)

    def _next_task(self) -> _Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._is_leaving)
            if self._is_leaving:
                return None
            return self._tasks.popleft()

    def _run(self, task: _Task) -> None:
        try:
            try:
                task.thread = threading.get_ident()
                task.result = task.work()
            finally:
                self._end_cancelling(task)
        except _Cancelled:
            task.error = Unsupported("Cancelled.")
        except Exception as error:
            task.error = error

    def _end_cancelling(self, task: _Task) -> None:
        with self._changed:
            task.thread = None
        _take_pending_exception()

    def _is_at_fault(self) -> bool:
        debugger = self.controller.debugger
        run = debugger.live_run
        if run is None or debugger.stop is not Stop.RUN_END or run is debugger.skipped_run:
            return False
        return self.controller.is_faulty(run)

    def _leave_stop(self, was_seen: bool) -> bool:
        """The holder has gone from a stop. Resume the program, unless that would pass over a fault that nobody saw."""
        debugger, is_at_fault = self.controller.debugger, self._is_at_fault()
        self._release()
        if is_at_fault and debugger.stop_condition.at_fault:
            debugger.show(debugger.live_run)
            if not was_seen:
                return False
            debugger.stop_condition = replace(debugger.stop_condition, passes_faults=True)
        debugger.resume(debugger.stop_condition)
        return True

    def _release(self) -> None:
        """Put back what the job was doing before the holder came. Call with the controller's lock held."""
        debugger = self.controller.debugger
        with self._changed:
            if mode := self._mode:
                debugger.stop_condition, debugger.breakpoints = mode.stop_condition, mode.breakpoints
                debugger.show(mode.shown)
            self.controller.interrupted = self._is_leaving = False
            self.holder = self.stop = self._mode = None
            self._changed.notify_all()

    # On a connection's thread

    def take(self, peer: Peer) -> None:
        """Make the client the holder. Raises Unsupported if somebody else has the program."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_leaving, timeout=1)
            if self.holder not in (None, peer):
                assert self.holder
                raise Unsupported(f"Another client, process {self.holder.pid}, has the job. End it to take over.")
            if self._is_at_own_prompt:
                raise Unsupported("The job is paused at its own prompt, so only commands that need no pause work here.")
            if self.holder is None:
                self.holder, self._shown_before = peer, self.controller.debugger.current_run
            self._changed.notify_all()

    def ask_for_stop(self) -> None:
        with self._changed:
            if self.stop is None:
                self.controller.interrupted = True

    def wait_for_stop(self, peer: Peer, label: str) -> bool:
        """False if the client cancelled the wait."""
        return self._wait(peer, lambda: self.stop is not None, lambda: (label, 0, None))

    def call(self, peer: Peer, work: Callable[[], object]) -> object:
        """Do the work on the stopped thread. If the client cancels or goes, the work gets a KeyboardInterrupt."""
        task = _Task(work)
        with self._changed:
            stop, self._progress = self.stop, None
            self._tasks.append(task)
            self._changed.notify_all()

        def is_over() -> bool:
            return task.is_done or stop is None or self.stop is not stop

        try:
            while not self._wait(peer, is_over, lambda: self._progress or ("Working", 0, None)):
                self._cancel(task)
        finally:
            self._cancel(task)
            with self._changed:
                self._tasks.clear()
        if not task.is_done:
            raise Unsupported("The program has left its stop, because of a signal.")
        if task.error:
            raise task.error
        return task.result

    def leave(self, peer: Peer) -> None:
        """Let the job go on in the mode that it had, if this client holds it."""
        with self._changed:
            if self.holder is not peer:
                return
            self._is_leaving = True
            self._changed.notify_all()
        with self.controller.lock:  # a stopped thread holds this lock, and releases the job itself
            if self.holder is peer:
                self._release()

    def _wait(self, peer: Peer, is_over: Callable[[], bool], progress: Callable[[], _Progress]) -> bool:
        """Wait, and keep the client informed. False if it cancels; raises ConnectionLost if it goes."""
        while True:
            with self._changed:
                if self._changed.wait_for(is_over, _POLL_SECONDS):
                    return True
            if peer.has_cancelled():
                return False
            peer.tell("progress", *progress())

    def _cancel(self, task: _Task) -> None:
        """Raise in the stopped thread, as Ctrl-C at the job's own prompt would. Native code finishes first."""
        with self._changed:
            if task.thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(task.thread), ctypes.py_object(_Cancelled))
                task.thread = None


def _take_pending_exception() -> None:
    """On entering any function, Python raises an exception that another thread has set for this one."""
