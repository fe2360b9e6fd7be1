import json
from contextlib import suppress

import pytest

from tests.app.attach.jobs import attach
from tests.app.ranks.jobs import TRAINING, line_of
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
    "flags, mistake, statement, code, heading",
    [
        ([], "sleep", "time.sleep(600)", "missed_collective", "has not arrived yet"),
        (["--light"], "barrier", "dist.barrier", "mismatched_collective", "went another way"),
    ],
)
def test_hang_of_four_ranks_is_named_live_and_after_they_are_killed(
    launch, tmp_path, capfd, flags, mistake, statement, code, heading
):
    night = tmp_path / "night"
    job = launch("record", *flags, "-o", night, TRAINING, mistake, ranks=4)
    job.wait_until(lambda: has_stalled(night, 4))
    (live,) = attach(night, "-x", "ranks")
    job.kill()
    victim = (3, "all_reduce", line_of("loss.backward"), None)
    culprit = (3, "barrier" if mistake == "barrier" else None, line_of(statement), code)
    rows = [(row["step"], row["collective"], row["line"], row["code"]) for row in live["data"]]
    assert rows == [victim, victim, culprit, victim]
    origins, text = checked(night, capfd)
    assert origins == [(2, line_of(statement), code)]
    assert text.startswith(f"Rank 2 {heading}: it is at training.py:{line_of(statement)}")


def test_rank_that_holds_the_gil_is_shown_as_last_known(launch, tmp_path, monkeypatch):
    job = launch("record", "-o", "night", TRAINING, "gil", ranks=2)
    job.wait_until(lambda: has_stalled(tmp_path / "night", 1))
    job.wait_until(lambda: job.ask("ranks")[0]["data"][1]["stale"])
    monkeypatch.setattr("tfdbg_cli.service.connection._HELLO_SECONDS", 0.2)
    (ranks,) = attach(job.pid, "--rank", 1, "-x", "ranks")
    assert [(row["stale"], row["code"]) for row in ranks["data"]] == [(False, None), (True, "missed_collective")]
    assert "last known state" in ranks["text"]


def test_rank_that_runs_out_of_batches_is_blamed_and_not_the_rank_that_raises(launch):
    job = launch("check", "--json", TRAINING, "leave", 3, "fork")
    status, finding = job.wait(), json.loads(job.stdout)
    assert (status, finding["verdict"], finding["origin"]["rank"], finding["proved"]) == (1, "hang", 1, True)
