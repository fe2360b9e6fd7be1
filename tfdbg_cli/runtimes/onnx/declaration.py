"""Declares the ONNX format and its variants for `diff`. The command line's parser imports this, so it stays light."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.models import OPTIMIZED, ModelFormat, OpenedModel, RunnableModel, Variant

if TYPE_CHECKING:
    from pathlib import Path

    from tfdbg_cli.runtimes.onnx.files import OnnxModel
    from tfdbg_cli.trace.conversion import Converter
    from tfdbg_cli.trace.run import Run


class _OnnxFormat(ModelFormat):
    description = "an ONNX model"
    suffixes = (".onnx",)

    def open(self, path: Path, feeds: Sequence[str], shapes: Sequence[str], optimize: bool) -> OpenedModel:
        from tfdbg_cli.runtimes.onnx.files import open_model

        return open_model(path, feeds, shapes, optimize)

    def accepts(self, target: object) -> bool:
        is_proto = "onnx" in sys.modules and isinstance(target, sys.modules["onnx"].ModelProto)
        return is_proto or isinstance(target, bytes) or not _packages_of(target).isdisjoint(("onnx", "onnxruntime"))

    def load(self, target: Any, optimize: bool = True) -> OnnxModel:
        """A session, an evaluator or a model that is already loaded is used as it is."""
        from onnx import ModelProto

        from tfdbg_cli.runtimes.onnx.files import OnnxModel, load_model
        from tfdbg_cli.runtimes.onnx.reference.backend import ReferenceBackend

        if isinstance(target, OnnxModel):
            return target
        if isinstance(target, str | os.PathLike | bytes | ModelProto):
            return load_model(target, optimize)
        if "onnx" in _packages_of(target):
            return OnnxModel(ReferenceBackend(lambda: target))
        from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend

        return OnnxModel(OrtBackend(target))

    def model_of(self, run: Run) -> OpenedModel | None:
        from tfdbg_cli.runtimes.onnx.call import OnnxCall

        if not isinstance(run.subject, OnnxCall):
            return None
        from tfdbg_cli.runtimes.onnx.files import OnnxModel

        return OpenedModel(OnnxModel(run.subject.backend), run.subject.feeds())

    def converter(self, model: RunnableModel, dtype: str, scratch: Path) -> Converter:
        from tfdbg_cli.runtimes.onnx.convert.converter import OnnxConverter

        return OnnxConverter(self.load(model), dtype, scratch)


ONNX = _OnnxFormat()


def open_demo() -> OpenedModel:
    from tfdbg_cli.runtimes.onnx import demo

    return demo.open_demo()


def _packages_of(target: object) -> set[str]:
    return {str(kind.__module__).partition(".")[0] for kind in type(target).__mro__}


def _reload(model: Path | RunnableModel, optimize: bool, reference: bool = False) -> OnnxModel:
    from tfdbg_cli.runtimes.onnx.files import load_model

    return load_model(cast("Path | OnnxModel", model), optimize, reference)


def _load_optimized(model: Path | RunnableModel, optimize: bool) -> RunnableModel:
    # A live run on the reference evaluator has no optimised graph, so its model is loaded again, into ONNX Runtime.
    optimized = ONNX.load(model).optimized() or _reload(model, optimize=True).optimized()
    if optimized is None:
        raise Unsupported("Only ONNX Runtime optimises a model, and it is not installed. Give a second side.")
    return optimized


VARIANTS = (
    Variant(OPTIMIZED, ONNX, _load_optimized),
    Variant("unoptimized", ONNX, lambda model, _: _reload(model, optimize=False)),
    Variant(
        "reference",
        ONNX,
        lambda model, _: _reload(model, optimize=False, reference=True),
        "run B on ONNX's reference evaluator",
    ),
)
