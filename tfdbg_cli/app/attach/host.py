"""Makes this process a job that `tfdbg attach` can find. All of its debuggers share one socket."""

from __future__ import annotations

import atexit
import os
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfdbg_cli.core.errors import TfdbgError, Unsupported
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.service.handover import Handover
from tfdbg_cli.service.job_socket import JobSocket, Peer, Prompt
from tfdbg_cli.service.jobs import Job

if TYPE_CHECKING:
    from tfdbg_cli.shell.dispatcher import Shell

IDENTITY_VARIABLE = "TFDBG_JOB"

# Requests that are answered on a connection's own thread, even while the program is stuck. They return plain data.
REQUESTS: dict[str, Callable[..., object]] = {}

# Variables that all the ranks of one job share, and no two jobs on one machine do. The innermost launcher comes first.
_JOB_VARIABLES = (
    (IDENTITY_VARIABLE,),
    ("MASTER_ADDR", "MASTER_PORT"),
    ("PMIX_NAMESPACE",),
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)

_lock = threading.RLock()
_hosts: weakref.WeakSet[Host] = weakref.WeakSet()
_socket: JobSocket | None = None


class Host:
    """Offers one debugger to clients until `close`. If no socket can be made, it says so and the job goes on.

    `make_shell` is called when the first client comes, since a job that nobody attaches to needs no commands.
    """

    def __init__(
        self, controller: Controller, make_shell: Callable[[], Shell], mode: str, recording: str | None = None
    ) -> None:
        global _socket
        self.handover = Handover(controller)
        self.make_shell = make_shell
        with _lock:
            _hosts.add(self)
            if _socket is None and sys.platform in ("linux", "darwin"):
                try:
                    _socket = JobSocket(_this_job(mode, recording), REQUESTS, _open_prompt)
                except (OSError, TfdbgError, RuntimeError) as error:
                    print_to_stderr(f"tfdbg: the job goes on, but cannot be attached to. ({error})")

    def close(self) -> None:
        with _lock:
            _hosts.discard(self)
            if not list(_hosts):
                close_socket()


def this_job() -> Job | None:
    """This process's description, or None if it is not listening."""
    return _socket.job if _socket else None


def describe_job(**changes: Any) -> None:
    """Change fields of this process's description."""
    if _socket:
        _socket.describe(**changes)


def _this_job(mode: str, recording: str | None) -> Job:
    place = RankInfo.of_this_process()
    if recording and "://" not in recording:
        recording = os.path.realpath(recording)
    return Job(
        pid=os.getpid(),
        identity=_identity(place),
        mode=mode,
        command=shlex.join([os.path.basename(word) for word in sys.argv[:1]] + sys.argv[1:]),
        directory=os.getcwd(),
        started=time.time(),
        parent=os.getppid(),
        rank=place.rank,
        world_size=place.world_size,
        recording=recording,
    )


def _identity(place: RankInfo) -> str:
    if place.rank is None:
        return f"process {os.getpid()}"
    for names in _JOB_VARIABLES:
        if all(name in os.environ for name in names):
            return ":".join(os.environ[name] for name in names)
    return f"process {os.getppid()}"


def _open_prompt(peer: Peer) -> Prompt:
    """Of several debuggers, a client gets the one that waits at a stop, or else the one that saw the latest run."""
    from tfdbg_cli.service.attached import AttachedPrompt

    def urgency(host: Host) -> tuple[bool, float]:
        passed = host.handover.controller.debugger.passed_runs
        return host.handover.stop is not None, passed[-1].ended if passed else 0

    host, job = max(list(_hosts), key=urgency, default=None), this_job()
    if host is None or job is None:
        raise Unsupported("The job is no longer under the debugger.")
    return AttachedPrompt(host.make_shell(), host.handover, peer, job)


@atexit.register
def close_socket() -> None:
    global _socket
    closing, _socket = _socket, None
    if closing:
        closing.close()


def _forget_in_child() -> None:
    global _lock, _socket
    _lock = threading.RLock()
    _hosts.clear()
    inherited, _socket = _socket, None
    if inherited:
        inherited.close_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
