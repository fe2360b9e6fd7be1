"""Torch's less usual corners print under watch exactly what they print in a plain run."""

import runpy

import pytest

from tests.runtimes.torch.programs import check, runs_of, write
from tfdbg_cli.trace.control import Level, Plan

MODELS = """
class Branch(nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: F.linear(x, self.weight), lambda x: x * 2, (x,))

model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(3, 2)
model(x)
"""
PROGRAMS = {
    "exports": """
torch.compile(model, fullgraph=True, backend="eager")(x)
for strict in (False, True):
    for module in (model, Branch(2, 2)):
        print([(node.op, node.name) for node in torch.export.export(module, (x,), strict=strict).graph.nodes])
""",
    "tracers": "print(torch.fx.symbolic_trace(model).code, torch.jit.trace(model, x)(x * 2))",
    "the gradient of a weight inside cond": """
branch = Branch(2, 2)
branch(x).sum().backward()
print(branch.weight.grad)
""",
    "forward-mode zeros, which have no memory": "print(torch.func.jacfwd(model)(x[0]))",
    "a weight whose storage is released between calls": """
weight, kept = model[0].weight, model[0].weight.detach().clone()
def gather(*_):
    torch.empty_like(weight.detach())
    weight.untyped_storage().resize_(kept.nbytes)
    weight.data.copy_(kept)
def release(*_):
    weight.untyped_storage().resize_(0)
model[0].register_forward_pre_hook(gather)
model[0].register_forward_hook(release)
with torch.no_grad():
    print(model(x), model(x))
""",
    "dtypes that numpy lacks": """
for dtype in ("complex32", "bits8", "uint4", "float8_e8m0fnu", "float4_e2m1fn_x2"):
    print(nn.Identity()(torch.ones(4, dtype=torch.uint8).view(getattr(torch, dtype, torch.uint8))).shape)
""",
    "a view too large to write out": "print(nn.Identity()(x[:1, :1].expand(1 << 20, 1 << 20)).shape)",
    "nested tensors": "print(model(torch.nested.nested_tensor([x, x[:1]])).unbind())",
    "a model on the meta device, and then swapped weights": """
with torch.device("meta"):
    nn.Linear(2, 2)(torch.ones(2)).sum().backward()
model(x)
torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.eye(2)))
print(model(x))
""",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_output_is_that_of_a_plain_run_and_a_later_fault_is_still_found(name, tmp_path, capsys):
    path = write(tmp_path, MODELS + PROGRAMS[name])
    runpy.run_path(str(path))
    plain = capsys.readouterr().out
    runs_of(path, Plan(Level.VALUES))
    assert capsys.readouterr().out == plain
    _, finding = check(write(tmp_path, MODELS + PROGRAMS[name] + "\nprint((nn.ReLU()(x) - 2).sqrt())"))
    assert capsys.readouterr().out.startswith(plain)
    assert finding.origins[0].execution.node.op == "aten.sqrt"


def test_a_higher_order_op_is_said_to_be_unwatched(tmp_path):
    _, finding = check(write(tmp_path, MODELS + "Branch(2, 2)(x)"))
    assert finding.notes == ["The ops inside cond ran unwatched."]
