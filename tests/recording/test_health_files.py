"""Light recordings, and the health figures in them."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recording.light_job import light_steps
from tests.recording.support import bytes_in, commands_on, recorder_for
from tfdbg_cli.recording.opening import open_recording


def recorded(folder, steps, **policy):
    recorder = recorder_for(folder, light=True, **policy)
    light_steps(recorder, steps)
    recorder.close()
    return folder


def test_long_job_is_a_few_small_files_that_cover_all_of_it(tmp_path):
    recorded(tmp_path, range(1, 20_001))
    assert len(list(tmp_path.iterdir())) < 20
    assert len(bytes_in(tmp_path)) < 1 << 20
    newest, older, history = commands_on(tmp_path, "health", "health --step 19901", "history loss")
    steps = newest["data"]["steps"]
    assert [steps[0]["step"], steps[-1]["step"]] == [1, 20_000]
    assert all(entry["loss"] == 1 / entry["step"] and entry["lr"] == 0.01 for entry in steps)
    assert [weight["grad_norm"] for weight in older["data"]["weights"]] == pytest.approx([19.901, 20.901])
    assert older["data"]["sampled_at"] == {"weight_norms": 19_900, "update_ratios": 19_900}
    assert [point["step"] for point in history["data"]["points"]] == [entry["step"] for entry in steps]
    assert open_recording(str(tmp_path)).first_shown.step == 20_000


def test_killed_job_loses_few_steps(tmp_path):
    program = (
        "import os, sys; from tests.recording.light_job import light_steps; from tests.recording.support import *\n"
        "light_steps(recorder_for(sys.argv[1], light=True), range(1, 301)); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2])
    assert done.returncode == -signal.SIGKILL
    [health] = commands_on(tmp_path, "health")
    steps = [entry["step"] for entry in health["data"]["steps"]]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) >= 260
    assert "The job was killed" in health["text"]
    assert health["data"]["weights"][0]["update_ratio"] == 0.001


def test_damaged_batch_is_passed_over_with_a_note(tmp_path):
    light_steps(recorder_for(tmp_path, light=True), range(1, 8))
    (tmp_path / "health-00000003.pb").write_bytes(b"rubbish")
    [health] = commands_on(tmp_path, "health")
    assert health["data"]["steps"][-1]["step"] == 7
    assert any("health-00000003.pb is damaged" in note for note in health["data"]["notes"])


def test_no_values_keeps_only_rounded_curves(tmp_path):
    [health] = commands_on(recorded(tmp_path, range(1, 4), values=False), "health")
    assert [entry["loss"] for entry in health["data"]["steps"]] == [1, 0.5, 0.333]
    assert health["data"]["weights"] == []


def test_saved_copy_keeps_the_figures(tmp_path):
    [original, _] = commands_on(recorded(tmp_path / "job", range(1, 30)), "health", f"save {tmp_path / 'copy'}")
    assert commands_on(tmp_path / "copy", "health")[0]["data"] == original["data"]


def test_step_that_is_not_kept_names_the_nearest(tmp_path):
    [answer] = commands_on(recorded(tmp_path, range(41, 50)), "health --step 7")
    assert not answer["ok"]
    assert "the nearest that is kept is 41" in answer["text"]
