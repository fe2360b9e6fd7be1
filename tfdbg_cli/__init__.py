"""tfdbg: a terminal debugger for tensor programs.

The names here, in `plugin` and in `testing` are the public API; every other submodule is private. Each name loads on
first use, so that importing this package loads no runtime and no screen toolkit.
"""

from importlib import import_module
from typing import Any

_NAMES_BY_MODULE = {
    "app.wrap": "wrap debug",
    "app.diff.comparison": "diff",
    "app.precision.conversion": "precision",
    "app.plugins": "DebugGraphDecoratorRegistry DebuggerStateRegistry",
    "tensorflow_compat": "LocalCLIDebugWrapperSession",
    "core.errors": "TfdbgError",
    "core.protos.debug_pb2": "DebugOptions DebugTensorWatch",
    "core.scopes": "scope",
    "core.traceable": "TraceableObject TraceableStack",
    "core.watches": "summarize_debug_tensor_watches",
    "debugger.filters": "has_inf_or_nan",
    "handlers.run.intro": "get_run_short_description get_run_start_intro",
    "runtimes.steps.manual": "step",
    "shell.text": "Menu MenuItem",
    "shell.user_text": "RichLine RichTextLines",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

# A star import must work without TensorFlow, from whose session this class derives.
__all__ = sorted(_MODULE_OF.keys() - {"LocalCLIDebugWrapperSession"})


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
