"""Wrapped modules and functions: what the program gets, and what the user can do to it."""

import copy
import inspect
import io
import threading

import pytest

from tests.runtimes.torch.programs import debug_script, runs_of, watched, write
from tests.support import debug
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")
nn = torch.nn


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def assert_all_ok(records):
    assert [record["text"] for record in records if not record["ok"]] == []


def test_wrapper_is_the_module_in_all_but_calling():
    model = mlp()
    wrapped, runs = watched(model)
    assert isinstance(wrapped, nn.Sequential)
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert [id(each) for each in wrapped.parameters()] == [id(each) for each in model.parameters()]
    assert inspect.signature(wrapped.forward) == inspect.signature(model.forward)
    assert (wrapped.eval(), model.training, wrapped[1]) == (wrapped, False, model[1])
    torch.save(wrapped, io.BytesIO())
    x = torch.randn(3, 4)
    assert torch.equal(copy.deepcopy(wrapped)(x), model(x))
    assert not runs
    assert torch.equal(wrapped(x), model(x))
    assert [node.name for node in runs[0].nodes()] == ["0/t", "0/addmm", "1/relu", "2/t", "2/addmm"]


def test_nothing_is_left_patched(tmp_path):
    owners = torch, torch.Tensor, nn.Module, torch.autograd, torch.optim.Optimizer, torch.amp.GradScaler
    torch.optim.SGD(mlp().parameters())  # whose first use imports more of torch
    before = [dict(vars(owner)) for owner in owners]
    runs_of(write(tmp_path, "nn.Linear(2, 2)(torch.ones(2))"))
    with pytest.raises(RuntimeError):
        watched(mlp())[0](torch.ones(3))
    assert [dict(vars(owner)) for owner in owners] == before
    assert not torch._C._len_torch_dispatch_stack()


MODELS = {
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout()),
        (4, 2, 5, 5),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16), (3, 2, 8)),
    "lstm": lambda: (nn.LSTM(3, 4), (5, 2, 3)),
}


@pytest.mark.parametrize("level", [Level.CHECK, Level.VALUES])
@pytest.mark.parametrize("kind", MODELS)
def test_training_is_bit_identical(kind, level):
    def train(wrap):
        torch.manual_seed(1)
        model, shape = MODELS[kind]()
        optimizer = torch.optim.AdamW(model.parameters())

        def step(x):
            with torch.autocast("cpu", enabled=kind == "encoder"):
                loss = model(x)[0].float().pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        step = wrap(step)
        return [*(step(torch.randn(shape)) for _ in range(3)), *model.state_dict().values()]

    ours, plain = train(lambda step: watched(step, Plan(level))[0]), train(lambda step: step)
    assert all(map(torch.equal, ours, plain))


@pytest.mark.parametrize("name", ["Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD"])
def test_update_that_goes_wrong_is_made_once_and_blamed(name):
    def train(wrap):
        weight = nn.Parameter(torch.ones(2))
        optimizer = getattr(torch.optim, name)([weight], lr=0.1)
        step = wrap(
            lambda: (optimizer.zero_grad(), (weight * torch.tensor([1.0, 0.0])).sum().backward(), optimizer.step())
        )
        step()
        optimizer.param_groups[0]["lr"] = torch.inf
        step()
        return [weight, *optimizer.state[weight].values()]

    made = []
    ours = train(lambda step: made.extend(watched(step, Plan(Level.CHECK))) or made[0])
    torch.testing.assert_close(ours, train(lambda step: step), rtol=0, atol=0, equal_nan=True)
    assert [find_fault(run).verdict for run in made[1]] == ["healthy", "nonfinite"]
    assert find_fault(made[1][1]).origins[0].execution.node.phase == "optimizer"


def test_injected_activation_reaches_the_caller():
    model, commands = mlp(), ["break 1/relu", "continue", "inject 1/relu 0", "continue"]
    result, records = debug(model, commands, lambda wrapped: wrapped(torch.randn(3, 4)))
    assert_all_ok(records)
    assert torch.equal(result, model[2].bias.expand(3, 2))


