"""The bookkeeping of a runtime that calls us back op by op, and cannot run anything again.

For each op an adapter finds the Tensors of its operands (`RunBuilder.stored` for one that this run has not seen),
makes a `node` and its outputs, and calls `add`. A "native" is the framework's own tensor.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from textwrap import shorten
from typing import Any, Protocol
from weakref import finalize

from tfdbg_cli.core.errors import ValueMissing, describe_exception
from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.core.traceable import TraceableObject
from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.runtimes.eager.evidence import CAN_WRAP_ROUND, INTEGER_DTYPES, DeviceReader, Evidence
from tfdbg_cli.runtimes.links import NonfiniteLink, links_for
from tfdbg_cli.runtimes.steps.events import Update
from tfdbg_cli.runtimes.steps.segmenter import Segmenter
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.control import Level, Observer, Plan
from tfdbg_cli.trace.model import Execution, Mark, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Capability, Run, RunKind, Runtime
from tfdbg_cli.trace.source import Frame, Stack
from tfdbg_cli.trace.statistics import Statistics, measure
from tfdbg_cli.trace.values import Value, all_finite, is_inexact

VALUE_BUDGET = 1 << 30
LONGEST_IMPLICIT_RUN = 10_000  # executions
# The first run's prelude has no plan to follow. Its values are kept, since the user may ask for them at run-start.
_FIRST_PLAN = Plan(Level.VALUES, budget=64 << 20)
_SMALL_BYTES = 4096


def eager_runtime(runtime: Runtime) -> Runtime:
    """The same runtime when it runs op by op, and so can neither replay nor step backwards."""
    return replace(runtime, capabilities=runtime.capabilities & ~(Capability.REVERSE | Capability.REPLAY))


class Reader(Protocol):
    """How to look at natives, without being seen by the adapter's own callback."""

    def finite(self, native: Any) -> bool:
        """Whether every element is finite; never a guess. Called only for dtypes that can hold a NaN."""

    def measure(self, native: Any) -> Statistics: ...

    def nbytes(self, native: Any) -> int: ...

    def copy(self, native: Any) -> Value:
        """A value that nothing will write to. Immutable natives need not be copied."""


@dataclass(frozen=True)
class ViewReader:
    """The Reader of a framework whose natives numpy can see in place, and which are never written to."""

    view: Callable[[Any], Value]
    copies: bool = False

    def finite(self, native: Any) -> bool:
        return all_finite(self.view(native))

    def measure(self, native: Any) -> Statistics:
        return measure(self.view(native))

    def nbytes(self, native: Any) -> int:
        return self.view(native).nbytes

    def copy(self, native: Any) -> Value:
        return self.view(native).copy() if self.copies else self.view(native)


