"""`tfdbg record --light` on a real PyTorch job, studied after it has ended."""

import numpy as np
import pytest

from tests.recording.support import commands_on
from tests.support import run_tfdbg
from tfdbg_cli.recording.opening import open_recording

torch = pytest.importorskip("torch")

JOB = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
norms = []
for step in range(1, 151):
    x, y = torch.randn(6, 4), torch.rand(6, 1)
    if step == 140:
        y[2] = -1
        began = {"weight": model[0].weight.tolist(), "x": x.tolist()}
    loss = (model(x) - y.sqrt()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
    optimizer.step()
torch.save({**began, "norms": norms}, sys.argv[1])
"""


def test_recording_has_every_step_and_all_that_the_bad_one_began_with(tmp_path):
    script, folder = tmp_path / "job.py", tmp_path / "night"
    script.write_text(JOB)
    done = run_tfdbg("record", "--light", "-o", folder, script, tmp_path / "truth.pt")
    assert "step 140 went wrong" in done.stderr, done.stderr
    truth = torch.load(tmp_path / "truth.pt")

    why, health = commands_on(folder, "why", "health")
    assert (why["data"]["origin"]["op"], why["data"]["origin"]["step"]) == ("aten.sqrt", 140)
    assert health["data"]["step"] == 140
    assert [entry["grad_norm"] for entry in health["data"]["steps"][:139]] == pytest.approx(truth["norms"][:139], 1e-5)

    bad_step = open_recording(str(folder)).first_shown
    feeds = {name: tensor.value() for name, tensor in bad_step.feeds.items()}
    assert bad_step.replayed
    assert any(np.array_equal(value, truth["x"]) for value in feeds.values())
    assert feeds["random_state/cpu"].shape == torch.get_rng_state().shape
    assert np.array_equal(bad_step.graph.weights["0.weight"].value(), truth["weight"])
    assert len(open_recording(str(folder)).runs) < 30
