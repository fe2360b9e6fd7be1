"""Who may attach, and what a bad client or a bad folder can do to a job: nothing."""

import os
import random
import signal
import socket
import stat
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.app.attach.jobs import SERVING, attach, wait_until
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.service import wire
from tfdbg_cli.service.connection import Connection
from tfdbg_cli.service.protocol import Screen

NOBODY = 65534


def connect(job):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(60)
    client.connect(str(job.socket_path))
    return client


def framed(body, version=wire.VERSION, size=None):
    return struct.pack("!4sHI", b"tfdb", version, len(body) if size is None else size) + body


def read_to_end(client):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := client.recv(4096):
            received += chunk
    return received


def test_malformed_oversized_and_stalled_clients_leave_the_job_running(start):
    job = start("check").goes_on()
    described, hello = job.description, framed(b'[1,"hello"]')
    bodies = [b"{", b"\xff", b"7", b"[]", b'[1,{"Popen":["id"]}]', b'[1,"x",{"Screen":[]}]', b"[" * 100_000]
    garbage = [random.Random(seed).randbytes(200) for seed in range(3)]
    for sent in [*garbage, *(hello + framed(body) for body in bodies), hello + framed(b"", size=1 << 31)]:
        with connect(described) as client:
            client.sendall(sent)
            assert b"error" not in read_to_end(client)  # the job hangs up
    with connect(described) as client:
        client.sendall(framed(b'[1,"hello"]', version=99))
        assert read_to_end(client).startswith(b"tfdb" + struct.pack("!H", wire.VERSION))
    with Connection(described) as connection:
        for request in (["__init__"], ["close"], ["lines"], ["run_line", 3, 4], ["open_stop", Screen(10**9, 1, False)]):
            with pytest.raises(Unsupported):
                connection.request(*request)
    with ExitStack() as stalled:
        stalled.enter_context(connect(described)).sendall(hello + framed(b"[2,", size=500))
        asks_for_help = framed(wire.dumps([2, "run_line", "help", Screen(80, 24, False)]).encode())
        stalled.enter_context(connect(described)).sendall(hello + asks_for_help + framed(b'[3,"as_json",""]') * 500)
        for _ in range(40):
            stalled.enter_context(connect(described))
        job.goes_on()
        assert job.ask("run")[0]["ok"]
        assert job.finish() == 0
    assert "Traceback" not in job.log


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_kept_out_by_the_folder_and_then_by_the_check_of_the_peer(start, sockets):
    job = start("check").goes_on()
    described = job.description
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (sockets, described.socket_path)] == [0o700, 0o600]

    def answer_to_another_user():
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.setuid(NOBODY)
                with connect(described) as client:
                    with suppress(BrokenPipeError):
                        client.sendall(framed(b'[1,"hello"]'))
                    os.write(writing, read_to_end(client))
            except OSError as error:
                os.write(writing, type(error).__name__.encode())
            finally:
                os._exit(0)
        os.close(writing)
        os.waitpid(child, 0)
        with open(reading, "rb") as pipe:
            return pipe.read()

    assert answer_to_another_user() == b"PermissionError"
    os.chmod(sockets, 0o755)
    described.socket_path.chmod(0o777)
    answer = answer_to_another_user()
    assert b"Only the user who runs a job" in answer and b"result" not in answer
    assert job.goes_on().finish() == 0


@pytest.mark.parametrize("swept_by", ["the list", "the next job"])
def test_socket_of_a_killed_job_is_removed_though_its_forked_child_lives(start, sockets, swept_by):
    forking = (
        "if (child := os.fork()) == 0:\n    time.sleep(200)\n    os._exit(0)\nopen('child', 'w').write(str(child))"
    )
    job = start("check", source=SERVING.replace("#SET-UP", forking)).goes_on()
    try:
        job.process.kill()
        job.process.wait()
        assert len(os.listdir(sockets)) == 2
        if swept_by == "the list":
            assert attach() == []
        else:
            assert start("check").goes_on().finish() == 0
        assert os.listdir(sockets) == []
    finally:
        os.kill(int((job.folder / "child").read_text()), signal.SIGKILL)


def test_no_attach_makes_no_socket(start, sockets):
    started = [start("--no-attach", "--stop", "fault"), start("check", "--no-attach")]
    for job in started:
        job.goes_on()
    assert os.listdir(sockets) == []


@pytest.mark.parametrize("fault", ["open to others", "a file", "too long"])
def test_job_that_cannot_make_a_socket_says_so_and_goes_on(start, sockets, fault):
    folder = Path(sockets, "x" * (120 if fault == "too long" else 1))
    if fault == "a file":
        folder.touch()
    else:
        folder.mkdir(0o755 if fault == "open to others" else 0o700)
    job = start("--stop", "fault", "--wait", "2h", environment={"TFDBG_SOCKET_DIR": str(folder)}).goes_on()
    (job.folder / "poison").touch()
    wait_until(lambda: "NaN was born" in job.log)
    assert "cannot be attached to" in job.log
    assert job.finish() == 0


def test_program_sees_no_thread_and_keeps_its_signals_and_its_socket_across_a_fork(start):
    set_up = """
import os, signal, threading
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
assert threading.enumerate() == [threading.main_thread()]
if (child := os.fork()) == 0:
    raise SystemExit(0)
os.waitpid(child, 0)
"""
    job = start("check", source=set_up + SERVING + "assert signal.SIGUSR2 in signal.sigpending()").goes_on()
    assert job.ask("run")[0]["ok"]
    job.process.send_signal(signal.SIGUSR2)  # it would kill the job if a thread of ours left it unblocked
    assert job.goes_on().finish() == 0, job.log
