"""Debugs a module, a function or a whole script."""

import copyreg
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, DebuggerMethods, FunctionWrapper, RuntimeAdapter
from tfdbg_cli.runtimes.torch.capture.names import is_tracing, named_arguments, named_tensors
from tfdbg_cli.runtimes.torch.capture.values import unobserved
from tfdbg_cli.runtimes.torch.hooks import patches
from tfdbg_cli.runtimes.torch.hooks.later import BackwardHook
from tfdbg_cli.runtimes.torch.hooks.mode import Mode
from tfdbg_cli.runtimes.torch.repro import export
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.run import Capability, Runtime

RUNTIME = Runtime(
    "pytorch",
    Capability.VALUES
    | Capability.SOURCE
    | Capability.LIVE
    | Capability.STEP
    | Capability.INJECT
    | Capability.PROFILE
    | Capability.EXPORT,
    export,
)
_BETWEEN_CALLS_NOTICE = (
    "A weight has gone bad since the last call started. To watch the update too, "
    "wrap the training step, or run the script under tfdbg."
)
_THREAD_NOTICE = "This is not the thread that tfdbg started on, so only its module calls are watched."


def create_decorator(options: object) -> RuntimeAdapter:
    return TorchAdapter()


class TorchAdapter(RuntimeAdapter):
    runtime = RUNTIME

    def decorate(self, target: Any, attachment: Attachment) -> Any:
        if isinstance(target, torch.nn.Module):
            return _wrap_module(target, attachment)
        if callable(target):
            return _Function(target, attachment)
        raise Unsupported(f"A {type(target).__name__} cannot be run. Wrap a torch.nn.Module or a function.")

    @contextmanager
    def install(self, attachment: Attachment) -> Iterator[None]:
        if patches.thread.tracer or patches.is_forked():
            yield
            return
        tracer = ThreadTracer(RUNTIME, attachment.observer, in_script=True)
        # A debug() block may come after the model and its optimizer were made.
        kinds = {type(each) for variables in user_variables() for each in variables.values()}
        tracer.has_models = any(issubclass(kind, torch.nn.Module) for kind in kinds)
        tracer.steps.trains = any(issubclass(kind, torch.optim.Optimizer) for kind in kinds)
        others = _Calls(attachment, [_THREAD_NOTICE], follows=False)
        with patches.hooked(tracer, lambda module, args, kwargs: others.run(module, module._call_impl, args, kwargs)):
            try:
                with Mode(tracer):
                    yield
            finally:
                if not patches.is_forked():
                    tracer.safely(tracer.finish, True, sys.exception())


_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # new in 2.7


class _Calls(threading.local):
    """Makes each call a run. Every thread has its own Watch, which carries a NaN's history from call to call."""

    def __init__(self, attachment: Attachment, notices: Sequence[str] = (), follows: bool = True) -> None:
        self._follows = follows  # whether to watch the backward pass of a call's outputs
        self._tracer = ThreadTracer(RUNTIME, attachment.observer, in_script=False)
        self._tracer.notices += notices
        self._mode = Mode(self._tracer)
        self._spoiled: set[str] | None = None  # the non-finite weights at the last call

    def run(self, target: Any, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._watched(lambda: self._start(target, args, kwargs), functools.partial(call, *args, **kwargs))

    def _watched(self, start: Callable[[], None], call: Callable[[], Any]) -> Any:
        if patches.thread.tracer or patches.is_forked():  # part of a run that is watched already, or of none
            return call()
        tracer, error = self._tracer, None
        with patches.hooked(tracer):
            try:
                tracer.backward.skip()
                tracer.safely(start)
                with self._mode if tracer.builder.watching else nullcontext():
                    result = call()
                tracer.safely(self._returned, result)
                return result
            except BaseException as raised:
                error = raised
                raise
            finally:
                if not patches.is_forked():
                    tracer.safely(tracer.finish, True, error)
                del error

    def _returned(self, result: object) -> None:
        tracer, outputs = self._tracer, [native for _, native in named_tensors("output", result)]
        tracer.use(outputs)
        awaits_backward = any(output.grad_fn for output in outputs) and not tracer.backward.leaves
        if not (awaits_backward and self._follows and tracer.builder.watching):
            return
        # The loss of a NaN would be blamed for it a second time.
        with unobserved():
            if tracer.results.any_bad() and any(output.isnan().any() for output in outputs):
                return
        tracer.operands.name_survivors()
        label = f"backward pass of run #{tracer.builder.run.number}"
        start = functools.partial(tracer.follow, label, tracer.builder.plan.stepping)
        BackwardHook(functools.partial(self._watched, start), outputs)

    def _start(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        tracer = self._tracer
        if hasattr(target, "_torchdynamo_orig_callable") or getattr(target, "_compiled_call_impl", None):
            tracer.builder.run.notice(patches.COMPILE_NOTICE)
        if isinstance(target, torch.nn.Module):
            weights = tracer.names.survey(tracer.names.root(target, ""))
            tracer.start(f"{type(target).__name__}()", named_arguments(target.forward, args, kwargs), weights)
            spoiled = {name for name, weight in tracer.builder.run.graph.weights.items() if weight.finite is False}
            if self._spoiled is not None and spoiled - self._spoiled:
                tracer.builder.run.notice(_BETWEEN_CALLS_NOTICE)
            self._spoiled = spoiled
        else:
            name = getattr(target, "__name__", type(target).__name__)
            tracer.start(f"{name}()", named_arguments(target, args, kwargs))


class _Function(FunctionWrapper):
    def __init__(self, function: Callable[..., Any], attachment: Attachment) -> None:
        super().__init__(function, attachment)
        self._calls = _Calls(attachment)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_being_exported():
            return self._target(*args, **kwargs)
        return self._calls.run(self._target, self._target, args, kwargs)


def _is_being_exported() -> bool:
    """Such a call is no run, and the graph that it gives must hold nothing of ours."""
    return _is_exporting() if torch.compiler.is_dynamo_compiling() else is_tracing()


def _wrap_module(target: torch.nn.Module, attachment: Attachment) -> Any:
    """An instance of a subclass that shares the target's attributes, so that the two never differ."""
    kind, calls = type(target), _Calls(attachment)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_being_exported():
            return kind.__call__(self, *args, **kwargs)
        return calls.run(target, target, args, kwargs)

    @functools.wraps(getattr(target.forward, "__func__", torch.nn.Module.forward), updated=())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_being_exported():
            return kind.forward(self, *args, **kwargs)
        return calls.run(target, target.forward, args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        """A copy, or a saved model, is the plain module."""
        return copyreg._reconstructor, (kind, object, None), target.__getstate__()  # type: ignore[attr-defined]

    members = {
        "__call__": call,
        "forward": forward,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": lambda self: target,
        "__module__": kind.__module__,
        "_attachment": attachment,
    }
    subclass = types.new_class(kind.__name__, (kind, DebuggerMethods), exec_body=lambda body: body.update(members))
    wrapper: Any = object.__new__(subclass)
    object.__setattr__(wrapper, "__dict__", vars(target))
    return wrapper
