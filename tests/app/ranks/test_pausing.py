from tests.app.ranks.jobs import (
    TRAINING,
    attached,
    finished,
    forked_ranks,
    line_of,
    outputs,
    records,
    started,
    wait_until,
)
from tfdbg_cli.service.jobs import running_jobs


def commands(*lines):
    return ["--json", *(word for line in lines for word in ("-x", line))]


def test_one_prompt_goes_to_the_rank_at_fault_and_exit_ends_every_rank(tmp_path):
    lines = ["ranks", "run -f has_inf_or_nan", "why", "rank 0", "why", "rank 1", "why", "exit"]
    done = finished([*forked_ranks(2), *commands(*lines), TRAINING, "nan"], tmp_path)
    assert done.returncode == 0, done.stderr
    answers = records(done.stdout)
    assert [answer["command"] for answer in answers] == lines
    at_fault, receiver, again = (answer["data"]["origin"] for answer in answers if answer["command"] == "why")
    assert (at_fault["rank"], at_fault["line"]) == (1, line_of("torch.sqrt"))
    assert (receiver["rank"], receiver["code"]) == (0, "other_rank")
    assert again == at_fault
    assert [row["state"] for row in answers[3]["data"]] == ["paused", "paused"]
    assert "is done" not in done.stderr and "Traceback" not in done.stderr


def test_ranks_wait_at_a_steps_edge_while_a_client_has_one_and_go_on_when_it_leaves(tmp_path):
    with started([*forked_ranks(2), "check", "--light", TRAINING, "endless"], tmp_path) as job:
        wait_until(lambda: sum(other.parent == job.pid for other in running_jobs()) == 2, job)
        wait_until(lambda: all(row["step"] for row in attached(job.pid, "ranks")[0]["data"]), job)
        nap = "eval __import__('time').sleep(2)"
        answers = attached(job.pid, "run", nap, "ranks", "rank 1", "step", nap, "ranks", "detach")
        (tmp_path / "enough").touch()
        assert job.wait(120) == 0
    assert all(answer["ok"] for answer in answers), answers
    for ranks in answers[2], answers[6]:
        assert [(row["state"], row["collective"]) for row in ranks["data"]] == [("paused", None)] * 2
    stdout, stderr = outputs(tmp_path)
    assert stdout.startswith("Checked 2 ranks.") and stderr.count("is done") == 2


def test_with_no_terminal_the_rank_at_fault_waits_and_a_client_is_led_to_it(tmp_path):
    with started([*forked_ranks(2), "--light", "--stop", "fault", "--wait", "1h", TRAINING, "nan"], tmp_path) as job:
        wait_until(lambda: "tfdbg attach" in outputs(tmp_path)[1], job)
        why, _, received, _, again = attached(job.pid, "why", "rank 0", "why", "rank 1", "why")
        assert job.wait(120) == 0
    assert (why["data"]["origin"]["rank"], received["data"]["origin"]["code"]) == (1, "other_rank")
    assert again["data"] == why["data"]
    stderr = outputs(tmp_path)[1]
    assert (stderr.count("tfdbg attach"), stderr.count("is done")) == (1, 2)
