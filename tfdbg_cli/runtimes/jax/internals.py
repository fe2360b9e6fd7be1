"""Every private name of JAX that the adapter relies on. `adapter` checks the version of JAX before loading this."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from types import CodeType, FrameType
from typing import Any, Protocol, TypeAlias

import jax
from jax._src import api, array, config, core, lib, pjit, source_info_util
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.source_info_util import NameStack, SourceInfo
from jaxlib import xla_client

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.patching import Function, patch

# What a computation takes or returns: a JAX or numpy array, a Python number, a mutable reference or a tracer.
Native: TypeAlias = Any
# Classes that jaxlib defines in C++, and ships no types for.
PyTreeDef: TypeAlias = Any
ProfilerSession: TypeAlias = Any

jaxprs_in_params = core.jaxprs_in_params
no_effects = core.no_effects


def _first_name(owner: object, *names: str) -> str:
    """The name that this release has for something that JAX has renamed."""
    name = next((name for name in names if hasattr(owner, name)), names[0])
    getattr(owner, name)  # so that a release with none of them is refused now, not in the middle of the program's call
    return name


JIT_PRIMITIVE: core.Primitive = getattr(pjit, _first_name(pjit, "jit_p", "pjit_p"))
_PYTHON_CALL = _first_name(pjit, "_run_python_pjit", "_python_pjit_helper")
_VJP = _first_name(api, "_vjp", "vjp")
for _owner, _name in (
    (pjit, "_infer_params"),
    (pjit, "_pjit_call_impl_python"),
    (array.ArrayImpl, "_value"),
    (core.trace_ctx, "axis_env"),
):
    _first_name(_owner, _name)
# What follows the jaxpr in the reply of `_PYTHON_CALL`. With no executable in it, jit's fast path caches nothing.
_REPLY_END: tuple[object, ...] = (
    *([] for field in ("attrs_tracked", "box_data") if field in pjit.PjitParams._fields),
    None,
    None,
    *([[]] if "const_args" in getattr(pjit, _PYTHON_CALL).__code__.co_varnames else []),
)
_options_in = itemgetter(
    *("in_shardings", "out_shardings", "in_layouts", "out_layouts", "donated_invars", "compiler_options_kvs")
)
_TRACING_FUNCTIONS = ("trace_to_jaxpr_dynamic", "trace_to_jaxpr")


class Traceback(Protocol):
    def raw_frames(self) -> tuple[list[CodeType], list[int]]:
        """The code and the bytecode offset of each frame, innermost first."""


# This flag is in the key of jit's C++ fast path, but not in the key of its tracing cache. While it is on, each call
# misses the fast path and reaches the hooks below, and yet nothing is traced or compiled again.
_new_config: Function = config.config_ext.Config
_config_name = ["tfdbg_intercepting"] if jax.__version_info__ >= (0, 8) else []
INTERCEPTING = _new_config(*_config_name, False, include_in_jit_key=True)


@dataclass(slots=True)
class Dispatch:
    """A compiled computation about to run: a jitted function of the program's, or one eager op."""

    name: str
    jaxpr: ClosedJaxpr
    arguments: Sequence[Native]  # flattened
    donated: Sequence[bool]
    run: Callable[[], Sequence[Native]]  # runs it as JAX would have
    params: Mapping[str, Any]  # those of JAX's `jit` primitive
    function: Function | None = None  # None where grad or vmap has rewritten it
    argument_names: Sequence[str] = ()
    argument_tree: PyTreeDef = None
    result_tree: PyTreeDef = None
    call_arguments: Sequence[object] = ()  # as the program passed them, not flattened

    @property
    def inline(self) -> bool:
        return bool(self.params["inline"])

    @property
    def options(self) -> Hashable:
        """What decides, besides the jaxpr and the arguments, how it is compiled. Two `jit`s can share a jaxpr."""
        options: Hashable = _options_in(self.params)
        return options


@dataclass(frozen=True)
class Differentiation:
    """An eager call of `grad` or `value_and_grad` that has computed its gradients."""

    function: Function
    positions: Sequence[int]  # of the arguments that were differentiated
    arguments: Sequence[object]  # those arguments
    loss: Native
    gradients: Sequence[object]  # one pytree for each of them


