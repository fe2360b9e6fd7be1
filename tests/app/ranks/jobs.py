"""Starts jobs of many ranks, in real processes on loopback, and leaves none running."""

import json
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.app.attach.jobs import attach
from tfdbg_cli.app.attach.finding import find_job
from tfdbg_cli.service.protocol import Screen, State
from tfdbg_cli.service.remote import RemoteClient

TRAINING = Path(__file__).with_name("training.py")


def line_of(text, script=TRAINING):
    return next(number for number, line in enumerate(script.read_text().splitlines(), 1) if text in line)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def meeting_place():
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": loopback}


class Launched:
    """`tfdbg WORDS`, once or, with `ranks`, once for each rank as srun would start it.

    `machines` gives each rank a socket folder. Ranks with different ones share no file of tfdbg's.
    """

    def __init__(self, server, folder, words, ranks=None, machines=None):
        shared, self.folder = meeting_place(), folder
        places = [{"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)] if ranks else [{}]
        for place, machine in zip(places, machines or (), strict=False):
            place.update(TFDBG_SOCKET_DIR=machine, TMPDIR=machine, XDG_CACHE_HOME=machine)
        outputs = folder / "stdout", folder / "stderr"
        self.processes = [server.start(["tfdbg", *words], *outputs, folder, shared | place) for place in places]
        self.pid = self.processes[0].pid

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def wait(self):
        """The highest exit status."""
        return max(abs(process.wait()) for process in self.processes)

    def kill(self):
        for number in signal.SIGSTOP, signal.SIGKILL:  # so that none sees another go
            for process in self.processes:
                process.signal_group(number)
        self.wait()

    def ask(self, *commands):
        """The JSON record of each command."""
        return attach(self.pid, *(word for command in commands for word in ("-x", command)))

    @contextmanager
    def client(self):
        """Stays attached to rank 0, and gives a function from a command to its JSON record."""
        client, screen = RemoteClient(find_job(str(self.pid)), lambda *_: None), Screen(100, 30, False)

        def ask(command):
            client.execute(command, screen)
            if client.state() is State.RUNNING and client.wait_for_stop():
                client.open_stop(screen)
            return json.loads(client.as_json(command))

        try:
            yield ask
        finally:
            client.detach()

    def wait_until(self, attempt, seconds=120):
        deadline = time.monotonic() + seconds
        while not (result := attempt()):
            assert self.processes[0].poll() is None and time.monotonic() < deadline, self.stderr
            time.sleep(0.2)
        return result

    def wait_for_steps(self):
        """Until every rank trains, in a job whose mistake is "endless"."""
        self.wait_until((self.folder / "training").exists)
        self.wait_until(lambda: all(row["step"] for row in self.ask("ranks")[0]["data"]))


def all_wait_at_an_edge(ranks):
    return {(row["state"], row["collective"]) for row in ranks["data"]} == {("paused", None)}


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def commands(*lines):
    return ["--json", *(word for line in lines for word in ("-x", line))]


def place(finding):
    return finding["verdict"], *(finding["origin"][field] for field in ("rank", "step", "line"))
