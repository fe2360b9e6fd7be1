"""Each run's kind and step number."""

import textwrap

import pytest

from tests.runtimes.torch.programs import runs_of, watched, write
from tfdbg_cli.runtimes.steps.manual import step
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.run import RunKind

torch = pytest.importorskip("torch")

TRAINING, EVALUATION, INFERENCE = RunKind.TRAINING, RunKind.EVALUATION, RunKind.INFERENCE

SETUP = """
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
def train():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).mean().backward()
    optimizer.step()
def evaluate():
    with torch.no_grad():
        model(torch.randn(8, 4))
"""


def training(*steps):
    return [(TRAINING, number) for number in steps]


def positions(runs):
    return [(run.kind, run.step) for run in runs]


PROGRAMS = {
    "an evaluation follows its step": (
        "evaluate(); train(); train(); evaluate(); train()",
        [(EVALUATION, None), *training(1, 2), (EVALUATION, 2), *training(3)],
    ),
    "a step that the scaler skips counts": (
        """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(8, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert not optimizer.state
        """,
        training(1, 2, 3),
    ),
    "a step that the program skips counts": (
        """
        for n in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).mean().backward()
            if n != 1:
                optimizer.step()
        """,
        training(1, 2, 3),
    ),
    "a resumed job goes on from its optimizer's count": (
        """
        saved = optimizer.state_dict()
        saved["state"] = {
            index: {"step": torch.tensor(40.0), "exp_avg": torch.zeros(shape), "exp_avg_sq": torch.ones(shape)}
            for index, shape in enumerate([(1, 4), (1,)])
        }
        optimizer.load_state_dict(saved)
        evaluate(); train(); train()
        """,
        [(EVALUATION, 40), *training(41, 42)],
    ),
    "step() makes two updates one step": (
        "train(); tfdbg_cli.step()\nfor _ in range(2):\n    train(); train(); tfdbg_cli.step()",
        training(1, 2, 2, 3, 3),
    ),
    "numbers do not go back at the first step()": (
        "for _ in range(4):\n    train(); train(); train(); tfdbg_cli.step()",
        training(1, 2, 3, *[3] * 6, 4, 4, 4),
    ),
    "closures with no op between them": (
        """
        def closure():
            optimizer.zero_grad(); model(torch.randn(8, 4)).mean().backward()
        optimizer.step(closure); optimizer.step(closure); evaluate(); optimizer.step(closure=closure)
        """,
        [*training(1, 2), (EVALUATION, 2), *training(3)],
    ),
    "scaled gradients that overflow in an early micro-batch": (
        """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100, backoff_factor=2.0**-100)
        for n in range(6):
            scaler.scale(model(torch.full((8, 4), 2.0**30)).mean().sin()).backward()
            if n % 3 == 2:
                scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        """,
        training(1, 2),
    ),
}


@pytest.mark.parametrize("light", [False, True], ids=["full", "light"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_runs_of_a_script(name, light, tmp_path):
    source, expected = PROGRAMS[name]
    runs = runs_of(write(tmp_path, SETUP + textwrap.dedent(source)), Plan(Level.CHECK) if light else None, light)
    assert positions(runs) == expected
    assert all(execution.step == run.step for run in runs for execution in run.executions)


@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK])
def test_accumulation_is_one_step_watched_or_not(level, tmp_path):
    source = "for n in range(6):\n    model(torch.randn(8, 4)).mean().backward()\n"
    source += "    if n % 3 == 2:\n        optimizer.step(); optimizer.zero_grad()"
    runs = runs_of(write(tmp_path, SETUP + source), Plan(level))
    assert list(dict.fromkeys(positions(runs))) == training(1, 2)


@pytest.mark.parametrize("light", [False, True], ids=["full", "light"])
def test_a_bad_micro_batch_does_not_shift_later_steps(light, tmp_path):
    source = "for n in range(9):\n    model(torch.full((8, 4), n - 3.0).reciprocal()).mean().backward()\n"
    source += "    if n % 3 == 2:\n        optimizer.step(); optimizer.zero_grad()"
    runs = runs_of(write(tmp_path, SETUP + source), Plan(Level.CHECK), light)
    assert list(dict.fromkeys(positions(runs))) == training(1, 2, 3)


def test_inference_has_no_step(tmp_path):
    runs = runs_of(write(tmp_path, "model = nn.Linear(2, 2)\nfor _ in range(2):\n    model(torch.ones(2))"))
    assert positions(runs) == [(INFERENCE, None)] * 2


def test_step_divides_a_loop_that_gives_no_other_sign(tmp_path):
    runs = runs_of(write(tmp_path, "x = torch.ones(2)\nfor _ in range(3):\n    x = x * 2\n    tfdbg_cli.step()"))
    assert positions(runs) == training(1, 2, 3)
    assert [run.executions[-1].outputs[0].value()[0] for run in runs] == [2, 4, 8]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK])
def test_a_wrapped_module_counts_the_updates_between_its_calls(level, by_hand):
    model, runs = watched(torch.nn.Linear(4, 1), Plan(level))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for _ in range(2):
            model(torch.randn(8, 4)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if by_hand:
            step()
    model.eval()(torch.randn(8, 4))
    assert positions(runs) == [*training(1, 1, 2, 2), (EVALUATION, 2)]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK])
def test_a_wrapped_step_goes_on_from_its_optimizers_count(level, by_hand):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        model(torch.randn(8, 4)).mean().backward()
        optimizer.step()
        if by_hand:
            step()

    train()
    wrapped, runs = watched(train, Plan(level))
    wrapped()
    wrapped()
    assert positions(runs) == training(2, 3)


def test_step_divides_a_wrapped_loop():
    weight = torch.ones(2, requires_grad=True)

    def train():
        for _ in range(3):
            (weight * 2).sum().backward()
            step()

    wrapped, runs = watched(train)
    wrapped()
    assert positions(runs) == training(1, 2, 3)
