"""However its ops were put off, a run that goes wrong gets the trace that it would have had all along."""

import random
import textwrap

import pytest

from tests.runtimes.torch.programs import runs_of, write
from tests.runtimes.torch.test_faults import ERRORS, FAULTS, HEALTHY
from tests.support import Collector
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.faults import may_have_fault

torch = pytest.importorskip("torch")

from tfdbg_cli.runtimes.torch.deferral import op_log, repeats  # noqa: E402

DEFERRING = Plan(Level.CHECK, faults_only=True, counts_repeats=True)
MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.table = nn.LSTMCell(4, 4), nn.LayerNorm(4), torch.ones(4)
    def forward(self, x):
        hidden, state = self.cell(x)
        if event == "a scope":
            with tfdbg_cli.scope("extra"):
                hidden = self.norm(hidden * 2)
        hidden = (hidden + 2 - 9 * (event == "NaN in a layer")).log()
        hidden = hidden * 2
        (hidden if torch.is_grad_enabled() else hidden[:, :2]).mul_(np.inf if event == "Inf in place" else 2.0)
        hidden = hidden + (state * (event != "NaN in a gradient")).abs().sqrt()
        if event == "a large tensor":
            hidden = hidden + torch.ones(100_000).mean()
        if event == "an integer op":
            hidden = hidden * (torch.ones(4, dtype=torch.int8) + 1)
        hidden = hidden + 1 / (hidden.square() + 1 + 1e3 * (event == "a swallowed overflow")).exp()
        self.table = torch.full((4,), np.nan) if event == "a hidden NaN" else self.table
        hidden = torch.where(self.table > 0, self.table, 1.0) * hidden
        return self.norm(hidden @ torch.eye(4 + (event == "an exception"), 4)).relu_()
model, criterion = nn.Sequential(nn.Linear(4, 4), Block(), nn.Linear(4, 2)), nn.MSELoss()
data = np.random.default_rng(0).random((12, 3, 4), np.float32)
data[{when}, 0, 0] = np.nan if {event!r} == "NaN in the data" else 0.5
"""
TRAINING = """
optimizer = torch.optim.Adam(model.parameters())
for step in range(12):
    event = {event!r} if step == {when} else "NaN in a layer" if step == 11 else None
    optimizer.param_groups[0]["lr"] = float("inf") if event == "NaN afterwards" else 1e-3
    loss = criterion(model(torch.from_numpy(data[step]) * 2), torch.ones(3, 2))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""
INFERENCE = """
with torch.no_grad():
    for step in range(12):
        event = {event!r} if step == {when} else "NaN in a layer" if step == 11 else None
        output = model(torch.from_numpy(data[step]) * torch.tensor(2.0))
        if event == "NaN afterwards":
            output.mul_(np.nan)
        if event == "a foreign write":
            output.numpy()[0] = np.nan
        criterion(output, torch.ones(3, 2)).item()
        output.tolist()
"""
EVENTS = [
    *("NaN in a layer", "Inf in place", "NaN in a gradient", "NaN in the data", "NaN afterwards", "a hidden NaN"),
    *("a swallowed overflow", "a foreign write", "an exception", "a scope", "a large tensor", "an integer op"),
]


@pytest.fixture
def logged(monkeypatch):
    """The number of ops in each run's OpLog. Even a short run gets one."""
    counts, end_run = [], op_log.OpLog.end_run

    def counted(log, ops):
        counts.append(len(log._items))
        end_run(log, ops)

    monkeypatch.setattr(op_log.OpLog, "end_run", counted)
    monkeypatch.setattr(op_log, "_FEWEST_OPS", 1)
    monkeypatch.setattr(repeats, "LONGEST_SILENCE", 1000)
    return counts


def described(execution):
    node, place = execution.node, execution.node.location()
    scopes = [(name, frame.line) for name, frame in node.scope_entries()] if node.scope_entries else None
    tensors = [(tensor.name, tensor.finite) for tensor in (*execution.inputs, *execution.outputs)]
    return node.name, node.op, node.phase, place and place.line, node.forward and node.forward.name, scopes, tensors


