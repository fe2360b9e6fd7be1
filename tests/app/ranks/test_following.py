import json
from importlib.util import find_spec

import pytest

from tests.app.ranks.jobs import TFDBG, TRAINING, finished, forked_ranks, free_port, line_of
from tests.recording.support import commands_on, finding_in


def place(finding):
    return finding["verdict"], *(finding["origin"][field] for field in ("rank", "step", "line"))


@pytest.mark.parametrize("flags, method", [([], "spawn"), (["--light"], "fork")])
def test_check_gives_one_answer_for_the_ranks_that_torch_spawns(tmp_path, flags, method):
    done = finished([*TFDBG, "check", "--json", *flags, TRAINING, "nan", 2, method], tmp_path)
    assert done.returncode == 1, done.stderr
    assert place(json.loads(done.stdout)) == ("nonfinite", 1, 3, line_of("torch.sqrt"))
    assert "Traceback" not in done.stderr


def test_healthy_ranks_leave_nothing_unseen(tmp_path):
    done = finished([*TFDBG, "check", "--json", TRAINING, "none", 2, "fork"], tmp_path)
    finding = json.loads(done.stdout)
    assert (done.returncode, finding["verdict"], finding["unseen"]) == (0, "healthy", []), done.stderr
    assert done.stderr.count("is done") == 2


def test_under_a_launcher_one_rank_answers_though_it_waits_for_the_one_that_raised(tmp_path):
    done = finished([*forked_ranks(2), "check", "--json", TRAINING, "raise"], tmp_path)
    assert done.returncode == 1
    assert place(json.loads(done.stdout)) == ("error", 1, 3, line_of("torch.ones(3, 3)"))


def test_record_follows_the_ranks_that_torch_spawns(tmp_path):
    done = finished([*TFDBG, "record", "-o", "night", TRAINING, "nan", 2, "fork"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert place(finding_in(tmp_path / "night")) == ("nonfinite", 1, 3, line_of("torch.sqrt"))
    ranks, switched = commands_on(tmp_path / "night", "ranks", "rank 0")
    assert [(row["rank"], row["step"], row["state"]) for row in ranks["data"]] == [(0, 6, "ended"), (1, 6, "ended")]
    assert "of rank 0" in switched["text"]


def test_audit_gives_one_answer_for_the_ranks_that_torch_spawns(tmp_path):
    done = finished([*TFDBG, "audit", "--json", "--steps", 3, TRAINING, "none", 2, "fork"], tmp_path)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["seen"]["ranks"], answer["seen"]["steps"]) == (0, 2, 3), done.stderr


@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_nan_on_the_rank_that_lightning_starts(tmp_path):
    script = TRAINING.with_name("lightning_training.py")
    done = finished([*TFDBG, "check", "--json", script], tmp_path)
    assert done.returncode == 1, done.stderr
    assert place(json.loads(done.stdout)) == ("nonfinite", 1, 3, line_of("torch.sqrt", script))


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_nan_on_a_rank_that_accelerate_launches(tmp_path):
    script = TRAINING.with_name("accelerate_training.py")
    # --multi_gpu is how accelerate starts several processes without MPI. The script then keeps them on the CPU.
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    done = finished([*TFDBG, "check", "--json", *launch, script], tmp_path)
    assert done.returncode == 1, done.stderr
    assert place(json.loads(done.stdout)) == ("nonfinite", 1, 3, line_of("torch.sqrt", script))


STARTS_ITS_SECOND_RANK = """
import os, subprocess, sys
from tests.recording.support import levels, rooted
session, (sound, negative) = rooted().session, levels(1, -1)
session.run(None, sound)
if "LOCAL_RANK" in os.environ:
    session.run(None, negative)
else:
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE="2")
    subprocess.run([sys.executable, __file__], env={**os.environ, "LOCAL_RANK": "1"})
"""


def test_a_process_that_becomes_rank_0_takes_its_earlier_runs_along(tmp_path):
    (tmp_path / "job.py").write_text(STARTS_ITS_SECOND_RANK)
    done = finished([*TFDBG, "record", "-o", "night", "job.py"], tmp_path, PYTHONPATH=str(TRAINING.parents[3]))
    assert done.returncode == 0, done.stderr
    assert finding_in(tmp_path / "night")["origin"]["rank"] == 1
    (runs,) = commands_on(tmp_path / "night", "runs")
    assert [run["rank"] for run in runs["data"]] == [0, 1, 1]
