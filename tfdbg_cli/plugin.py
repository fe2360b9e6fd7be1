"""What another package builds on: examples/numpy_runtime.py adds a runtime, and examples/audit_rule.py a rule.

`tfdbg_cli/plugins/` has two whole runtimes, with their model files, that use nothing else. Each name loads on first
use, because the command line reads every Plugin to build its parser, and must not wait for numpy to do so.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfdbg_cli.analysis.audit.findings import Place
    from tfdbg_cli.analysis.audit.rule import Manual, Rule
    from tfdbg_cli.core.errors import BadInput, Unsupported
    from tfdbg_cli.core.unseen import Unseen, report_unseen
    from tfdbg_cli.runtimes.adapter import RuntimeAdapter, Wrapper
    from tfdbg_cli.runtimes.declaration import Plugin
    from tfdbg_cli.runtimes.feeds.signature import Input
    from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
    from tfdbg_cli.runtimes.graph.driver import drive
    from tfdbg_cli.runtimes.models import ModelFormat, RunnableModel, Variant
    from tfdbg_cli.runtimes.onnx.declaration import ONNX
    from tfdbg_cli.runtimes.patching import patch_function
    from tfdbg_cli.trace.model import Node
    from tfdbg_cli.trace.ops.kinds import OpKind
    from tfdbg_cli.trace.profile import Profile, Timing
    from tfdbg_cli.trace.run import Capability, Runtime

    GraphDecorator = RuntimeAdapter
    Meaning = OpKind

_NAMES_BY_MODULE = {
    "analysis.audit.findings": "Place",
    "analysis.audit.rule": "Manual Rule",
    "core.errors": "BadInput Unsupported",
    "core.unseen": "Unseen report_unseen",
    "runtimes.adapter": "RuntimeAdapter Wrapper",
    "runtimes.declaration": "Plugin",
    "runtimes.feeds.signature": "Input",
    "runtimes.graph.call": "GRAPH_CAPABILITIES GraphCall",
    "runtimes.graph.driver": "drive",
    "runtimes.models": "ModelFormat RunnableModel Variant",
    "runtimes.onnx.declaration": "ONNX",
    "runtimes.patching": "patch_function",
    "trace.model": "Node",
    "trace.ops.kinds": "OpKind",
    "trace.profile": "Profile Timing",
    "trace.run": "Capability Runtime",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_RENAMED = {"GraphDecorator": "RuntimeAdapter", "Meaning": "OpKind"}  # released plug-ins use the old names

__all__ = [
    "GRAPH_CAPABILITIES",
    "ONNX",
    "BadInput",
    "Capability",
    "GraphCall",
    "GraphDecorator",
    "Input",
    "Manual",
    "Meaning",
    "ModelFormat",
    "Node",
    "OpKind",
    "Place",
    "Plugin",
    "Profile",
    "Rule",
    "RunnableModel",
    "Runtime",
    "RuntimeAdapter",
    "Timing",
    "Unseen",
    "Unsupported",
    "Variant",
    "Wrapper",
    "drive",
    "patch_function",
    "report_unseen",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    name = _RENAMED.get(name, name)
    return getattr(import_module(f"tfdbg_cli.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
