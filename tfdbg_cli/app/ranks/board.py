"""The notice board through which the processes of one job hear of each other.

On one machine it is a folder, which works from before the ranks have met until after they are killed. Each process
writes only its own files and never waits for a reader, so a stuck rank cannot hold up another. In a job of several
machines, `network.py` adds the posts of the ranks elsewhere.
"""

import hashlib
import json
import os
import shutil
import socket
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfdbg_cli.app.ranks.network import SHARED_KINDS, Network, Post
from tfdbg_cli.core.collective import Store
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import Activity, RankState
from tfdbg_cli.recording.state_files import state_from, state_message
from tfdbg_cli.service import jobs

_PAUSED_FILE = "paused"
_SILENT_SECONDS = 3.0
_LOST_SECONDS = 60  # a rank on another machine that is silent for this long counts as dead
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
    """A file is named KIND-PID. Where the folder cannot be used, nothing is posted and the job goes on.

    A process is known by its process id, or by a negative number if it is on another machine: see `is_elsewhere`.
    """

    def __init__(self, name: str, since: float) -> None:
        """What a dead process posted before `since` belongs to an earlier job of the same name."""
        self.name = name
        self.since = since
        self._path: Path | None = None
        self._lock: int | None = None
        self._network: Network | None = None
        self._network_since = since
        self._own_posts: dict[str, object] = {}
        self._has_announced_pause = False
        with suppress(OSError, BadInput, AttributeError):  # Windows has no user ids
            self._path = _boards() / name

    def connect(self, store: Store) -> None:
        """Reach the ranks on other machines, if the job has any."""
        self.post("rank", store.rank)
        if len(self.living(self._files("state"))) < store.world_size:
            self._network = Network(store, self._network_since, self._touch_paused)
            self._network.join(dict(self._own_posts))

    def disconnect(self, reason: str = "ended") -> None:
        """The other ranks read the reason as a post of the kind "left"."""
        if self._network:
            self._network.leave(reason)

    def disconnect_for_new_store(self) -> None:
        network, self._network = self._network, None
        if network:
            network.leave_for_new_store()
            self._network_since = time.time()  # the new store may be the old one, with its posts

    def post(self, kind: str, content: object) -> bool:
        self._own_posts[kind] = content
        is_written = self._write(kind, json.dumps(content).encode())
        if self._network and kind in SHARED_KINDS:
            self._network.post(kind, content)
        return is_written

    def post_state(self, state: RankState) -> None:
        self.post("state", b64encode(state_message(state).SerializeToString()).decode())

    def withdraw(self, kind: str) -> None:
        if self._own_posts.pop(kind, None) is None or self._path is None:
            return
        with suppress(OSError):
            (self._path / f"{kind}-{os.getpid()}").unlink()
        if self._network and kind in SHARED_KINDS:
            self._network.post(kind, None)

    def posts(self, kind: str, processes: Collection[int] | None = None) -> dict[int, Any]:
        """By process."""
        elsewhere = {process: post.content for process, post in self._posts_elsewhere(kind, processes).items()}
        return {**self._posts_here(kind, processes), **elsewhere}

    def states(self, processes: Collection[int] | None = None) -> dict[int, RankState]:
        """By process. A rank that should have reported by now is marked as silent."""
        found = {process: _decoded(text) for process, text in self._posts_here("state", processes).items()}
        for process, post in self._posts_elsewhere("state", processes).items():
            found[process] = replace(_decoded(post.content), elsewhere=(post.host, post.pid))
        for process, state in found.items():
            age = time.time() - state.time
            is_dead = not (is_elsewhere(process) or is_alive(process))
            if state.activity in (Activity.RUNNING, Activity.PAUSED) and (age > _SILENT_SECONDS or is_dead):
                found[process] = replace(state, silent=age)
        return found

    def living(self, processes: Collection[int]) -> set[int]:
        """Those of the processes that are still running, as far as this one can tell."""
        living = {process for process in processes if not is_elsewhere(process) and is_alive(process)}
        if self._network and self._network.is_open:
            states, left = self._posts_elsewhere("state", processes), self._posts_elsewhere("left", processes)
            living |= {
                process for process in states.keys() - left if time.time() - states[process].time < _LOST_SECONDS
            }
        return living

    def mark_paused(self) -> None:
        """Make every rank read the board at each step from now on. Returns once those elsewhere have heard."""
        self._touch_paused()
        if self._network and not self._has_announced_pause:
            self._has_announced_pause = True
            self._network.post("paused", True)
            self._network.wait_for_all("paused")

    def has_been_paused(self) -> bool:
        """Asked at every run, so it is one system call."""
        return self._path is not None and os.access(f"{self._path}/{_PAUSED_FILE}", os.F_OK)

    def is_first_to_ask(self, name: str) -> bool:
        """Of processes on several machines that hold their machine's lock and ask with this name, true for one."""
        return self._network is None or self._network.is_first_to_ask(name)

    def take_lock(self) -> bool:
        """False if another process has this machine's lock. The system frees it if its holder is killed."""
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

    def _touch_paused(self) -> None:
        if self._path:
            with suppress(OSError):
                (self._path / _PAUSED_FILE).touch()

    def _posts_here(self, kind: str, processes: Collection[int] | None = None) -> dict[int, Any]:
        found = {}
        for process, path in self._files(kind).items():
            if processes is None or process in processes:
                with suppress(OSError, ValueError):
                    found[process] = json.loads(path.read_bytes())
        return found

    def _posts_elsewhere(self, kind: str, processes: Collection[int] | None) -> dict[int, Post]:
        ranks = None if processes is None else {~process for process in processes if is_elsewhere(process)}
        if self._network is None or kind not in SHARED_KINDS or ranks == set():
            return {}
        posts = self._network.posts(kind, ranks)
        here = set(self._posts_here("rank").values()) if posts else ()
        return {~rank: post for rank, post in posts.items() if rank not in here}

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


def is_elsewhere(process: int) -> bool:
    """A process id means nothing on another machine, so rank R there is known as ~R, which is negative."""
    return process < 0


def is_alive(process: int) -> bool:
    """For a process on this machine."""
    import psutil

    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _decoded(text: str) -> RankState:
    return state_from(pb.RankState.FromString(b64decode(text)))


def _boards() -> Path:
    folder = jobs.folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    jobs.require_private(folder)
    return folder / f"ranks-{socket.gethostname()}"
