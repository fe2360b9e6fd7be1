"""Runs a script or a module as Python would, unedited."""

import atexit
import builtins
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from tfdbg_cli.app.launcher.forks import ChildEnded
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.source import is_own_file


@dataclass(frozen=True)
class ProgramExit:
    """How the program ended."""

    status: int = 0
    exception: BaseException | None = None  # an uncaught exception, which has been printed already


def run_script(name: str, arguments: Sequence[str], attachment: Attachment, is_module: bool = False) -> ProgramExit:
    process, ours = os.getpid(), _main_state()
    folder = os.getcwd() if is_module else str(Path(name).resolve().parent)
    _set_main_state([name, *arguments], [folder, *sys.path[1:]], ModuleType("__main__"))
    try:
        if is_module:
            _require_module(name)
        outcome = _run_to_exit(name, attachment, is_module)
    finally:
        # The script's atexit hooks must see its own argv and `__main__`. Hooks run in reverse, so this one runs first.
        atexit.register(_set_main_state, *_main_state())
        _set_main_state(*ours)
    if os.getpid() != process:
        raise ChildEnded(outcome.status)
    return outcome


def _main_state() -> tuple[list[str], list[str], ModuleType]:
    return sys.argv, sys.path, sys.modules["__main__"]


def _set_main_state(argv: list[str], path: list[str], main: ModuleType) -> None:
    sys.argv, sys.path, sys.modules["__main__"] = argv, path, main


def _require_module(name: str) -> None:
    from importlib.util import find_spec

    # Check only the top package. Finding a submodule would import its parents before they can be watched.
    if not name.partition(".")[0].isidentifier() or find_spec(name.partition(".")[0]) is None:
        raise BadInput(f"No module named {name}.")


def _run_to_exit(name: str, attachment: Attachment, is_module: bool) -> ProgramExit:
    try:
        with watching_all_runtimes(attachment):
            try:
                _execute(name, is_module)
            except SystemExit as request:
                if type(request) is SystemExit:  # our FaultFound is a subclass, and must not wait for threads
                    _join_threads()
                raise
            _join_threads()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return ProgramExit(request.code or 0)
        print(request.code, file=sys.stderr)
        return ProgramExit(1)
    except (Exception, KeyboardInterrupt) as error:
        _print_without_our_frames(error)
        return ProgramExit(130 if isinstance(error, KeyboardInterrupt) else 1, error)
    return ProgramExit()


def _execute(name: str, is_module: bool) -> None:
    """Run the program in the current `__main__`. runpy's public functions remove theirs while threads still need it."""
    scope = vars(sys.modules["__main__"])
    scope["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    else:
        path = os.path.abspath(name)
        scope.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), scope)


def _join_threads() -> None:
    """Wait for the program's threads, as Python does at exit, since they may still make runs.

    A pool's workers are skipped: they end only when the interpreter shuts down.
    """
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None) or thread
        if not (thread.daemon or thread is threading.current_thread() or _belongs_to_pool(target)):
            thread.join()


def _belongs_to_pool(target: object) -> bool:
    return str(getattr(target, "__module__", "")).startswith(("concurrent.futures", "joblib"))


def _print_without_our_frames(error: BaseException) -> None:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if not (is_own_file(frame.filename) or "runpy" in frame.filename)
    ]
    sys.stderr.writelines(report.format())
