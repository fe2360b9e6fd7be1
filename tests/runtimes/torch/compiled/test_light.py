"""Under --light a NaN that only the compiled code has gets the same origin as in the full modes."""

import json

import pytest

from tests.runtimes.torch.compiled.miscompiled import TANH_LINE
from tfdbg_cli.app.cli.entry import main

SCRIPT = """
import sys, torch
from tests.runtimes.torch.compiled import miscompiled
form, backend = sys.argv[1], getattr(miscompiled, sys.argv[2])()
forward = model = miscompiled.Net()
optimizer = torch.optim.Adam(model.parameters())
def step(x):
    optimizer.zero_grad()
    forward(x).square().mean().backward()
    optimizer.step()
if form == "module":
    forward = torch.compile(model, backend=backend)
elif form == "method":
    model.compile(backend=backend)
elif form == "function":
    forward = torch.compile(lambda x: model(x), backend=backend)
else:
    step = torch.compile(step, backend=backend)
for _ in range(3):
    step(torch.randn(16, 8))
"""


@pytest.mark.parametrize("form", ["module", "method", "function", "step"])
@pytest.mark.parametrize(("backend", "phase"), [("nan_forward", "forward"), ("nan_backward", "backward")])
def test_the_nan_is_placed(form, backend, phase, tmp_path, capfd, request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)
    (tmp_path / "train.py").write_text(SCRIPT)
    assert main(["check", "--light", "--json", str(tmp_path / "train.py"), form, backend]) == 1
    origin = json.loads(capfd.readouterr().out)["origin"]
    assert [origin[key] for key in ("code", "line", "phase", "step")] == ["compiled_only", TANH_LINE, phase, 1]
