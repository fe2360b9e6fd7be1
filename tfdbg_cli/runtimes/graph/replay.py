"""Runs a call node by node: to watch it, to recompute values that were dropped, or to try other values."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tfdbg_cli.core.errors import ValueMissing, describe_exception
from tfdbg_cli.runtimes.graph.call import GraphCall
from tfdbg_cli.runtimes.graph.tracer import Memo, NodeFailed, Tracer
from tfdbg_cli.trace.control import Level, Observer, Plan
from tfdbg_cli.trace.model import Mark, Role, Tensor
from tfdbg_cli.trace.run import Graph, Run
from tfdbg_cli.trace.store import ValueStore
from tfdbg_cli.trace.values import Value

_LARGEST_ALL_NAN_KEPT = 1 << 16  # elements
_UNOBSERVED = Plan(Level.VALUES)


class Replays:
    """Makes every replay of one call. They share the outputs of its random nodes, so that they all agree."""

    def __init__(self, call: GraphCall[Any], known: Memo | None = None) -> None:
        """`known` has the outputs of nodes that are not to be run."""
        self._call = call
        self._memo: Memo = dict(known or {})

    def trace(
        self, run: Run, plan: Plan, observer: Observer | None, overrides: Mapping[str, Value] | None = None
    ) -> Mapping[str, Tensor]:
        """Replay the call into `run`, and return its outputs. Raises NodeFailed if a node raises."""
        tracer = _BudgetedTracer(run, plan, observer, self._memo, overrides)
        tracer.recompute = lambda tensor: self._recompute(run, tensor, overrides)
        tracer.defer_statistics = plan is _UNOBSERVED
        run.watched = True
        try:
            outputs = self._call.trace(tracer)
            for tensor in outputs.values():
                tracer.pin(tensor)
            return outputs
        finally:
            tracer.release_all()

    def with_overrides(self, original: Run, overrides: Mapping[str, Value]) -> Run:
        """A new, unobserved run of the same call, in which the named tensors have other values."""

        def changed(tensors: Mapping[str, Tensor], role: Role) -> dict[str, Tensor]:
            return {
                **tensors,
                **{name: Tensor.of(name, overrides[name], role) for name in overrides if name in tensors},
            }

        run = _blank_copy(original)
        run.feeds = changed(original.feeds, Role.FEED)
        run.load_graph = lambda: Graph(original.graph.nodes, changed(original.graph.weights, Role.WEIGHT))
        run.store = ValueStore(original.store.budget)
        run.replay = lambda more: self.with_overrides(original, {**overrides, **more})
        try:
            run.results = list(self.trace(run, _UNOBSERVED, None, overrides).values())
        except NodeFailed as failure:
            run.fail(failure.__cause__ or failure)
        run.finished = True
        return run

    def _recompute(self, run: Run, wanted: Tensor, overrides: Mapping[str, Value] | None) -> Value:
        if Mark.STALE in wanted.marks:
            raise ValueMissing(f"{wanted.name} is stale and its old value was not kept; step or continue to redo it.")
        tracer = _RecomputingTracer(_blank_copy(run), _UNOBSERVED, None, self._memo, overrides)
        tracer.original, tracer.wanted = run, wanted
        try:
            with suppress(_StopReplay):
                self._call.trace(tracer)
        except NodeFailed as failure:
            cause = describe_exception(failure.__cause__ or failure)
            raise ValueMissing(f"{wanted.name} could not be recomputed: {cause}") from None
        if tracer.value is None:
            raise ValueMissing(f"{wanted.name} could not be recomputed: the replay took another path.")
        return tracer.value


def _blank_copy(run: Run) -> Run:
    copy = Run(
        run.runtime, run.fetches, run.feeds, lambda: run.graph, number=run.number, edits=run.edits, subject=run.subject
    )
    copy.place_in_job(run.kind, run.step)
    return copy


class _BudgetedTracer(Tracer):
    """Gives each tensor a way to recompute its value, so that the store is free to drop it."""

    recompute: Callable[[Tensor], Value]

    def pin(self, tensor: Tensor) -> None:
        """Keep a value outside the budget."""
        self._live.pop(tensor, None)

    def release(self, tensor: Tensor) -> None:
        # A large tensor that is all NaN says no more than its statistics, and would push useful values from the store.
        stats = tensor.stats
        if tensor in self._live and stats and stats.nan == stats.size > _LARGEST_ALL_NAN_KEPT and not tensor.marks:
            del self._live[tensor]
            tensor.cached_value = None
        super().release(tensor)

    def _made(self, tensor: Tensor) -> None:
        tensor.load = self.recompute
        super()._made(tensor)


class _StopReplay(BaseException):
    """Ends a replay early, because it has reached the wanted tensor or has taken another path."""


class _RecomputingTracer(Tracer):
    """Replays as far as the wanted tensor, and puts the values on the way back in the original run's store.

    The values just before the wanted one are often asked for next.
    """

    original: Run
    wanted: Tensor
    value: Value | None = None
    _count = 0

    def _made(self, tensor: Tensor) -> None:
        known = self.original.tensors
        counterpart = known[self._count] if self._count < len(known) else None
        self._count += 1
        if counterpart is None or counterpart.key != tensor.key:
            raise _StopReplay
        if counterpart.cached_value is None and Mark.STALE not in counterpart.marks:
            counterpart.marks |= Mark.RECOMPUTED
            self.original.store.keep(counterpart, tensor.value())
        if counterpart is self.wanted:
            self.value = tensor.value()
            raise _StopReplay
