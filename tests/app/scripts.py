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
