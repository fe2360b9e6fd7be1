"""The fast path for repeated steps gives what the watcher gives without it."""

import io
import json
import random
from contextlib import closing

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write
from tests.support import Collector, one_for_each_step
from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")

from tfdbg_cli.runtimes.torch.light import routine  # noqa: E402

CHECK = Plan(Level.CHECK)
JOB = """
import random
random.seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))
        self.calls, self.shift = 0, 10.0
    def forward(self, batch):
        self.calls += 1
        return (self.layers(batch["x"]).tanh() + self.shift + self.calls * self.training * random.random()).log()
model, criterion, rectify = Net(), nn.MSELoss(), nn.ReLU(inplace=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
batch, losses = {{}}, []
for step in range(10):
    event = {event!r} if step == {when} else None
    model.shift = -50.0 if event == "NaN in the model" else 10.0
    optimizer.param_groups[0]["lr"] = float("inf") if event == "NaN in the update" else 1e-2
    batch["x"] = (torch.rand(5, 4) - float(event == "NaN in the batch")).sqrt()
    output = model(batch) - 2.4
    batch.clear()
    if event == "an extra op":
        output = output * 2
    loss = criterion(rectify(output), torch.ones(5, 2))
    loss = loss + (loss * (event != "NaN in the gradients")).sqrt()
    try:
        kept = torch.ones(3) @ torch.ones(3 + (event == "an exception")) * (0 if event != "a kept NaN" else np.nan)
    except RuntimeError:
        pass
    if event == "a skipped step":
        loss.item()
        continue
    optimizer.zero_grad()
    loss.backward()
    if {clips}:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    losses.append(loss.item())
    if event == "an evaluation":
        model.eval()
        with torch.no_grad():
            for _ in range(6):
                losses.append(F.mse_loss(model({{"x": torch.rand(5, 4)}}), torch.zeros(5, 2)).item())
        model.train()
torch.save([model.state_dict(), optimizer.state_dict()["state"], losses, torch.rand(1)], __file__ + ".pt")
"""
EVENTS = [
    *(f"NaN in the {place}" for place in ("batch", "model", "gradients", "update")),
    *("a kept NaN", "an extra op", "an exception", "a skipped step", "an evaluation"),
]
SERVER = """
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
with torch.inference_mode():
    for step in range(40):
        x = torch.rand(3, 4) - float(step == {bad})
        if step == {last}:
            break
        total = model(x.log()).sum()  # origin
"""


@pytest.fixture
def fast_calls(monkeypatch):
    """The result of each call that the fast path was offered, as whether it made the call."""
    made, call = [], routine.Routine.call

    def counted(*args):
        result = call(*args)
        made.append(result is not routine.DIFFERS)
        return result

    monkeypatch.setattr(routine.Routine, "call", counted)
    monkeypatch.setattr(routine, "LONGEST_SILENCE", 1000)
    return made


def summary(run):
    origins = [(o.execution.node.op, o.execution.node.location().line, o.cause.code) for o in find_fault(run).origins]
    health = run.health and (run.health.loss, run.health.grad_norm, run.health.lr, run.health.update_ratios)
    return repr((run.number, run.kind, run.step, run.label, run.replayed, run.caveats, origins, health))


@pytest.mark.parametrize("event", EVENTS)
def test_runs_and_results_are_the_same_with_and_without_the_fast_path(event, fast_calls, tmp_path, monkeypatch):
    chance = random.Random(event)
    path = write(tmp_path, JOB.format(event=event, when=chance.randrange(6, 9), clips=chance.random() < 0.5))
    exec(compile(path.read_text(), path, "exec"), {"__file__": str(path)})
    expected = torch.load(f"{path}.pt")
    fast = runs_of(path, CHECK, light=True)
    torch.testing.assert_close(torch.load(f"{path}.pt"), expected, rtol=0, atol=0, equal_nan=True)
    assert sum(fast_calls) > 30
    assert any(run.replayed for run in fast) == ("NaN" in event)
    assert any(find_fault(run).origins for run in fast) == event.startswith("NaN")
    monkeypatch.setattr(routine.RoutineFinder, "is_due", lambda *_: False)
    assert list(map(summary, fast)) == list(map(summary, runs_of(path, CHECK, light=True)))


@pytest.mark.parametrize("bad_step", [None, 7])
def test_a_write_to_a_replay_buffer_takes_the_fast_path(bad_step, fast_calls, tmp_path, monkeypatch):
    source = f"""
        model, buffer = nn.Linear(4, 1), torch.zeros(20_000, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(9):
            buffer[step] = (torch.rand(4) - float(step == {bad_step})).log()
            model(buffer[torch.tensor([0, step])]).sum().backward()
            optimizer.step(); optimizer.zero_grad()
    """
    fast = runs_of(write(tmp_path, source), CHECK, light=True)
    assert sum(fast_calls) > 30 and any(find_fault(run).origins for run in fast) == bool(bad_step)
    monkeypatch.setattr(routine.RoutineFinder, "is_due", lambda *_: False)
    assert list(map(summary, fast)) == list(map(summary, runs_of(write(tmp_path, source), CHECK, light=True)))


