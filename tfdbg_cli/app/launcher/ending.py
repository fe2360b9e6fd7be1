"""Sees to it that a command gives its answer and ends, however the program behaves.

A program may call `os._exit`, catch the SystemExit with which we stop it, or leave threads and processes that wait for
ever. All of this applies only in `owning_process`: a library must never end its host.
"""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from tfdbg_cli.core.errors import causes
from tfdbg_cli.core.streams import flush_standard_streams
from tfdbg_cli.runtimes.patching import patch

_POLL_SECONDS = 0.02
_IGNORED_SECONDS = 0.5  # how long a program may go on after it has caught our SystemExit
_BLOCKED_SECONDS = 5  # how long its clean-up may wait for its own threads and processes
_CLEAN_UP_SECONDS = 60
_WAITING_MODULES = ("threading", "queue", "selectors", "subprocess", "multiprocessing", "concurrent")

_exit_at_once = os._exit


@dataclass
class _Command:
    process: int = field(default_factory=os.getpid)
    last_steps: list[Callable[[int], int]] = field(default_factory=list)
    stop_requests: list[SystemExit] = field(default_factory=list)
    abandoned: bool = False
    script_running: bool = False
    finishing: threading.RLock = field(default_factory=threading.RLock)


_owned: list[_Command] = []


def _command() -> _Command | None:
    return _owned[-1] if _owned and _owned[-1].process == os.getpid() else None


@contextmanager
def owning_process() -> Iterator[None]:
    """For a command that is the whole purpose of its process."""
    with ExitStack() as undo:
        _owned.append(_Command())
        undo.callback(_owned.pop)
        patch(undo, os, "_exit", _exit_after_last_steps)
        yield


@contextmanager
def if_cut_off(last_step: Callable[[int], int]) -> Iterator[None]:
    """If the process has to end inside this block, call `last_step` first. It maps the exit status to a new one."""
    command = _command()
    if command is None:
        yield
        return
    command.last_steps.append(last_step)
    try:
        yield
    finally:
        with command.finishing:
            command.last_steps.remove(last_step)


def insist_on(request: SystemExit) -> None:
    """End the process soon, even if the program does not let `request` do so."""
    if (command := _command()) and command.script_running:
        command.abandoned = True
        command.stop_requests.append(request)
        if len(command.stop_requests) == 1:
            threading.Thread(target=_enforce, args=[command], name="tfdbg-exit", daemon=True).start()


def abandon_program() -> None:
    """Do not wait at exit for the threads and processes that the program has left."""
    if command := _command():
        command.abandoned = True


def is_stopping() -> bool:
    return bool((command := _command()) and command.stop_requests)


@contextmanager
def script_running() -> Iterator[None]:
    command = _command() or _Command()
    command.script_running = True
    try:
        yield
    finally:
        with command.finishing:  # if another thread is ending the process, wait here for that
            command.script_running = False


def is_program_over() -> bool:
    return bool((command := _command()) and not command.script_running)


def leave_if_abandoned(status: int) -> None:
    """Python would wait at exit for a producer whose consumer we have stopped, so exit without it."""
    command = _command()
    if not (command and command.abandoned):
        return
    _end_children(daemons_too=False)  # multiprocessing's own atexit hook ends those
    if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
        atexit._run_exitfuncs()
        flush_standard_streams()
        _exit_at_once(status)


def cut_off(status: int) -> NoReturn:
    """End the process and all that it has started, at once. No `finally` block or exit handler runs in any of them."""
    import psutil

    try:
        flush_standard_streams()
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a data loader's handler raises when a worker dies
        # Python's resource tracker ends when we do, after it has freed the workers' shared memory.
        children = [child for child in psutil.Process().children(recursive=True) if child.pid != _resource_tracker()]
        for child in children:
            with suppress(psutil.Error):
                child.kill()
    finally:
        _exit_at_once(status)


def _resource_tracker() -> int | None:
    module = sys.modules.get("multiprocessing.resource_tracker")
    return module._resource_tracker._pid if module else None


def _exit_after_last_steps(status: int, /) -> NoReturn:
    if command := _command():
        with command.finishing:
            try:
                while command.last_steps:
                    status = command.last_steps.pop()(status)
                if command.abandoned:
                    _end_children(daemons_too=True)
            finally:
                _exit_at_once(status)
    _exit_at_once(status)


def _enforce(command: _Command) -> None:
    """Let the program clean up, for as long as that is what it is doing."""
    main = threading.main_thread().ident or 0
    started = last_unwinding = last_working = time.monotonic()
    while command.script_running:
        now, frame = time.monotonic(), sys._current_frames()[main]
        if _is_unwinding(main):
            last_unwinding = now
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _WAITING_MODULES:
            last_working = now
        is_retrying = len(command.stop_requests) > 3 + threading.active_count()
        is_stuck = now - last_working > _BLOCKED_SECONDS or now - started > _CLEAN_UP_SECONDS
        if is_retrying or is_stuck or now - last_unwinding > _IGNORED_SECONDS:
            flush_standard_streams()
            with command.finishing:
                if command.script_running:
                    _exit_after_last_steps(0)
        time.sleep(_POLL_SECONDS)


def _is_unwinding(thread: int) -> bool:
    """Whether the thread is in a `finally`, `except` or `__exit__` that a SystemExit has led it to."""
    handled = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return any(isinstance(cause, SystemExit) for cause in causes(error))


def _end_children(daemons_too: bool) -> None:
    if multiprocessing := sys.modules.get("multiprocessing"):
        children = [child for child in multiprocessing.active_children() if daemons_too or not child.daemon]
        for child in children:
            child.terminate()
        for child in children:
            child.join(_BLOCKED_SECONDS)
            child.kill()
