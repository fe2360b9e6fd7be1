import json
from importlib.util import find_spec

import pytest

from tests.app.ranks.jobs import TRAINING, commands, free_port, line_of, place, records
from tests.recording.support import commands_on, finding_in


@pytest.mark.parametrize("flags, method", [([], "spawn"), (["--light"], "fork")])
def test_check_gives_one_answer_for_the_ranks_that_torch_spawns(launch, flags, method, tmp_path):
    job = launch("check", "--json", "--report", tmp_path / "report.html", *flags, TRAINING, "nan", 2, method)
    assert job.wait() == 1, job.stderr
    assert "square root of a negative number" in (tmp_path / "report.html").read_text("utf-8")
    assert job.stderr.count("wrote the report") == 1
    assert place(json.loads(job.stdout)) == ("nonfinite", 1, 3, line_of("torch.sqrt"))
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_debugger_follows_them_too_and_opens_one_prompt(launch, method):
    lines = ["ranks", "run -f has_inf_or_nan", "why", "rank 0", "exit"]
    job = launch(*commands(*lines), TRAINING, "nan", 2, method)
    assert job.wait() == 0, job.stderr
    answers = records(job.stdout)
    assert [answer["command"] for answer in answers if answer["ok"]] == lines
    assert place(answers[2]["data"]) == ("nonfinite", 1, 3, line_of("torch.sqrt"))
    assert "is done" not in job.stderr and "Traceback" not in job.stderr


def test_healthy_ranks_leave_nothing_unseen(launch):
    job = launch("check", "--json", TRAINING, "none", 2, "fork")
    status, finding = job.wait(), json.loads(job.stdout)
    assert (status, finding["verdict"], finding["unseen"]) == (0, "healthy", []), job.stderr
    assert job.stderr.count("is done") == 2


def test_under_a_launcher_one_rank_answers_though_it_waits_for_the_one_that_raised(launch):
    job = launch("check", "--json", TRAINING, "raise", ranks=2)
    assert job.wait() == 1
    assert place(json.loads(job.stdout)) == ("error", 1, 3, line_of("torch.ones(3, 3)"))


def test_record_follows_the_ranks_that_torch_spawns(launch, tmp_path):
    job = launch("record", "-o", "night", TRAINING, "nan", 2, "fork")
    assert job.wait() == 0, job.stderr
    assert place(finding_in(tmp_path / "night")) == ("nonfinite", 1, 3, line_of("torch.sqrt"))
    ranks, switched = commands_on(tmp_path / "night", "ranks", "rank 0")
    assert [(row["rank"], row["step"], row["state"]) for row in ranks["data"]] == [(0, 6, "ended"), (1, 6, "ended")]
    assert "of rank 0" in switched["text"]


def test_audit_gives_one_answer_for_the_ranks_that_torch_spawns(launch):
    job = launch("audit", "--json", "--steps", 3, TRAINING, "none", 2, "fork")
    status, answer = job.wait(), json.loads(job.stdout)
    assert (status, answer["seen"]["ranks"], answer["seen"]["steps"]) == (0, 2, 3), job.stderr


@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_nan_on_the_rank_that_lightning_starts(launch):
    script = TRAINING.with_name("lightning_training.py")
    job = launch("check", "--json", script)
    assert job.wait() == 1, job.stderr
    assert place(json.loads(job.stdout)) == ("nonfinite", 1, 3, line_of("torch.sqrt", script))


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_nan_on_a_rank_that_accelerate_launches(launch):
    script = TRAINING.with_name("accelerate_training.py")
    # --multi_gpu is how accelerate starts several processes without MPI. The script then keeps them on the CPU.
    launcher = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    job = launch("check", "--json", *launcher, script)
    assert job.wait() == 1, job.stderr
    assert place(json.loads(job.stdout)) == ("nonfinite", 1, 3, line_of("torch.sqrt", script))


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


def test_a_process_that_becomes_rank_0_takes_its_earlier_runs_along(launch, tmp_path):
    (tmp_path / "job.py").write_text(STARTS_ITS_SECOND_RANK)
    job = launch("record", "-o", "night", "job.py")
    assert job.wait() == 0, job.stderr
    assert finding_in(tmp_path / "night")["origin"]["rank"] == 1
    (runs,) = commands_on(tmp_path / "night", "runs")
    assert [run["rank"] for run in runs["data"]] == [0, 1, 1]
