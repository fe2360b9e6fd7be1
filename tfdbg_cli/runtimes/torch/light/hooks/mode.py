"""The function mode, which shows the watcher each call of torch that is made outside any module."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.torch.light.internals import (
    OVERRIDE_DISPATCHER,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
)
from tfdbg_cli.runtimes.torch.light.tape.calls import KNOWN, Callee, CallKind, classify
from tfdbg_cli.runtimes.torch.light.watcher import Watcher
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack

_NO_KEYWORDS: dict[str, Any] = {}
_IGNORED = CallKind.IGNORED
ABSENT = -1


class TapingMode(TorchFunctionMode):
    """It is lifted during a module's call, a backward pass or an update, so those run as they would alone."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher, self._tracer = watcher, watcher.tracer
        self.update: OptimizerCall | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():  # a function that was compiled before we came is traced through this one
            return func(*args, **(kwargs or {}))
        callee, kwargs = KNOWN.get(func) or classify(func), kwargs or _NO_KEYWORDS
        if callee.kind is _IGNORED or self.watcher.inside or self._tracer.busy:
            return func(*args, **kwargs)
        caller = sys._getframe().f_back
        if caller and caller.f_code is OVERRIDE_DISPATCHER:  # its caller is `func` itself, which is called again
            caller = caller.f_back and caller.f_back.f_back
        return self.watcher.call(callee, func, args, kwargs, caller)

    def lift(self) -> int:
        """Take the mode off its stack. Returns how many of the program's modes were above it, for `lower`."""
        if not function_mode_count():
            return ABSENT
        if (top := pop_function_mode()) is self:
            return 0
        above, place = [top], ABSENT
        while function_mode_count():
            if (top := pop_function_mode()) is self:
                place = len(above)
                break
            above.append(top)
        while above:
            push_function_mode(above.pop())
        return place

    def lower(self, place: int) -> None:
        if not place:
            push_function_mode(self)
        elif place != ABSENT:
            above = [pop_function_mode() for _ in range(min(place, function_mode_count()))]
            for mode in (self, *reversed(above)):
                push_function_mode(mode)

    def is_listening(self) -> bool:
        """Whether the program is outside any call that is taped whole, and outside any optimizer."""
        if self.watcher.inside or self._tracer.busy:
            return False
        if self.update and not self.watcher.in_closure:
            if self.update.is_running():
                return False
            self.update.abandon()
            self.hidden(self.watcher.break_routine)
        return True

    def tape(self, callee: Callee, function: Function, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        """Make a call as one entry of the tape."""
        place = self.lift()
        try:
            return self.watcher.call(callee, function, args, kwargs, caller)
        finally:
            self.lower(place)

    def if_listening(self, action: Callable[[], None]) -> None:
        if self.is_listening():
            self.safely(action)

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some of our own work, hidden from every hook, with the open step's tape up to date."""
        self.hidden(self.watcher.break_routine)
        return self.hidden(action, *args)

    def hidden(self, action: Callable[..., Any], *args: Any) -> Any:
        watcher, place = self.watcher, self.lift()
        was_inside, watcher.inside = watcher.inside, True
        try:
            return watcher.runs.safely(action, *args)
        finally:
            watcher.inside = was_inside
            self.lower(place)


class OptimizerCall:
    """One call of an optimizer's `step`, from its first hook to its last. The mode is lifted, except in its closure."""

    def __init__(self, mode: TapingMode, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self.frame = frame  # of the function that calls the hooks and `step`
        self._mode, self._optimizer = mode, optimizer
        self._stack: RawStack = capture_stack(frame.f_back)
        self._evaluations = 0
        self._place = ABSENT
        self._is_traced = False

    def begin(self, has_closure: bool) -> None:
        mode = self._mode
        mode.hidden(mode.watcher.before_update, self._optimizer, self._stack, has_closure)
        mode.update = self
        self._enter()

    def as_closure(self, closure: Function) -> Function:
        mode, watcher = self._mode, self._mode.watcher

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            if mode.update is not self or watcher.in_closure:
                return closure(*args, **kwargs)
            self._leave()
            watcher.in_closure = True
            try:
                mode.safely(watcher.updates.before_closure, self._evaluations)
                self._evaluations += 1
                loss = closure(*args, **kwargs)
                mode.safely(watcher.updates.before_optimizer, self._optimizer, self._stack, self._evaluations)
                return loss
            finally:
                watcher.in_closure = False
                self._enter()

        return evaluate

    def end(self) -> None:
        self.abandon()
        self._mode.hidden(self._mode.watcher.after_update, self._optimizer, self._stack)

    def is_running(self) -> bool:
        """False if `step` has raised, which no hook reports."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None

    def abandon(self) -> None:
        self._leave()
        self._mode.update = None

    def _enter(self) -> None:
        full = self._mode.watcher.runs.full
        self._place, self._is_traced = self._mode.lift(), full.is_on
        if self._is_traced:
            full.mode.__enter__()  # type: ignore[no-untyped-call]

    def _leave(self) -> None:
        if self._is_traced:
            self._mode.watcher.runs.full.mode.__exit__(None, None, None)
        self._mode.lower(self._place)


class _Thread(threading.local):
    mode: TapingMode | None = None


thread = _Thread()


def listening_mode() -> TapingMode | None:
    mode = thread.mode
    return mode if mode is not None and mode.is_listening() else None


def _in_child() -> None:
    """A forked process, such as a DataLoader's worker, runs unwatched."""
    if mode := thread.mode:
        mode.lift()
        mode.watcher.inside = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
