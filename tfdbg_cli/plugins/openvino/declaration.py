"""Declares the IR format and `diff --openvino`. The command line's parser imports this, so it stays light."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tfdbg_cli.plugin import ONNX, ModelFormat, Plugin, RunnableModel, Unsupported, Variant

if TYPE_CHECKING:
    from tfdbg_cli.plugin import RuntimeAdapter

_TELEMETRY = "openvino_telemetry"


def _import_openvino() -> None:
    """Importing OpenVINO reports to its makers if its telemetry package can be imported. tfdbg's import never does."""
    if "openvino" in sys.modules:
        return
    if find_spec("openvino") is None:
        raise Unsupported("OpenVINO is not installed. To get it without its telemetry: pip install --no-deps openvino")
    hides = _TELEMETRY not in sys.modules
    if hides:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        import_module("openvino")
    finally:
        if hides:
            del sys.modules[_TELEMETRY]


class _IrFormat(ModelFormat):
    description = "an OpenVINO model"
    suffixes = (".xml",)

    def accepts(self, target: object) -> bool:
        ov = sys.modules.get("openvino")
        return ov is not None and isinstance(target, (ov.Model, ov.CompiledModel, ov.InferRequest))

    def load(self, target: object, optimize: bool = True) -> RunnableModel:
        _import_openvino()
        from tfdbg_cli.plugins.openvino.files import load_model

        return load_model(target)


def _load_onnx(model: Path | RunnableModel, optimize: bool) -> RunnableModel:
    _import_openvino()
    from tfdbg_cli.plugins.openvino.files import load_onnx

    return load_onnx(model)


def _create_adapter(options: object) -> "RuntimeAdapter":
    _import_openvino()
    from tfdbg_cli.plugins.openvino.adapter import OpenVinoAdapter

    return OpenVinoAdapter()


PLUGIN = Plugin(_create_adapter, [_IrFormat()], [Variant("openvino", ONNX, _load_onnx, "run B on OpenVINO")])