def first_fault(path, plan):
    """The verdict, and the trace, of the first run that has a fault. Also the runs."""
    observer = Collector(plan)
    run_script(str(path), [], Attachment(observer))
    assert not [unseen for run in observer.runs for unseen in run.unseen if unseen.cut_short]
    for run in filter(may_have_fault, observer.runs):
        if (finding := find_fault(run)).is_fault:
            # Autograd copies a gradient that a log holds, where it would otherwise take it as it is.
            executions = [execution for execution in run.executions if execution.node.op != "AccumulateGrad"]
            return finding.to_json(), list(map(described, executions)), observer.runs
    return None, [], observer.runs


@pytest.mark.parametrize("loop", [TRAINING, INFERENCE], ids=["training", "inference"])
@pytest.mark.parametrize("event", EVENTS)
def test_first_fault_has_the_same_finding_and_trace(event, loop, logged, tmp_path):
    path = write(tmp_path, (MODEL + loop).format(event=event, when=random.Random(event).randrange(6, 11)))
    finding, trace, runs = first_fault(path, DEFERRING)
    assert any(run.repeats > 1 for run in runs) if loop is INFERENCE else sum(map(bool, logged)) > 3
    expected, expected_trace, _ = first_fault(path, Plan(Level.CHECK))
    assert trace == expected_trace
    assert finding == expected and finding["verdict"] != "healthy"


SOURCES = {**{name: case[0] for name, case in (FAULTS | ERRORS).items()}, **HEALTHY}


@pytest.mark.parametrize("case", SOURCES)
def test_known_case_gets_the_same_finding_with_its_ops_logged(case, logged, tmp_path):
    path = write(tmp_path, SOURCES[case])
    assert first_fault(path, DEFERRING)[0] == first_fault(path, Plan(Level.CHECK))[0]


def test_backward_pass_of_a_later_run_still_gets_its_forward_line(logged, tmp_path):
    source = """
        class Policy(nn.Linear):
            def forward(self, x):
                return (super().forward(x) * x.max()).abs().sqrt()
        model, rewards = Policy(2, 2), []
        for step in range(6):
            rewards.append(model(torch.ones(2) * (step != 4)))
        sum(rewards).sum().backward()
    """
    finding, _, runs = first_fault(write(tmp_path, source), DEFERRING)
    assert len(runs) > 1 and (finding["origin"]["line"], finding["origin"]["phase"]) == (5, "backward")


@pytest.mark.parametrize("last", [None, 30])
def test_every_repeated_run_is_counted_and_the_program_gets_its_own_results(last, logged, tmp_path):
    source = textwrap.dedent(f"""
        model, totals = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), []
        with torch.inference_mode():
            for step in range(40):
                x = torch.rand(3, 4)
                if step == {last}:
                    break
                totals.append(model(x).sum().item())
        torch.save(totals, __file__ + ".pt")
    """)
    path = write(tmp_path, source)
    exec(compile(path.read_text(), path, "exec"), {"__file__": str(path)})
    expected = torch.load(f"{path}.pt")
    runs = runs_of(path, DEFERRING)
    assert torch.load(f"{path}.pt") == expected
    assert len(runs) < 8 and sum(run.repeats or 1 for run in runs) == len(runs_of(path, Plan(Level.CHECK)))


@pytest.mark.parametrize("reading", ["{}.item()", "bool({})"])
def test_number_that_is_read_in_inference_mode_is_a_result(reading, tmp_path):
    source = f"""
        model = nn.Linear(2, 2)
        with torch.inference_mode():
            {reading.format("(model(torch.ones(2)).sum() * 0 / 0)")}
    """
    assert first_fault(write(tmp_path, source), DEFERRING)[0]["origin"]["op"] == "aten.div"
