"""Only counts a healthy run that computes no gradients, and begins and goes on as the two runs before it did.

Such a run's module calls and ops are logged, and the tracer hears of none. The log is dropped when the next run begins.
At the first thing that differs, or is not finite, the tracer goes through the log and takes over.
"""

import sys
from collections.abc import Callable, Sequence
from time import monotonic
from types import FrameType
from typing import Any

import torch

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.backoff import Backoff
from tfdbg_cli.runtimes.steps.segmenter import Stage
from tfdbg_cli.runtimes.torch.capture.names import is_readable, named_tensors
from tfdbg_cli.runtimes.torch.deferral.backlog import Maker
from tfdbg_cli.runtimes.torch.deferral.op_log import LoggedOp, Outputs
from tfdbg_cli.runtimes.torch.deferral.pattern import READ_OUT, RunPattern
from tfdbg_cli.runtimes.torch.hooks.modules import ModuleCalls
from tfdbg_cli.runtimes.torch.internals import MODULE_CALL_CODE
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace.control import LONGEST_SILENCE
from tfdbg_cli.trace.raw_stack import RawStack, call_from, capture_stack
from tfdbg_cli.trace.run import Run

OP, _MODULE_CALL, _MODULE_RETURN, _READING = range(4)

# One of those four, its frames, and then: an op's Op, arguments, result and grad mode; a module and its arguments; a
# module's result; or the tensor that was read out.
Entry = tuple[Any, ...]


class RepeatedRuns:
    """Wraps a ModuleCalls, and has the same `enter` and `leave`. The mode logs the ops itself."""

    def __init__(self, tracer: ThreadTracer, modules: ModuleCalls, pattern: RunPattern) -> None:
        self.is_on = False
        self.depth = 0  # of the logged calls of models, and of the modules inside them
        self.log: list[Entry] = []
        self.outputs = Outputs()
        self._tracer, self._modules, self._pattern = tracer, modules, pattern
        self._position = 0  # among the pattern's events
        self._count = 0
        self._silent_until = 0.0
        self._backoff = Backoff()

    @property
    def may_begin(self) -> bool:
        is_between_calls = not self._modules.open and self._tracer.segmenter.stage is Stage.INFERRED
        return is_between_calls and self._pattern.is_repeated

    def expects(self, subject: int, stack: list[Any] | None) -> bool:
        """Whether this event comes next. If so it must be logged, or else the tracer must `stop_repeating`."""
        events = self._pattern.events
        if self._position == len(events) or not self.is_on:
            return events[0][:3] == (subject, stack, torch.is_grad_enabled()) and self._begin_run()
        expected = events[self._position]
        self._position += 1
        return expected[0] == subject and expected[1] == stack and expected[2] is torch.is_grad_enabled()

    def _begin_run(self) -> bool:
        tracer, self._position = self._tracer, 1
        if self.is_on:
            self._count += 1
            self.log.clear()
            self.outputs.clear()
            return monotonic() < self._silent_until
        if thread_scopes.entries or not self._backoff.allows_try():
            return False
        tracer.safely(tracer.finish)
        if self._pattern.events:
            self.is_on, tracer.catch_up, self._silent_until = True, self._stop, monotonic() + LONGEST_SILENCE
        return self.is_on

    def enter(self, module: torch.nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None:
        frames, is_model = inner_frames(caller) if self.depth else None, True
        may_repeat = not self.depth and (self.is_on or self.may_begin)
        if may_repeat and self.expects(id(module), stack := capture_stack(caller)):
            frames, is_model = stack, self._pattern.events[self._position - 1].is_model
        if frames is None or thread_scopes.entries or torch.is_grad_enabled():
            self._tracer.stop_repeating()
            self._modules.enter(module, args, kwargs, caller)
        else:
            self.log.append((_MODULE_CALL, frames, module, args, kwargs))
            self.depth += is_model

    def leave(self, results: Sequence[object]) -> None:
        if self.is_on and results and not thread_scopes.entries and (self.depth > 1 or self._uses(results[0])):
            self.log.append((_MODULE_RETURN, (), *results))
            self.depth -= self.depth > 0
        else:
            self._tracer.stop_repeating()
            self._modules.leave(results)

    def read_out(self, native: torch.Tensor) -> bool:
        """Returns whether it was logged."""
        is_logged = self.is_on and bool(self.depth or self.expects(READ_OUT, None)) and self._uses(native)
        if is_logged:
            self.log.append((_READING, (), native))
        return is_logged

    def _uses(self, result: object) -> bool:
        """Whether a result is finite. It is checked again now, since a write that no op shows may have spoiled it."""
        tracer = self._tracer
        self.outputs.seal()  # the tracer would judge it by what it holds when it catches up
        was_busy, tracer.busy = tracer.busy, True
        try:
            natives = [result] if type(result) is torch.Tensor else [native for _, native in named_tensors("", result)]
            for native in natives:
                if not is_readable(native) or native.requires_grad or not tracer.builder.reader.finite(native):
                    return False
            return True
        except Exception:  # the tracer will meet it too, and report it
            return False
        finally:
            tracer.busy = was_busy

    def _stop(self) -> None:
        """Report the counted runs, and bring the tracer to where it would be if it had followed the open one."""
        builder, log, count, makers = self._tracer.builder, self.log, self._count, self.outputs.makers
        self.is_on, self.depth, self.log, self._count, self._tracer.catch_up = False, 0, [], 0, None
        self.outputs.clear()
        self._backoff.tried(paid_off=count > 0)
        try:
            if count:
                run = Run(builder.runtime, repeats=count, watched=True)
                run.label, run.kind, run.step = self._pattern.title
                builder.observer.run_starting(run)
                run.finished = True
                builder.observer.run_finished(run)
        finally:
            if any(entry[0] == _MODULE_CALL for entry in log):
                builder.run.repeats = 1  # it is too late to pause it, or to plan it otherwise
            with thread_scopes.set_aside():
                self._go_through(log, makers)

    def _go_through(self, log: list[Entry], makers: dict[int, Maker]) -> None:
        tracer, module_stacks = self._tracer, list[RawStack]()
        for kind, frames, *rest in log:
            stack = RawStack([*frames, *(module_stacks[-1] if tracer.module_depth else ())])
            if kind == OP:
                op, args, returned, records_graph = rest
                logged = LoggedOp(op, args, returned, stack, None, range(0))
                with torch.set_grad_enabled(records_graph):
                    tracer.safely(tracer.op_log.add_to_trace, logged, makers)
            elif kind == _MODULE_CALL:
                module_stacks.append(stack)
                with torch.no_grad():
                    call_from(stack, _enter_module, [self._modules.enter, *rest], {})
            elif kind == _MODULE_RETURN:
                module_stacks.pop()
                self._modules.leave(rest)
            else:
                tracer.safely(tracer.read_out, *rest)


def inner_frames(frame: FrameType | None) -> list[Any]:
    """The part of a RawStack that is inside the innermost module's call. That call's own entry has the rest."""
    frames: list[Any] = []
    while frame is not None and (code := frame.f_code) is not MODULE_CALL_CODE:
        frames += code, frame.f_lasti
        frame = frame.f_back
    return frames


def _enter_module(enter: Callable[..., None], *call: Any) -> None:
    enter(*call, sys._getframe(1))