@dataclass(frozen=True)
class Hooks:
    dispatch: Callable[[Dispatch], Sequence[Native]]  # must run the computation, and return its results
    value_read: Callable[[jax.Array], None]  # an array's numbers are about to reach Python
    tracing_failed: Callable[[Exception], None]  # called before JAX strips its frames from the traceback
    differentiated: Callable[[Differentiation], None]


def is_top_level() -> bool:
    """False under any transformation, where arrays may be tracers."""
    context = core.trace_ctx
    return context.trace is core.eval_trace and not context.axis_env.axis_sizes


@contextmanager
def intercepting(on: bool) -> Iterator[None]:
    """Turn the hooks on or off for this thread."""
    before = INTERCEPTING.swap_local(on)
    try:
        yield
    finally:
        INTERCEPTING.set_local(before)


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def intercept_all_threads(on: bool) -> None:
    INTERCEPTING.set_global(on)


def is_intercepting() -> bool:
    return bool(INTERCEPTING.value) and is_top_level()


def apply_hooks(hooks: Hooks, undo: ExitStack) -> None:
    """Patch JAX until `undo` is closed. All hooks but `tracing_failed` run with interception off, and may use JAX."""
    run_python: Function = getattr(pjit, _PYTHON_CALL)
    run_bound: Function = JIT_PRIMITIVE.impl
    infer: Function = pjit._infer_params
    vjp: Function = getattr(api, _VJP)

    def intercept(
        traced: pjit.PjitParams,
        flat: Sequence[Native],
        function: Function,
        given: Sequence[object],
        run_as_usual: Callable[[], Native],
    ) -> object:
        params = traced.params
        if _is_experimental(traced) or any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, flat))):
            return run_as_usual()

        def run() -> Native:
            return run_as_usual()[1] if checks_for_nans() else run_bound(*flat, **params)

        tree: PyTreeDef = traced.out_tree
        results = _hand_over(hooks, params, flat, run, function, traced.arg_names, traced.in_tree, tree, given)
        return tree.unflatten(results), results, tree, flat, params["jaxpr"], *_REPLY_END

    def call_traced(
        traced: pjit.PjitParams,
        flat: Sequence[Native],
        function: Function,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        usual = partial(run_python, traced, flat, function, args, kwargs)
        return intercept(traced, flat, function, (*args, *kwargs.values()), usual) if is_intercepting() else usual()

    def trace_and_call(function: Function, options: object, /, *args: object, **kwargs: object) -> object:
        """Before JAX 0.9, one function does both."""
        usual = partial(run_python, function, options, *args, **kwargs)
        if not is_intercepting():
            return usual()
        traced, flat = trace(function, options, args, kwargs)
        return intercept(traced, flat, function, (*args, *kwargs.values()), usual)

    def call_bound(*flat: Native, **params: Any) -> Native:
        run = partial(run_bound, *flat, **params)
        return _hand_over(hooks, params, flat, run) if is_intercepting() else run()

    def differentiate(function: Function, *arguments: object, **options: object) -> object:
        reply, caller = vjp(function, *arguments, **options), sys._getframe(1)
        if caller.f_code.co_name != "value_and_grad_f" or not is_intercepting():
            return reply
        loss, pull_back, *auxiliary = reply
        original, chosen = caller.f_locals["fun"], caller.f_locals["argnums"]

        def pull_back_and_report(seed: Native) -> object:
            gradients = pull_back(seed)
            positions = chosen if isinstance(chosen, Sequence) else [chosen]
            with intercepting(False):
                hooks.differentiated(Differentiation(original, positions, arguments, loss, gradients))
            return gradients

        return loss, pull_back_and_report, *auxiliary

    def trace(*args: Any) -> Any:
        try:
            return infer(*args)
        except Exception as error:
            if INTERCEPTING.value:
                hooks.tracing_failed(error)
            raise

    def reading(method: Function) -> Function:
        def read(self: jax.Array, *args: object) -> object:
            if is_intercepting():
                before = INTERCEPTING.swap_local(False)  # a loop may read its loss at every step
                try:
                    hooks.value_read(self)
                finally:
                    INTERCEPTING.set_local(before)
            return method(self, *args)

        return read

    for owner, name, replacement in (
        (pjit, _PYTHON_CALL, call_traced if _PYTHON_CALL == "_run_python_pjit" else trace_and_call),
        (api, _VJP, differentiate),
        (pjit, "_infer_params", trace),
        (JIT_PRIMITIVE, "impl", call_bound),
        (array.ArrayImpl, "_value", property(reading(array.ArrayImpl._value.fget))),
        (array.ArrayImpl, "item", reading(array.ArrayImpl.item)),
    ):
        patch(undo, owner, name, replacement)


def _hand_over(
    hooks: Hooks,
    params: dict[str, Any],
    flat: Sequence[Native],
    run: Callable[[], Sequence[Native]],
    function: Function | None = None,
    *trees: Any,
) -> Sequence[Native]:
    jaxpr, donated = params["jaxpr"], params["donated_invars"]
    before = INTERCEPTING.swap_local(False)  # `intercepting` would add a tenth to the time of a small call
    try:
        return hooks.dispatch(Dispatch(params["name"], jaxpr, flat, donated, run, params, function, *trees))
    finally:
        INTERCEPTING.set_local(before)


def _is_experimental(traced: pjit.PjitParams) -> bool:
    """Whether the function uses custom types or tracked attributes, which JAX rewrites before it can run them."""
    return bool(getattr(traced.params["jaxpr"].jaxpr, "is_high", False) or getattr(traced, "attrs_tracked", ()))


def compiler_options(dispatch: Dispatch) -> dict[str, Any]:
    return dict(dispatch.params["compiler_options_kvs"])


def showing_code(dispatch: Dispatch) -> tuple[Dispatch, Callable[[], str]]:
    """The same computation, and a function that gives its optimised HLO once it has run."""
    executables = []

    def run() -> Sequence[Native]:
        results: Sequence[Native]
        results, executable, *_ = pjit._pjit_call_impl_python(*dispatch.arguments, **dispatch.params)
        executables.append(executable)
        return results

    return replace(dispatch, run=run), lambda: executables[0].as_text()


def checks_for_nans() -> bool:
    """Whether the program has turned on JAX's own checks. Only its own call then gives JAX's usual message."""
    return bool(config.debug_nans.value or config.debug_infs.value)


def bind_equation(eqn: JaxprEqn, operands: Sequence[Native]) -> list[Native]:
    """Apply an equation's primitive, as `eval_jaxpr` does."""
    bound: Any = eqn.primitive.get_bind_params(eqn.params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)  # a pair before JAX 0.9.2
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*functions, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def wrap_key(data: Native, dtype: Any) -> Native:
    """The PRNG key of this dtype that holds these integers."""
    return jax.random.wrap_key_data(data, impl=dtype._impl)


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
    """The code and the bytecode offset of each frame, outermost first.

    An equation's frames begin at the function that was traced. Older releases also keep those of its first caller.
    """
    frames = []
    if traceback:
        for frame in zip(*traceback.raw_frames(), strict=True):
            if frame[0].co_name in _TRACING_FUNCTIONS:
                break
            frames.append(frame)
    return frames[::-1]


def failed_primitive(frame: FrameType) -> tuple[str, Sequence[AbstractValue]] | None:
    """The primitive's name and its operands' types, if the frame is one in which JAX applies a primitive."""
    if frame.f_code.co_qualname != "Primitive.bind":
        return None
    variables = frame.f_locals
    operands = [operand for operand in variables["args"] if core.valid_jaxtype(operand)]
    return variables["self"].name, variables.get("avals") or list(map(jax.typeof, operands))


def source_folders(*packages: str) -> tuple[str, ...]:
    """Where the code behind public packages such as `jax.nn` is."""
    return tuple(os.path.join(os.path.dirname(core.__file__), package, "") for package in packages)


def is_random_function(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("jax._src.random")


def line_of(code: CodeType, offset: int) -> int:
    return int(xla_client.Traceback.code_addr2line(code, offset))


def start_profiler() -> ProfilerSession:
    """Start XLA's profiler. Unlike the public one, this session hands back its data without writing files."""
    if not hasattr(jax.profiler, "ProfileOptions"):
        raise Unsupported(f"JAX {jax.__version__} does not hand back its profiler's data. Install a later JAX.")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return lib._profiler.ProfilerSession(options)
