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
class Ending:
    status: int = 0
    exception: BaseException | None = None  # one that the program did not catch; already printed


def run_script(name: str, arguments: Sequence[str], attachment: Attachment, is_module: bool = False) -> Ending:
    process, ours = os.getpid(), _identity()
    folder = os.getcwd() if is_module else str(Path(name).resolve().parent)
    _take_identity([name, *arguments], [folder, *sys.path[1:]], ModuleType("__main__"))
    try:
        if is_module:
            _require_module(name)
        ending = _ending_of(name, attachment, is_module)
    finally:
        atexit.register(_take_identity, *_identity())  # the last registered runs first, so before the script's hooks
        _take_identity(*ours)
    if os.getpid() != process:
        raise ChildEnded(ending.status)
    return ending


def _identity() -> tuple[list[str], list[str], ModuleType]:
    return sys.argv, sys.path, sys.modules["__main__"]


def _take_identity(argv: list[str], path: list[str], main: ModuleType) -> None:
    sys.argv, sys.path, sys.modules["__main__"] = argv, path, main


def _require_module(name: str) -> None:
    from importlib.util import find_spec

    # Only the top package: finding a submodule would import it before it can be watched.
    if not name.partition(".")[0].isidentifier() or find_spec(name.partition(".")[0]) is None:
        raise BadInput(f"No module named {name}.")


def _ending_of(name: str, attachment: Attachment, is_module: bool) -> Ending:
    try:
        with watching_all_runtimes(attachment):
            try:
                _execute(name, is_module)
            except SystemExit as request:
                if type(request) is SystemExit:  # ours is a subclass, and has a finding that must not wait
                    _await_threads()
                raise
            _await_threads()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return Ending(request.code or 0)
        print(request.code, file=sys.stderr)
        return Ending(1)
    except (Exception, KeyboardInterrupt) as error:
        _print_without_our_frames(error)
        return Ending(130 if isinstance(error, KeyboardInterrupt) else 1, error)
    return Ending()


def _execute(name: str, is_module: bool) -> None:
    """In the `__main__` that is in place. runpy's public functions take theirs away while threads still need it."""
    scope = vars(sys.modules["__main__"])
    scope["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    else:
        path = os.path.abspath(name)
        scope.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), scope)


def _await_threads() -> None:
    """Python waits for these at exit, and they may still make runs. A pool's workers end only after that."""
    for thread in threading.enumerate():
        maker = getattr(thread, "_target", None) or thread
        if not (thread.daemon or thread is threading.current_thread() or _is_pooled(maker)):
            thread.join()


def _is_pooled(maker: object) -> bool:
    return str(getattr(maker, "__module__", "")).startswith(("concurrent.futures", "joblib"))


def _print_without_our_frames(error: BaseException) -> None:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if not (is_own_file(frame.filename) or "runpy" in frame.filename)
    ]
    sys.stderr.writelines(report.format())
