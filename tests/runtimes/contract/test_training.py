"""What every adapter of a framework that trains must say about a training job."""

import runpy

import pytest

from tests.runtimes.contract.training_programs import TRAINING_PROGRAMS
from tests.support import Collector
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan

TWO_STEPS = "for _ in range(2):\n    train()"
STEPS_BY_HAND = "train()\ntfdbg_cli.step()\ntrain()\ntrain()\ntfdbg_cli.step()"


@pytest.fixture(params=TRAINING_PROGRAMS)
def program(request):
    program = TRAINING_PROGRAMS[request.param]
    for module in program.modules:
        pytest.importorskip(module)
    return program


@pytest.fixture
def runs_of(program, tmp_path, capsys):
    """Runs the program with a loop, and checks that it prints what it does without tfdbg."""

    def run(loop, level):
        path = tmp_path / "train.py"
        path.write_text(program.script(loop))
        runpy.run_path(str(path))
        plain = capsys.readouterr().out
        collector = Collector(Plan(level))
        assert run_script(str(path), [], Attachment(collector)).exception is None
        assert plain and capsys.readouterr().out == plain
        return collector.runs

    return run


def positions(runs):
    return [(run.kind, run.step) for run in runs]


@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK, Level.VALUES], ids=lambda level: level.name)
def test_runs_have_their_kind_and_step(program, runs_of, level):
    first, second = ([("training", step)] * program.runs_per_update for step in (1, 2))
    assert positions(runs_of(TWO_STEPS, level)) == [*first, *second, ("evaluation", 2)]


def test_a_step_has_all_three_phases_and_an_evaluation_has_one(runs_of):
    phases = {}
    for run in runs_of(TWO_STEPS, Level.VALUES):
        assert {execution.step for execution in run.executions} == {run.step}
        phases.setdefault((run.kind, run.step), set()).update(execution.node.phase for execution in run.executions)
    training = {"forward", "backward", "optimizer"}
    assert phases == {("training", 1): training, ("training", 2): training, ("evaluation", 2): {"forward"}}


def test_steps_that_are_ended_by_hand_are_the_ones_counted(program, runs_of):
    first, second = ([("training", step)] * program.runs_per_update for step in (1, 2))
    assert positions(runs_of(STEPS_BY_HAND, Level.CHECK)) == [*first, *second, *second, ("evaluation", 2)]
