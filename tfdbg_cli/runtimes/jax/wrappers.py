"""The adapter and its wrapper. What JAX dispatches goes to a wrapped function's tracer, or else to the program's."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import jax

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, FunctionWrapper, RuntimeAdapter
from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import Native
from tfdbg_cli.runtimes.jax.eager.tracer import ThreadTracer
from tfdbg_cli.runtimes.jax.facts import Gatherer
from tfdbg_cli.runtimes.jax.graph.call import RUNTIME
from tfdbg_cli.runtimes.jax.internals import Differentiation, Dispatch, Hooks, intercepting
from tfdbg_cli.runtimes.jax.repeats.internals import FastPath
from tfdbg_cli.runtimes.jax.repeats.steps import RepeatedSteps
from tfdbg_cli.runtimes.patching import Function, SharedPatches, patch_function

_GRADIENTS = ("grad", "value_and_grad")
_TRANSFORMATIONS = (*_GRADIENTS, "vmap", "jacfwd", "jacrev", "jacobian", "hessian")


class _Tracers:
    """The tracers of one attachment, one for each thread."""

    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self.by_thread: dict[int, ThreadTracer] = {}
        self.gatherer: Gatherer | None = None  # in an audit

    def current(self) -> ThreadTracer:
        thread = threading.get_ident()
        if thread not in self.by_thread:
            self.by_thread[thread] = ThreadTracer(self.attachment)
        return self.by_thread[thread]


class _Wrapped(threading.local):
    tracer: ThreadTracer | None = None  # while a wrapped function is being called
    function: object = None  # what a wrapped jit wraps: its call is a run, even if it is one of JAX's own functions


_installed: list[_Tracers] = []
_wrapped = _Wrapped()


def _tracer() -> ThreadTracer | None:
    return _wrapped.tracer or (_installed[-1].current() if _installed else None)


def _follower(tracers: _Tracers, thread: int) -> RepeatedSteps | None:
    is_ours = threading.get_ident() == thread and _wrapped.tracer is None and _installed[-1] is tracers
    return tracers.current().repeats if is_ours else None


def _dispatch(dispatch: Dispatch) -> Sequence[Native]:
    tracer = _tracer()
    if tracer is None:
        return dispatch.run()
    gatherer = _installed[-1].gatherer if _installed else None
    if gatherer:
        tracer.capture(gatherer.dispatching, dispatch)
    if dispatch.function and dispatch.function is _wrapped.function:
        return tracer.run_jitted(dispatch)
    results = tracer.dispatch(dispatch)
    if gatherer:
        tracer.capture(gatherer.dispatched, dispatch, results)
    return results


def _value_read(array: jax.Array) -> None:
    if tracer := _tracer():
        tracer.value_read(array)


def _tracing_failed(error: Exception) -> None:
    if tracer := _tracer():
        tracer.tracing_failed(error)


def _differentiated(call: Differentiation) -> None:
    if tracer := _tracer():
        tracer.differentiated(call)


_HOOKS = Hooks(_dispatch, _value_read, _tracing_failed, _differentiated)
_patches = SharedPatches(functools.partial(internals.apply_hooks, _HOOKS))


class WatchedFunction(FunctionWrapper):
    """Makes each call a run, unless it is inside another watched call or JAX is tracing it."""

    def __init__(self, target: Function, attachment: Attachment) -> None:
        super().__init__(target, attachment)
        self._tracers = _Tracers(attachment)
        self._is_jitted = hasattr(target, "lower") and hasattr(target, "trace")

    def __call__(self, *args: object, **kwargs: object) -> object:
        if _wrapped.tracer or not internals.is_top_level():
            return self._target(*args, **kwargs)
        # Sharing the program's tracer lets `why` follow a value from the code around this call.
        shared = [tracers for tracers in _installed if tracers.attachment.observer is self._attachment.observer]
        tracer = (shared[-1] if shared else self._tracers).current()
        if tracer.in_call:
            return self._target(*args, **kwargs)
        _wrapped.tracer = tracer
        try:
            with _patches.applied(), intercepting(True):
                if self._is_jitted:
                    return self._call_jitted(tracer, args, kwargs)
                return tracer.call(self._target, args, kwargs, _name_of(self._target), is_wrapped=True)
        finally:
            _wrapped.tracer = None

    def _call_jitted(self, tracer: ThreadTracer, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if internals.is_jit_disabled():
            return tracer.call(self._target, args, kwargs, _name_of(self._target), is_wrapped=True)
        _wrapped.function = getattr(self._target, "__wrapped__", None)
        try:
            return self._target(*args, **kwargs)
        except Exception as error:
            with intercepting(False):
                tracer.close(error)
            raise
        finally:
            _wrapped.function = None


class JaxAdapter(RuntimeAdapter):
    runtime = RUNTIME

    def decorate(self, target: object, attachment: Attachment) -> WatchedFunction:
        if isinstance(target, jax.stages.Compiled):
            raise Unsupported("A function compiled ahead of time cannot be watched: wrap the jitted function.")
        if not callable(target):
            raise Unsupported(f"tfdbg wraps a JAX function, jitted or not, and this is a {type(target).__name__}.")
        return WatchedFunction(target, attachment)

    @contextmanager
    def install(self, attachment: Attachment) -> Iterator[None]:
        tracers = _Tracers(attachment)
        failure: BaseException | None = None
        try:
            with ExitStack() as undo:
                undo.enter_context(_patches.applied())
                for name in _TRANSFORMATIONS:
                    patch_function(undo, jax, name, functools.partial(_watching, name))
                patch_function(undo, jax.stages.Compiled, "__call__", _noticing_compiled_calls)
                undo.callback(internals.intercept_all_threads, bool(_installed))
                internals.intercept_all_threads(True)
                if attachment.light:
                    FastPath(functools.partial(_follower, tracers, threading.get_ident())).install(undo)
                if attachment.facts:
                    tracers.gatherer = Gatherer(attachment.facts, undo, lambda array: tracers.current().name_of(array))
                _installed.append(tracers)
                undo.callback(_installed.remove, tracers)
                yield
        except Exception as error:
            failure = error
            tracers.current()  # the op that raised may have been the thread's first
            raise
        finally:
            with intercepting(False):
                for thread, tracer in list(tracers.by_thread.items()):
                    tracer.close(failure if thread == threading.get_ident() else None)


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _watching(name: str, transformation: Function) -> Function:
    """Wraps a transformation such as `grad`, so that each outermost call of a function that it makes is a run."""

    def transform(*options: object, **named: object) -> object:
        transformed = transformation(*options, **named)

        @functools.wraps(transformed)
        def call(*args: object, **kwargs: object) -> object:
            tracer = _tracer() if internals.is_intercepting() else None
            if tracer is None or tracer.in_call:
                return transformed(*args, **kwargs)
            label = f"{name}({_name_of(transformed)})"
            return tracer.call(transformed, args, kwargs, label, differentiates=name in _GRADIENTS)

        return call

    return transform


def _noticing_compiled_calls(original: Function) -> Function:
    def call(self: jax.stages.Compiled, *args: object, **kwargs: object) -> object:
        tracer = _tracer() if internals.is_intercepting() else None
        if tracer is None:
            return original(self, *args, **kwargs)
        return tracer.call_unseen(functools.partial(original, self), args, kwargs)

    return call
