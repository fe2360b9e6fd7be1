"""Runs a script or a module as Python would, unedited."""

import atexit
import builtins
import os
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.launcher.forks import ChildEnded
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.app.plugins import watch_this_fork
from tfdbg_cli.core.errors import BadInput, causes
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.patching import patch
from tfdbg_cli.trace.raw_stack import RawStack, call_from
from tfdbg_cli.trace.source import is_own_file


@dataclass(frozen=True)
class ProgramExit:
    """How the program ended."""

    status: int = 0
    exception: BaseException | None = None  # an uncaught exception, which has been printed already


@dataclass
class Worker:
    """The function that a `multiprocessing` process was started to run, with its arguments."""

    function: Callable[[], object]
    exception: Exception | None = None  # what it raised, which is for `multiprocessing` to report


_watching: list[ExitStack] = []  # of each script that is running


def run_worker(worker: Worker, attachment: Attachment) -> ProgramExit:
    def execute() -> None:
        worker.function()

    def keep(error: BaseException) -> int:
        if not isinstance(error, Exception):
            return _report_uncaught(error)
        worker.exception = error.with_traceback(_without_our_frames(error.__traceback__))
        return 1

    return _run_to_exit(execute, attachment, keep)


def stop_parents_watch() -> None:
    """In a fork that is to be watched by itself, remove the adapters that it has inherited."""
    while _watching:
        _watching.pop().close()
    watch_this_fork()


def run_script(name: str, arguments: Sequence[str], attachment: Attachment, is_module: bool = False) -> ProgramExit:
    process, ours = os.getpid(), _main_state()
    folder = os.getcwd() if is_module else str(Path(name).resolve().parent)
    search_path = sys.path if sys.flags.safe_path else sys.path[1:]  # without the folder that Python added for tfdbg
    # The flag -P is how tfdbg itself is started safely. Only the variable is meant for the script too.
    own_folders = [] if os.environ.get("PYTHONSAFEPATH") else [folder]
    _set_main_state([name, *arguments], [*own_folders, *search_path], ModuleType("__main__"))
    try:
        if is_module:
            _require_module(name)
        outcome = _run_to_exit(partial(_execute, name, is_module), attachment, _report_uncaught)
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


def _run_to_exit(
    execute: Callable[[], None], attachment: Attachment, report: Callable[[BaseException], int]
) -> ProgramExit:
    watching, thread = ExitStack(), threading.current_thread()

    def finish_open_runs(status: int) -> int:
        if threading.current_thread() is thread:  # an adapter must be removed by the thread that installed it
            with suppress(Exception, SystemExit):
                watching.close()
        return status

    try:
        with ending.if_cut_off(finish_open_runs), watching, ending.script_running():
            _watching.append(watching)
            watching.callback(_watching.clear)
            watching.enter_context(watching_all_runtimes(attachment))
            try:
                with _as_main_thread(watching):
                    execute()
            except SystemExit as request:
                if type(request) is SystemExit and not ending.is_stopping():  # our FaultFound is a subclass
                    _join_threads()
                raise
            _join_threads()
    except SystemExit as request:
        return ProgramExit(_status_of(request))
    except BaseException as error:
        return ProgramExit(report(error), error)
    return ProgramExit()


def _status_of(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return request.code or 0
    print_to_stderr(str(request.code))
    return 1


def _execute(name: str, is_module: bool) -> None:
    """Run the program in the current `__main__`. runpy's public functions remove theirs while threads still need it."""
    scope = vars(sys.modules["__main__"])
    scope["__builtins__"] = builtins
    # Stacks are captured at every op, and `call_from` keeps our own frames out of them.
    if is_module:
        call_from(RawStack(), runpy._run_module_as_main, [name], {})  # type: ignore[attr-defined]
    else:
        path = os.path.abspath(name)
        scope.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        call_from(RawStack(), exec, [compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), scope], {})


@contextmanager
def _as_main_thread(undo: ExitStack) -> Iterator[None]:
    """Make this thread seem to end with the block, as it does in a plain run. Some threads wait for just that."""
    ended = threading.Event()

    def join(timeout: float | None = None) -> None:
        ended.wait(timeout)

    patch(undo, threading.current_thread(), "join", join)
    patch(undo, threading.current_thread(), "is_alive", lambda: not ended.is_set())
    try:
        yield
    finally:
        ended.set()


def _join_threads() -> None:
    """Wait for the program's threads, as Python does at exit, since they may still make runs.

    A pool's workers are skipped: they end only when the interpreter shuts down.
    """
    while awaited := list(filter(_is_awaited, threading.enumerate())):
        for thread in awaited:
            thread.join()


def _is_awaited(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None) or thread
    return thread.is_alive() and not (thread.daemon or _belongs_to_pool(target))


def _belongs_to_pool(target: object) -> bool:
    return str(getattr(target, "__module__", "")).startswith(("concurrent.futures", "joblib"))


def _report_uncaught(error: BaseException) -> int:
    """Hand the exception to `sys.excepthook`, as Python would. Returns the exit status."""
    for cause in causes(error):
        cause.__traceback__ = _without_our_frames(cause.__traceback__)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as request:
        return _status_of(request)
    except BaseException as hook_error:
        hook_error.__suppress_context__ = True
        for heading, shown in ("Error in sys.excepthook:", hook_error), ("\nOriginal exception was:", error):
            print_to_stderr(heading)
            shown.__traceback__ = _without_our_frames(shown.__traceback__)
            sys.__excepthook__(type(shown), shown, shown.__traceback__)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for original in reversed(entries):
        file = original.tb_frame.f_code.co_filename
        if not (is_own_file(file) or file == "<frozen runpy>"):
            entry = TracebackType(entry, original.tb_frame, original.tb_lasti, original.tb_lineno)
    return entry
