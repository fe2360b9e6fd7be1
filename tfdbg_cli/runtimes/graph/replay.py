"""Runs a call again: to get back values that were dropped, or to try other ones."""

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

_SMALL = 1 << 16  # elements
_QUIET = Plan(Level.VALUES)


class Replays:
    """Every pass over one call, which share the results of its random nodes."""

    def __init__(self, call: GraphCall[Any]) -> None:
        self._call = call
        self._memo: Memo = {}

    def trace(
        self, run: Run, plan: Plan, observer: Observer | None, overrides: Mapping[str, Value] | None = None
    ) -> Mapping[str, Tensor]:
        """Fill a run, whose tensors can then be recomputed. Raises NodeFailed."""
        tracer = _RecomputableTracer(run, plan, observer, self._memo, overrides)
        tracer.recompute = lambda tensor: self._recompute(run, tensor, overrides)
        tracer.defer_statistics = plan is _QUIET
        run.watched = True
        try:
            outputs = self._call.trace(tracer)
            for tensor in outputs.values():
                tracer.pin(tensor)
            return outputs
        finally:
            tracer.release_all()

    def with_overrides(self, original: Run, overrides: Mapping[str, Value]) -> Run:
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
            run.results = list(self.trace(run, _QUIET, None, overrides).values())
        except NodeFailed as failure:
            run.fail(failure.__cause__ or failure)
        run.finished = True
        return run

    def _recompute(self, run: Run, wanted: Tensor, overrides: Mapping[str, Value] | None) -> Value:
        if Mark.STALE in wanted.marks:
            raise ValueMissing(f"{wanted.name} is stale and its old value was not kept; step or continue to redo it.")
        refill = _Refill(_blank_copy(run), _QUIET, None, self._memo, overrides)
        refill.original, refill.wanted = run, wanted
        try:
            with suppress(_Found):
                self._call.trace(refill)
        except NodeFailed as failure:
            cause = describe_exception(failure.__cause__ or failure)
            raise ValueMissing(f"{wanted.name} could not be recomputed: {cause}") from None
        if refill.value is None:
            raise ValueMissing(f"{wanted.name} could not be recomputed: the replay took another path.")
        return refill.value


def _blank_copy(run: Run) -> Run:
    copy = Run(
        run.runtime, run.fetches, run.feeds, lambda: run.graph, number=run.number, edits=run.edits, subject=run.subject
    )
    copy.place_in_job(run.kind, run.step)
    return copy


class _RecomputableTracer(Tracer):
    recompute: Callable[[Tensor], Value]

    def pin(self, tensor: Tensor) -> None:
        """Keep a value outside the budget."""
        self._live.pop(tensor, None)

    def release(self, tensor: Tensor) -> None:
        # Statistics say all there is about a tensor of nothing but NaN, and it would push the evidence out.
        if (
            tensor in self._live
            and tensor.stats
            and tensor.stats.nan == tensor.stats.size > _SMALL
            and not tensor.marks
        ):
            del self._live[tensor]
            tensor.held = None
        super().release(tensor)

    def _made(self, tensor: Tensor) -> None:
        tensor.load = self.recompute
        super()._made(tensor)


class _Found(BaseException):
    pass


class _Refill(Tracer):
    """Stops at the wanted tensor, having put those just before it back in the store: they are often wanted next."""

    original: Run
    wanted: Tensor
    value: Value | None = None
    _count = 0

    def _made(self, tensor: Tensor) -> None:
        known = self.original.tensors
        twin = known[self._count] if self._count < len(known) else None
        self._count += 1
        if twin is None or twin.key != tensor.key:
            raise _Found
        if twin.held is None and Mark.STALE not in twin.marks:
            twin.marks |= Mark.RECOMPUTED
            self.original.store.keep(twin, tensor.value())
        if twin is self.wanted:
            self.value = tensor.value()
            raise _Found
