"""`tfdbg audit` as a process: its answer, where it stops a script, and what it leaves behind."""

import json
import os
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests.analysis.audit.auditing import audit_ranks
from tests.support import run_tfdbg
from tfdbg_cli.app.cli import main

EXAMPLES = Path(__file__).parents[3] / "examples"
TRAINING = """\
import atexit, multiprocessing, os, signal, subprocess, sys, time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step(activation=torch.sigmoid):
    optimizer.zero_grad()
    logit = model(torch.randn(8, 4))
    (activation(logit) + logit).square().mean().backward()
    optimizer.step()
"""


def script(folder, body, head=TRAINING):
    if head:
        pytest.importorskip("torch")
    (folder / "train.py").write_text(head + dedent(body))
    return folder / "train.py"


def audit(*argv, **options):
    done = run_tfdbg("audit", "--json", *argv, **options)
    answer = json.loads(done.stdout)
    assert done.returncode == {"healthy": 0, "faulty": 1, "unchecked": 2}[answer["verdict"]], done.stderr
    return answer, done.stderr


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_script_that_is_stopped_saves_nothing_and_leaves_no_worker(tmp_path):
    body = """
        def save(*_):
            open("checkpoint", "w").write("barely trained")
        atexit.register(save)
        signal.signal(signal.SIGTERM, save)
        workers = [multiprocessing.get_context("fork").Process(target=time.sleep, args=[200])]
        workers[0].start()
        workers.append(subprocess.Popen(["sleep", "200"], start_new_session=True))
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
        open("workers", "w").write(" ".join(str(worker.pid) for worker in [*workers, *batches._workers]))
        try:
            for _ in batches:
                step()
                print("stepped")
        except BaseException:
            save()
        finally:
            save()
    """
    answer, printed = audit("--steps", 3, script(tmp_path, body), cwd=tmp_path)
    assert (answer["verdict"], answer["seen"]["stopped_early"], printed.count("stepped")) == ("healthy", True, 3)
    assert answer["notes"][0] == "Saw 3 training steps and no evaluation."
    assert not (tmp_path / "checkpoint").exists()
    assert [has_ended(int(worker)) for worker in (tmp_path / "workers").read_text().split()] == [True] * 3


def test_a_rule_from_another_package_is_run_and_a_broken_one_is_unseen(tmp_path):
    (package := tmp_path / "extra-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[tfdbg.audit_rules]\nsingle-class-softmax = audit_rule:SingleClassSoftmax\nbroken = os:getcwd\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(EXAMPLES)])}
    body = """
        while True:
            step(lambda logit: logit.softmax(-1))
    """
    answer, _ = audit(script(tmp_path, body), env=environment)
    assert [(found["rule"], found["places"][0]["line"]) for found in answer["findings"]] == [
        ("single-class-softmax", 11)
    ]
    assert answer["unseen"] == ["broken"]
    assert answer["seen"]["stopped_early"]


def test_rank_zero_answers_for_all_when_the_job_is_stopped():
    pytest.importorskip("torch")
    body = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(torch.distributed.get_rank())
        while True:
            step()
    """
    answer = audit_ranks(TRAINING + dedent(body), options=["--steps", "4"])
    assert (answer["verdict"], answer["unseen"]) == ("healthy", [])
    assert (answer["seen"]["ranks"], answer["seen"]["steps"]) == (2, 4)


@pytest.mark.parametrize("body", ["print(1)", "raise ValueError('no data')", "import os; os._exit(0)"])
def test_a_script_with_no_run_is_unchecked(tmp_path, body):
    answer, _ = audit(script(tmp_path, body, head=""))
    assert (answer["verdict"], answer["findings"]) == ("unchecked", [])


def test_a_script_that_crashes_is_not_passed(tmp_path, capfd):
    assert main(["audit", str(script(tmp_path, "step(); step(); raise KeyError('lr')"))]) == 2
    shown = capfd.readouterr().out
    assert shown.startswith("Unchecked. Not seen: the rest of the program.")
    assert "KeyError" in shown


def test_a_script_that_trains_nothing_is_audited_and_says_so(tmp_path, capfd):
    body = "import torch\nwith torch.no_grad():\n    torch.nn.Linear(2, 2)(torch.ones(3, 2))"
    pytest.importorskip("torch")
    assert main(["audit", str(script(tmp_path, body, head=""))]) == 0
    assert "no training" in capfd.readouterr().out


def test_a_misspelt_rule_is_refused_before_the_script_runs(tmp_path, capfd):
    assert main(["audit", "--ignore", "wrongmode", str(script(tmp_path, "print('ran')", head=""))]) == 2
    shown = capfd.readouterr()
    assert "neither a rule nor FILE:LINE" in shown.err
    assert not shown.out
