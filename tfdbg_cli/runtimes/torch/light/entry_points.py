"""Watches a whole script lightly, or the calls of a wrapped module or function."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.manual import count_steps_in, on_step
from tfdbg_cli.runtimes.torch.capture.names import NamedNatives, named_arguments, named_tensors
from tfdbg_cli.runtimes.torch.hooks import patches
from tfdbg_cli.runtimes.torch.internals import is_compiled
from tfdbg_cli.runtimes.torch.light.checks.step import Step
from tfdbg_cli.runtimes.torch.light.hooks.mode import TapingMode, thread
from tfdbg_cli.runtimes.torch.light.hooks.patches import hooked
from tfdbg_cli.runtimes.torch.light.internals import after_backward
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.tape.tape import Made
from tfdbg_cli.runtimes.torch.light.watcher import MODULE, Watcher
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.raw_stack import capture_stack
from tfdbg_cli.trace.run import RunKind, Runtime

_BACKWARD = Callee("backward", CallKind.BACKWARD)


def is_watching() -> bool:
    """Whether this thread is being watched already, or belongs to a worker that a watched process has forked."""
    return bool(thread.mode or patches.thread.tracer or patches.is_forked())


@contextmanager
def watching_script(runtime: Runtime, attachment: Attachment) -> Iterator[None]:
    watcher = Watcher(runtime, attachment, in_script=True)
    mode, runs = TapingMode(watcher), watcher.runs
    others = LightCalls(runtime, attachment, follows_backward=False)

    def run_on_other_thread(module: torch.nn.Module, call: Function, args: Any, kwargs: Any) -> Any:
        return others.run(module, partial(call, module), args, kwargs)

    def end_step() -> None:
        if runs.segmenter.position[0] is RunKind.INFERENCE:  # the program trains in some way that needs no gradients
            runs.segmenter.report(events.Update())
        watcher.finish()
        runs.segmenter.step_ended_by_hand()

    with ExitStack() as undo:
        runs.safely(watcher.tracer.find_models_and_optimizers)
        runs.safely(runs.reporter.find_optimizers)
        if attachment.controls:
            runs.loaders.install(undo)
        undo.enter_context(on_step(partial(mode.if_listening, end_step)))
        undo.enter_context(hooked(mode, run_on_other_thread))
        runs.begin_setup()
        try:
            yield
        finally:
            if mode.update:
                mode.update.abandon()
            if not watcher.inside:  # it stays true in a forked process
                mode.safely(watcher.finish, True, sys.exception())
            else:
                runs.full.turn_off()


class LightCalls(threading.local):
    """Makes each call a run. Every thread has its own watcher."""

    def __init__(self, runtime: Runtime, attachment: Attachment, follows_backward: bool = True) -> None:
        self._watcher = Watcher(runtime, attachment, in_script=False)
        self._mode = TapingMode(self._watcher)
        self._follows_backward = follows_backward
        self._awaiting: Step | None = None  # the last call's, while its backward pass may still come
        self._cotangents: list[tuple[Made, torch.Tensor]] = []
        count_steps_in(self._watcher.runs.segmenter)

    def run(self, target: Any, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_watching():  # an outer run covers the call
            return call(*args, **kwargs)
        mode, error, caller = self._mode, None, sys._getframe(1)
        is_module = isinstance(target, torch.nn.Module)
        with ExitStack() as undo:
            if is_module:  # it is taped as one call, which needs no patches
                thread.mode = mode
                undo.callback(setattr, thread, "mode", None)
            else:
                undo.enter_context(hooked(mode))
                undo.enter_context(on_step(partial(mode.if_listening, self._watcher.finish)))
            try:
                mode.safely(self._start, target, args, kwargs)
                if is_module:
                    result = mode.tape(MODULE, lambda _, /, *a, **k: call(*a, **k), (target, *args), kwargs, caller)
                elif is_compiled(target):
                    result = mode.tape(Callee(_name_of(target), CallKind.COMPILED), call, args, kwargs, caller)
                else:
                    result = call(*args, **kwargs)
                mode.safely(self._returned, result)
                return result
            except BaseException as raised:
                error = raised
                raise
            finally:
                if mode.update:
                    mode.update.abandon()
                if not self._watcher.inside:
                    mode.safely(self._finish, error)
                del error

    def _start(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        runs = self._watcher.runs
        self._awaiting = None
        runs.reporter.catch_up()
        weights: Callable[[], NamedNatives] = tuple
        if isinstance(target, torch.nn.Module):
            runs.tracer.names.root(target, "")
            runs.reporter.module_called_in_wrapper(target)
            weights = (runs.models.known.get(id(target)) or runs.models.add(target)).named_weights
        feeds = partial(named_arguments, getattr(target, "forward", target), args, kwargs)
        runs.step.name_feeds = feeds
        runs.start(f"{_name_of(target)}()", feeds, weights)
        if runs.full.is_on:
            runs.full.declare(feeds(), weights())

    def _returned(self, result: object) -> None:
        runs = self._watcher.runs
        step, outputs = runs.step, [native for _, native in named_tensors("output", result)]
        runs.use(outputs, capture_stack())
        if runs.full.is_on:
            runs.tracer.results.use_all(outputs)
        if self._follows_backward and not runs.segmenter.is_past_backward and not step.tape.lost:
            for output in outputs:
                if output.grad_fn and (made := step.tape.source_of(output)):
                    self._awaiting = step
                    output.register_hook(partial(self._gradient_arrived, id(step), made))

    def _finish(self, error: BaseException | None) -> None:
        runs = self._watcher.runs
        step, weights = runs.step, runs.weights().natives
        self._watcher.finish(True, error)
        if step.run and step.run.kind is RunKind.TRAINING:
            runs.reporter.expect_update(weights if runs.segmenter.position[1] != step.run.step else ())

    def _gradient_arrived(self, step_identity: int, output: Made, gradient: torch.Tensor | None) -> None:
        """A `backward()` outside the wrapped call has reached one of its outputs."""
        if self._awaiting and id(self._awaiting) == step_identity and gradient is not None and not is_watching():
            if not self._cotangents:
                after_backward(partial(self._backward_ended, self._awaiting, self._cotangents))
            self._cotangents.append((output, gradient))

    def _backward_ended(self, step: Step, cotangents: list[tuple[Made, torch.Tensor]]) -> None:
        self._awaiting, self._cotangents = None, []
        if step.tape.lost or torch.is_grad_enabled():  # under create_graph=True, this is a part of the forward pass
            return
        entry = step.tape.add(_BACKWARD, torch.autograd.backward, (), {}, capture_stack())
        entry.args, entry.outputs = tuple(map(list, zip(*cotangents, strict=True))), []
        thread.mode = self._mode
        try:
            self._mode.safely(self._watcher.runs.check_later_backward, step, _has_loss_scaler)
        finally:
            thread.mode = None


def _has_loss_scaler() -> bool:
    variables = (variable for scope in user_variables() for variable in list(scope.values()))
    return any(issubclass(type(found), torch.amp.GradScaler) and found.is_enabled() for found in variables)


def _name_of(target: object) -> str:
    return type(target).__name__ if isinstance(target, torch.nn.Module) else getattr(target, "__name__", "function")