def test_feed_and_weight_can_be_injected_at_run_start():
    model, commands = nn.Linear(2, 1), ["inject input 2", "inject weight 3", "inject bias 1", "run"]
    result, records = debug(model, commands, lambda wrapped: wrapped(torch.zeros(1, 2)))
    assert_all_ok(records)
    assert result.item() == 13


def test_injecting_into_a_view_of_a_weight_leaves_the_weight():
    model, commands = nn.Linear(2, 1, bias=False), ["step", "inject t 5", "continue"]
    before = model.weight.clone()
    result, records = debug(model, commands, lambda wrapped: wrapped(torch.ones(1, 2)))
    assert_all_ok(records)
    assert result.item() == 10
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(("node", "gradient"), [("sum.backward/expand", 15), ("mul.backward/mul", 5)])
def test_injected_gradient_reaches_the_weight(node, gradient):
    weight = torch.ones(2, requires_grad=True)
    commands = [f"break {node}", "continue", f"inject {node} 5", "continue"]
    _, records = debug(lambda w: (w * 3).sum().backward(), commands, lambda wrapped: wrapped(weight))
    assert_all_ok(records)
    assert weight.grad.tolist() == [gradient] * 2


def test_injection_in_a_script_reaches_the_loss(tmp_path, capfd):
    source = """
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
        optimizer = torch.optim.SGD(model.parameters())
        loss = model(torch.randn(3, 2)).sum()
        loss.backward(); optimizer.step()
        assert loss.item() == 12
        """
    commands = ["print_feed input", "break model/1/relu", "continue", "inject model/0/addmm 2", "continue", "lt"]
    assert_all_ok(debug_script(write(tmp_path, source), commands))


def test_exception_reaches_the_program_and_fails_the_run():
    wrapped, runs = watched(mlp(), Plan(Level.CHECK))
    x = torch.randn(3, 5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        wrapped(x)
    failed = runs[0].executions[-1]
    assert (failed.node.name, failed.error) == ("0/addmm", runs[0].error)
    assert (failed.inputs[0].value() == x.numpy()).all()


def test_weight_spoiled_between_calls_is_blamed_with_the_way_on():
    wrapped, runs = watched(mlp(), Plan(Level.CHECK))
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=torch.inf)
    for _ in range(2):
        wrapped(torch.randn(3, 4)).sum().backward()
        optimizer.step()
    assert find_fault(runs[1]).origins[0].tensor.name == "0.weight"
    assert (runs[0].notices, "wrap the training step" in runs[1].notices[0]) == ([], True)


def test_compiled_code_is_watched_eagerly_and_compiles_afterwards():
    graphs = []
    compiled = torch.compile(
        lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    wrapped, runs = watched(compiled)
    wrapped(torch.ones(2))
    wrapped(torch.ones(2))
    assert ([node.op for node in runs[0].nodes()], len(graphs)) == (["aten.sin", "aten.add"], 1)
    assert "torch.compile" in runs[0].notices[0]
    compiled(torch.ones(2))
    assert len(graphs) == 2


def test_threads_have_their_own_runs():
    wrapped, runs = watched(mlp())
    threads = [threading.Thread(target=lambda: [wrapped(torch.ones(1, 4)) for _ in range(5)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(run.executions) for run in runs] == [5] * 15


def test_a_scripts_other_thread_and_own_wrap_are_reported_once(tmp_path):
    source = """
        import threading
        model = nn.Linear(2, 2)
        thread = threading.Thread(target=model, args=[torch.ones(1, 2)])
        thread.start(); thread.join()
        tfdbg_cli.wrap(model)(torch.ones(1, 2))
        """
    other, main = runs_of(write(tmp_path, source))
    assert "thread" in other.notices[0]
    assert [sum(node.op == "aten.addmm" for node in run.nodes()) for run in (other, main)] == [1, 1]


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "export",
    [
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
        lambda model, x: torch.jit.trace(model, x, check_trace=False),
        lambda model, x: torch.jit.script(model),
    ],
    ids=["strict export", "export", "trace", "script"],
)
def test_a_wrapper_is_exported_as_its_module_and_that_is_no_run(export):
    model, x = mlp(), torch.randn(3, 4)
    wrapped, runs = watched(model)
    assert torch.equal(export(wrapped, x)(x), model(x))
    assert not runs
