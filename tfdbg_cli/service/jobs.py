"""The registry of this user's running jobs: a socket and a description for each process, in one private folder."""

import json
import os
import socket
import stat
import struct
import sys
import time
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tfdbg_cli.core.errors import BadInput

FOLDER_VARIABLE = "TFDBG_SOCKET_DIR"
_STARTING_SECONDS = 60  # a socket with no description may belong to a process that has not begun to listen yet


@dataclass(frozen=True)
class Job:
    """One process that can be attached to. The processes of one job of many ranks have the same `identity`."""

    pid: int
    identity: str
    mode: str  # what it runs under: "debug", "check", "record" or "wrap"
    command: str
    directory: str  # its working directory when it started
    started: float  # seconds since 1970
    parent: int
    rank: int | None = None
    world_size: int = 1
    recording: str | None = None
    board: str | None = None  # the name of the folder in which its ranks post their states
    has_prompt: bool = False  # of the job's ranks, this is the one at whose stop the job is paused

    @property
    def name(self) -> str:
        return f"process {self.pid}" + ("" if self.rank is None else f" (rank {self.rank})")

    @property
    def socket_path(self) -> Path:
        return folder() / f"{self.pid}{_suffix()}"


def folder() -> Path:
    """The same for a job and its client, even if a scheduler or a login gave them other variables.

    So it is not under TMPDIR, which SLURM often sets for each job, nor XDG_RUNTIME_DIR, which a logout removes.
    """
    return Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/tfdbg-{os.geteuid()}").absolute()


def require_private(path: Path) -> None:
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise BadInput(f"{path} must be a folder that only you can enter. Set {FOLDER_VARIABLE} to use another.")


def peer_of(connected: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end, as the kernel knows them."""
    if sys.platform == "darwin":  # SOL_LOCAL, with LOCAL_PEERPID and LOCAL_PEERCRED
        return connected.getsockopt(0, 2), struct.unpack_from("II", connected.getsockopt(0, 1, 76))[1]
    pid, user, _ = struct.unpack("iII", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def write_description(job: Job, socket_path: Path) -> None:
    partial = socket_path.with_suffix(".new")
    partial.write_text(json.dumps(asdict(job)))
    partial.replace(socket_path.with_suffix(".json"))


def remove(socket_path: Path) -> None:
    for suffix in (".new", ".json", ".sock"):
        with suppress(OSError):
            socket_path.with_suffix(suffix).unlink()


def remove_those_of_dead_processes() -> None:
    """A quick sweep for a job's start. It connects to no living job, of which there may be hundreds."""
    for path in _sockets():
        pid = int(path.name.partition("-")[0])
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError):
            _remove_if_stale(path)
        else:
            if pid == os.getpid():  # an earlier process had this number
                _remove_if_stale(path)


def running_jobs() -> list[Job]:
    """Oldest first, with a job's ranks together and in order. Stale sockets are removed on the way."""
    if not os.path.lexists(folder()):
        return []
    require_private(folder())
    jobs = []
    for path in _sockets():
        if not _remove_if_stale(path):
            with suppress(OSError, ValueError, TypeError):  # it is just starting or ending
                described = json.loads(path.with_suffix(".json").read_text())
                jobs.append(Job(**{name: described[name] for name in Job.__dataclass_fields__ if name in described}))
    began = {job.identity: job.started for job in sorted(jobs, key=lambda job: -job.started)}
    return sorted(jobs, key=lambda job: (began[job.identity], job.identity, job.rank or 0))


def ranks_of(job: Job) -> list[Job]:
    """The processes of that job on this machine, in the order of their ranks."""
    return [other for other in running_jobs() if other.identity == job.identity]


def with_rank(job: Job, rank: int) -> Job:
    ranks = ranks_of(job)
    for other in ranks:
        if (other.rank or 0) == rank:
            return other
    known = ", ".join(str(other.rank or 0) for other in ranks) or "none"
    raise BadInput(f"Rank {rank} of this job is not running on this machine. These are: {known}. (ranks shows all)")


def _suffix() -> str:
    """Machines may share the folder, and one machine's sockets all look stale from another."""
    return f"-{zlib.crc32(socket.gethostname().encode()):08x}.sock"


def _sockets() -> list[Path]:
    return [path for path in folder().glob(f"*{_suffix()}") if path.name.partition("-")[0].isdecimal()]


def _remove_if_stale(path: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        has_listened = path.with_suffix(".json").exists() or time.time() - path.stat().st_mtime > _STARTING_SECONDS
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            if has_listened:
                remove(path)
            return True
    return False
