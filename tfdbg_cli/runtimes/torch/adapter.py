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
from tfdbg_cli.runtimes.steps.manual import count_steps_in, on_step
from tfdbg_cli.runtimes.torch import internals
from tfdbg_cli.runtimes.torch.capture.names import named_arguments, named_tensors
from tfdbg_cli.runtimes.torch.facts.gatherer import gathering
from tfdbg_cli.runtimes.torch.hooks import patches
from tfdbg_cli.runtimes.torch.hooks.later_backward import BackwardHook
from tfdbg_cli.runtimes.torch.hooks.mode import TracingMode
from tfdbg_cli.runtimes.torch.light.entry_points import LightCalls, is_watching, watching_script
from tfdbg_cli.runtimes.torch.repro import export
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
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
    """Under `decorate` each call is a run. Under `install` the segmenter divides the script into runs."""

    runtime = RUNTIME

    def decorate(self, target: Any, attachment: Attachment) -> Any:
        if isinstance(target, torch.nn.Module):
            return _wrap_module(target, attachment)
        if callable(target):
            return _Function(target, attachment)
        raise Unsupported(f"A {type(target).__name__} cannot be run. Wrap a torch.nn.Module or a function.")

    @contextmanager
    def install(self, attachment: Attachment) -> Iterator[None]:
        if is_watching():
            yield
            return
        if attachment.light:
            with watching_script(RUNTIME, attachment):
                yield
            return
        tracer = ThreadTracer(RUNTIME, attachment.observer, in_script=True, may_defer=not attachment.facts)
        tracer.safely(tracer.find_models_and_optimizers)
        others = _Calls(attachment, [_THREAD_NOTICE], follows=False)

        def run_on_other_thread(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            return others.run(module, internals.module_call(module), args, kwargs)

        def end_step() -> None:
            if not tracer.busy:
                tracer.safely(tracer.builder.end_step, tracer.finish)

        facts = gathering(tracer, attachment.facts) if attachment.facts else nullcontext()
        with patches.hooked(mode := TracingMode(tracer), run_on_other_thread), facts:
            try:
                with mode, on_step(end_step):
                    yield
            finally:
                if not patches.is_forked():
                    tracer.safely(tracer.finish, True, sys.exception())


_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # new in 2.7


class _Calls(threading.local):
    """Makes each call a run. Every thread has its own tracer, which follows a NaN from one call to the next."""

    def __init__(self, attachment: Attachment, notices: Sequence[str] = (), follows: bool = True) -> None:
        self._follows = follows  # whether to watch the backward pass of a call's outputs
        self._tracer = ThreadTracer(RUNTIME, attachment.observer, in_script=False, notices=notices)
        count_steps_in(self._tracer.segmenter)
        self._mode = TracingMode(self._tracer)
        self._nonfinite_weights: set[str] | None = None  # at the last call

    def run(self, target: Any, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._watched(lambda: self._start(target, args, kwargs), functools.partial(call, *args, **kwargs))

    def _watched(self, start: Callable[[], None], call: Callable[[], Any]) -> Any:
        if is_watching():  # an outer run covers the call, or this is a worker
            return call()
        tracer, error = self._tracer, None
        with patches.hooked(self._mode), on_step(self._end_run_by_hand):
            try:
                tracer.backward.skip()
                tracer.safely(start)
                with self._mode if tracer.builder.watching else nullcontext():
                    result = call()
                if not tracer.busy:
                    tracer.safely(self._returned, result)
                return result
            except BaseException as raised:
                error = raised
                raise
            finally:
                if not patches.is_forked():
                    tracer.set_busy(False)
                    tracer.safely(tracer.finish, True, error)
                del error

    def _end_run_by_hand(self) -> None:
        """The program has called `step()` inside the wrapped call."""
        tracer = self._tracer
        if not tracer.busy:
            was_watched = tracer.builder.watching
            tracer.safely(tracer.finish)
            tracer.set_busy(not was_watched)  # the call began without the mode, so the rest of it cannot be traced

    def _returned(self, result: object) -> None:
        tracer, outputs = self._tracer, [native for _, native in named_tensors("output", result)]
        tracer.results.use_all(outputs)
        awaits_backward = any(output.grad_fn for output in outputs) and not tracer.backward.leaves
        if not (awaits_backward and self._follows and tracer.builder.watching):
            return
        # If an output holds a NaN, this run reports it. Watching its backward pass would report the same NaN again.
        with internals.unobserved():
            if tracer.results.any_nonfinite() and any(output.isnan().any() for output in outputs):
                return
        tracer.operands.name_saved_tensors()
        label = f"backward pass of run #{tracer.builder.run.number}"
        start = functools.partial(tracer.begin_later_backward, label, tracer.builder.plan.stepping)
        BackwardHook(functools.partial(self._watched, start), outputs)

    def _start(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        tracer = self._tracer
        tracer.reporter.catch_up()
        if isinstance(target, torch.nn.Module):
            tracer.reporter.module_called_in_wrapper(target)
            weights = tracer.names.scan_weights(tracer.names.root(target, ""))
            tracer.start(f"{type(target).__name__}()", named_arguments(target.forward, args, kwargs), weights)
            nonfinite_weights = {
                name for name, weight in tracer.builder.run.graph.weights.items() if weight.finite is False
            }
            if self._nonfinite_weights is not None and nonfinite_weights - self._nonfinite_weights:
                tracer.builder.run.notice(_BETWEEN_CALLS_NOTICE)
            self._nonfinite_weights = nonfinite_weights
        else:
            name = getattr(target, "__name__", type(target).__name__)
            tracer.start(f"{name}()", named_arguments(target, args, kwargs))


def _calls_for(attachment: Attachment) -> _Calls | LightCalls:
    return LightCalls(RUNTIME, attachment) if attachment.light else _Calls(attachment)


class _Function(FunctionWrapper):
    def __init__(self, function: Callable[..., Any], attachment: Attachment) -> None:
        super().__init__(function, attachment)
        self._calls = _calls_for(attachment)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_being_exported():
            return self._target(*args, **kwargs)
        return self._calls.run(self._target, self._target, args, kwargs)


def _is_being_exported() -> bool:
    """A call that is being exported is not a run, and the exported graph must hold nothing of ours."""
    return _is_exporting() if torch.compiler.is_dynamo_compiling() else internals.is_tracing()


def _wrap_module(target: torch.nn.Module, attachment: Attachment) -> Any:
    """An instance of a subclass that shares the target's attributes, so that the two never differ."""
    kind, calls = type(target), _calls_for(attachment)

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
