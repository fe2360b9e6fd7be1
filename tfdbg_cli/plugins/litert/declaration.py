"""Declares the .tflite format. The command line's parser imports this, so it stays light."""

from functools import partial
from typing import TYPE_CHECKING

from tfdbg_cli.plugin import ModelFormat, Plugin, RunnableModel
from tfdbg_cli.plugins.litert.internals import IN_TENSORFLOW, STANDALONE, is_model, module_of

if TYPE_CHECKING:
    from tfdbg_cli.plugin import RuntimeAdapter


class _FlatBufferFormat(ModelFormat):
    description = "a LiteRT model"
    suffixes = (".tflite",)

    def accepts(self, target: object) -> bool:
        return is_model(target) if isinstance(target, bytes) else module_of(target) is not None

    def load(self, target: object, optimize: bool = True) -> RunnableModel:
        from tfdbg_cli.plugins.litert.files import load_model

        return load_model(target, optimize)


def _create_adapter(module: str, options: object) -> "RuntimeAdapter":
    from tfdbg_cli.plugins.litert.adapter import LiteRtAdapter

    return LiteRtAdapter(module)


_FORMAT = _FlatBufferFormat()
PLUGINS = {
    "ai_edge_litert": Plugin(partial(_create_adapter, STANDALONE), [_FORMAT]),
    IN_TENSORFLOW: Plugin(partial(_create_adapter, IN_TENSORFLOW), [_FORMAT]),
}
