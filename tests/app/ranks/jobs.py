"""Starts jobs of many ranks, in real processes on loopback, and leaves none running."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

TRAINING = Path(__file__).with_name("training.py")
TFDBG = [sys.executable, "-m", "tfdbg_cli"]


def line_of(text, script=TRAINING):
    return next(number for number, line in enumerate(script.read_text().splitlines(), 1) if text in line)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def forked_ranks(count):
    """Takes the place of `torchrun --no-python tfdbg`."""
    return [sys.executable, Path(__file__).parents[2] / "recording" / "fork_ranks.py", count, free_port()]


@contextmanager
def started(command, folder, **variables):
    if not find_spec("torch"):
        pytest.skip("needs torch")
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment = {**os.environ, **loopback, "MASTER_PORT": free_port(), **variables}
    with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        job = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, **streams)
    try:
        yield job
    finally:
        kill(job)


def kill(job):
    if job.poll() is None:
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for end in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another go
            for process in processes:
                with suppress(psutil.Error):
                    end(process)
    job.wait()


def finished(command, folder, **variables):
    with started(command, folder, **variables) as job:
        job.wait(280)
    return subprocess.CompletedProcess(command, job.returncode, *outputs(folder))


def outputs(folder):
    return (folder / "stdout").read_text(), (folder / "stderr").read_text()


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def attached(target, *commands, rank=None):
    """The JSON record of each command."""
    words = [word for command in commands for word in ("-x", command)]
    command = [*TFDBG, "attach", str(target), "--json", *words, *([] if rank is None else ["--rank", str(rank)])]
    return records(subprocess.run(command, capture_output=True, text=True, timeout=60).stdout)


def wait_until(attempt, job, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := attempt()):
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.5)
    return result
