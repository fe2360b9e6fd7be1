"""Runs the same tfdbg command in the ranks that a script starts itself.

A new Python process is followed if it is given a rank, or is a launcher of ranks. A `multiprocessing` process is
followed if torch's `spawn` starts it, or a file that makes a process group. A data loader's workers stay unwatched.
"""

import linecache
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tfdbg_cli.app.cli.entry import run_as_worker
from tfdbg_cli.app.launcher.script import Worker, stop_parents_watch
from tfdbg_cli.app.ranks.board import is_alive
from tfdbg_cli.app.ranks.job import FOLLOWED_VARIABLE, Job
from tfdbg_cli.core.streams import flush_standard_streams
from tfdbg_cli.recording.rank_info import UNKNOWN_SIZE, RankInfo
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.trace.source import is_own_file, is_user_file

_LAUNCHER_PROGRAMS = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}
_LAUNCHER_MODULES = (*_LAUNCHER_PROGRAMS.values(), "torch.distributed.launch", "accelerate.commands.launch")
_PYTHON_FLAGS = ("-u", "-B", "-O", "-OO", "-s", "-E")  # those that take no value, and leave tfdbg importable


@contextmanager
def following_ranks(job: Job, arguments: Namespace) -> Iterator[None]:
    from multiprocessing.process import BaseProcess  # imported here, so that a model or a recording opens sooner

    form = arguments.form
    flags = [*([] if form == "debug" else [form]), *(word for word in arguments.flags if word not in ("-m", "--"))]
    for name in ("output", "watches"):  # the script may change its working directory, and the last of a flag wins
        if (path := getattr(arguments, name, None)) and "://" not in str(path):
            flags.append(f"--{name}={os.path.abspath(os.path.expanduser(path))}")
    follower = _Follower(job, flags)
    with ExitStack() as undo:
        patch_function(undo, subprocess.Popen, "__init__", follower.follow_command)
        patch_function(undo, BaseProcess, "start", follower.follow_process)
        yield


class _Follower:
    def __init__(self, job: Job, flags: list[str]) -> None:
        self._job, self._flags = job, flags
        self._round = 0  # how many times the script has started its ranks before
        self._in_round: list[int] = []

    def follow_command(self, original: Function) -> Function:
        def start(child: "subprocess.Popen[Any]", args: Any, *others: Any, **options: Any) -> None:
            job, environment = self._job, options.get("env") or os.environ
            is_plain = isinstance(args, list | tuple) and not (others or options.get("shell"))
            words = self._under_tfdbg(list(map(os.fsdecode, args)), environment) if is_plain else None
            if words is None or os.getpid() != job.process:
                original(child, args, *others, **options)
                return
            job.starting_child()
            if job.prompt_stream and options.get("stdout") is None:
                options["stdout"] = job.prompt_stream
            original(child, words, **{**options, "env": {**environment, FOLLOWED_VARIABLE: job.board.name}})
            job.children.append(child.pid)

        return start

    def _under_tfdbg(self, words: list[str], environment: Mapping[str, str]) -> list[str] | None:
        """The command with tfdbg put before its script, or None if it is not one to follow."""
        program, *rest = words or [""]
        if module := _LAUNCHER_PROGRAMS.get(os.path.basename(program)):
            program, rest = sys.executable, ["-m", module, *rest]
        if not _is_this_python(program):
            return None
        count = next((position for position, word in enumerate(rest) if word not in _PYTHON_FLAGS), len(rest))
        python, target = [program, *rest[:count]], rest[count:]
        module = target[1] if target[:1] == ["-m"] and len(target) > 1 else None
        if module == "tfdbg_cli" or not (module or (target and target[0].endswith(".py"))):
            return None
        has_own_rank = any(environment.get(name) not in (None, os.environ.get(name)) for name in ("RANK", "LOCAL_RANK"))
        main = getattr(sys.modules["__main__"].__spec__, "name", None)
        if not (has_own_rank or module in _LAUNCHER_MODULES or main in _LAUNCHER_MODULES):
            return None
        return [*python, "-P", "-m", "tfdbg_cli", *self._flags, *target]

    def follow_process(self, original: Function) -> Function:
        def start(process: Any) -> None:
            job, caller = self._job, sys._getframe(1)
            while caller.f_back and is_own_file(caller.f_code.co_filename):
                caller = caller.f_back
            target = getattr(process, "_target", None)
            is_spawn = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
            is_users = target is not None and not process.daemon and _sets_up_ranks(caller.f_code.co_filename)
            if os.getpid() != job.process or not (is_spawn or is_users) or not _may_be_rank(job, is_spawn):
                original(process)
                return
            job.starting_child()
            if self._in_round and not any(map(is_alive, self._in_round)) and (not is_spawn or not process._args[1]):
                self._round, self._in_round = self._round + 1, []
            place = replace(RankInfo(len(self._in_round), UNKNOWN_SIZE), restarts=self._round)
            prompt = _Prompt(job.prompt_stream.fileno() if job.prompt_stream else None) if job.session else None
            if is_spawn:  # torch's wrapper reports the function's exception to the parent, so it stays outermost
                function, rank, *others = process._args
                place = replace(place, rank=rank, world_size=caller.f_locals.get("nprocs", UNKNOWN_SIZE))
                process._args = (_Rank(function, self._flags, job.board.name, place, prompt), rank, *others)
            else:
                process._target = _Rank(process._target, self._flags, job.board.name, place, prompt)
            original(process)
            job.children.append(process.pid)
            self._in_round.append(process.pid)

        return start


def _sets_up_ranks(file: str) -> bool:
    """Most processes that a script starts by hand are helpers, unless the same file makes a process group."""
    return is_user_file(file) and any("init_process_group" in line for line in linecache.getlines(file))


def _may_be_rank(job: Job, is_spawn: bool) -> bool:
    """What a rank starts is its helper, and so is a process of the user's own once the model is running."""
    return job.is_launcher or (job.is_alone and (is_spawn or not job.monitor.runs))


def _is_this_python(program: str) -> bool:
    """Another interpreter may not have tfdbg."""
    path = shutil.which(program) if program else None
    if path is None or os.path.dirname(os.path.abspath(path)) != os.path.dirname(sys.executable):
        return False
    return os.path.samefile(path, sys.executable)


@dataclass(frozen=True)
class _Prompt:
    """Gives a worker the streams that its prompt needs."""

    output: int | None  # the descriptor to print to, if the worker's own standard output is not the one

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _arrived_prompt, (None if self.output is None else DupFd(self.output),)

    def take_streams(self) -> None:
        with suppress(OSError):  # multiprocessing replaces sys.stdin, but leaves its descriptor open
            sys.stdin = os.fdopen(0, closefd=False)
        if self.output is not None:
            flush_standard_streams()
            os.dup2(self.output, 1)


def _arrived_prompt(output: Any) -> _Prompt:
    return _Prompt(output and output.detach())


@dataclass(frozen=True)
class _Rank:
    """Travels to a worker in place of its function, and runs that under tfdbg."""

    function: Callable[..., object]
    flags: Sequence[str]
    board: str
    place: RankInfo
    prompt: _Prompt | None

    def __call__(self, *args: object, **kwargs: object) -> None:
        stop_parents_watch()
        os.environ[FOLLOWED_VARIABLE] = self.board
        self.place.assign()
        if self.prompt:
            self.prompt.take_streams()
        worker = Worker(partial(self.function, *args, **kwargs))
        status = run_as_worker(self.flags, worker)
        if worker.exception:
            raise worker.exception
        if status:
            sys.exit(status)
