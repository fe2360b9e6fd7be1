"""The table of plug-ins: the one place in `app/` that names an adapter.

The rest of `app/` asks here which adapter serves an object, which format a file has, and which variants `diff` has.
Another package adds to all three by registering a Plugin as its factory.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.core.registries import DebuggerStateRegistry, DebugGraphDecoratorRegistry, Factory
from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.plugins.litert import declaration as litert
from tfdbg_cli.plugins.openvino import declaration as openvino
from tfdbg_cli.runtimes.declaration import Feeder, Plugin
from tfdbg_cli.runtimes.keras.declaration import KERAS
from tfdbg_cli.runtimes.models import ModelFormat, Variant
from tfdbg_cli.runtimes.onnx import declaration as onnx
from tfdbg_cli.runtimes.public_calls import PublicCalls
from tfdbg_cli.runtimes.torch.feeder import TorchFeeder
from tfdbg_cli.runtimes.tvm import declaration as tvm
from tfdbg_cli.runtimes.tvm.feeder import TvmFeeder

if TYPE_CHECKING:
    from tfdbg_cli.core.protos.debug_pb2 import DebugOptions
    from tfdbg_cli.runtimes.adapter import RuntimeAdapter
    from tfdbg_cli.runtimes.declaration import Collectives

__all__ = ["DebugGraphDecoratorRegistry", "DebuggerStateRegistry"]


def _onnx_adapter(factory: str, options: object) -> RuntimeAdapter:
    adapter: RuntimeAdapter = getattr(import_module("tfdbg_cli.runtimes.onnx.adapter"), factory)(options)
    return adapter


def _optional_adapter(package: str, options: object) -> RuntimeAdapter:
    """For a framework whose package, adapter folder and extra all have the same name."""
    if package not in sys.modules and find_spec(package) is None:
        raise Unsupported(f'{package} is not installed. In a checkout of tfdbg, run: pip install ".[{package}]"')
    adapter: RuntimeAdapter = import_module(f"tfdbg_cli.runtimes.{package}.adapter").create_decorator(options)
    return adapter


# By the name of the framework's top-level package, or of its module within another's package.
BUILT_IN = {
    "onnxruntime": Plugin(partial(_onnx_adapter, "create_decorator"), [onnx.ONNX], onnx.VARIANTS),
    "onnx": Plugin(partial(_onnx_adapter, "create_reference_decorator")),
    "torch": Plugin(partial(_optional_adapter, "torch"), feeder=TorchFeeder()),
    "jax": Plugin(partial(_optional_adapter, "jax")),
    "tensorflow": Plugin(partial(_optional_adapter, "tensorflow"), [KERAS]),
    "tvm": Plugin(partial(_optional_adapter, "tvm"), variants=tvm.VARIANTS, feeder=TvmFeeder()),
    "openvino": openvino.PLUGIN,
    **litert.PLUGINS,
}
DEFAULT_FORMAT = onnx.ONNX  # of a file whose suffix no plug-in declares
open_demo = onnx.open_demo
# The runtimes that a plain function may use.
_EAGER = ("torch", "jax", "tensorflow")
# The runtimes whose adapters see every op only on the thread that they were installed on.
ONE_THREAD_ONLY = ("torch",)
# Where results are checked if a runtime's adapter cannot load.
_PUBLIC_CALLS = {
    "onnxruntime": PublicCalls(["onnxruntime:InferenceSession.run"]),
    "onnx": PublicCalls(["onnx.reference:ReferenceEvaluator.run"]),
    "torch": PublicCalls(
        ["torch.nn:Module.__call__", "torch:Tensor.backward"],
        to_numpy=lambda native: native.detach().cpu().double().numpy(),
        is_tracing="torch.compiler:is_compiling",
    ),
    "jax": PublicCalls(transforms=["jax:jit", "jax:grad", "jax:value_and_grad"]),
    "tensorflow": PublicCalls(
        [
            "tensorflow:GradientTape.gradient",
            "tensorflow:compat.v1.Session.run",
            *(f"keras:Model.{method}" for method in ("__call__", "predict", "evaluate", "train_on_batch")),
        ],
        transforms=["tensorflow:function"],
        is_tracing="tensorflow:inside_function",
    ),
}
# Packages whose objects belong to another package's runtime.
_PART_OF = {"jaxlib": "jax", "flax": "jax", "tvm_ffi": "tvm", "tf_keras": "tensorflow"}


def _create_state(options: object) -> object:
    return import_module("tfdbg_cli.recording.states").create_state(options)


def _url_schemes() -> dict[str, Factory]:
    import fsspec

    return dict.fromkeys(fsspec.available_protocols(), _create_state)


DebugGraphDecoratorRegistry._built_in = lambda: BUILT_IN
DebuggerStateRegistry._built_in = _url_schemes


def collectives_of(runtime: str) -> Collectives | None:
    """For a runtime that the program has imported."""
    if runtime != "torch":
        return None
    collectives: Collectives = import_module("tfdbg_cli.runtimes.torch.distributed.collectives").TorchCollectives()
    return collectives


def watch_this_fork() -> None:
    """Call in a forked rank, once its parent's adapters are removed. Any other fork stays unwatched."""
    if patches := sys.modules.get("tfdbg_cli.runtimes.torch.hooks.patches"):
        patches.forget_fork()


