"""A second client, on another thread, while the program runs."""

import io
import json
import threading

import numpy as np
import pytest

from tests import onnx_models
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.service.protocol import Screen, State

SCREEN = Screen(100, 30, color=False)


def ask(client, line):
    client.execute(line, SCREEN)
    return json.loads(client.as_json(line))


@pytest.fixture
def job():
    """A session that watches every run and never stops, and a function that makes a run whose result is `-value`."""
    session = Session(Options(commands=["watch neg_out", "run -t 1000000"], json=True, stream=io.StringIO()))
    model = onnx_models.build([onnx_models.node("Neg", "neg", ["x"])], {"x": np.float32([1])})
    wrapped = decorate(model.session, session.attach())
    yield session, lambda value: wrapped.run(None, {"x": np.float32([value])})[0][0]
    session.close()


def test_kept_runs_are_read_while_the_program_adds_and_drops_them(job):
    session, make_run = job
    make_run(1)
    results = []
    program = threading.Thread(target=lambda: results.extend(make_run(value) for value in range(2, 400)))
    client = session.service.connect()
    program.start()
    is_running = True
    while is_running:
        is_running = program.is_alive()
        numbers = [run["run"] for run in ask(client, "runs")["data"]]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        assert all(point["value"] == point["run"] for point in ask(client, "history neg_out")["data"]["points"])
    assert (numbers[0] > 1, numbers[-1]) == (True, 399)
    assert results == [-value for value in range(2, 400)]


@pytest.mark.parametrize("line", ["pt x", "run", "detach", "exit", "break neg", "runs 1"])
def test_command_that_needs_a_pause_is_refused_and_changes_nothing(job, line):
    session, make_run = job
    make_run(1), make_run(2)
    before = dict(vars(session.debugger))
    client = session.service.connect()
    answer = ask(client, line)
    assert (client.state(), answer["ok"]) == (State.RUNNING, False)
    assert "needs the program to be paused" in answer["text"]
    assert "history" in answer["text"]
    assert vars(session.debugger) == before
    assert not session.debugger.breakpoints


def test_help_is_answered_before_any_run(job):
    client = job[0].service.connect()
    assert "list_tensors" in ask(client, "help")["text"]
    assert "No run is kept" in ask(client, "runs")["text"]


def test_second_client_leaves_the_prompts_page_alone(job):
    session, _ = job
    with session.service.paused(session.frontend, None, None) as prompt:
        session.debugger.paused = True
        prompt.execute("version", SCREEN)
        assert ask(session.service.connect(), "help")["ok"]
        assert (prompt.page().command, prompt.page().has_next) == ("version", False)
