"""Registers our own adapters and debug URL schemes, and picks the adapter for an object."""

import inspect
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.core.registries import DebuggerStateRegistry, DebugGraphDecoratorRegistry, Factory

__all__ = ["DebugGraphDecoratorRegistry", "DebuggerStateRegistry"]

# By a framework's package: our adapter's folder, and the extra that installs the framework.
BUILT_IN = {
    "onnxruntime": ("onnx", "onnxruntime"),
    "onnx": ("onnx", "onnxruntime"),
    "torch": ("torch", "torch"),
    "jax": ("jax", "jax"),
    "tensorflow": ("tensorflow", "tensorflow"),
    "tvm": ("tvm", "tvm"),
}
_EAGER = ("torch", "jax", "tensorflow")
_PART_OF = {"jaxlib": "jax", "flax": "jax", "tvm_ffi": "tvm", "tf_keras": "tensorflow"}


def _create_decorator(package: str, options: object) -> Any:
    folder, extra = BUILT_IN[package]
    if folder != "onnx" and package not in sys.modules and find_spec(package) is None:
        raise Unsupported(f'{package} is not installed. In a checkout of tfdbg, run: pip install ".[{extra}]"')
    adapter = import_module(f"tfdbg_cli.runtimes.{folder}.adapter")
    return adapter.create_reference_decorator(options) if package == "onnx" else adapter.create_decorator(options)


def _create_state(options: object) -> Any:
    return import_module("tfdbg_cli.recording.states").create_state(options)


def _adapters() -> dict[str, Factory]:
    return {package: partial(_create_decorator, package) for package in BUILT_IN}


def _url_schemes() -> dict[str, Factory]:
    import fsspec

    return dict.fromkeys(fsspec.available_protocols(), _create_state)


DebugGraphDecoratorRegistry._built_in = _adapters
DebuggerStateRegistry._built_in = _url_schemes


def watchable_modules() -> dict[str, str]:
    """The adapter to install when each is imported. A script that only builds an ONNX model runs nothing."""
    return {"onnx.reference" if key == "onnx" else key: key for key in DebugGraphDecoratorRegistry._keys()}


def runtime_of(target: object) -> str | None:
    """By the package of its class, or of a class that it derives from."""
    packages = _packages_of(target)
    if "keras" in packages:
        packages.insert(0, sys.modules["keras"].backend.backend())
    return next((package for package in packages if DebugGraphDecoratorRegistry._find(package)), None)


def runtime_of_call(function: Any, arguments: object) -> str:
    """For a plain function: by its arguments, then by what its code refers to, then by what is imported."""
    for value in (*leaves(arguments), *_referents(function)):
        packages = [value.__name__.partition(".")[0]] if inspect.ismodule(value) else _packages_of(value)
        for package in filter(_EAGER.__contains__, packages):
            return package
    for package in filter(sys.modules.__contains__, _EAGER):
        return package
    raise Unsupported(f"{function!r} uses none of {', '.join(_EAGER)}. Wrap the session or model that it calls.")


def _packages_of(value: object) -> list[str]:
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    return [_PART_OF.get(package, package) for package in packages if package != "builtins"]


def _referents(function: Any) -> list[object]:
    plain = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if not (inspect.isfunction(plain) or inspect.ismethod(plain)):
        return []
    found = inspect.getclosurevars(plain)
    return [*found.nonlocals.values(), *found.globals.values()]
