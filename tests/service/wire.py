"""The service's protocol over lines of JSON, to prove that it is plain data.

As a program it is a front end in a process of its own, which has no debugger: `python -m tests.service.wire READ_FD
WRITE_FD UI [--json] [COMMAND]...`. `RemoteFrontend` stands in for it in the debugged process.
"""

import dataclasses
import json
import os
import sys
from enum import Enum

from tfdbg_cli.service import protocol
from tfdbg_cli.shell.text import MenuItem, RichLine, Span, Style
from tfdbg_cli.ui.choose import open_frontend

_TYPES = {name: getattr(protocol, name) for name in protocol.__all__} | {
    kind.__name__: kind for kind in (MenuItem, RichLine, Span, Style)
}
REQUESTS = {name for name in vars(protocol.Client) if not name.startswith("_")}


def _encode(value):
    """Anything that is not listed here, such as a function or an array, is an error."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is dict:
        return {"dict": _encode(list(value.items()))}
    if isinstance(value, RichLine):
        return {"RichLine": _encode(list(value.spans))}
    name = type(value).__name__
    assert _TYPES[name] is type(value)
    if isinstance(value, Enum):
        return {name: [value.value]}
    return {name: [_encode(getattr(value, field.name)) for field in dataclasses.fields(value)]}


def _decode(message):
    ((name, parts),) = message.items()
    return {"tuple": tuple, "dict": dict}[name](parts) if name in ("tuple", "dict") else _TYPES[name](*parts)


def dumps(value):
    return json.dumps(_encode(value))


def loads(text):
    return json.loads(text, object_hook=_decode)


def answer_request(client, request):
    name, *arguments = loads(request)
    assert name in REQUESTS
    return dumps(["result", getattr(client, name)(*arguments)])


class JsonClient:
    """A client whose only link to the service is `exchange`, a function from a line of JSON to a line of JSON."""

    def __init__(self, exchange):
        self._exchange = exchange

    def __getattr__(self, name):
        return lambda *arguments: loads(self._exchange(dumps([name, *arguments])))[1]


class _Pipes:
    def __init__(self, read, write):
        self._reader, self._writer = os.fdopen(read), os.fdopen(write, "w")

    def send(self, line):
        print(line, file=self._writer, flush=True)

    def receive(self):
        return self._reader.readline()

    def close(self):
        self._reader.close()
        self._writer.close()


class RemoteFrontend(_Pipes):
    """Sends events to the front end's process, and at a stop answers its requests."""

    failed = False

    def interact(self, client):
        self.send(dumps(["interact"]))
        while (request := self.receive()).strip():
            self.send(answer_request(client, request))

    def progress(self, label, done, total):
        self.send(dumps(["progress", label, done, total]))

    def release(self):
        self.send(dumps(["release"]))


def main(read, write, kind, *commands):
    pipes = _Pipes(int(read), int(write))
    as_json = "--json" in commands
    frontend = open_frontend(kind, list(commands[as_json:]) or None, as_json)

    def next_result():
        """Handle events until a result comes, or the debugged process closes the pipe."""
        while line := pipes.receive():
            name, *arguments = loads(line)
            if name == "result":
                return line
            if name == "interact":
                frontend.interact(client)
                pipes.send("")
            else:
                getattr(frontend, name)(*arguments)
        return None

    def exchange(request):
        pipes.send(request)
        return next_result()

    client = JsonClient(exchange)
    next_result()
    frontend.close()
    assert not {"numpy", "tfdbg_cli.debugger", "tfdbg_cli.shell.dispatcher"} & set(sys.modules)
    return 2 if frontend.failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