def adapter_for(runtime: str, options: DebugOptions | None = None) -> RuntimeAdapter:
    """The runtime's adapter or, if it cannot load with the release that is in use, one that checks results only."""
    try:
        adapter: RuntimeAdapter = DebugGraphDecoratorRegistry.create_decorator(options, runtime)
    except Exception as error:
        if runtime not in sys.modules:
            raise
        return results_only_adapter(runtime, error)
    return adapter


def results_only_adapter(runtime: str, error: Exception) -> RuntimeAdapter:
    """Tells the user why the runtime's own adapter is not used."""
    from tfdbg_cli.runtimes.results_only import ResultsOnlyAdapter

    calls = _PUBLIC_CALLS.get(runtime)
    outcome = f"Only the results of {runtime}'s calls are checked" if calls else f"{runtime} runs unwatched"
    unseen = Unseen(f"{runtime}'s ops", f"{outcome}. {describe_exception(error)}", cut_short=True)
    report_unseen(unseen)
    return ResultsOnlyAdapter(runtime, calls or PublicCalls(), unseen)


def formats() -> Iterator[ModelFormat]:
    """Ours come first, so a search that stops at one of them loads no other package's plug-in."""
    seen: list[ModelFormat] = []
    for plugin in _plugins():
        yield from (model_format for model_format in plugin.formats if model_format not in seen)
        seen += plugin.formats


def variants() -> list[Variant]:
    return [variant for plugin in _plugins() for variant in plugin.variants]


def declared_format(path: str) -> ModelFormat | None:
    suffix = PurePath(path).suffix.lower()
    return next((model_format for model_format in formats() if suffix in model_format.suffixes), None)


def format_of_file(path: str) -> ModelFormat:
    return declared_format(path) or DEFAULT_FORMAT


def format_of_object(target: object) -> ModelFormat | None:
    """None if the object is not a model that tfdbg can load and feed by itself."""
    plugin = _plugin_for(runtime_of(target))
    own = formats() if isinstance(target, bytes) else plugin.formats if plugin else ()
    # The default format comes last, since it accepts any bytes.
    candidates = [*(model_format for model_format in own if model_format is not DEFAULT_FORMAT), DEFAULT_FORMAT]
    return next((model_format for model_format in candidates if model_format.accepts(target)), None)


def feeder_for(runtime: str | None) -> Feeder:
    plugin = _plugin_for(runtime)
    return plugin.feeder if plugin else Feeder()


def _plugin_for(runtime: str | None) -> Plugin | None:
    """A plain factory declares nothing. If it replaces one of ours, our declarations still hold."""
    if runtime is None:
        return None
    factory = DebugGraphDecoratorRegistry._find(runtime)
    return factory if isinstance(factory, Plugin) else BUILT_IN.get(runtime)


def _plugins() -> Iterator[Plugin]:
    yield from filter(None, map(_plugin_for, BUILT_IN))
    for runtime in DebugGraphDecoratorRegistry._keys():
        with suppress(Unsupported):  # a plug-in that fails to load is reported when its runtime is used
            if runtime not in BUILT_IN and (plugin := _plugin_for(runtime)):
                yield plugin


def watchable_modules() -> dict[str, str]:
    """Maps a module to the runtime whose adapter is installed when a script imports that module.

    For onnx it is the evaluator's module, since a script that only builds a model runs nothing.
    """
    return {"onnx.reference" if key == "onnx" else key: key for key in DebugGraphDecoratorRegistry._keys()}


def runtime_of(target: object) -> str | None:
    """The runtime of an object, judged by the module or the package of its class or of a base class."""
    modules = [kind.__module__ for kind in type(target).__mro__]
    if within_another := [key for key in _dotted_keys() if key in modules]:
        return within_another[0]
    packages = _packages_of(target)
    if "keras" in packages:
        packages.insert(0, sys.modules["keras"].backend.backend())
    return next((package for package in packages if DebugGraphDecoratorRegistry._find(package)), None)


def _dotted_keys() -> list[str]:
    """Reading the entry points is too slow to do for each object, so a dotted key must be ours or registered."""
    return [key for key in (*DebugGraphDecoratorRegistry._factories, *BUILT_IN) if "." in key]


def runtime_of_call(function: Callable[..., Any], arguments: object) -> str:
    """The runtime of a plain function, judged by its arguments, then by what it refers to, then by what is imported."""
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


def _referents(function: Callable[..., Any]) -> list[object]:
    plain = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if not (inspect.isfunction(plain) or inspect.ismethod(plain)):
        return []
    found = inspect.getclosurevars(plain)
    return [*found.nonlocals.values(), *found.globals.values()]
