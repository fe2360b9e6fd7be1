"""The two packages that have LiteRT's interpreter, and every private name of theirs that the plug-in uses."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

STANDALONE = "ai_edge_litert.interpreter"
IN_TENSORFLOW = "tensorflow.lite.python.interpreter"


def is_model(content: Any) -> bool:
    """Whether these bytes begin as a model's do."""
    return bytes(content[4:8]) == b"TFL3"


def module_of(target: object) -> ModuleType | None:
    """The module that an interpreter or a signature runner is from. None for any other object."""
    modules = (sys.modules[name] for name in (STANDALONE, IN_TENSORFLOW) if name in sys.modules)
    return next((found for found in modules if isinstance(target, found.Interpreter | found.SignatureRunner)), None)


def schema_for(module: ModuleType) -> Any:
    """The classes that read and write a model file."""
    return import_module(module.__name__.replace("interpreter", "schema_py_generated"))


def content_of(interpreter: Any) -> bytes | None:
    """The model of an interpreter that was given bytes. One that was given a path keeps neither."""
    return getattr(interpreter, "_model_content", None)


def has_delegate(interpreter: Any) -> bool:
    """Whether a delegate, such as the default XNNPACK, has taken over some of its ops."""
    return any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())


def interpreter_and_subgraph(runner: Any) -> tuple[Any, int]:
    return runner._interpreter, runner._subgraph_index
