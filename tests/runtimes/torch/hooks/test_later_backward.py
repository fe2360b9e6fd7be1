"""`model = wrap(model)` in an ordinary training loop, whose `backward()` comes after the wrapped call."""

import copy
import gc
import inspect

import pytest

from tests.runtimes.torch.programs import watched
from tests.support import debug
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")
nn = torch.nn


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.fc(x).pow(2).sum(-1).sqrt()


SQRT_LINE = inspect.getsourcelines(Norm.forward)[1] + 1


def train(model, zero_row_at=None, scaler=None, steps=4):
    optimizer, generator = torch.optim.Adam(model.parameters()), torch.Generator().manual_seed(0)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(1, steps + 1):
        x = torch.randn(5, 4, generator=generator)
        if step == zero_row_at:
            x[2] = 0
        optimizer.zero_grad()
        scaler.scale(model(x).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.fc.weight


def test_a_bad_gradient_stops_the_loop_at_its_forward_line():
    _, (why, runs) = debug(Norm(), ["why", "runs"], lambda model: train(model, 3), stop="fault")
    origin = why["data"]["origin"]
    assert (origin["op"], origin["line"], origin["phase"]) == ("SqrtBackward0", SQRT_LINE, "backward")
    assert runs["data"][-1]["label"] == "backward pass of run #3"


def test_a_healthy_loop_has_one_run_a_call_and_the_same_weights():
    model = Norm()
    expected = train(copy.deepcopy(model))
    wrapped, runs = watched(model)
    assert torch.equal(train(wrapped), expected)
    assert [run.label for run in runs] == ["Norm()"] * 4


def test_a_value_injected_in_mid_backward_reaches_the_gradient():
    commands = ["break sqrt.backward/div", "continue", "inject sqrt.backward/div 0", "detach"]
    weight, records = debug(Norm(), commands, lambda model: train(model, 1, steps=1))
    assert all(record["ok"] for record in records)
    assert torch.equal(weight.grad, torch.zeros(4, 4))


def test_a_step_that_a_scaler_skips_is_no_fault():
    model, scaler = Norm(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    wrapped, runs = watched(model, Plan(Level.CHECK))
    with torch.autocast("cpu", torch.float16):
        train(wrapped, scaler=scaler)
    assert scaler.get_scale() == 2.0**26
    assert len(runs) == 4


def test_torch_is_put_back_once_the_graph_is_used_or_dropped_or_backward_raises():
    gc.collect()
    before, (wrapped, _) = torch.autograd.backward, watched(Norm())
    loss = wrapped(torch.ones(1, 4)).sum()
    loss.backward()
    assert torch.autograd.backward is before
    wrapped(torch.ones(1, 4))
    assert torch.autograd.backward is before
    output = wrapped(torch.ones(1, 4))
    output.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    assert (torch.autograd.backward, torch._C._len_torch_dispatch_stack()) == (before, 0)


def test_a_buffer_that_each_call_replaces_keeps_its_name():
    class Centre(Norm):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return super().forward(x - self.mean)

    wrapped, runs = watched(Centre())
    train(wrapped)
    assert [set(run.graph.weights) for run in runs] == [{"mean", "fc.weight"}] * 4


def test_a_pass_through_two_wrapped_modules_has_the_lines_of_both():
    (generator, _), (critic, runs) = watched(Norm()), watched(nn.Linear(2, 1))
    critic(generator(torch.zeros(2, 4))).sum().backward()
    assert find_fault(runs[-1]).origins[0].execution.node.location().line == SQRT_LINE


def test_a_loss_that_went_bad_outside_the_module_is_said_to_have():
    wrapped, runs = watched(Norm())
    (-wrapped(torch.ones(1, 4))).log().sum().backward()
    assert "loss went bad outside the wrapped call" in " ".join(runs[-1].notices)
