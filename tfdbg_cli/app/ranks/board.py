"""The folder through which the processes of one job, on one machine, hear of each other.

Each process writes only its own files and never waits for a reader, so a stuck rank cannot hold up another.
"""

import hashlib
import json
import os
import shutil
import socket
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.recording.format.folder import open_folder
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import Activity, RankState
from tfdbg_cli.recording.state_files import read_state, seal_state
from tfdbg_cli.service import jobs

_PAUSED_FILE = "paused"
_SILENT_SECONDS = 3.0
_ABANDONED_SECONDS = 60
# Together these are the same on every rank of a job, and differ between two jobs that run at once.
JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "PMI_JOBID",
)


def job_name() -> str:
    """A name that this process shares with the other ranks that its launcher started, and with no other process."""
    values = [os.environ.get(name) for name in JOB_VARIABLES]
    if RankInfo.of_this_process().world_size == 1:
        values.append(f"{os.getpid()} {time.time()}")
    elif not any(values):
        values.append(str(os.getppid()))
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class Board:
    """A file is named KIND-PID. Where the folder cannot be used, nothing is posted and the job goes on."""

    def __init__(self, name: str, since: float) -> None:
        """What a dead process posted before `since` belongs to an earlier job of the same name."""
        self.name = name
        self.since = since
        self._path: Path | None = None
        self._lock: int | None = None
        with suppress(OSError, BadInput, AttributeError):  # Windows has no user ids
            self._path = _boards() / name

    def post(self, kind: str, content: object) -> bool:
        return self._write(kind, json.dumps(content).encode())

    def post_state(self, state: RankState) -> None:
        self._write("state", seal_state(state))

    def withdraw(self, kind: str) -> None:
        if self._path:
            with suppress(OSError):
                (self._path / f"{kind}-{os.getpid()}").unlink()

    def posts(self, kind: str) -> dict[int, Any]:
        """By process id."""
        found = {}
        for process, path in self._files(kind).items():
            with suppress(OSError, ValueError):
                found[process] = json.loads(path.read_bytes())
        return found

    def states(self, processes: Collection[int] | None = None) -> dict[int, RankState]:
        """By process id. A rank that should have reported by now is marked as silent."""
        found = {}
        for process, path in self._files("state").items():
            if processes is not None and process not in processes:
                continue
            with suppress(BadInput):
                state = read_state(open_folder(path.parent), path.name)
                age = time.time() - state.time
                is_due = state.activity in (Activity.RUNNING, Activity.PAUSED)
                is_silent = is_due and (age > _SILENT_SECONDS or not is_alive(process))
                found[process] = replace(state, silent=age) if is_silent else state
        return found

    def mark_paused(self) -> None:
        if self._path:
            with suppress(OSError):
                (self._path / _PAUSED_FILE).touch()

    def has_been_paused(self) -> bool:
        """Asked at every run, so it is one system call."""
        return self._path is not None and os.access(f"{self._path}/{_PAUSED_FILE}", os.F_OK)

    def take_lock(self) -> bool:
        """False if another process has the job's lock. The system frees it if its holder is killed."""
        if self._path is None:
            return True
        import fcntl

        try:
            descriptor = os.open(self._path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError:  # with no board, each rank is by itself
            return True
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return False
        self._lock = descriptor
        return True

    def release_lock(self) -> None:
        descriptor, self._lock = self._lock, None
        if descriptor is not None:
            os.close(descriptor)

    def remove(self) -> None:
        """Delete this board, and those that ended jobs have left."""
        if self._path:
            shutil.rmtree(self._path, ignore_errors=True)
            self.remove_abandoned()
            with suppress(OSError):  # other jobs' boards are in it
                self._path.parent.rmdir()

    def remove_abandoned(self) -> None:
        if self._path is None:
            return
        with suppress(OSError):
            for board in self._path.parent.iterdir():
                is_old = time.time() - board.stat().st_mtime > _ABANDONED_SECONDS
                owners = (name.rpartition("-")[2] for name in os.listdir(board))
                if is_old and not any(owner.isdecimal() and is_alive(int(owner)) for owner in owners):
                    shutil.rmtree(board, ignore_errors=True)

    def _write(self, kind: str, content: bytes) -> bool:
        if self._path is None:
            return False
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            partial = self._path / f"partial{threading.get_ident()}-{os.getpid()}"
            partial.write_bytes(content)
            partial.replace(self._path / f"{kind}-{os.getpid()}")
        except OSError:
            return False
        return True

    def _files(self, kind: str) -> dict[int, Path]:
        found = {}
        if self._path:
            with suppress(OSError):
                for name in os.listdir(self._path):
                    prefix, _, process = name.rpartition("-")
                    if prefix == kind and process.isdecimal() and self._is_current(self._path / name, int(process)):
                        found[int(process)] = self._path / name
        return found

    def _is_current(self, path: Path, process: int) -> bool:
        try:
            return path.stat().st_mtime >= self.since or is_alive(process)
        except OSError:
            return False


def by_rank(states: dict[int, RankState]) -> list[RankState]:
    """One state for each rank. If a script has started its ranks more than once, the newest counts."""
    newest = {state.rank: state for state in sorted(states.values(), key=lambda state: state.time)}
    return [newest[rank] for rank in sorted(newest)]


def is_alive(process: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _boards() -> Path:
    folder = jobs.folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    jobs.require_private(folder)
    return folder / f"ranks-{socket.gethostname()}"
