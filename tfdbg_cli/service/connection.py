"""A client's end of a job's socket: it sends one request at a time, and waits for the answer."""

import os
import socket
import threading
from contextlib import suppress
from typing import Any

from tfdbg_cli.core.errors import TfdbgError, Unsupported
from tfdbg_cli.core.progress import ProgressSink
from tfdbg_cli.service import jobs
from tfdbg_cli.service.jobs import Job
from tfdbg_cli.service.wire import Channel, ConnectionLost, OtherVersion

_HELLO_SECONDS = 10.0


class NoAnswer(TfdbgError):
    """The process is alive, but did not answer in time."""


class Connection:
    """Raises ConnectionLost if the job has ended or refuses, and NoAnswer if it stays silent."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._number = 0
        self._lock = threading.Lock()  # line mode completes a name on a thread of its own
        self._channel = Channel(socket.socket(socket.AF_UNIX), is_job=False)
        try:
            self._connect()
            self.request("hello", timeout=_HELLO_SECONDS)
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        connecting = self._channel.socket
        connecting.settimeout(_HELLO_SECONDS)
        try:
            connecting.connect(str(self.job.socket_path))
        except (BlockingIOError, TimeoutError):  # its queue of connections is full
            raise self._no_answer() from None
        except OSError as error:
            raise ConnectionLost(f"Cannot attach to {self.job.name}: {error.strerror or error}.") from None
        connecting.settimeout(None)
        if jobs.peer_of(connecting)[1] != os.geteuid():
            raise ConnectionLost(f"Cannot attach to {self.job.name}: it belongs to another user.")

    def request(
        self, name: str, *arguments: object, timeout: float | None = None, progress: ProgressSink | None = None
    ) -> Any:
        """The job's answer. Raises Unsupported, with the job's words, if it could not give one.

        `progress` hears of long work. Ctrl-C, or a KeyboardInterrupt from `progress`, asks the job to cancel the work
        and waits for its answer. A second one is raised.
        """
        with self._lock:
            self._number += 1
            with suppress(ConnectionLost):  # a job that refuses says why before it hangs up, so read on
                self._channel.send(self._number, name, *arguments)
            try:
                return self._answer(timeout, progress)
            except KeyboardInterrupt:
                if progress is None:
                    raise
                self._channel.send(self._number, "cancel")
                return self._answer(timeout, progress)

    def _answer(self, timeout: float | None, progress: ProgressSink | None) -> Any:
        while True:
            try:
                number, kind, *values = self._channel.receive(timeout)
            except TimeoutError:
                raise self._no_answer() from None
            except OtherVersion as error:
                raise OtherVersion(f"Cannot attach to {self.job.name}. {error} Use the job's own tfdbg.") from None
            if kind == "refused":
                raise ConnectionLost(f"Cannot attach to {self.job.name}. {values[0]}")
            if number != self._number:  # it belongs to a request that was given up
                continue
            if kind == "result":
                return values[0]
            if kind == "error":
                raise Unsupported(values[0])
            if progress:
                progress(*values)

    def _no_answer(self) -> NoAnswer:
        return NoAnswer(
            f"No answer from {self.job.name}. It may be suspended, or in native code that holds Python's global lock."
        )

    def close(self) -> None:
        self._channel.socket.close()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
