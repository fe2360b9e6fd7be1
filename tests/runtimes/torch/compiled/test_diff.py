"""`diff` of compiled code against eager code."""

import copy
import json
import shutil

import pytest
import torch

from tests.runtimes.torch.compiled.miscompiled import (
    TANH_LINE,
    Net,
    line_of,
    nan_backward,
    nan_forward,
    swapping,
    wrong_backward,
    wrong_forward,
)
from tfdbg_cli import diff
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.testing import assert_same


@pytest.mark.parametrize(
    ("backend", "code", "phase"),
    [
        (nan_forward, "compiled_only", "forward"),
        (wrong_forward, "miscompiled", "forward"),
        (nan_backward, "compiled_only", "backward"),
        (wrong_backward, "miscompiled", "backward"),
    ],
)
def test_a_broken_backend_is_bisected_to_its_op_and_line(backend, code, phase):
    model = Net()
    found = diff(model, torch.compile(model, backend=backend()), torch.randn(16, 8))
    print(found)
    assert found.verdict == "diverge"
    assert [found.origin[key] for key in ("code", "op", "line", "phase")] == [code, "aten.tanh", TANH_LINE, phase]
    assert model.norm.num_batches_tracked == 1
    assert model.first.weight.grad is None


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_is_the_same_with_dropout_on():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.GELU())
    found = diff(model, torch.compile(model), torch.randn(16, 8))
    print(found)
    assert found.verdict == "same"
    assert {"2/gelu", "0.weight.grad"} <= {result["B"] for result in found.json["results"]}


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_broken_lowering_inside_inductor_is_placed(monkeypatch):
    from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

    def activate(x):
        x = torch.nn.functional.dropout(x, 0.5)
        x = torch.tanh(x)
        return x + 1

    for overrides in (CppOverrides, CppVecOverrides):
        monkeypatch.setattr(overrides, "tanh", staticmethod(overrides.log))
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        origin = diff(activate, torch.compile(activate), torch.randn(32)).origin
    assert (origin["code"], origin["line"]) == ("compiled_only", line_of(activate, "tanh"))


def test_a_dict_feeds_a_compiled_module_by_name():
    class Scaled(torch.nn.Module):
        def forward(self, x, bias=0, scale=1):
            return torch.tanh(x * scale + bias).sqrt()

    model = Scaled()
    found = diff(model, torch.compile(model, backend=wrong_forward()), {"scale": torch.ones(9), "x": torch.rand(9)})
    assert found.origin["op"] == "aten.tanh"
    assert found.json["results"][0]["absolute"] < 5e-4 * torch.tanh(torch.tensor(1.0)).sqrt()


def test_a_copy_with_dropout_is_the_same_and_one_with_other_weights_is_not():
    model, x = Net(), torch.randn(16, 8)
    twin = copy.deepcopy(model)
    assert_same(model, torch.compile(twin, backend="aot_eager"), x)
    assert diff(model, torch.compile(twin, backend=wrong_forward()), x).origin["code"] == "miscompiled"
    assert diff(model, torch.compile(Net(), backend="aot_eager"), x).verdict == "diverge"


def test_a_result_that_is_closer_to_float64_than_eager_is_the_same():
    def cancel(x):
        return torch.add(x, 1e5) - 1e5

    def precise(graph, inputs):
        return lambda x: [output.float() for output in graph(x.double())]

    found = diff(cancel, torch.compile(cancel, backend=precise), torch.rand(64))
    print(found)
    assert (found.verdict, found.json["error"] > 1e-3) == ("same", True)
    assert diff(cancel, torch.compile(cancel, backend=precise), torch.rand(64), rtol=1e-4).verdict == "diverge"


@pytest.mark.parametrize("seed", range(4))
def test_any_op_of_a_chain_with_a_graph_break_and_dynamic_shapes_is_found(seed):
    def chain(x):
        x = torch.sin(x) * x.shape[0]
        x = torch.erf(x)
        torch._dynamo.graph_break()
        x = torch.atan(x).mul_(2)
        return torch.sigmoid(x).sum(0)

    op = [torch.sin, torch.erf, torch.atan, torch.sigmoid][seed]
    found = diff(chain, torch.compile(chain, backend=swapping(op, torch.cos), dynamic=True), torch.randn(9, 5))
    assert found.origin["line"] == line_of(chain, f"torch.{op.__name__}(")


def test_a_call_that_was_captured_wrongly_diverges():
    def scale(x):
        return x * (2 if torch.compiler.is_compiling() else 3)

    assert diff(scale, torch.compile(scale, backend="eager"), torch.ones(3)).origin["code"] == "miscompiled"


SCRIPT = """
import sys, torch
from tests.runtimes.torch.compiled import miscompiled
model = miscompiled.Net()
optimizer = torch.optim.AdamW(model.parameters())
def step(x):
    with torch.autocast("cpu", enabled="autocast" in sys.argv):
        loss = model(x).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if sys.argv[1] != "plain":
    step = torch.compile(step, backend=getattr(miscompiled, sys.argv[1], lambda: "aot_eager")())
for _ in range(2):
    step(torch.randn(16, 8))
"""


@pytest.mark.parametrize(
    ("how", "status", "verdict"),
    [("sound", 0, "same"), ("autocast", 0, "same"), ("wrong_backward", 1, "diverge"), ("plain", 2, "unchecked")],
)
def test_a_script_with_a_whole_compiled_step(how, status, verdict, tmp_path, capfd, request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)
    (tmp_path / "train.py").write_text(SCRIPT)
    assert main(["diff", "--compiled", "--json", f"{tmp_path / 'train.py'} {how}"]) == status
    found = json.loads(capfd.readouterr().out)
    assert found["verdict"] == verdict
    assert (found["origin"] or {}).get("line") == (TANH_LINE if status == 1 else None)


def test_comparing_a_whole_step_updates_the_weights_once():
    def trained(compare):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            model(x).square().sum().backward()
            optimizer.step()

        assert_same(step, torch.compile(step, backend="aot_eager"), x) if compare else step(x)
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
