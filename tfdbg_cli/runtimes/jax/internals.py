"""Every private name of JAX that the adapter relies on. `adapter` checks the version of JAX before loading this."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Protocol, TypeAlias

import jax
from jax._src import array, config, core, pjit, source_info_util
from jax._src.lib import _profiler
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr
from jax.extend.source_info_util import NameStack, SourceInfo
from jaxlib import xla_client

from tfdbg_cli.runtimes.jax.arrays import Native
from tfdbg_cli.runtimes.patching import Function, patch

# Classes that jaxlib defines in C++, and ships no types for.
PyTreeDef: TypeAlias = Any
ProfilerSession: TypeAlias = Any


class Traceback(Protocol):
    def raw_frames(self) -> tuple[list[CodeType], list[int]]:
        """The code and the bytecode offset of each frame, innermost first."""


# This flag is in the key of jit's C++ fast path, but not in the key of its tracing cache. While it is on, each call
# misses the fast path and reaches the hooks below, and yet nothing is traced or compiled again.
_intercepting = config.config_ext.Config("tfdbg_intercepting", False, include_in_jit_key=True)


@dataclass(frozen=True)
class Dispatch:
    """A compiled computation about to run: a jitted function of the program's, or one eager op."""

    name: str
    jaxpr: ClosedJaxpr
    arguments: Sequence[Native]  # flattened
    donated: Sequence[bool]
    run: Callable[[], Sequence[Native]]  # runs it as JAX would have
    function: Function | None = None  # None where grad or vmap has rewritten it
    inline: bool = False
    argument_names: Sequence[str] = ()
    argument_tree: PyTreeDef = None
    result_tree: PyTreeDef = None
    call_arguments: Sequence[object] = ()  # as the program passed them, not flattened


@dataclass(frozen=True)
class Hooks:
    dispatch: Callable[[Dispatch], Sequence[Native]]  # must run the computation, and return its results
    value_read: Callable[[jax.Array], None]  # an array's numbers are about to reach Python
    tracing_failed: Callable[[Exception], None]  # called before JAX strips its frames from the traceback


def is_top_level() -> bool:
    """False under any transformation, where arrays may be tracers."""
    return bool(core.trace_state_clean())


@contextmanager
def intercepting(on: bool) -> Iterator[None]:
    """Turn the hooks on or off for this thread."""
    before = _intercepting.swap_local(on)
    try:
        yield
    finally:
        _intercepting.set_local(before)


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def intercept_all_threads(on: bool) -> None:
    _intercepting.set_global(on)


def is_intercepting() -> bool:
    return bool(_intercepting.value) and is_top_level()


def apply_hooks(hooks: Hooks, undo: ExitStack) -> None:
    """Patch JAX until `undo` is closed. `dispatch` and `value_read` run with interception off, so they may use JAX."""
    run_python: Function = pjit._run_python_pjit
    run_bound: Function = pjit.jit_p.impl
    infer: Function = pjit._infer_params

    def call_function(
        traced: pjit.PjitParams,
        flat: Sequence[Native],
        function: Function,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        params = traced.params
        if not is_intercepting() or params["jaxpr"].jaxpr.is_high or any(map(_is_tracer, flat)):
            return run_python(traced, flat, function, args, kwargs)

        def run() -> Native:
            if config.debug_nans.value or config.debug_infs.value:  # only this path gives JAX's usual message
                return run_python(traced, flat, function, args, kwargs)[1]
            return run_bound(*flat, **params)

        with intercepting(False):
            results = hooks.dispatch(_dispatch(params, flat, run, function, traced, (*args, *kwargs.values())))
        # The reply holds no executable, so the fast path caches nothing and the next call comes here too.
        tree: PyTreeDef = traced.out_tree
        return tree.unflatten(results), results, tree, flat, params["jaxpr"], None, None, []

    def call_bound(*flat: Native, **params: object) -> Native:
        if not is_intercepting():
            return run_bound(*flat, **params)
        with intercepting(False):
            return hooks.dispatch(_dispatch(params, flat, lambda: run_bound(*flat, **params)))

    def trace(*args: Any) -> object:
        try:
            return infer(*args)
        except Exception as error:
            if _intercepting.value:
                hooks.tracing_failed(error)
            raise

    def reading(method: Function) -> Function:
        def read(self: jax.Array, *args: object) -> object:
            if is_intercepting():
                with intercepting(False):
                    hooks.value_read(self)
            return method(self, *args)

        return read

    for owner, name, replacement in (
        (pjit, "_run_python_pjit", call_function),
        (pjit, "_infer_params", trace),
        (pjit.jit_p, "impl", call_bound),
        (array.ArrayImpl, "_value", property(reading(array.ArrayImpl._value.fget))),
        (array.ArrayImpl, "item", reading(array.ArrayImpl.item)),
    ):
        patch(undo, owner, name, replacement)


def _is_tracer(argument: object) -> bool:
    return isinstance(argument, jax.core.Tracer)


def _dispatch(
    params: dict[str, Any],
    flat: Sequence[Native],
    run: Callable[[], Sequence[Native]],
    function: Function | None = None,
    traced: pjit.PjitParams | None = None,
    given: Sequence[object] = (),
) -> Dispatch:
    trees = (traced.arg_names, traced.in_tree, traced.out_tree, given) if traced else ()
    jaxpr, donated = params["jaxpr"], params["donated_invars"]
    return Dispatch(params["name"], jaxpr, flat, donated, run, function, params["inline"], *trees)


def current_source() -> SourceInfo:
    return source_info_util.current()


def scopes_and_transforms(name_stack: NameStack) -> tuple[list[str], list[str]]:
    scopes = [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Scope)]
    return scopes, [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Transform)]


def current_transforms() -> list[str]:
    """The transformations, such as `jvp` and `transpose`, that an eager op is being dispatched under."""
    name_stack = source_info_util.current_name_stack()
    return scopes_and_transforms(name_stack)[1] if name_stack.stack else []


def raw_frames(traceback: Traceback | None) -> list[tuple[CodeType, int]]:
    """The code and the bytecode offset of each frame, outermost first."""
    return list(zip(*traceback.raw_frames(), strict=True))[::-1] if traceback else []


def failed_primitive(frame: FrameType) -> tuple[str, Sequence[AbstractValue]] | None:
    """The primitive's name and its operands' types, if the frame is one in which JAX applies a primitive."""
    if frame.f_code.co_qualname != "Primitive.bind":
        return None
    return frame.f_locals["self"].name, frame.f_locals["avals"]


def source_folders(*packages: str) -> tuple[str, ...]:
    """Where the code behind public packages such as `jax.nn` is."""
    return tuple(os.path.join(os.path.dirname(core.__file__), package, "") for package in packages)


def is_random_function(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("jax._src.random")


def line_of(code: CodeType, offset: int) -> int:
    return int(xla_client.Traceback.code_addr2line(code, offset))


def start_profiler() -> ProfilerSession:
    """Start XLA's profiler. Unlike the public one, this session hands back its data without writing files."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return _profiler.ProfilerSession(options)
