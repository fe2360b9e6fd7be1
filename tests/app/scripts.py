"""Small programs to put under the command line."""

import json
import textwrap

from tests.onnx_models import build, floats, node

ONNX_RUNTIME = "from onnxruntime import InferenceSession as Session"
REFERENCE = "from onnx.reference import ReferenceEvaluator as Session"


def script(folder, body, runtime=ONNX_RUNTIME):
    """A script with `root(x)`, which runs a model."""
    build([node("Sqrt", "root", ["x"])], {"x": floats([1])}).save(folder)
    head = f"""\
import sys, numpy as np
{runtime}
session = Session({str(folder / "model.onnx")!r})
def root(x): return session.run(None, {{"x": np.float32([x])}})[0].item()
"""
    (folder / "program.py").write_text(head + textwrap.dedent(body))
    return folder / "program.py"


def records_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


TRAINING = """\
import os, signal, sys, threading, time, torch
torch.manual_seed(0)
nan = float("nan")
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step(scale=1.0):
    optimizer.zero_grad()
    loss = model(torch.randn(2, 4) * scale).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def training_script(folder, *parts):
    """A PyTorch script with `step(scale)`, which trains on a batch times that scale."""
    (folder / "train.py").write_text(TRAINING + "\n".join(map(textwrap.dedent, parts)))
    return folder / "train.py"
