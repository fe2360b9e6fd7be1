"""Drives the op-by-op tracer for a light job: in its set-up, in a replay, and in a step that is watched in full."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.segmenter import Segmenter
from tfdbg_cli.runtimes.torch.capture.names import NamedNatives, is_readable
from tfdbg_cli.runtimes.torch.hooks import patches
from tfdbg_cli.runtimes.torch.hooks.mode import TracingMode
from tfdbg_cli.runtimes.torch.light.checks.step import Step
from tfdbg_cli.runtimes.torch.light.tape.calls import CallKind
from tfdbg_cli.runtimes.torch.light.tape.tape import Entry, tensors_within
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace.control import Observer, Plan
from tfdbg_cli.trace.edits import set_value
from tfdbg_cli.trace.model import Execution, Mark, Tensor
from tfdbg_cli.trace.raw_stack import RawStack, call_from
from tfdbg_cli.trace.run import Graph, Run, RunKind, Runtime


class _Follower(Segmenter):
    """The tracer's segmenter. The watcher's own decides where runs end, and what their numbers are."""

    def __init__(self, leader: Segmenter) -> None:
        super().__init__()
        self._leader = leader

    @property
    def position(self) -> tuple[RunKind, int | None]:
        return self._leader.position

    def ends_run(self, event: events.Opening) -> bool:
        return False

    def report(self, event: events.Event) -> None:
        # The tracer ends a run by itself when a call without gradients returns a NaN.
        super().report(events.ModuleReturn(True) if isinstance(event, events.ModuleReturn) else event)


class FullCapture:
    """It is the tracer's observer, and passes on what the real one has not heard yet.

    The dispatch mode is on only during `call`, so the watcher's own ops are never traced.
    """

    def __init__(self, runtime: Runtime, observer: Observer, leader: Segmenter, in_script: bool) -> None:
        self.tracer = ThreadTracer(runtime, self, in_script, segmenter=_Follower(leader))
        self.mode = TracingMode(self.tracer)
        self.is_on = False
        self._observer = observer
        self._hooks = ExitStack()
        self._step = Step()
        self._plan: Plan | None = None  # in place of the step's own
        self._before_report: Callable[[Run], None] | None = None
        self._is_silent = False

    def turn_on(self, step: Step, plan: Plan | None = None) -> None:
        """Trace into the step's run, from the next `call` on. `plan` replaces the step's own, but for its budget."""
        if plan and step.plan.budget is not None:
            plan = replace(plan, budget=step.plan.budget)
        self._step, self._plan = step, plan
        if not self.is_on:
            self._hooks.enter_context(patches.hooked(self.mode))
            self.is_on = True
            self.tracer.backward.skip()
        builder = self.tracer.builder
        run = step.run
        if run is not None and not (builder.run is run and builder.started):  # it may be open since the set-up
            builder.run = run
            _forget_stored(run)
            self.tracer.start(run.label or "top-level code")

    def turn_off(self) -> None:
        self.is_on = False
        self.tracer.optimizer_step.end()
        self._hooks.close()

    def call(self, stack: RawStack, function: Function, args: Any, kwargs: Any) -> Any:
        with self.mode:
            return call_from(stack, function, args, kwargs)

    def replay(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a taped call under the tracer."""
        tracer, kind = self.tracer, entry.callee.kind
        if kind is CallKind.READS_OUT:
            return tracer.safely(tracer.read_out, args[0])
        if kind is CallKind.RESULT:
            return tracer.safely(tracer.results.use_all, filter(is_readable, tensors_within(args)))
        if entry.model and tracer.builder.run.edits and tracer.in_script:
            feeds = entry.named_arguments(args, kwargs)
            self.declare(feeds, ())
        return self.call_now(entry.stack, entry.function, args, kwargs)

    def call_now(self, stack: RawStack, function: Function, args: Any, kwargs: Any) -> Any:
        """Like `call`, in the middle of our own work, which the tracer otherwise ignores."""
        tracer, was_busy = self.tracer, self.tracer.busy
        tracer.set_busy(False)
        try:
            return self.call(stack, function, args, kwargs)
        finally:
            tracer.set_busy(was_busy)

    def declare(self, feeds: NamedNatives, weights: NamedNatives) -> None:
        """Start the run if need be, with these feeds and weights, and give them what the user has injected."""
        run = self.tracer.builder.run
        self.tracer.start(run.label or "top-level code", feeds, weights)
        _inject_again(run, list(run.stored()))

    def adopt(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], only_nonfinite: bool) -> None:
        """Let the program's own tensors stand for the replay's, so that later ops and runs can be traced back."""
        storages = self.tracer.operands.storages
        for real, again in pairs:
            tensor = storages.known(again) if is_readable(real) and is_readable(again) else None
            if tensor is None or (only_nonfinite and (tensor.finite or self.tracer.builder.reader.finite(real))):
                continue
            tensor.storage, tensor.layout = storages.locate(real)
            tensor.storage.current[tensor.layout] = tensor

    def finish(self, last: bool, error: BaseException | None, before_report: Callable[[Run], None] | None) -> None:
        """End the run, and tell the observer, which may pause the program."""
        self._before_report = before_report
        try:
            self.tracer.safely(self.tracer.finish, last, error)
        finally:
            self._before_report = None

    def discard(self) -> None:
        """End the tracer's run without a word to the observer, and empty it."""
        run, self._is_silent = self.tracer.builder.run, True
        try:
            self.finish(False, None, None)
        finally:
            self._is_silent = False
        run.truncate(0)
        run.watched, run.fetches = False, None
        _forget_stored(run)

    def forget_unconsumed(self) -> None:
        """Ops that ran natively may have consumed a NaN that the tracer last saw unused."""
        self.tracer.results.end_run(count_unconsumed=False, last=True, raised=False)

    def run_starting(self, run: Run) -> Plan:
        step = self._step
        if step.run is None and not self._is_silent:
            step.run = run
            step.plan = self._observer.run_starting(run)
        return self._plan or step.plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        if run.edits:
            _inject_again(run, execution.outputs)
        self._observer.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        if not self._is_silent:
            self._step.is_reported = True
            if self._before_report:
                self._before_report(run)
            self._observer.run_finished(run)


def _forget_stored(run: Run) -> None:
    run.feeds, run.graph = {}, Graph()


def _inject_again(run: Run, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        value = run.edits.get(tensor.key)
        if value is not None and tensor.write and Mark.INJECTED not in tensor.marks:
            tensor.write(value)
            set_value(tensor, value)
            tensor.marks = Mark.INJECTED
            tensor.is_nonfinite()  # which finds out, for the ops that read it
