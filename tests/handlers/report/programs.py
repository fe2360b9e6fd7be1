"""Models with a fault to report, and how to start the browser that shows it."""

import os

import numpy as np
import onnx

from tests.onnx_models import build, floats, node
from tfdbg_cli.app.cli import main

HOSTILE = '</code><img src=x onerror="document.title=1"><script>document.title=2</script>'
SECRET = 7.25
_QUIET = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
_IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
CHROMIUM_FLAGS = [f"--{flag}" for flag in (*_QUIET.split(), "disable-sync", *["no-sandbox"] * _IS_ROOT)]


def tfdbg(*words):
    return main([str(word) for word in words])


def faulty_model(name="root"):
    x = floats(np.arange(48).reshape(6, 8))
    x[2, 3] = -SECRET
    return build([node("Sqrt", name, ["x"]), node("Neg", "turn", [f"{name}_out"])], {"x": x})


def changed_pair(folder, name="bend"):
    """The arguments of a diff in which one node is Relu in A, and Abs in B."""
    for file, op in (("a.onnx", "Relu"), ("b.onnx", "Abs")):
        nodes = [node("Identity", "copy", ["x"]), node(op, name, ["copy_out"]), node("Tanh", "last", [f"{name}_out"])]
        onnx.save(build(nodes, faulty_model().feed).proto, folder / file)
    np.savez(folder / "feed.npz", **faulty_model().feed)
    return [folder / "a.onnx", folder / "b.onnx", "--feed", folder / "feed.npz"]
