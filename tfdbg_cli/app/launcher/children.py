"""Notes the processes and threads that a program starts and tfdbg does not watch, so that its verdict names them."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.core.unseen import Unseen, note_unseen, report_unseen
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.trace.source import is_own_file, is_user_file

_ADVICE = "Start each worker under tfdbg, or use tfdbg_cli.debug() inside it."
_SPAWNED = Unseen("child processes", f"a spawned process runs unwatched. {_ADVICE}")
_CHILD = Unseen("child processes", f"Child processes are not watched. {_ADVICE}")
_THREAD = Unseen("ops outside modules on other threads", "On other threads only module calls are watched.")


def note_children(undo: ExitStack, misses_threads: Callable[[], bool]) -> None:
    """Until `undo` closes. `misses_threads` says whether a runtime in use is watched in full on one thread only.

    Helpers that a library starts, such as a data loader's workers, are left out: they do not run the model, and what
    they hand to it is checked.
    """
    from multiprocessing.process import BaseProcess  # imported here, so that a model or a recording opens sooner

    def after(owner: object, name: str, note: Callable[..., None]) -> None:
        def decorate(original: Function) -> Function:
            def start_and_note(*args: Any, **kwargs: Any) -> Any:
                started = original(*args, **kwargs)
                note(*args[:1])
                return started

            return start_and_note

        patch_function(undo, owner, name, decorate)

    def note_thread(thread: threading.Thread) -> None:
        # A pool or a queue of processes starts threads too, which only carry messages.
        starter = str(sys._getframe(2).f_globals.get("__name__"))
        is_courier = starter.startswith(("multiprocessing", "concurrent.futures.process"))
        if misses_threads() and not is_courier and _is_asked_by_user():
            note_unseen(_THREAD)

    after(BaseProcess, "start", _note_process)
    after(subprocess.Popen, "__init__", _note_command)
    after(threading.Thread, "start", note_thread)
    if hasattr(os, "fork"):
        after(os, "fork", _note_fork)


def _is_followed(process: int | None) -> bool:
    return bool((job := current_job()) and process in job.children)


def _note_process(process: Any) -> None:
    if _is_followed(process.pid):
        return
    if not process.daemon and getattr(vars(process).get("_popen"), "method", "fork") != "fork":
        report_unseen(_SPAWNED)
    elif not process.daemon or _is_asked_by_user():
        note_unseen(_CHILD)


def _note_fork() -> None:
    is_for_process = str(sys._getframe(2).f_globals.get("__name__")).startswith("multiprocessing")  # noted as that
    if _is_asked_by_user() and not is_for_process:
        note_unseen(_CHILD)


def _note_command(child: "subprocess.Popen[Any]") -> None:
    if _is_followed(child.pid):
        return
    words = [str(word) for word in child.args] if isinstance(child.args, list | tuple) else str(child.args).split()
    runs_script = any(word.endswith(".py") and is_user_file(word) for word in words)
    runs_python = any(os.path.basename(word).startswith("python") for word in words[:1])
    if runs_script or (runs_python and _is_asked_by_user()):
        note_unseen(_CHILD)


def _is_asked_by_user() -> bool:
    """Whether the call in progress comes from the user's code, by way of the standard library at most."""
    frame = sys._getframe().f_back
    while frame:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        is_starter = package in ("threading", "multiprocessing", "concurrent", "asyncio", "subprocess")
        if not (is_starter or (is_own_file(file) and os.path.dirname(file) == os.path.dirname(__file__))):
            return is_user_file(file)
        frame = frame.f_back
    return False
