"""Where a script's runs begin and end, and what things are called."""

import gc
import weakref

import pytest

from tests.runtimes.torch.programs import check, runs_of, watched, write
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.eager import builder as eager
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution, Phase, Role

torch = pytest.importorskip("torch")

SETUP = """
data = torch.randn(40, 4) * 2
targets = data.sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
nn.init.xavier_uniform_(model[0].weight)
criterion = nn.MSELoss()
optimizer = torch.optim.Adam(model.parameters())
"""
UPDATE = "    optimizer.zero_grad(); loss.backward(); optimizer.step(); print(loss.item())\n"

# Each makes four training steps.
LOOPS = {
    "a loss module": f"for x in data.split(10):\n    loss = criterion(model(x), x[:, :1])\n{UPDATE}",
    "a DataLoader": "from torch.utils.data import *\nfor x, y in DataLoader(TensorDataset(data, targets), 10, True):\n"
    f"    loss = criterion(model(x), y)\n{UPDATE}",
    "forked workers": "for x in torch.utils.data.DataLoader(data, 10, num_workers=1, collate_fn=lambda rows: "
    f"nn.Tanh()(torch.stack(rows))):\n    loss = model(x).mean()\n{UPDATE}",
    "two calls of one model": f"for _ in range(4):\n    a = model(data)\n    loss = (a - model(-data)).sum()\n{UPDATE}",
    "a teacher": "teacher = nn.Linear(4, 1)\nfor _ in range(4):\n    with torch.no_grad():\n        y = teacher(data)\n"
    f"    loss = criterion(model(data), y)\n{UPDATE}",
    "a loop over time": "cell = nn.GRUCell(4, 4)\nfor _ in range(4):\n    h = None\n    for t in range(3):\n"
    f"        h = cell(data[t], h)\n    loss = model(h).sum()\n{UPDATE}",
    "accumulation": "for n in range(12):\n    model(data[n:]).mean().backward()\n    if n % 3 == 2:\n"
    "        optimizer.step(); optimizer.zero_grad()\n",
    "two optimizers": "other = torch.optim.SGD(model.parameters())\nfor _ in range(4):\n"
    "    model(data).mean().backward(); optimizer.step(); other.step(); model.zero_grad()\n",
    "an update by hand": "for _ in range(4):\n    model(data * 2).mean().backward()\n    for p in model.parameters():\n"
    "        p.data = p.data - 0.1 * p.grad\n",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_each_training_step_is_one_run(loop, tmp_path):
    runs = runs_of(write(tmp_path, SETUP + LOOPS[loop]))
    assert [run.label for run in runs] == ["training step"] * 4
    for run in runs:
        assert {execution.node.phase for execution in run.executions} == set(Phase)
        assert not any("uniform" in execution.node.op for execution in run.executions)


@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK])
def test_steps_without_modules_are_counted_alike_watched_or_not(level, tmp_path):
    source = """
        x, w = torch.randn(8, 3), torch.zeros(3, requires_grad=True)
        for step in range(5):
            loss = (x[step:] @ w - 1).pow(2).mean()
            loss.backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
            w.grad.zero_()
            print(loss.item())
        """
    assert len(runs_of(write(tmp_path, source), Plan(level))) == 5


@pytest.mark.parametrize("block", ["torch.no_grad()", "torch.enable_grad()"])
def test_each_inference_call_is_one_run(block, tmp_path):
    source = (
        f"model = nn.Linear(2, 2)\nwith {block}:\n    for _ in range(3):\n        model(torch.ones(2) * 2).argmax()"
    )
    runs = runs_of(write(tmp_path, source))
    assert [(run.label, list(run.feeds)) for run in runs] == [("model()", ["input"])] * 3


def test_names_hold_from_step_to_step(tmp_path):
    first, second, third, _ = runs_of(
        write(tmp_path, SETUP + LOOPS["two calls of one model"].replace("-data", "data * 3"))
    )
    names = [[execution.node.name for execution in run.executions] for run in (first, second, third)]
    assert names[1] == names[2]
    assert {"model/0/addmm", "model/0/addmm_1", "model/1/tanh.backward/tanh_backward"} <= set(names[1])
    lines = [{node.name: node.location().line for node in run.nodes()} for run in (first, second)]
    assert all(lines[0][name] == line for name, line in lines[1].items())
    assert {"0.weight", "0.weight.exp_avg", "0.weight.grad"} <= set(second.tensor_names())


