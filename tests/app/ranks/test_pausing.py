from tests.app.ranks.jobs import TRAINING, all_wait_at_an_edge, commands, line_of, records


def test_one_prompt_goes_to_the_rank_at_fault_and_exit_ends_every_rank(launch):
    lines = ["ranks", "run -f has_inf_or_nan", "why", "rank 0", "why", "rank 1", "why", "exit"]
    job = launch(*commands(*lines), TRAINING, "nan", ranks=2)
    assert job.wait() == 0, job.stderr
    answers = records(job.stdout)
    assert [answer["command"] for answer in answers] == lines
    at_fault, receiver, again = (answer["data"]["origin"] for answer in answers if answer["command"] == "why")
    assert (at_fault["rank"], at_fault["line"]) == (1, line_of("torch.sqrt"))
    assert (receiver["rank"], receiver["code"]) == (0, "other_rank")
    assert again == at_fault
    assert [row["state"] for row in answers[3]["data"]] == ["paused", "paused"]
    assert "is done" not in job.stderr and "Traceback" not in job.stderr


def test_ranks_wait_at_a_steps_edge_while_a_client_has_one_and_go_on_when_it_leaves(launch):
    job = launch("check", "--light", TRAINING, "endless", ranks=2)
    job.wait_for_steps()
    with job.client() as ask:
        for lines in ["run"], ["rank 1", "step"]:
            assert all(ask(line)["ok"] for line in lines)
            job.wait_until(lambda: all_wait_at_an_edge(ask("ranks")))
    (job.folder / "enough").touch()
    assert job.wait() == 0
    assert job.stdout.startswith("Checked 2 ranks.") and job.stderr.count("is done") == 2


def test_with_no_terminal_the_rank_at_fault_waits_and_a_client_is_led_to_it(launch):
    job = launch("--light", "--stop", "fault", "--wait", "1h", TRAINING, "nan", ranks=2)
    job.wait_until(lambda: "tfdbg attach" in job.stderr)
    why, _, received, _, again = job.ask("why", "rank 0", "why", "rank 1", "why")
    assert job.wait() == 0
    assert (why["data"]["origin"]["rank"], received["data"]["origin"]["code"]) == (1, "other_rank")
    assert again["data"] == why["data"]
    assert (job.stderr.count("tfdbg attach"), job.stderr.count("is done")) == (1, 2)