def test_repeated_step_is_replayed_or_traced_when_the_observer_asks(fast_calls, tmp_path):
    class Asking(Collector):
        def run_starting(self, run):
            super().run_starting(run)
            return Plan(Level.VALUES) if run.number == 10 else Plan(Level.CHECK, suspects=lambda run: run.number == 6)

    path, observer = write(tmp_path, JOB.format(event=None, when=0, clips=True)), Asking()
    assert run_script(str(path), [], Attachment(observer, light=True)).exception is None
    assert [(run.number, run.disagreement) for run in observer.runs if run.replayed] == [(6, None)]
    assert {"aten.sqrt", "aten.tanh"} <= {execution.node.op for execution in observer.runs[9].executions}
    assert fast_calls.count(False) == 1


def test_fault_among_counted_runs_has_its_number_and_origin(fast_calls, tmp_path):
    path = write(tmp_path, SERVER.format(bad=30, last=None))
    run, finding = check(path, light=True)
    assert (run.number, run.replayed, run.disagreement) == (31, True, None)
    assert finding.origins[0].execution.node.location().line == marked_line(path)
    assert sum(fast_calls) > 100


@pytest.mark.parametrize("last", [None, 30])
def test_every_repeated_run_is_counted_though_few_are_reported(last, fast_calls, tmp_path):
    path = write(tmp_path, SERVER.format(bad=None, last=last))
    runs = runs_of(path, Plan(Level.CHECK, counts_repeats=True), light=True)
    assert len(runs) < 8
    assert sum(run.repeats or 1 for run in runs) == len(runs_of(path, CHECK, light=True)) == (last or 40)


def test_prompt_numbers_counted_runs_and_stops_at_the_bad_one(fast_calls, tmp_path):
    path, stream = write(tmp_path, SERVER.format(bad=30, last=None)), io.StringIO()
    session = Session(Options("fault", commands=["runs", "continue"], json=True, stream=stream, light=True))
    try:
        assert run_script(str(path), [], session.attach()).exception is None
    finally:
        session.close()
    assert [row["run"] for row in json.loads(stream.getvalue().splitlines()[0])["data"]] == [31]
    assert [passed.number for passed in session.debugger.passed_runs] == list(range(1, 41))


TRAINER = """
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(100):
    x = torch.rand(3, 4) - float(step == {bad})
    if step == {last}:
        break
    optimizer.zero_grad()
    model(x.sqrt()).square().mean().backward()
    {clip}
    optimizer.step()
    {end}
"""


@pytest.mark.parametrize("seed", range(6))
def test_steps_that_are_reported_late_are_the_same_steps(seed, fast_calls, tmp_path):
    chance = random.Random(seed)
    bad, last = (chance.choice([None, chance.randrange(70, 100)]) for _ in range(2))
    clip = chance.choice(["", "nn.utils.clip_grad_norm_(model.parameters(), 0.01)"])
    end = ["", "if step == 80: model.bias.sum().item()", "if step == 60: __import__('tfdbg_cli').step()"][seed % 3]
    path = write(tmp_path, TRAINER.format(bad=bad, last=last, clip=clip, end=end))
    late = runs_of(path, Plan(Level.CHECK, counts_repeats=True), light=True)
    assert sum(run.repeats for run in late) > 20
    assert not any(run.repeats for run in late[:16])
    assert list(map(summary, one_for_each_step(late))) == list(map(summary, runs_of(path, CHECK, light=True)))


def test_evaluations_are_counted_only_if_they_have_no_loss(fast_calls, tmp_path):
    source = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.no_grad():
            for batch in range(40):
                model(torch.rand(3, 4)).sum()
            for batch in range(30):
                F.mse_loss(model(torch.rand(3, 4)), torch.zeros(3, 1))
    """
    runs = runs_of(write(tmp_path, source), Plan(Level.CHECK, counts_repeats=True), light=True)
    assert sum(run.repeats or 1 for run in runs) == 70
    assert sum(run.health is not None for run in runs) == 30 and len(runs) < 40


def test_prompt_and_recording_have_every_step_that_was_reported_late(fast_calls, tmp_path):
    path = write(tmp_path, TRAINER.format(bad=None, last=None, clip="", end=""))
    recorder = FlightRecorder(str(tmp_path / "job"), Policy(light=True), Detectors().is_faulty, Watcher(None))
    session = Session(Options("fault", commands=[], json=True, stream=io.StringIO(), light=True))
    session.debugger.observers.append(recorder)
    with closing(session), closing(recorder):
        assert run_script(str(path), [], session.attach()).exception is None
    losses = [(run.step, run.number, pytest.approx(run.health.loss)) for run in runs_of(path, CHECK, light=True)]
    for log in (session.debugger.health, open_recording(str(tmp_path / "job")).health()):
        assert [(entry.step, entry.run, entry.health.loss) for entry in log.training] == losses
    assert [(passed.number, passed.step) for passed in session.debugger.passed_runs] == [(n, n) for n in range(1, 101)]
