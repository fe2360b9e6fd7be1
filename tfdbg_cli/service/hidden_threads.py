"""Threads that work beside the program without its noticing them."""

import _thread
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

_FORK_FILTER = ("ignore", re.compile(r"This process \(pid=\d+\) is multi-threaded"), DeprecationWarning, None, 0)

_running: dict[Callable[[], None], int] = {}  # the id of each hidden thread; 0 until it has begun


def start_hidden_thread(function: Callable[[], None]) -> None:
    """Start a daemon thread that `threading` does not list, and to which the kernel delivers no signal."""

    def run() -> None:
        try:
            _running[run] = _thread.get_ident()
            function()
        finally:
            _running.pop(run, None)
            # A library that asks for the current thread makes `threading` list it. Before Python 3.13 that is for ever.
            threading._active.pop(_thread.get_ident(), None)  # type: ignore[attr-defined]

    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)  # the new thread inherits this
    try:
        _running[run] = 0
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _filter_fork_warning() -> None:
    """From Python 3.12 on, `os.fork` warns if the process has threads. Ours alone must not set that off."""
    # The list is edited in place, since `warnings.filterwarnings` makes Python repeat warnings that it has shown.
    filters: Any = warnings.filters
    if _FORK_FILTER in filters:
        filters.remove(_FORK_FILTER)
    if _running and all(thread.ident in (*_running.values(), _thread.get_ident()) for thread in threading.enumerate()):
        filters.insert(0, _FORK_FILTER)


if sys.version_info >= (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_filter_fork_warning, after_in_child=_running.clear)
