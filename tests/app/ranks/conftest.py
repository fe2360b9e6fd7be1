import pytest

from tests.app.ranks.jobs import Launched


@pytest.fixture
def launch(forked, tmp_path):
    jobs = []

    def launch(*words, **options):
        jobs.append(Launched(forked, tmp_path, words, **options))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.kill()
