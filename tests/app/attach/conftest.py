import tempfile

import pytest

from tests.app.attach.jobs import SERVING, RunningJob


@pytest.fixture(autouse=True)
def sockets(monkeypatch):
    """A registry that holds this test's jobs alone."""
    with tempfile.TemporaryDirectory(prefix="tfdbg-test-", dir="/tmp") as folder:
        monkeypatch.setenv("TFDBG_SOCKET_DIR", folder)
        yield folder


@pytest.fixture
def start(request, tmp_path):
    started = []

    def start(*arguments, source=SERVING, environment=None):
        server = request.getfixturevalue("forked" if "torch" in source else "forked_onnx")
        started.append(RunningJob(server, tmp_path / f"job{len(started)}", source, arguments, environment))
        return started[-1]

    yield start
    for job in started:
        job.process.kill()
        job.process.wait()
