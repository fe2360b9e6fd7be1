"""A recording knows how its job ended, and can be read while the job runs."""

import os
from pathlib import Path

import pytest

from tests.recording.support import commands_on, levels, record, recorder_for, rooted
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.watch.history import history
from tfdbg_cli.handlers.watch.runs import runs
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.shell.output import Screen

SCREEN = Screen(100, 30, color=False)


def started(folder, *values, **policy):
    """A recorder that has not been closed, and a function that makes more runs."""
    recorder = recorder_for(folder, **policy)
    session = decorate(rooted().session, Attachment(recorder))

    def run(*more):
        for feed in levels(*more):
            session.run(None, feed)

    run(*values)
    return recorder, run


def cut_short(folder):
    return [unseen.reason for unseen in open_recording(str(folder)).first_shown.unseen if unseen.cut_short]


def test_job_is_vouched_for_only_once_it_has_ended(tmp_path):
    recorder, _ = started(tmp_path, 1, 2)
    assert cut_short(tmp_path) == ["The job was killed, or is still running."]
    recorder.close()
    assert cut_short(tmp_path) == []
    assert open_recording(str(tmp_path)).crash is None


@pytest.mark.parametrize(
    ("status", "error", "policy", "expected"),
    [
        (1, "KeyError: 'secret'", {}, "KeyError: 'secret'"),
        (1, "KeyError: 'secret'", {"values": False}, "KeyError: (message withheld)"),
        (3, None, {}, "exit status 3"),
    ],
)
def test_crash_outside_any_op_is_known(tmp_path, status, error, policy, expected):
    recorder, _ = started(tmp_path, 1, **policy)
    recorder.program_ended(status, error)
    recorder.close()
    assert open_recording(str(tmp_path)).crash == expected


def test_missing_fault_file_is_noticed_with_or_without_evidence(tmp_path):
    for name, policy in {"whole": {}, "bare": {"values": False}}.items():
        record(tmp_path / name, rooted(), levels(1, -1, 1), **policy)
        (tmp_path / name / "run-00000002.fault.pb").unlink()
        assert cut_short(tmp_path / name) == ["Run #2 went wrong, but run-00000002.fault.pb is missing."]


def test_released_recording_passes_whole_but_not_without_its_fault(tmp_path):
    released = Path(__file__).parent / "version_1" / "job"
    assert cut_short(released) == []
    for path in released.glob("rank-00000/*"):
        if not path.name.endswith(".fault.pb"):
            (tmp_path / path.name).write_bytes(path.read_bytes())
    assert "run-00000002.fault.pb is missing" in cut_short(tmp_path)[0]


def test_watch_that_gave_up_is_remembered_after_its_run_is_dropped(tmp_path):
    recorder, run = started(tmp_path, keep=1)
    finish = recorder.run_finished

    def give_up_once(finished):
        if finished.number == 1:
            finished.missed(Unseen("the rest of run #1", "It gave up.", cut_short=True))
        finish(finished)

    recorder.run_finished = give_up_once
    run(1, 2, 3)
    recorder.close()
    assert not (tmp_path / "run-00000001.pb").exists()
    assert cut_short(tmp_path) == ["It gave up."]


def test_runs_and_history_follow_a_recording_that_rotates(tmp_path):
    _, run = started(tmp_path, 1, 2, 3, keep=3)
    recording = open_recording(str(tmp_path))
    debugger = Debugger.of_runs(recording.runs, recording.first_shown)
    run(4, 5, 6, 7)
    assert [point["run"] for point in history.function(debugger, SCREEN, "root_out").data["points"]] == [5, 6, 7]
    run(8, 9)
    listing = runs.function(debugger, None, SCREEN)
    run(10, 11, 12)
    assert {entry["run"] for entry in listing.data()} <= {7, 8, 9}


def test_runs_and_history_pass_over_a_damaged_run(tmp_path):
    record(tmp_path, rooted(), levels(1, 2, 3))
    (tmp_path / "run-00000002.pb").write_bytes(b"rubbish")
    listing, chart = commands_on(tmp_path, "runs", "history root_out")
    assert [entry["run"] for entry in listing["data"]] == [point["run"] for point in chart["data"]["points"]] == [1, 3]
    for answer in (listing, chart):
        assert answer["ok"]
        assert "left out" in answer["text"]
        assert "run-00000002.pb" in answer["text"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, RankInfo()),
        ({"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, RankInfo(3, 8)),
        ({"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "LOCAL_RANK": "1"}, RankInfo(5, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, RankInfo()),
        ({"SLURM_PROCID": "1"}, RankInfo(1, 0)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_PROCID": "0"}, RankInfo(2, 4)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, RankInfo(1, 2)),
        ({"LOCAL_RANK": "1"}, RankInfo(1, 0)),
        ({"LOCAL_RANK": "-1"}, RankInfo()),
        ({"LOCAL_RANK": "1", "NODE_RANK": "2", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "12"}, RankInfo(9, 12)),
    ],
)
def test_launchers_give_the_rank(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert RankInfo.of_this_process() == expected


def test_requeued_job_records_beside_its_earlier_attempt(tmp_path, monkeypatch):
    record(tmp_path, rooted(), levels(1))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    record(tmp_path, rooted(), levels(1, 2))
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    record(tmp_path, rooted(), levels(1, 2, 3))
    assert [len(open_recording(str(tmp_path / name)).runs) for name in ("", "restart-1", "restart-1.1")] == [1, 2, 3]
    assert "restart-1" in open_recording(str(tmp_path)).first_shown.notices[0]


def test_ranks_known_only_by_local_rank_record_side_by_side(tmp_path, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        record(tmp_path, rooted(), levels(1))
    assert [run.rank for run in open_recording(str(tmp_path)).runs] == [0, 1]
    assert cut_short(tmp_path) == []
