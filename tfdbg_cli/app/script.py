"""Runs a script or a module as Python would, unedited."""

import os
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tfdbg_cli.app.hooks import watching_all_runtimes
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.source import is_own_file


@dataclass(frozen=True)
class Ending:
    status: int = 0
    exception: BaseException | None = None  # one that the program did not catch; already printed


def run_script(name: str, arguments: Sequence[str], attachment: Attachment, is_module: bool = False) -> Ending:
    saved = sys.argv, sys.path[0]
    sys.argv, sys.path[0] = [name, *arguments], os.getcwd() if is_module else str(Path(name).resolve().parent)
    try:
        if is_module:
            _require_module(name)
        return _ending_of(name, attachment, is_module)
    finally:
        sys.argv, sys.path[0] = saved


def _require_module(name: str) -> None:
    from importlib.util import find_spec

    # Only the top package: finding a submodule would import it before it can be watched.
    if not name.partition(".")[0].isidentifier() or find_spec(name.partition(".")[0]) is None:
        raise BadInput(f"No module named {name}.")


def _ending_of(name: str, attachment: Attachment, is_module: bool) -> Ending:
    try:
        with watching_all_runtimes(attachment):
            if is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(name), run_name="__main__")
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
