import json
from contextlib import suppress

import pytest

from tests.app.ranks.jobs import TFDBG, TRAINING, attached, finished, forked_ranks, kill, line_of, started, wait_until
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.recording.opening import open_recording


def has_stalled(recording, ranks):
    with suppress(BadInput):
        return (
            sum(state.step == 3 and state.stalled >= 2 for state in open_recording(str(recording)).rank_states())
            >= ranks
        )


def checked(recording, capfd):
    assert main(["check", str(recording)]) == 1
    text = capfd.readouterr().out
    assert main(["check", "--json", str(recording)]) == 1
    finding = json.loads(capfd.readouterr().out)
    assert finding["verdict"] == "hang"
    return [(origin["rank"], origin["line"], origin["code"]) for origin in finding["origins"]], text


@pytest.mark.parametrize(
    "flags, mistake, statement, code",
    [
        ([], "sleep", "time.sleep(600)", "missed_collective"),
        (["--light"], "barrier", "dist.barrier", "mismatched_collective"),
    ],
)
def test_hang_of_four_ranks_is_named_live_and_after_they_are_killed(tmp_path, capfd, flags, mistake, statement, code):
    night = tmp_path / "night"
    with started([*forked_ranks(4), "record", *flags, "-o", night, TRAINING, mistake], tmp_path) as job:
        wait_until(lambda: has_stalled(night, 4), job)
        (live,) = attached(night, "ranks")
        kill(job)
    victim = (3, "all_reduce", line_of("loss.backward"), None)
    culprit = (3, "barrier" if mistake == "barrier" else None, line_of(statement), code)
    rows = [(row["step"], row["collective"], row["line"], row["code"]) for row in live["data"]]
    assert rows == [victim, victim, culprit, victim]
    origins, text = checked(night, capfd)
    assert origins == [(2, line_of(statement), code)]
    assert text.startswith(f"Rank 2 went another way: it is at training.py:{line_of(statement)}")


def test_rank_that_holds_the_gil_is_shown_as_last_known(tmp_path):
    with started([*forked_ranks(2), "record", "-o", "night", TRAINING, "gil"], tmp_path) as job:
        wait_until(lambda: has_stalled(tmp_path / "night", 1), job)
        wait_until(lambda: attached(job.pid, "ranks")[0]["data"][1]["stale"], job)
        (ranks,) = attached(job.pid, "ranks", rank=1)
    assert [(row["stale"], row["code"]) for row in ranks["data"]] == [(False, None), (True, "missed_collective")]
    assert "last known state" in ranks["text"]


def test_rank_that_runs_out_of_batches_is_blamed_and_not_the_rank_that_raises(tmp_path):
    done = finished([*TFDBG, "check", "--json", TRAINING, "leave", 3, "fork"], tmp_path)
    finding = json.loads(done.stdout)
    assert (done.returncode, finding["verdict"], finding["origin"]["rank"]) == (1, "hang", 1)
