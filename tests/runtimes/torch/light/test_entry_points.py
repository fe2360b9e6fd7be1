"""`wrap` and `debug` under light watching."""

import threading

import pytest

from tests.support import Collector
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")
nn = torch.nn


class Root(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * x).square().sum(1).sqrt()


def lightly(target, plan=None):
    collector = Collector(plan or Plan(Level.CHECK))
    return decorate(target, Attachment(collector, light=True), "torch"), collector.runs


def origin_of(run):
    node = find_fault(run).origins[0].execution.node
    return node.op, node.phase


def test_wrapped_module_is_replayed_only_in_the_call_that_goes_wrong():
    model, runs = lightly(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5)))
    model(torch.ones(3, 2))
    model(torch.full((3, 2), float("nan")))
    assert [(run.light, run.replayed, run.disagreement) for run in runs] == [(True, False, None), (True, True, None)]
    assert find_fault(runs[1]).origins[0].tensor.name == "input"


def test_backward_pass_after_a_wrapped_call_is_checked_and_steps_are_counted():
    model, runs = lightly(Root(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in (torch.ones(3, 2), torch.ones(3, 2), torch.zeros(3, 2)):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    assert [(run.label, run.step) for run in runs] == [
        *(("Root()", n) for n in (1, 2, 3)),
        ("backward pass of run #3", 3),
    ]
    assert origin_of(runs[3]) == ("SqrtBackward0", "backward")


def test_wrapped_step_is_reported_before_its_update():
    model = Root(2, 2)
    optimizer = torch.optim.Adam(model.parameters())

    class Dropping(Collector):
        def run_finished(self, run):
            if run.pending:
                run.pending.drop()

    def train(x):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()

    observer = Dropping(Plan(Level.CHECK))
    step = decorate(train, Attachment(observer, light=True), "torch")
    for x in (torch.ones(3, 2), torch.zeros(3, 2), torch.ones(3, 2)):
        step(x)
    assert [(run.step, run.replayed) for run in observer.runs] == [(1, False), (2, True), (3, False)]
    assert origin_of(observer.runs[1]) == ("SqrtBackward0", "backward")
    assert model.weight.isfinite().all() and optimizer.state[model.weight]["step"] == 2


def test_wrapped_call_is_traced_in_full_when_the_observer_asks():
    model, runs = lightly(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), Plan(Level.VALUES))
    result = model(torch.ones(1, 2))
    assert [execution.node.name for execution in runs[0].executions] == ["0/t", "0/addmm", "1/tanh"]
    assert (runs[0].results[0].value() == result.detach().numpy()).all() and not runs[0].light


def test_exception_reaches_the_program_and_is_blamed_on_its_op():
    model, runs = lightly(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(1, 3))
    assert origin_of(runs[0]) == ("aten.addmm", "forward")


def test_block_sees_other_threads_and_leaves_nothing_behind():
    from tfdbg_cli.runtimes.torch.adapter import TorchAdapter

    model, collector = Root(2, 2), Collector(Plan(Level.CHECK))
    before = nn.Module.__call__, torch.compile, torch.optim.Optimizer.zero_grad
    with TorchAdapter().install(Attachment(collector, light=True)):
        with torch.device("cpu"):
            model(torch.ones(1, 2))
        worker = threading.Thread(target=model, args=(torch.full((1, 2), 1e30),))
        worker.start()
        worker.join()
    assert [run.replayed for run in collector.runs] == [False, True]
    assert before == (nn.Module.__call__, torch.compile, torch.optim.Optimizer.zero_grad)
    assert not torch.overrides.has_torch_function((model.weight,))
