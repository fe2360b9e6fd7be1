"""A job's end of `tfdbg attach`: one Unix socket for the process, and a thread for each client.

Only these threads read or write a connection, so a client that stalls holds up nothing but its own thread. They are
hidden from the program: `threading` does not list them, they take no signal, and they do not delay its exit.
"""

import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from tfdbg_cli.core.errors import TfdbgError, describe_exception
from tfdbg_cli.service import jobs
from tfdbg_cli.service.hidden_threads import start_hidden_thread
from tfdbg_cli.service.jobs import Job
from tfdbg_cli.service.wire import Channel, ConnectionLost, OtherVersion, TooLarge

_MAX_CLIENTS = 32
_HELLO_SECONDS = 10
_SECONDS_BETWEEN_CLIENTS = 0.005  # so that a client which connects in a loop cannot keep the GIL from the program
_LAST_REPLY_SECONDS = 0.5


class Peer:
    """A client, as the code that answers one of its requests sees it. Use it on the connection's own thread."""

    def __init__(self, channel: Channel, pid: int) -> None:
        self.pid = pid
        self.channel = channel
        self.has_said_hello = False
        self._request = 0
        self._next_request: list[Any] | None = None

    def next_request(self) -> tuple[str, list[Any]]:
        message, self._next_request = self._next_request, None
        self._request, name, *arguments = message or self.channel.receive(
            None if self.has_said_hello else _HELLO_SECONDS
        )
        return name, arguments

    def tell(self, kind: str, *values: object) -> None:
        self.channel.send(self._request, kind, *values)

    def has_cancelled(self) -> bool:
        """Whether it has stopped waiting for this request's answer. Raises ConnectionLost if it has gone."""
        with suppress(TimeoutError):
            self._next_request = self._next_request or self.channel.receive(timeout=0)
        return self._next_request is not None


class Prompt(Protocol):
    """Answers one client's requests to the debugger."""

    def answer(self, name: str, arguments: list[Any]) -> object: ...

    def close(self) -> None:
        """The client has gone."""


class JobSocket:
    """Listens until `close`. Raises OSError or BadInput if the socket cannot be made.

    `requests` are answered on the connection's thread, with no help from the program, and so even while that is stuck.
    Any other request goes to the prompt that `open_prompt` makes for the client.
    """

    def __init__(
        self, job: Job, requests: Mapping[str, Callable[..., object]], open_prompt: Callable[[Peer], Prompt]
    ) -> None:
        self.job = job
        self._requests = requests
        self._open_prompt = open_prompt
        self._peers: list[Peer] = []
        self._path = job.socket_path
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        jobs.require_private(self._path.parent)
        jobs.remove_those_of_dead_processes()
        self._socket = _off_standard_descriptors(socket.socket(socket.AF_UNIX))
        try:
            self._socket.bind(str(self._path))
        except OSError:
            self._socket.close()
            raise
        try:
            self._path.chmod(0o600)
            self._socket.listen()
            jobs.write_description(job, self._path)
            start_hidden_thread(self._accept_clients)
        except BaseException:
            self.close()
            raise

    def describe(self, **changes: Any) -> None:
        """Change fields of the job's description, such as a rank that has only now become known."""
        self.job = replace(self.job, **changes)
        with suppress(OSError):
            jobs.write_description(self.job, self._path)

    def close(self) -> None:
        jobs.remove(self._path)
        if self._is_ours():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # this wakes the thread in `accept`
            self._socket.close()
        self._socket.detach()
        for peer in self._peers.copy():
            _hang_up(peer, socket.SHUT_RD)
        deadline = time.monotonic() + _LAST_REPLY_SECONDS
        while self._peers and time.monotonic() < deadline:  # let the answer to `exit` go out
            time.sleep(0.002)

    def close_in_child(self) -> None:
        """After a fork. With the child's copies open, a dead job would look alive."""
        if self._is_ours():
            self._socket.close()
        self._socket.detach()
        for peer in self._peers:
            peer.channel.socket.close()

    def _is_ours(self) -> bool:
        """False if the program has closed the descriptor, whose number may now stand for a file of its own."""
        try:
            return bool(self._socket.getsockname() == str(self._path))
        except OSError:
            return False

    def _accept_clients(self) -> None:
        while self._is_ours():
            with suppress(OSError, RuntimeError):  # the process may be out of descriptors, or of threads
                self._admit(self._socket.accept()[0])
            time.sleep(_SECONDS_BETWEEN_CLIENTS)

    def _admit(self, connected: socket.socket) -> None:
        channel = Channel(_off_standard_descriptors(connected), is_job=True)
        pid, user = jobs.peer_of(channel.socket)
        silent = [peer for peer in self._peers.copy() if not peer.has_said_hello]
        if user != os.geteuid():
            _refuse(channel, "Only the user who runs a job may attach to it.")
        elif len(self._peers) >= _MAX_CLIENTS and not silent:
            _refuse(channel, f"The job has {_MAX_CLIENTS} clients already.")
        else:
            if len(self._peers) >= _MAX_CLIENTS:
                _hang_up(silent[0], socket.SHUT_RDWR)
            peer = Peer(channel, pid)
            self._peers.append(peer)
            start_hidden_thread(lambda: self._serve(peer))

    def _serve(self, peer: Peer) -> None:
        prompt: Prompt | None = None
        try:
            if peer.next_request()[0] != "hello":
                return
            peer.has_said_hello = True
            peer.tell("result", None)
            while True:
                name, arguments = peer.next_request()
                if name == "cancel":  # it has done its work, by ending the request before it
                    continue
                try:
                    if name in self._requests:
                        result = self._requests[name](*arguments)
                    else:
                        prompt = prompt or self._open_prompt(peer)
                        result = prompt.answer(name, arguments)
                    peer.tell("result", result)
                except ConnectionLost:
                    raise
                except TooLarge as error:
                    peer.tell("error", f"{error} Write the output to a file, with: COMMAND > FILE")
                except Exception as error:
                    peer.tell("error", describe_exception(error))
                    time.sleep(_SECONDS_BETWEEN_CLIENTS)
        except OtherVersion:
            _refuse(peer.channel, "")  # the header tells the client our version
        except (TfdbgError, OSError):
            pass
        finally:
            peer.channel.socket.close()
            self._peers.remove(peer)
            if prompt:
                prompt.close()


def _off_standard_descriptors(made: socket.socket) -> socket.socket:
    """The socket, blocking whatever default the program has set, and not in the place of a closed standard stream."""
    if made.fileno() <= 2:
        with made:
            return _off_standard_descriptors(made.dup())
    made.settimeout(None)
    return made


def _refuse(channel: Channel, reason: str) -> None:
    with channel.socket, suppress(ConnectionLost):
        channel.socket.setblocking(False)
        channel.send(0, "refused", reason)


def _hang_up(peer: Peer, how: int) -> None:
    with suppress(OSError):
        peer.channel.socket.shutdown(how)
