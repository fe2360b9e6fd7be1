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
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_SECONDS = 90


class Outcome(NamedTuple):
    status: int  # minus the signal, if one ended the process
    stdout: str
    stderr: str


class Forked:
    """A running program, with as much of `subprocess.Popen` as the tests use. It leads a process group of its own."""

    def __init__(self, pid, status_file):
        self.pid, self._status_file = pid, status_file

    def poll(self):
        with suppress(FileNotFoundError, ValueError):
            return int(self._status_file.read_text())

    def wait(self, timeout=_SECONDS):
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            assert time.monotonic() < deadline, "the program did not end in time"
            time.sleep(0.01)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)


class ForkServer:
    def __init__(self, framework="torch"):
        self._folder = tempfile.TemporaryDirectory()
        self._server = subprocess.Popen(
            [sys.executable, __file__, framework],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )

    def close(self):
        self._server.communicate()
        self._folder.cleanup()

    def python(self, *words, **options):
        return self._run(["python", *words], **options)

    def tfdbg(self, *words, **options):
        return self._run(["tfdbg", *words], **options)

    def start(self, command, stdout, stderr, cwd=None, variables=None):
        """`command` begins with "python" or "tfdbg". Its output is appended to the two files."""
        status_file = Path(tempfile.mkdtemp(dir=self._folder.name), "status")
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {})
        request = [command, [os.devnull, stdout, stderr], cwd or os.getcwd(), environment, status_file]
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        return Forked(int(self._server.stdout.readline()), status_file)

    def _run(self, command, **options):
        with tempfile.TemporaryDirectory() as folder:
            outputs = Path(folder, "stdout"), Path(folder, "stderr")
            process = self.start(command, *outputs, **options)
            try:
                return Outcome(process.wait(), *(path.read_text() for path in outputs))
            finally:
                process.signal_group(signal.SIGKILL)


def _preload(framework):
    import tfdbg_cli.app.cli.audit
    import tfdbg_cli.app.cli.check
    import tfdbg_cli.app.cli.debug
    import tfdbg_cli.app.cli.record
    import tfdbg_cli.service.attached

    if framework == "torch":
        import torch

        import tfdbg_cli.runtimes.torch.adapter  # noqa: F401

        torch.optim.SGD([torch.zeros(1)]).step()  # the first step imports much more
    else:
        import onnx.reference.ops  # noqa: F401 (ONNX Runtime is left out, since it hangs as a forked child exits)


def _serve():
    """Returns only in a child, with its command line. The child then exits as any Python process does."""
    status_files = {}

    def note_statuses(*_):
        for child in list(status_files):
            with suppress(ChildProcessError):
                if (ended := os.waitpid(child, os.WNOHANG))[0]:
                    Path(status_files.pop(child)).write_text(str(os.waitstatus_to_exitcode(ended[1])))

    signal.signal(signal.SIGCHLD, note_statuses)
    for request in sys.stdin:
        command, streams, folder, environment, status_file = json.loads(request)
        descriptors = [os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND) for path in streams]
        if not (child := os.fork()):
            os.setsid()
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
        for descriptor in descriptors:
            os.close(descriptor)
        if not child:
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return map(str, command)
        status_files[child] = status_file
        note_statuses()  # it may have ended already
        print(child, flush=True)
    os._exit(0)


if __name__ == "__main__":
    import gc

    _preload(sys.argv[1])
    gc.freeze()  # or else each child's exit walks through all of torch
    program, *words = _serve()
    if program == "python":
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
    else:
        sys.argv = [program, *words]
        runpy.run_module("tfdbg_cli", run_name="__main__")
