import pytest

from tests.runtimes.torch.programs import runs_of, watched, write
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")
nn = torch.nn

PROFILE = Plan(Level.STATISTICS, profile=True)


def test_flops_agree_with_torchs_counter_and_the_slow_layer_is_slowest():
    from torch.utils.flop_counter import FlopCounterMode

    model = nn.Sequential(nn.Linear(8, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 8))

    def step(x):
        model(x).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step(torch.randn(128, 8))
    wrapped, runs = watched(step, PROFILE)
    wrapped(torch.randn(128, 8))
    (run,) = runs
    assert sum(execution.flops or 0 for execution in run.executions) == counter.get_total_flops()
    timings = run.profile.timings
    assert [name for timing in timings for name in timing.nodes] == [node.name for node in run.nodes()]
    assert max(timings, key=lambda timing: timing.duration_us).nodes[0].startswith("model/1/addmm")


def test_each_step_of_a_script_has_its_own_profile(tmp_path):
    source = """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
        """
    runs = runs_of(write(tmp_path, source), PROFILE)
    assert [run.profile.warm_up for run in runs] == [True, False, False]
    assert {"aten::addmm", "aten::mm", "aten::_foreach_addcdiv_"} <= {each.kernel for each in runs[1].profile.timings}
    assert not torch.autograd._profiler_enabled()


FAULTS = {
    "forward in bfloat16": (lambda x: x.bfloat16().masked_fill(x == 0, -torch.inf).softmax(0), "_softmax"),
    "backward": (lambda x: (x.requires_grad_() * 1).sqrt().sum().backward(), "torch.autograd.grad"),
    "error": (lambda x: x.view(5, -1), "aten.view"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_repro_shows_the_fault_without_tfdbg(fault, tmp_path):
    function, mentions = FAULTS[fault]
    wrapped, runs = watched(function)
    try:
        wrapped(torch.zeros(3))
    except RuntimeError:
        assert fault == "error"
    (run,) = runs
    reproduction = run.runtime.export(run, find_fault(run).origins[0].execution, tmp_path)
    source = (tmp_path / "repro.py").read_text()
    assert reproduction.shows_fault, reproduction.outcome
    assert mentions in source
    assert "tfdbg" not in source
