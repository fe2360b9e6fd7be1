"""Jobs whose ranks share nothing but the network."""

import json
import socket

import pytest

from tests.app.ranks.jobs import TRAINING, all_wait_at_an_edge, commands, line_of, place, records


@pytest.mark.parametrize("mistake, verdict, text", [("nan", "nonfinite", "torch.sqrt"), ("raise", "error", "(3, 3)")])
def test_check_gives_one_answer_from_the_machine_at_fault(launch, machines, mistake, verdict, text):
    first, second = machines
    job = launch("check", "--json", TRAINING, mistake, ranks=3, machines=[first, second, second])
    assert job.wait() == 1
    assert place(json.loads(job.stdout)) == (verdict, 1, 3, line_of(text))
    assert "Rank 1 has failed" in job.stderr and "c10d" not in job.stderr


def test_ranks_elsewhere_pause_too_and_the_job_ends_with_one_answer(launch, machines):
    first, second = machines
    job = launch("check", "--light", "--json", TRAINING, "endless", ranks=3, machines=[first, first, second])
    job.wait_for_steps()
    with job.client() as ask:
        for command in "run", "step", "run":
            assert ask(command)["ok"]
            job.wait_until(lambda: all_wait_at_an_edge(ask("ranks")))
        assert [row["host"] for row in ask("ranks")["data"]] == [None, None, socket.gethostname()]
        assert f"ssh -t {socket.gethostname()} tfdbg attach {job.processes[2].pid}" in " ".join(
            ask("rank 2")["text"].split()
        )
    (job.folder / "enough").touch()
    assert job.wait() == 0
    finding = json.loads(job.stdout)
    assert (finding["verdict"], [part for part in finding["unseen"] if "rank" in part]) == ("healthy", [])
    assert job.stderr.count("is done") == 3 and "c10d" not in job.stderr


def test_one_prompt_opens_on_the_machine_at_fault_and_exit_ends_both(launch, machines):
    job = launch("--stop", "fault", *commands("why", "exit"), TRAINING, "nan", ranks=2, machines=machines)
    assert job.wait() == 0
    why, _ = records(job.stdout)
    assert place(why["data"]) == ("nonfinite", 1, 3, line_of("torch.sqrt"))
    assert "is done" not in job.stderr and "Traceback" not in job.stderr


def test_a_hang_on_another_machine_is_named_live(launch, machines):
    job = launch("check", TRAINING, "sleep", ranks=2, machines=machines)
    job.wait_until((job.folder / "training").exists)
    (late,) = job.wait_until(lambda: [row for row in job.ask("ranks")[0]["data"] if row["code"]])
    assert (late["rank"], late["line"], late["proved"]) == (1, line_of("time.sleep(600)"), False)


def test_a_program_can_set_up_its_ranks_twice_on_one_port(launch, machines):
    job = launch("check", TRAINING, "twice", ranks=2, machines=machines)
    assert (job.wait(), job.stderr.count("is done")) == (0, 2), job.stderr
    assert job.stdout.startswith("Checked 2 ranks.")
