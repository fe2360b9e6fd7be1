"""Walks back from non-finite elements to where they first appeared."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tfdbg_cli.analysis.findings import Hop, NonFinite
from tfdbg_cli.analysis.origin.dependence import Contribution, contributions
from tfdbg_cli.analysis.origin.elements import holds, mask_of
from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.faults import is_unreproduced
from tfdbg_cli.trace.model import Mark, Phase, Role, Tensor
from tfdbg_cli.trace.values import Mask

Moment = tuple[int, int]  # a run's number, and a position in it


@dataclass(frozen=True, eq=False)
class Taint:
    """The NaN or Inf elements of a tensor, to be traced. The mask is None if their positions are unknown."""

    tensor: Tensor
    kind: NonFinite
    mask: Mask | None
    downstream: "TaintPath | None" = None

    def path(self) -> list[Hop]:
        """From this tensor to the result that it reaches."""
        return [Hop(link.tensor, link.kind) for link in TaintPath.of(self)]


@dataclass(frozen=True, eq=False)
class TaintPath:
    """A linked list from a taint to a result. It holds no masks, since together they would be as large as the run."""

    tensor: Tensor
    kind: NonFinite
    downstream: "TaintPath | None"
    ends_at: Moment  # when the result was made

    @classmethod
    def of(cls, taint: Taint) -> "TaintPath":
        ends_at = taint.downstream.ends_at if taint.downstream else moment_of(taint)
        return cls(taint.tensor, taint.kind, taint.downstream, ends_at)

    def __iter__(self) -> Iterator["TaintPath"]:
        hop: TaintPath | None = self
        while hop:
            yield hop
            hop = hop.downstream


def taints_in(tensor: Tensor) -> list[Taint]:
    return [Taint(tensor, kind, mask_of(tensor, kind)) for kind in NonFinite if holds(tensor, kind)]


class Walk:
    """Traces taints to their sources when it is constructed.

    `origins` then has the taints to blame, and `deliberate` has the infinities that the program wrote on purpose.
    """

    def __init__(self, taints: Iterable[Taint]) -> None:
        self.origins: list[Taint] = []
        self.deliberate: list[Taint] = []
        self.untraced: list[Tensor] = []  # non-finite, and made by an op that is not in the trace
        self._seen: dict[tuple[Tensor, NonFinite], Mask | None] = {}
        self._pending: dict[tuple[Tensor, NonFinite], Taint] = {}
        self._queue: list[tuple[Moment, int, Tensor, NonFinite]] = []
        self._arrivals = itertools.count()
        self._turned_to_nan: list[Taint] = []
        self._inf_readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for taint in taints:
            self._add(taint)
        while self._queue:
            *_, tensor, kind = heapq.heappop(self._queue)
            report_progress("Tracing the fault", len(self._seen))
            self._follow(self._pending.pop((tensor, kind)))
        self._blame_nan_from_deliberate_infinities()

    def reached(self, tensor: Tensor) -> bool:
        return any((tensor, kind) in self._seen for kind in NonFinite)

    def _add(self, taint: Taint) -> None:
        key = taint.tensor, taint.kind
        mask = taint.mask if taint.mask is not None else mask_of(taint.tensor, taint.kind)
        if key in self._seen:
            seen = self._seen[key]
            if seen is None or mask is None or not (mask := mask & ~seen).any():
                return
        if waiting := self._pending.get(key):
            merged = None if waiting.mask is None or mask is None else waiting.mask | mask
            # Keep the path to the earliest result: a user wants the path to the loss, not to one of its gradients.
            nearest = min(
                waiting, taint, key=lambda candidate: candidate.downstream.ends_at if candidate.downstream else (0, 0)
            )
            self._pending[key] = Taint(taint.tensor, taint.kind, merged, nearest.downstream)
            return
        self._pending[key] = Taint(taint.tensor, taint.kind, mask, taint.downstream)
        # The latest tensor goes first, so that the taints from all its readers are merged before it is followed.
        run_number, position = moment_of(taint)
        heapq.heappush(self._queue, ((-run_number, -position), next(self._arrivals), taint.tensor, taint.kind))

    def _follow(self, taint: Taint) -> None:
        tensor, kind = taint.tensor, taint.kind
        self._mark_seen(taint)
        if Mark.INJECTED in tensor.marks:
            self.origins.append(taint)
            return
        if is_unreproduced(tensor):  # a mask in the replay's result must not excuse the other elements
            self.untraced.append(tensor)
            return
        rest = self._pass_on(taint, kind, contributions(tensor, taint.mask, kind))
        if rest is None:
            return
        if kind is NonFinite.NAN and (infinities := contributions(tensor, rest.mask, NonFinite.INF)):
            self._turned_to_nan.append(rest)
            rest = self._pass_on(rest, NonFinite.INF, infinities)
            if rest is None:
                return
        # The real run may have Inf where the replay has NaN, as when a compiler turns a product with 0 into a select.
        twins = [alias.tensor for alias in tensor.aliases if not alias.exact and holds(alias.tensor, NonFinite.NAN)]
        if twins and tensor.producer is None:
            self._pass_on(rest, NonFinite.NAN, list(map(Contribution, twins)))
            return
        if tensor.producer is None and tensor.role in (Role.COMPUTED, Role.GRADIENT):
            self.untraced.append(tensor)
        elif kind is NonFinite.INF and is_deliberate(tensor) and not _is_optimizer_state(taint):
            self.deliberate.append(rest)
        else:
            self.origins.append(rest)

    def _mark_seen(self, taint: Taint) -> None:
        key = taint.tensor, taint.kind
        earlier = self._seen.get(key)
        mask = taint.mask if earlier is None or taint.mask is None else earlier | taint.mask
        self._seen[key] = None if mask is None or mask.all() else mask

    def _pass_on(self, taint: Taint, kind: NonFinite, found: list[Contribution]) -> Taint | None:
        """Queue the sources, and return the elements that none of them explains."""
        path = TaintPath.of(taint)
        for contribution in found:
            self._add(Taint(contribution.source, kind, contribution.used, path))
            if kind is NonFinite.INF:
                self._inf_readers[contribution.source].append(taint.tensor)
        if not found:
            return taint
        rest = taint.mask
        for contribution in found:
            if rest is None or contribution.explained is None:
                return None
            rest = rest & ~contribution.explained
        return Taint(taint.tensor, taint.kind, rest, taint.downstream) if rest is not None and rest.any() else None

    def _blame_nan_from_deliberate_infinities(self) -> None:
        """An op that turns Inf into NaN is an origin only if no accidental Inf reaches it."""
        pending = [origin.tensor for origin in self.origins if origin.kind is NonFinite.INF] + self.untraced
        accidental: set[Tensor] = set()
        while pending:
            for reader in self._inf_readers.pop(pending.pop(), ()):
                accidental.add(reader)
                pending.append(reader)
        self.origins += [taint for taint in self._turned_to_nan if taint.tensor not in accidental]


def _is_optimizer_state(taint: Taint) -> bool:
    """A stored lone Inf passes for a bound, but an optimizer keeps none. The moments of a single bias look like one."""
    reader = next((hop.tensor.producer for hop in taint.downstream or () if hop.tensor.producer), None)
    is_lone_weight = taint.tensor.role is Role.WEIGHT and math.prod(taint.tensor.shape) == 1
    return is_lone_weight and reader is not None and reader.node.phase is Phase.OPTIMIZER


def moment_of(taint: Taint) -> Moment:
    """When a tensor was made or, if no node made it, read."""
    tensors = itertools.chain([taint.tensor], (hop.tensor for hop in taint.downstream or ()))
    execution = next((tensor.producer for tensor in tensors if tensor.producer), None)
    return (execution.run_number, execution.position) if execution else (0, 0)
