"""`skip` and `retry`, typed at one rank of a data-parallel job, hold for all of its ranks."""

import json
from pathlib import Path

import pytest

from tests.app.ranks.jobs import commands, records

SCRIPT = Path(__file__).with_name("rescued_training.py")
STOPPING = ["--light", "--stop", "fault"]
MEND = ["retry", "break log", "continue", "inject log[5, 2] 0", "delete 1"]


def assert_rescued(job, tolerance=0):
    assert job.wait() == 0, job.stderr
    saved = [json.loads((job.folder / f"weights-{rank}").read_text()) for rank in range(len(job.processes))]
    for weights, expected in saved:
        assert weights == saved[0][0]
        assert weights == pytest.approx(expected, rel=0, abs=tolerance)


def rescue(launch, lines, *words, **options):
    job = launch(*STOPPING, *commands(*lines), SCRIPT, *words, **{"ranks": 2} | options)
    assert_rescued(job, tolerance=0 if len(job.processes) == 2 else 1e-3)  # three addends round by their order
    answers = records(job.stdout)
    assert [answer["command"] for answer in answers] == lines
    return answers


@pytest.mark.parametrize("lines", [["skip", "detach"], ["rank 0", "skip", "rank 1", "continue"]])
def test_every_rank_skips(launch, lines):
    assert all(answer["ok"] for answer in rescue(launch, lines, "skipped"))


def test_every_rank_stops_again_if_the_next_step_is_bad_too(launch):
    rescue(launch, ["skip", "continue", "skip", "continue"], "skipped", "twice")


@pytest.mark.parametrize(
    "going_on", [["detach"], ["continue", "reverse_step 3", "continue", "retry", "continue", "continue"]]
)
def test_every_rank_gets_the_gradients_of_a_retry(launch, going_on):
    assert all(answer["ok"] for answer in rescue(launch, [*MEND, *going_on], "mended"))


def test_three_ranks_retry_and_then_skip(launch):
    rescue(launch, [*MEND, "continue", "skip", "continue"], "skipped", ranks=3)


def test_a_retry_shows_the_fault_of_another_rank_and_keeps_what_was_injected(launch):
    lines = [*MEND, "continue", "why", "rank 1", *MEND, "continue", "why", "detach"]
    first, second = (answer["data"] for answer in rescue(launch, lines, "mended", "both") if answer["command"] == "why")
    assert (first["origin"]["code"], second["verdict"]) == ("other_rank", "healthy")


def test_ranks_on_other_machines_follow(launch, machines):
    rescue(launch, [*MEND, "continue", "skip", "detach"], "skipped", machines=machines)


@pytest.mark.parametrize(
    "lines, result", [(["skip"], "skipped"), (MEND[:-1], "mended"), (["retry", "continue", "skip"], "skipped")]
)
def test_a_rank_that_an_attached_client_has_left_follows(launch, lines, result):
    job = launch(*STOPPING, "--wait", "1h", SCRIPT, result, ranks=2)
    job.wait_until(lambda: "tfdbg attach" in job.stderr)
    assert all(answer["ok"] for answer in job.ask("rank 0", "samples", "rank 1", *lines))
    assert_rescued(job)


def test_both_are_refused_if_another_rank_has_made_the_update(launch):
    job = launch(*STOPPING, *commands("skip", "retry", "detach"), SCRIPT, "mended", "buffer", ranks=2)
    job.wait()
    assert all("not held on rank 0" in answer["text"] for answer in records(job.stdout)[:2])
    assert (job.folder / "weights-0").read_text() == (job.folder / "weights-1").read_text()


def test_a_step_that_sends_floats_itself_can_only_be_skipped(launch):
    job = launch(*STOPPING, *commands("retry", "skip", "detach"), SCRIPT, "skipped", "logs", ranks=2)
    job.wait()
    assert "a collective of its own" in records(job.stdout)[0]["text"]
    weights, expected = json.loads((job.folder / "weights-0").read_text())
    assert weights == expected