class RunBuilder:
    """Builds one thread's runs, one after another, and tells the observer of them. It is not thread-safe.

    `run` always exists. Ops added before `start` are its prelude: the observer hears of them just after run-start.
    A run that is finished without having been started is dropped, and the observer never hears of it.
    """

    def __init__(
        self,
        runtime: Runtime,
        observer: Observer,
        reader: Reader,
        segmenter: Segmenter | None = None,
        device_reader: DeviceReader | None = None,
    ) -> None:
        self.segmenter = segmenter or Segmenter()  # the adapter reports to it, and each run is numbered from it
        self.runtime = runtime
        self.observer = observer
        self.reader = reader
        self._device_reader = device_reader
        self.plan = _FIRST_PLAN
        self._scope_entries: tuple[object, Callable[[], list[tuple[str, Frame]]]] = None, list
        self._renew()

    def _renew(self) -> None:
        self.run = Run(self.runtime)
        self.started = self.met_nonfinite = False
        self.evidence = Evidence(self.reader.nbytes, self.reader.copy, self._device_reader)
        self.inherited: dict[Tensor, NonfiniteLink] = {}
        self.unique = UniqueNames().claim
        self._adopt(self.plan if self.plan.level else Plan(Level.CHECK))  # the next run may be watched

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        self.watching = plan.level >= Level.CHECK  # if false, add nothing, but still start and finish runs
        self.reporting = plan.level >= Level.STATISTICS  # whether the observer hears of each op
        self.run.store.budget = VALUE_BUDGET if plan.budget is None else plan.budget

    @property
    def full(self) -> bool:
        """Whether an implicit run should end here, so that a long loop does not grow without bound."""
        return len(self.run.executions) >= LONGEST_IMPLICIT_RUN

    def start(self, label: str | None = None, feeds: Mapping[Any, Any] | None = None, fetches: Any = None) -> None:
        """Announce the run. `feeds` maps tensors from `stored` to their natives; the user may edit them now."""
        run, feeds = self.run, feeds or {}
        run.label, run.fetches, self.started = label, fetches, True
        run.place_in_job(*self.segmenter.position)
        copied = [tensor for tensor in feeds if tensor.cached_value is None and tensor.load is None]
        for tensor in copied:
            tensor.cached_value = self.reader.copy(feeds[tensor])
        self._adopt(self.observer.run_starting(run))
        run.strict, run.watched = self.plan.strict, self.watching
        if self.watching:
            for tensor, native in feeds.items():
                self.look(tensor, native)
        for execution in list(run.executions):
            execution.run_number, execution.rank = run.number, run.rank
            if self.reporting:
                self.observer.node_finished(run, execution)

    def finish(self, alive: Iterable[Tensor] = ()) -> dict[Tensor, NonfiniteLink]:
        """End the run, given its tensors that the program still holds.

        Returns a link for each non-finite one, to pass to `stored` when a later run reads it. The adapter should
        keep nothing else of the run.
        """
        run, evidence = self.run, self.evidence
        try:
            run.finished = True
            run.place_in_job(*self.segmenter.end_run())
            links = links_for([tensor for tensor in alive if tensor.finite is False], self.inherited)
            evidence.restore()
            if not (self.reporting or run.error or run.strict):
                evidence.drop_all_but([*run.results, *(link.tensor for link in links.values())])
            if run.error or (self.met_nonfinite and any(tensor.finite is False for tensor in run.results)):
                evidence.fetch()
            if not (self.reporting or links or self.met_nonfinite):
                finalize(run, _break_cycles, run.executions).atexit = False
            if self.started:
                self.observer.run_finished(run)
        finally:
            self._renew()
        return links

    def end_step(self, finish_run: Callable[[], object]) -> None:
        """Carry out the program's call of `tfdbg_cli.step()`. `finish_run` is how the adapter ends the open run."""
        kind, _ = self.segmenter.position
        if kind is RunKind.INFERENCE:  # the program trains in some way that needs no gradients
            self.segmenter.report(Update())
        finish_run()
        self.segmenter.step_ended_by_hand()

    def node(self, name: str, op: str, kind: OpKind, stack: Stack | None) -> Node:
        """A node under the thread's scopes."""
        scopes = thread_scopes
        node = Node(self.unique(scopes.prefix + name), op, kind, stack=stack)
        if entries := scopes.entries:
            if entries is not self._scope_entries[0]:  # the ops of one call of a module share the function
                self._scope_entries = entries, partial(_resolve_entries, entries)
            node.scope_entries = self._scope_entries[1]
        return node

    def stored(self, tensor: Tensor, native: Any, link: NonfiniteLink | None = None) -> Tensor:
        """Add a feed, weight or constant that no op of this run made. Its name must come from `unique`."""
        if tensor.role is Role.FEED:
            self.run.feeds[tensor.name] = tensor
        elif tensor.role is not Role.CONSTANT:
            self.run.graph.weights[tensor.name] = tensor
        self.look(tensor, native)
        if link and tensor.finite is False:
            tensor.aliases = [link.alias(tensor)]
            self.inherited[tensor] = link
        return tensor

    def add(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Add an op that has run or raised, given the natives of its inputs and outputs.

        Pass None for a native that must not be read, such as an overwritten one. An output's `finite` or `stats`
        may be set beforehand, to spare the check. The observer may pause here, and inject through `Tensor.write`.
        Returns whether the op raised, or read or made a non-finite value.
        """
        self.run.add(execution)
        suspect = execution.error is not None
        for tensor in execution.outputs:
            if self.reporting or not tensor.finite:
                self.look(tensor, outputs[tensor.slot])
                suspect = suspect or tensor.finite is False
        for tensor in execution.inputs:
            if tensor.finite is False:
                suspect = True
        if suspect:
            self.met_nonfinite = True
            self.evidence.keep(execution, operands, outputs)
        if self.evidence.following:
            self.evidence.follow(execution, operands, outputs)
        if outputs and execution.outputs[0].dtype in INTEGER_DTYPES and execution.node.kind in CAN_WRAP_ROUND:
            self.evidence.keep_integers(execution, operands, outputs)
        if self.reporting and self.started:
            self._report(execution, [*operands, *outputs])
        return suspect

    def look(self, tensor: Tensor, native: Any) -> None:
        """Take what the plan asks of a tensor: its health, its statistics, its value."""
        if self.reporting:
            tensor.listed = self._selected(tensor)
        if (
            native is None
            or tensor.read_in_part
            or (tensor.marks is not Mark.NONE and Mark.UNINITIALISED in tensor.marks)
        ):
            return
        if self.reporting and tensor.listed:
            try:
                if self.plan.level is Level.VALUES and tensor.cached_value is None:
                    self._keep(tensor, native)
                # Weights are many and large, and are measured when someone asks.
                if tensor.stats is None and tensor.role is not Role.WEIGHT:
                    tensor.stats = self.reader.measure(native)
            except ValueMissing:  # it has no elements to read
                pass
        if tensor.stats is not None:
            tensor.finite = tensor.stats.finite
        elif tensor.finite is None:
            tensor.finite = not is_inexact(tensor.dtype) or self.reader.finite(native)

    def result(self, tensor: Tensor, native: Any) -> None:
        """Note that the program uses this tensor."""
        self.run.results.append(tensor)
        self.keep_result(tensor, native)

    def keep_result(self, tensor: Tensor, native: Any) -> None:
        """Keep a result's value if it is non-finite, for an adapter that fills in `run.results` itself."""
        if tensor.finite is False:
            self.evidence.keep_result(tensor, native)

    def give_up(self, error: Exception) -> None:
        """Call with any exception from capture itself: the program goes on, unwatched until the next run."""
        reason = f"This run could not be watched to its end: {shorten(describe_exception(error), 200)}"
        unseen = Unseen(f"the rest of run #{self.run.number}" if self.started else "a run", reason, cut_short=True)
        self.run.missed(unseen)
        if not self.started:  # the observer may never hear of this run
            report_unseen(unseen)
        self.watching = self.reporting = False

    def _selected(self, tensor: Tensor) -> bool:
        selects = self.plan.selects
        return not (selects and tensor.producer) or selects(tensor.producer.node, tensor)

    def _keep(self, tensor: Tensor, native: Any) -> None:
        # Copying every value only to drop most of them would double a step's time. So a full store drops old values
        # only when the user is stepping, and wants the newest.
        store, size = self.run.store, self.reader.nbytes(native)
        if size <= store.budget - (0 if self.plan.stepping else store.used):
            store.keep(tensor, self.reader.copy(native))
        elif size <= _SMALL_BYTES and store.budget:
            tensor.cached_value = self.reader.copy(native)

    def _report(self, execution: Execution, natives: Sequence[Any]) -> None:
        lent = []
        for tensor, native in zip((*execution.inputs, *execution.outputs), natives, strict=True):
            if tensor.cached_value is None and tensor.load is None and native is not None:
                tensor.load, tensor.is_lent = partial(self._read, native), True
                lent.append(tensor)
        try:
            self.observer.node_finished(self.run, execution)
        finally:
            for tensor in lent:
                tensor.load, tensor.is_lent = None, False

    def _read(self, native: Any, tensor: Tensor) -> Value:
        return self.reader.copy(native)


def _break_cycles(executions: Sequence[Execution]) -> None:
    """Break a discarded run's reference cycles, which would otherwise set off full garbage collections."""
    for execution in executions:
        execution.inputs = execution.outputs = ()


def _resolve_entries(entries: Sequence[TraceableObject[str]]) -> list[tuple[str, Frame]]:
    return [(entry.obj, Frame(entry.filename or "", entry.lineno or 0)) for entry in entries]
