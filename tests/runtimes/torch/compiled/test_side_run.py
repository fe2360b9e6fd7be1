"""In the full modes, compiled code really runs, and leaves no mark on the program."""

import copy
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.runtimes.torch.compiled.miscompiled import TANH_LINE, Net, line_of, nan_backward, nan_forward
from tests.support import Collector, check, run_tfdbg
from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.testing import assert_healthy
from tfdbg_cli.trace.control import Level, Plan

FORMS = ["module", "method", "function", "step"]


def watched(program):
    """The program's result, its first faulty origin, and what went unseen."""
    collector = Collector(Plan(Level.CHECK))
    with watching_all_runtimes(Attachment(collector)):
        result = program()
    findings = [Detectors().judge(run) for run in collector.runs]
    origin = next((finding.to_json()["origin"] for finding in findings if finding.is_fault), None)
    return result, origin, [unseen.reason for run in collector.runs for unseen in run.unseen]


def train(form, backend):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    forward = model

    def step(x):
        optimizer.zero_grad()
        loss = forward(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    if form == "module":
        forward = torch.compile(model, backend=backend)
    elif form == "method":
        model.compile(backend=backend)
    elif form == "function":
        forward = torch.compile(lambda x: model(x), backend=backend)
    elif form == "step":
        step = torch.compile(step, backend=backend)
    losses = [step(torch.randn(16, 8)).detach() for _ in range(2)]
    gradients = [weight.grad for weight in model.parameters()]
    return [losses, model.state_dict(), gradients, optimizer.state_dict()["state"], torch.get_rng_state()]


@pytest.mark.parametrize("form", FORMS)
def test_sound_code_is_healthy_and_everything_is_updated_once(form):
    state, origin, unseen = watched(lambda: train(form, "aot_eager"))
    assert (origin, unseen) == (None, [])
    torch.testing.assert_close(state, train(None, None), rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("backend", "phase"), [(nan_forward, "forward"), (nan_backward, "backward")])
def test_a_nan_that_only_the_compiled_code_has_is_placed(form, backend, phase):
    state, origin, _ = watched(lambda: train(form, backend()))
    assert (origin["code"], origin["op"], origin["line"]) == ("compiled_only", "aten.tanh", TANH_LINE)
    assert origin["phase"] == phase
    torch.testing.assert_close(state, train(None, None), rtol=0, atol=0)


def test_a_backward_pass_that_never_runs_is_no_fault():
    compiled = torch.compile(Net(), backend=nan_backward())
    assert watched(lambda: compiled(torch.randn(16, 8)))[1:] == (None, [])


def test_gradients_and_python_numbers_that_the_compiled_call_makes_are_checked():
    model, x = Net(), torch.randn(16, 8)
    differentiate = torch.compile(lambda x: model(x).sum().backward(), backend=nan_backward())
    assert watched(lambda: differentiate(x))[1]["line"] == TANH_LINE
    evaluate = torch.compile(lambda x: model(x).sum().tolist(), backend=nan_forward())
    assert watched(lambda: evaluate(x))[1]["line"] == TANH_LINE


def test_a_buffer_that_is_written_and_then_saved_for_backward_is_no_obstacle():
    weight, count = torch.ones(3, requires_grad=True), torch.zeros(())
    compiled = torch.compile(lambda x: (x * count.add_(1)).sum(), backend="eager")
    assert watched(lambda: compiled(weight).backward())[1:] == (None, [])
    assert (count.item(), count._version, weight.grad.tolist()) == (1, 1, [1, 1, 1])


def test_code_that_was_compiled_and_run_before_the_watch_is_checked():
    compiled, x = torch.compile(Net(), backend=nan_forward()), torch.randn(16, 8)
    assert compiled(x).isnan().any()
    with pytest.raises(AssertionError, match="only the compiled code has this NaN"):
        assert_healthy(lambda x: compiled(x).sum(), x)
    assert compiled(x).isnan().any()


def test_a_nan_that_eager_code_has_too_keeps_its_own_cause():
    compiled = torch.compile(lambda x: (x - 9).sqrt(), backend="aot_eager")
    assert watched(lambda: compiled(torch.ones(3)).tolist())[1]["code"] == "out_of_domain"


def test_a_branch_that_only_the_compiler_takes_is_placed():
    def scale(x):
        if torch.compiler.is_compiling():
            x = (x - 9).sqrt()
        return x * 2

    origin = watched(lambda: torch.compile(scale, backend="eager")(torch.ones(3)))[1]
    assert (origin["code"], origin["line"]) == ("compiled_only", line_of(scale, "sqrt"))


def test_python_side_effects_happen_once(capsys):
    calls, seen, generator = 0, [], torch.Generator().manual_seed(1)

    def noisy(x, cache):
        nonlocal calls
        calls += 1
        seen.append(random.random())
        cache["keys"] = torch.cat([cache["keys"], x.add_(1)])
        print("called")
        return x + torch.rand(1, generator=generator)

    random.seed(3)
    cache, x = {"keys": torch.zeros(0)}, torch.zeros(2)
    result, origin, unseen = watched(lambda: torch.compile(noisy, backend="eager")(x, cache))
    assert (calls, seen, cache["keys"].tolist(), origin, unseen) == (1, [random.Random(3).random()], [1, 1], None, [])
    assert torch.equal(result, x + torch.rand(1, generator=torch.Generator().manual_seed(1)))
    assert capsys.readouterr().out == "called\n"


def test_code_that_consumes_an_iterator_is_named_as_unseen():
    batches = iter(torch.arange(3.0))
    result, _, unseen = watched(lambda: torch.compile(lambda x: x * next(batches), backend="eager")(torch.ones(1)) + 1)
    assert result.item() == 1
    assert "it uses batches, an iterator" in unseen[0]


def test_a_compiler_that_raises_is_not_passed():
    def broken(graph, inputs):
        raise RuntimeError("no kernel")

    with pytest.raises(AssertionError, match="no kernel"):
        assert_healthy(torch.compile(Net(), backend=broken), torch.randn(16, 8))


def test_a_compiled_block_inside_a_checkpoint_keeps_the_programs_gradients_and_hooks():
    stem, block, x, hooked = torch.nn.Linear(8, 8), Net().eval(), torch.randn(16, 8), []
    plain = copy.deepcopy(torch.nn.Sequential(stem, block))
    plain(x).sum().backward()
    block.last.weight.register_hook(hooked.append)
    compiled = torch.compile(block, backend="aot_eager")
    found = watched(lambda: checkpoint(compiled, stem(x), use_reentrant=False).sum().backward())
    assert (found[1:], len(hooked)) == ((None, []), 1)
    assert torch.equal(stem.weight.grad, plain[0].weight.grad)


SCRIPT = """
import torch
from tests.runtimes.torch.compiled.miscompiled import Net, nan_forward
print(torch.compile(Net(), backend=nan_forward())(torch.randn(16, 8)).sum().item())
"""


def test_a_recording_holds_the_fault(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    (tmp_path / "job.py").write_text(SCRIPT)
    run_tfdbg("record", "-o", tmp_path / "recording", tmp_path / "job.py")
    origin = check(tmp_path / "recording")["origin"]
    assert (origin["code"], origin["line"]) == ("compiled_only", TANH_LINE)
