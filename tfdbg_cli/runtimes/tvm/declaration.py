"""Declares `diff --tvm`. The command line's parser imports this, so it imports TVM only when used."""

from importlib.util import find_spec
from pathlib import Path

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.models import RunnableModel, Variant
from tfdbg_cli.runtimes.onnx.declaration import ONNX


def _load_compiled(model: Path | RunnableModel, optimize: bool) -> RunnableModel:
    backend = ONNX.load(model, optimize).backend
    if not find_spec("tvm"):
        raise Unsupported('TVM is not installed. In a checkout of tfdbg, run: pip install ".[tvm]"')
    from tfdbg_cli.runtimes.tvm.build import CompiledModel

    return CompiledModel(backend)


VARIANTS = (Variant("tvm", ONNX, _load_compiled, "compile B with TVM"),)
