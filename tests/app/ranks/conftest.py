import tempfile

import pytest

from tests.app.ranks.jobs import Launched


@pytest.fixture
def machines(monkeypatch):
    """The client is on the first."""
    with tempfile.TemporaryDirectory(dir="/tmp") as first, tempfile.TemporaryDirectory(dir="/tmp") as second:
        monkeypatch.setenv("TFDBG_SOCKET_DIR", first)
        yield first, second


@pytest.fixture
def launch(forked, tmp_path):
    jobs = []

    def launch(*words, **options):
        jobs.append(Launched(forked, tmp_path, words, **options))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.kill()