def test_scopes_say_where_they_were_entered(tmp_path):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList([nn.Linear(2, 2)])
            def forward(self, x):
                with tfdbg_cli.scope("trunk"):
                    return self.blocks[0](x)
        net = Net()
        net(torch.ones(1, 2))
        """
    (run,) = runs_of(write(tmp_path, source))
    node = run.executions[-1].node
    assert node.name == "net/trunk/blocks.0/addmm"
    assert [(name, frame.line) for name, frame in node.scope_entries()] == [("net", 11), ("trunk", 8), ("blocks.0", 9)]


def test_gradients_are_linked_to_their_tensors():
    layer = torch.nn.Linear(3, 2)
    step, runs = watched(lambda x: (layer(x).tanh() * 3).sum().backward())
    x = torch.randn(4, 3)
    step(x)
    gradients = {each.gradient_of.name: each.value() for each in runs[0].tensors if each.role is Role.GRADIENT}
    assert (gradients["tanh"] == 3).all()
    torch.testing.assert_close(torch.tensor(gradients["layer/addmm"]), 3 * (1 - layer(x).tanh() ** 2))
    assert (gradients["layer.weight"] == layer.weight.grad.numpy()).all()


def test_a_long_loop_without_modules_is_cut_into_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("tfdbg_cli.runtimes.steps.segmenter.LONGEST_IMPLICIT_RUN", 50)
    source = "x = torch.ones(2)\nfor n in range(200):\n    x = x / (n != 20)\nprint(x)"
    path = write(tmp_path, source)
    assert max(len(run.executions) for run in runs_of(path)) == 50
    assert check(path)[1].origins[0].execution.position == 21


class Forgetful:
    def run_starting(self, run):
        return Plan(Level.CHECK)

    def run_finished(self, run):
        self.last = run


@pytest.mark.parametrize("rate", [0.01, float("inf")], ids=["healthy", "stays NaN"])
def test_memory_stays_flat(rate):
    from tfdbg_cli.analysis.origin.search import find_fault
    from tfdbg_cli.runtimes.torch.adapter import TorchAdapter

    model, observer = torch.nn.Linear(2, 2), Forgetful()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    counts = []
    with TorchAdapter().install(Attachment(observer)):
        for step in range(61):
            optimizer.zero_grad()
            model(torch.randn(3, 2)).pow(2).mean().backward()
            optimizer.step()
            if step in (20, 60):
                gc.collect()
                counts.append(sum(type(each) is Execution for each in gc.get_objects()))
    assert counts[1] <= counts[0]
    origins = find_fault(observer.last).origins
    assert [origin.execution.node.phase for origin in origins[:1]] == ([] if rate < 1 else [Phase.OPTIMIZER])


def test_the_programs_tensors_are_not_kept_alive():
    freed = []

    def function(x):
        hidden = x * 2
        storage = weakref.ref(hidden.untyped_storage())
        y = hidden + x
        del hidden
        freed.append(storage() is None)
        return y

    watched(function)[0](torch.ones(3))
    assert freed == [True]


def test_values_stay_within_their_budget():
    function, runs = watched(lambda x: [x + n for n in range(20)][-1], Plan(Level.VALUES, budget=100_000))
    function(torch.ones(5000))
    assert 0 < sum(each.cached_value.nbytes for each in runs[0].tensors if each.cached_value is not None) <= 100_000
    assert [each.stats.max for each in runs[0].tensors] == list(range(1, 21))


@pytest.mark.gives_up
def test_a_bug_in_capture_is_shielded_from_the_program(monkeypatch):
    monkeypatch.setattr(eager.RunBuilder, "add", lambda *args: 1 / 0)
    function, runs = watched(lambda x: x + 1)
    assert function(torch.ones(2)).tolist() == [2, 2]
    assert "could not be watched" in runs[0].notices[0]
