"""The messages between a job and a client: JSON behind a header that gives the protocol's version and the size.

Decoding builds only the plain types that are listed here, so no message can run code.
"""

import dataclasses
import json
import select
import socket
import struct
from contextlib import suppress
from enum import Enum
from typing import Any

from tfdbg_cli.core.errors import TfdbgError
from tfdbg_cli.service import protocol
from tfdbg_cli.shell.text import MenuItem, RichLine, Span, Style

VERSION = 1
MAX_REQUEST_BYTES = 1 << 20
MAX_REPLY_BYTES = 64 << 20

_MAGIC = b"tfdb"
_HEADER = struct.Struct("!4sHI")  # the magic, the version, and the size of the JSON that follows
_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        protocol.Answer,
        protocol.Completions,
        protocol.DisplaySettings,
        protocol.PageView,
        protocol.Screen,
        protocol.State,
        protocol.StopEvent,
        MenuItem,
    )
}


class ConnectionLost(TfdbgError):
    """The other side has gone, or has sent something that is not a message."""


class OtherVersion(ConnectionLost):
    """The other side speaks another version of the protocol."""


class TooLarge(TfdbgError):
    """A message was not sent, because of its size. The connection is still good."""


def dumps(value: object) -> str:
    """Plain data as JSON. Anything else, such as a function or an array, is a TypeError."""
    return json.dumps(_encode(value), separators=(",", ":"))


def loads(text: str | bytes | bytearray) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> object:
    """Every JSON object has one key, which names a type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is dict:
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, RichLine):
        return {"RichLine": [(span.text, span.style.value, span.command, span.colors) for span in value.spans]}
    name = type(value).__name__
    if _TYPES.get(name) is not type(value):
        raise TypeError(f"A {name} is not plain data, so it cannot be sent.")
    if isinstance(value, Enum):
        return {name: [value.value]}
    return {name: [_encode(getattr(value, field.name)) for field in dataclasses.fields(value)]}


def _decode(message: dict[str, Any]) -> object:
    ((name, parts),) = message.items()
    match name:
        case "tuple":
            return tuple(parts)
        case "dict":
            return dict(parts)
        case "RichLine":
            return RichLine(*(_span(*part) for part in parts))
    return _TYPES[name](*parts)


def _span(text: str, style: str, command: str | None, colors: Any) -> Span:
    return Span(text, Style(style), command, (tuple(colors[0]), tuple(colors[1])) if colors else None)


class Channel:
    """One end of a connection. A message is a list: the request's number, a name, and then the arguments."""

    def __init__(self, connected: socket.socket, *, is_job: bool) -> None:
        self.socket = connected
        self._most_received = MAX_REQUEST_BYTES if is_job else MAX_REPLY_BYTES
        self._most_sent = MAX_REPLY_BYTES if is_job else MAX_REQUEST_BYTES
        self._buffer = bytearray()

    def send(self, *message: object) -> None:
        body = dumps(list(message)).encode()
        if len(body) > self._most_sent:
            raise TooLarge(f"A message may have {self._most_sent >> 20} MiB, and this one has more.")
        try:
            self.socket.sendall(_HEADER.pack(_MAGIC, VERSION, len(body)) + body, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise ConnectionLost(f"The connection is lost: {error}.") from None

    def receive(self, timeout: float | None = None) -> list[Any]:
        """Raises TimeoutError if nothing comes for that long. What has come of a message is kept for the next call."""
        while (message := self._take_message()) is None:
            if timeout is not None:
                poll = select.poll()  # `select.select` fails in a process that has over 1,024 files open
                poll.register(self.socket, select.POLLIN)
                if not poll.poll(timeout * 1000):
                    raise TimeoutError
            size = len(self._buffer)
            with suppress(OSError):
                self._buffer += self.socket.recv(1 << 18)
            if len(self._buffer) == size:
                raise ConnectionLost("The connection was closed.")
        return message

    def _take_message(self) -> list[Any] | None:
        if len(self._buffer) < _HEADER.size:
            return None
        magic, version, size = _HEADER.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise ConnectionLost("What came is not a tfdbg message.")
        if version != VERSION:
            raise OtherVersion(f"It speaks version {version} of the protocol, and this tfdbg speaks {VERSION}.")
        if size > self._most_received:
            raise ConnectionLost(f"A message of {size:,} bytes is too large.")
        end = _HEADER.size + size
        if len(self._buffer) < end:
            return None
        body, self._buffer = self._buffer[_HEADER.size : end], self._buffer[end:]
        try:
            message = loads(body)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            message = None
        match message:
            case [int(), str(), *_]:
                return list(message)
        raise ConnectionLost("A message is malformed.")
