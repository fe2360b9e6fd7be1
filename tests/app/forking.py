"""Runs programs, alone or under tfdbg, in processes forked from one that has imported the framework already.

Starting Python and importing torch takes seconds, and a fork takes milliseconds. The server is a process of its own,
because pytest's has threads and other frameworks that do not survive a fork.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_SECONDS = 40


class Outcome(NamedTuple):
    status: int  # minus the signal, if one ended the process
    stdout: str
    stderr: str


class ForkServer:
    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )

    def close(self):
        self._server.communicate()

    def python(self, *words):
        return self._run("python", words)

    def tfdbg(self, *words):
        return self._run("tfdbg", words)

    def _run(self, program, words):
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps([folder, program, *map(str, words)]), file=self._server.stdin, flush=True)
            status = int(self._server.stdout.readline())
            return Outcome(status, *(Path(folder, name).read_text() for name in ("stdout", "stderr")))


def _serve():
    """Returns only in a child, with its command line. The child then exits as any Python process does."""
    import torch

    import tfdbg_cli.app.cli.check
    import tfdbg_cli.app.cli.debug
    import tfdbg_cli.app.cli.record  # noqa: F401

    torch.optim.SGD([torch.zeros(1)]).step()  # the first step imports much more
    for request in sys.stdin:
        folder, *command = json.loads(request)
        if not (child := os.fork()):
            os.setsid()
            for descriptor, name in enumerate(["stdin", "stdout", "stderr"]):
                os.dup2(os.open(Path(folder, name), os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            return command
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.killpg(child, signal.SIGKILL))
        signal.alarm(_SECONDS)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        print(status, flush=True)
    os._exit(0)


if __name__ == "__main__":
    import gc

    program, *words = _serve()
    gc.freeze()  # or else each child's exit walks through all of torch
    if program == "python":
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
    else:
        sys.argv = [program, *words]
        runpy.run_module("tfdbg_cli", run_name="__main__")
