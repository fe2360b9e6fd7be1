"""Every private name of JAX that the adapter relies on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import jax
from jax._src import array, config, core, pjit, source_info_util
from jax._src.lib import _profiler, xla_client

from tfdbg_cli.runtimes.patching import patch

# Part of the key of jit's C++ cache, but not of its tracing cache. While it is on, that cache misses, so each call
# comes back to Python and to the hooks below, with nothing traced or compiled again.
_intercepting = config.config_ext.Config("tfdbg_intercepting", False, include_in_jit_key=True)


@dataclass(frozen=True)
class Dispatch:
    """A compiled computation about to run: a jitted function of the program's, or one eager op."""

    name: str
    jaxpr: Any  # closed
    arguments: Sequence[Any]  # flat
    donated: Sequence[bool]
    run: Callable[[], Sequence[Any]]
    function: Callable[..., Any] | None = None  # None where grad or vmap has rewritten it
    inline: bool = False
    argument_names: Sequence[str] = ()
    argument_tree: Any = None
    result_tree: Any = None
    call_arguments: Sequence[object] = ()  # as the program passed them, not flattened


@dataclass(frozen=True)
class Hooks:
    dispatch: Callable[[Dispatch], Sequence[Any]]
    value_read: Callable[[Any], None]  # an array's numbers are about to reach Python
    tracing_failed: Callable[[Exception], None]  # called before JAX strips its frames from the traceback


def is_top_level() -> bool:
    """False under any transformation, where arrays may be tracers."""
    return bool(core.trace_state_clean())


@contextmanager
def intercepting(on: bool) -> Iterator[None]:
    """For this thread."""
    before = _intercepting.swap_local(on)
    try:
        yield
    finally:
        _intercepting.set_local(before)


def intercept_all_threads(on: bool) -> None:
    _intercepting.set_global(on)


def is_intercepting() -> bool:
    return bool(_intercepting.value) and is_top_level()


def apply_hooks(hooks: Hooks, undo: ExitStack) -> None:
    """A hook is called with interception off."""
    run_python, run_bound, infer = pjit._run_python_pjit, pjit.jit_p.impl, pjit._infer_params

    def call_function(traced: Any, flat: Any, function: Any, args: Any, kwargs: Any) -> Any:
        params = traced.params
        if not is_intercepting() or params["jaxpr"].jaxpr.is_high or any(map(_is_tracer, flat)):
            return run_python(traced, flat, function, args, kwargs)

        def run() -> Any:
            if config.debug_nans.value or config.debug_infs.value:  # only this path words their error
                return run_python(traced, flat, function, args, kwargs)[1]
            return run_bound(*flat, **params)

        with intercepting(False):
            results = hooks.dispatch(_dispatch(params, flat, run, function, traced, (*args, *kwargs.values())))
        # With no executable in the reply, the C++ cache stays empty.
        return traced.out_tree.unflatten(results), results, traced.out_tree, flat, params["jaxpr"], None, None, []

    def call_bound(*flat: Any, **params: Any) -> Any:
        if not is_intercepting():
            return run_bound(*flat, **params)
        with intercepting(False):
            return hooks.dispatch(_dispatch(params, flat, lambda: run_bound(*flat, **params)))

    def trace(*args: Any) -> Any:
        try:
            return infer(*args)
        except Exception as error:
            if _intercepting.value:
                hooks.tracing_failed(error)
            raise

    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(self: Any, *args: Any) -> Any:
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


def _is_tracer(argument: Any) -> bool:
    return isinstance(argument, jax.core.Tracer)


def _dispatch(params: Any, flat: Any, run: Any, function: Any = None, traced: Any = None, given: Any = ()) -> Dispatch:
    trees = (traced.arg_names, traced.in_tree, traced.out_tree, given) if traced else ()
    jaxpr, donated = params["jaxpr"], params["donated_invars"]
    return Dispatch(params["name"], jaxpr, flat, donated, run, function, params["inline"], *trees)


def current_source() -> Any:
    return source_info_util.current()


def scopes_and_transforms(name_stack: Any) -> tuple[list[str], list[str]]:
    scopes = [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Scope)]
    return scopes, [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Transform)]


def current_transforms() -> list[str]:
    """The transformations, such as `jvp` and `transpose`, that an eager op is being dispatched under."""
    name_stack = source_info_util.current_name_stack()
    return scopes_and_transforms(name_stack)[1] if name_stack.stack else []


def raw_frames(traceback: Any) -> list[tuple[CodeType, int]]:
    """Outermost first."""
    return list(zip(*traceback.raw_frames(), strict=True))[::-1] if traceback else []


def line_of(code: CodeType, offset: int) -> int:
    return int(xla_client.Traceback.code_addr2line(code, offset))


def start_profiler() -> Any:
    """A session whose `stop_and_get_profile_data` needs no files."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return _profiler.ProfilerSession(options)
