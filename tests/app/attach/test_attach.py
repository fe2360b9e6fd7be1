"""Attaching to real jobs, looking into them, and leaving them as they were."""

import json
import os
import signal
from importlib.util import find_spec

import pytest

from tests.app.attach.jobs import JAX_TRAINING, KERAS_TRAINING, SERVING, TRAINING, attach, tell, wait_until
from tests.terminal import Terminal
from tfdbg_cli.app.cli import main
from tfdbg_cli.service.connection import Connection
from tfdbg_cli.service.protocol import Screen

SCREEN = Screen(100, 30, color=False)
WRAPPED = SERVING.replace("#SET-UP", "import tfdbg_cli; session = tfdbg_cli.wrap(session, stop='fault')")
IN_BLOCK = SERVING.replace(
    "nodes = [", "import tfdbg_cli; block = tfdbg_cli.debug('fault'); block.__enter__()\nnodes = ["
)


def all_ok(records):
    assert all(record["ok"] for record in records), records
    return records


@pytest.mark.parametrize("form", [["--stop", "fault"], ["record", "--light", "-o", "out"]], ids=["full", "light"])
def test_weights_are_bit_identical_after_clients_have_inspected_detached_and_died(start, forked, form):
    job = start(*form, source=TRAINING).goes_on(5)
    health, runs, history = all_ok(job.ask("health", "runs", "history loss"))
    assert len(health["data"]["steps"]) >= 4 and len(runs["data"]) >= 4 and len(history["data"]["points"]) >= 4
    _, tensors, *_ = all_ok(job.ask("run", "lt", "pt 0.weight", "break addmm", "continue", "step", "bt"))
    assert "addmm" in tensors["text"]  # the step was watched in full
    job.goes_on()
    with job.start_client() as client:
        assert tell(client, "step 3")["ok"]
        assert job.is_still()
        client.kill()
    job.goes_on(6)
    assert [run["kept"] for run in job.ask("runs")[0]["data"][-2:]] == [False, False]  # it is no longer watched in full
    assert job.finish() == 0, job.log
    _, steps, _ = result = next(line for line in job.log.splitlines() if line.startswith("result")).split()
    alone = forked.python("job.py", steps, cwd=job.folder)
    assert alone.stdout.split() == result


@pytest.mark.parametrize(
    ("form", "source"),
    [(["check"], SERVING), (["record", "-o", "out"], SERVING), ([], WRAPPED), ([], IN_BLOCK)],
    ids=["check", "record", "wrap", "debug"],
)
def test_every_form_can_be_paused_and_still_finds_a_later_fault(start, sockets, form, source):
    job = start(*form, source=source).goes_on()
    *_, value = all_ok(job.ask("break log", "continue", "eval `log_out`[0] + 7"))
    assert "7" in value["text"]
    job.goes_on()
    assert all_ok(job.ask("break"))[0]["data"] == []
    (job.folder / "poison").touch()
    wait_until(lambda: "NaN" in job.log or "went wrong" in job.log)
    assert job.finish() == (form == ["check"])
    assert os.listdir(sockets) == []


@pytest.mark.parametrize(
    ("framework", "source"), [("jax", JAX_TRAINING), ("keras", KERAS_TRAINING)], ids=["jax", "keras"]
)
def test_a_light_job_of_another_framework_is_watched_in_full_for_a_step(start, framework, source):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    job = start("record", "--light", "-o", "out", source=source).goes_on(5)
    health, _, tensors = all_ok(job.ask("health", "run", "lt"))
    assert health["data"]["steps"][-1]["grad_norm"] > 0 and "tanh" in tensors["text"].lower()
    assert job.goes_on().finish() == 0, job.log


def test_job_is_listed_and_found_by_its_recording_its_folder_and_its_parent(start, capsys):
    job = start("record", "-o", "out").goes_on()
    assert [(found["pid"], found["mode"]) for found in attach()] == [(job.pid, "record")]
    for target in (job.folder / "out", job.folder, os.getpid()):
        assert attach(target, "-x", "runs")[0]["ok"]
    assert main(["attach"]) == 0
    assert str(job.pid) in capsys.readouterr().out
    assert main(["attach", str(job.folder.parent)]) == 2
    assert "No job records to" in capsys.readouterr().err


def test_watch_outlasts_a_detach_but_not_a_killed_client(start):
    job = start("check").goes_on()
    all_ok(job.ask("watch log_out"))
    job.goes_on(4)
    assert len(all_ok(job.ask("history log_out"))[0]["data"]["points"]) >= 3
    with job.start_client() as client:
        assert len(tell(client, "watch neg_out")["data"]) == 2
        job.goes_on()  # setting a watch does not leave it paused
        client.kill()
    wait_until(lambda: [watch["node_name"] for watch in job.ask("watch")[0]["data"]] == ["log_out"])
    assert job.ask("unwatch")[0]["data"] == []


def test_wait_holds_a_fault_until_somebody_has_looked_and_then_holds_the_next(start):
    job = start("--stop", "fault", "--wait", "2h").goes_on()
    (job.folder / "poison").touch()
    wait_until(lambda: f"tfdbg attach {job.pid}" in job.log)
    assert job.is_still()
    assert "NaN was born at log" in all_ok(job.ask("why"))[0]["text"]
    job.goes_on()  # the runs that follow have the same fault, and are not held
    (job.folder / "poison").unlink()
    job.goes_on()
    (job.folder / "poison").touch()
    wait_until(lambda: job.log.count("tfdbg attach") == 2)
    all_ok(job.ask("exit"))
    assert (job.process.wait(60), "finished" in job.log) == (0, False)


