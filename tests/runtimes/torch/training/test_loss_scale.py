"""A factor on the loss is a scale only if the program treats it as one."""

import pytest

from tests.runtimes.torch.programs import check, write

LOOP = """
import math
layer = nn.Linear(4, 1)
optimizer, scale = torch.optim.SGD(layer.parameters(), 0.01), {scale}
for step in range(8):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = (layer(torch.randn(4, 4)).float() - 3).pow(2).mean()
    optimizer.zero_grad()
    ({product}).backward()
    if {overflowed}:
        scale = scale / 10
        continue
    for weight in layer.parameters():
        weight.grad /= scale
    optimizer.step()
assert scale < 1e6
"""


@pytest.mark.parametrize("factor", [100, 128, 65536])
@pytest.mark.parametrize("then", ["print(weight.grad.tolist())", "print(weight.grad.isfinite().all())"])
def test_a_factor_does_not_excuse_an_infinite_slope(factor, then, tmp_path):
    source = f"weight = nn.Parameter(torch.zeros(3))\n(weight.sqrt().sum() * {factor}).backward()\n{then}"
    assert check(write(tmp_path, source))[1].origins[0].execution.node.op == "SqrtBackward0"


def test_an_overflow_that_is_neither_unscaled_nor_skipped_is_a_fault(tmp_path):
    source = "weight = nn.Parameter(torch.ones(3))\n(weight.half().sum().float() * 2.0**20).backward()"
    assert check(write(tmp_path, source))[1].verdict == "nonfinite"


@pytest.mark.parametrize(
    ("scale", "product"), [("1e6", "loss * scale"), ("torch.tensor(1e6)", "scale * loss")], ids=["number", "tensor"]
)
@pytest.mark.parametrize(
    "overflowed", ["not layer.bias.grad.isfinite().all()", "not math.isfinite(layer.bias.grad.norm().item())"]
)
def test_any_scale_that_the_program_skips_and_unscales_is_one(scale, product, overflowed, tmp_path):
    finding = check(write(tmp_path, LOOP.format(scale=scale, product=product, overflowed=overflowed)))[1]
    assert finding.verdict == "healthy"


def test_an_overflow_that_a_weight_takes_is_a_fault(tmp_path):
    source = LOOP.format(scale=1e6, product="loss * scale", overflowed=False)
    assert check(write(tmp_path, source))[1].verdict == "nonfinite"
