"""A fault that is born in the update of a model too large to copy at every step."""

import runpy

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Mark

torch = pytest.importorskip("torch")

JOB = """
class Counting(torch.optim.SGD):
    counts = None
    def step(self):
        self.counts.append(1)
        for weight in self.param_groups[0]["params"]:
            weight.data /= 3 - len(self.counts)
model = nn.Linear(1024, {units}).to(torch.{dtype})
optimizer = {optimizer}
optimizer.counts = []
for step in range(3):
    x = torch.rand(2, 1024, dtype=model.weight.dtype)
    {damage}
    optimizer.zero_grad(); (model(x).float().mean() / 100).backward()
    optimizer.step()  # origin
torch.save([model.state_dict(), optimizer.state_dict()["state"], torch.rand(1)], __file__ + ".pt")
"""


def job(folder, optimizer, dtype="float32", damage=""):
    return write(
        folder,
        JOB.format(
            optimizer=optimizer.replace("...", "model.parameters()"),
            dtype=dtype,
            damage=damage,
            units=1100 if dtype == "float16" else 520,
        ),
    )


@pytest.mark.parametrize(
    ("changes", "op", "cause", "step"),
    [
        ({"optimizer": "torch.optim.Adam(...)", "dtype": "float16"}, "aten.addcdiv_", "epsilon_underflow", 1),
        (
            {"optimizer": "torch.optim.RMSprop(..., alpha=0, eps=0)", "damage": "x[:, 5] *= step < 2"},
            "aten.addcdiv_",
            "zero_over_zero",
            3,
        ),
    ],
    ids=["the first update", "a later update"],
)
def test_op_and_cause_are_recomputed_and_the_job_is_left_alone(changes, op, cause, step, tmp_path):
    path = job(tmp_path, **changes)
    run, finding = check(path, light=True)
    origin, node = finding.origins[0], finding.origins[0].execution.node
    assert (node.op, origin.cause.code, origin.execution.step) == (op, cause, step)
    assert (node.location().line, node.phase) == (marked_line(path), "optimizer")
    assert check(path)[1].origins[0].cause.code == cause
    assert Mark.RECOMPUTED in origin.tensor.marks
    assert any("was recomputed" in notice for notice in run.notices)
    runpy.run_path(str(path))
    expected = torch.load(f"{path}.pt")
    runs_of(path, Plan(Level.CHECK), light=True)
    torch.testing.assert_close(torch.load(f"{path}.pt"), expected, rtol=0, atol=0, equal_nan=True)


def test_update_that_cannot_be_recomputed_is_blamed_by_its_line_and_step(tmp_path):
    path = job(tmp_path, "Counting(...)")
    origin = check(path, light=True)[1].origins[0]
    assert (origin.execution.node.location().line, origin.execution.step) == (marked_line(path), 3)
    assert (origin.execution.node.op, origin.tensor.name) == ("Counting", "model.weight")