def test_job_goes_on_as_without_wait_when_nobody_comes(start):
    job = start("--stop", "fault", "--wait", "0.3s").goes_on()
    (job.folder / "poison").touch()
    wait_until(lambda: "NaN was born at log" in job.log)
    assert "Nobody attached in time" in job.log
    assert job.goes_on().finish() == 0


def test_client_waits_for_a_fault_and_hears_of_the_end(start):
    job = start("--stop", "fault").goes_on()
    with job.start_client() as client:
        tell(client, "run")
        print("continue", file=client.stdin)
        job.goes_on()
        (job.folder / "poison").touch()
        assert "NaN was born at log" in json.loads(client.stdout.readline())["text"]
        refused, answered = job.ask("lt", "runs")
        assert f"process {client.pid}, has the job" in refused["text"] and answered["ok"]
        assert job.is_still()
        job.process.kill()
        assert tell(client, "lt")["text"] == "The job has ended."


def start_endless_command(client, mark):
    print(f"eval open({str(mark)!r}, 'w').close() or sum(1 for _ in iter(int, 1))", file=client.stdin)
    wait_until(mark.exists)


def test_ctrl_c_cancels_a_command_that_would_never_end(start):
    job = start("check").goes_on()
    with job.start_client() as client:
        tell(client, "step")
        start_endless_command(client, job.folder / "first")
        client.send_signal(signal.SIGINT)
        assert json.loads(client.stdout.readline())["text"] == "Cancelled."
        assert "own terminal" in tell(client, "pdb")["text"]
        start_endless_command(client, job.folder / "second")
        client.kill()
    assert job.goes_on().finish() == 0


def test_check_that_is_ended_from_a_prompt_does_not_pass(start):
    job = start("check").goes_on()
    all_ok(job.ask("exit"))
    assert job.process.wait(60) == 2
    assert "the rest of the job" in job.log


def test_rank_command_and_flag_move_to_another_process(start):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "this-test", "MASTER_PORT": "1"}
    ranks = [start("check", environment=shared | {"RANK": str(rank)}) for rank in range(2)]
    first, second = (job.goes_on() for job in ranks)
    moved, missing = first.ask("rank 1", "rank 5")
    assert f"process {second.pid} (rank 1)" in moved["text"]
    assert "no rank 5 here, only ranks 0, 1" in missing["text"]
    (pid,) = all_ok(attach(first.pid, "--rank", 1, "-x", "eval __import__('os').getpid()"))
    assert str(second.pid) in pid["text"]


@pytest.mark.parametrize("flags", [["--wait", "soon"], ["--wait", "1h", "--no-attach"]])
def test_bad_wait_is_refused_before_the_program_runs(flags, tmp_path, capsys):
    (tmp_path / "job.py").write_text("raise SystemExit(9)")
    assert main([*flags, str(tmp_path / "job.py")]) == 2
    assert "tfdbg: " in capsys.readouterr().err


def test_fault_in_the_step_after_a_detach_is_not_missed(start):
    job = start("--stop", "fault").goes_on()
    with job.start_client() as client:
        tell(client, "run")
        (job.folder / "poison").touch()
    wait_until(lambda: "NaN was born at log" in job.log, 30)


def test_fault_that_a_killed_client_never_saw_is_reported_by_the_job(start):
    job = start("--stop", "fault").goes_on()
    with Connection(job.description) as connection:
        connection.request("run_line", "run", SCREEN)
        connection.request("wait")
        connection.request("open_stop", SCREEN)
        connection.request("run_line", "continue", SCREEN)
        (job.folder / "poison").touch()
        connection.request("wait")
        (job.folder / "poison").unlink()
    wait_until(lambda: "NaN was born at log" in job.log, 30)
    assert job.goes_on().finish() == 0


@pytest.mark.parametrize("ui", ["curses", "readline"])
def test_prompt_in_a_terminal_pauses_with_ctrl_c_and_lets_go_on_a_hang_up(start, ui):
    job = start("check").goes_on()
    with Terminal(["tfdbg", "attach", "--ui", ui, job.pid]) as terminal:
        terminal.enter("run")
        terminal.find("neg_out")
        terminal.enter("exit")
        terminal.find("exit ends the job")
        assert job.is_still()
        terminal.enter("continue")
        terminal.find("Ctrl-C pauses it")
        terminal.press("ctrl c")
        terminal.find("Interrupted.")
        assert job.is_still()
    assert job.goes_on().finish() == 0


def test_full_screen_shows_a_held_fault_as_it_comes_and_leaves_when_the_job_ends(start):
    job = start("--stop", "fault", "--wait", "1h").goes_on()
    with Terminal(["tfdbg", "attach", job.pid]) as terminal:
        terminal.find("running")
        (job.folder / "poison").touch()
        terminal.find("NaN was born at log")
        job.process.kill()
        terminal.find("The job has ended.")
        assert terminal.is_restored
