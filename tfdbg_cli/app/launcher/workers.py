"""Shields the program's worker processes from a Ctrl-C that is meant for the debugger: see `worker_shield.py`."""

import os
import runpy
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tfdbg_cli.app.launcher import worker_shield
from tfdbg_cli.runtimes.patching import Function, patch_function

_shielded: set[int] = set()  # process ids


def shield_workers(undo: ExitStack) -> None:
    """Shield every process that `multiprocessing` or `os.fork` starts, until `undo` closes."""
    from multiprocessing.process import BaseProcess

    if os.name == "posix":
        patch_function(undo, os, "fork", _shield_fork)
        patch_function(undo, os, "kill", _reach_shielded)
        patch_function(undo, BaseProcess, "start", _shield_spawn)


def interrupt_workers() -> None:
    """Pass on a Ctrl-C that is meant for the program."""
    for process in list(_shielded):
        with suppress(OSError):  # it has ended
            if os.getpgid(process) == os.getpgrp():
                os.kill(process, signal.SIGURG)


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A child inherits the blocked signal, which protects it until its shield is up."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _shield_fork(fork: Function) -> Function:
    def fork_shielded() -> int:
        with _ctrl_c_blocked():
            process: int = fork()
            if process:
                _shielded.add(process)
            else:
                _shielded.clear()
                worker_shield.shield()
        return process

    return fork_shielded


class _ShieldOnArrival:
    """Travels to a spawned worker with its Process object, and raises the shield as it is unpacked."""

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (worker_shield.__file__, None, "__shield__")


def _shield_spawn(start: Function) -> Function:
    def start_shielded(process: Any) -> None:
        from multiprocessing import get_start_method, resource_tracker

        if (getattr(process, "_start_method", None) or get_start_method()) == "fork":
            start(process)
            return
        resource_tracker.ensure_running()  # `start` would do this, and unblock the signal as it did so
        process._tfdbg_shield = _ShieldOnArrival()
        with _ctrl_c_blocked():
            start(process)
        _shielded.add(process.pid)

    return start_shielded


def _reach_shielded(kill: Function) -> Function:
    def kill_through_shield(process: int, number: int, /) -> None:
        kill(process, number)
        if number == signal.SIGINT and process in _shielded:
            kill(process, signal.SIGURG)

    return kill_through_shield
