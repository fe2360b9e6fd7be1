"""Walks back from bad elements to where they first appeared."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tfdbg_cli.analysis.findings import Hop, NonFinite
from tfdbg_cli.analysis.origin.dependence import Contribution, contributions
from tfdbg_cli.analysis.origin.elements import holds, mask_of
from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Mark, Role, Tensor
from tfdbg_cli.trace.values import Mask

Moment = tuple[int, int]  # a run's number, and a position in it


@dataclass(frozen=True, eq=False)
class Taint:
    """Bad elements to account for. A mask of None means that their places are unknown."""

    tensor: Tensor
    kind: NonFinite
    mask: Mask | None
    downstream: "TaintPath | None" = None

    def path(self) -> list[Hop]:
        """From this tensor to the result that it reaches."""
        return [Hop(link.tensor, link.kind) for link in TaintPath.of(self)]


@dataclass(frozen=True, eq=False)
class TaintPath:
    """The way from a lead to a result. It holds no masks, which would add up to the size of the run."""

    tensor: Tensor
    kind: NonFinite
    downstream: "TaintPath | None"
    ends_at: Moment  # when the result was made

    @classmethod
    def of(cls, lead: Taint) -> "TaintPath":
        ends_at = lead.downstream.ends_at if lead.downstream else moment_of(lead)
        return cls(lead.tensor, lead.kind, lead.downstream, ends_at)

    def __iter__(self) -> Iterator["TaintPath"]:
        step: TaintPath | None = self
        while step:
            yield step
            step = step.downstream


def leads_in(tensor: Tensor) -> list[Taint]:
    return [Taint(tensor, kind, mask_of(tensor, kind)) for kind in NonFinite if holds(tensor, kind)]


class Walk:
    """After construction, `origins` has what is to blame and `deliberate` the infinities that are not."""

    def __init__(self, leads: Iterable[Taint]) -> None:
        self.origins: list[Taint] = []
        self.deliberate: list[Taint] = []
        self.untraced: list[Tensor] = []  # bad, with no record of how they came to be
        self._seen: dict[tuple[Tensor, NonFinite], Mask | None] = {}
        self._pending: dict[tuple[Tensor, NonFinite], Taint] = {}
        self._queue: list[tuple[Moment, int, Tensor, NonFinite]] = []
        self._arrivals = itertools.count()
        self._turned_to_nan: list[Taint] = []
        self._inf_readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for lead in leads:
            self._add(lead)
        while self._queue:
            *_, tensor, kind = heapq.heappop(self._queue)
            report_progress("Tracing the fault", len(self._seen))
            self._follow(self._pending.pop((tensor, kind)))
        self._blame_ops_that_spoiled_deliberate_infinities()

    def reached(self, tensor: Tensor) -> bool:
        return any((tensor, kind) in self._seen for kind in NonFinite)

    def _add(self, lead: Taint) -> None:
        key = lead.tensor, lead.kind
        mask = lead.mask if lead.mask is not None else mask_of(lead.tensor, lead.kind)
        if key in self._seen:
            seen = self._seen[key]
            if seen is None or mask is None or not (mask := mask & ~seen).any():
                return
        if waiting := self._pending.get(key):
            merged = None if waiting.mask is None or mask is None else waiting.mask | mask
            # The way to the earliest result reads best: to the loss, not to some gradient of it.
            nearest = min(waiting, lead, key=lambda each: each.downstream.ends_at if each.downstream else (0, 0))
            self._pending[key] = Taint(lead.tensor, lead.kind, merged, nearest.downstream)
            return
        self._pending[key] = Taint(lead.tensor, lead.kind, mask, lead.downstream)
        # Latest first, so that all of a tensor's readers have asked before it is looked at.
        run_number, position = moment_of(lead)
        heapq.heappush(self._queue, ((-run_number, -position), next(self._arrivals), lead.tensor, lead.kind))

    def _follow(self, lead: Taint) -> None:
        tensor, kind = lead.tensor, lead.kind
        self._mark_seen(lead)
        if Mark.INJECTED in tensor.marks:
            self.origins.append(lead)
            return
        rest = self._pass_on(lead, kind, contributions(tensor, lead.mask, kind))
        if rest is None:
            return
        if kind is NonFinite.NAN and (infinities := contributions(tensor, rest.mask, NonFinite.INF)):
            self._turned_to_nan.append(rest)
            rest = self._pass_on(rest, NonFinite.INF, infinities)
            if rest is None:
                return
        # A compiler may give Inf where the replay gives NaN, as by turning a product with 0 into a select.
        twins = [alias.tensor for alias in tensor.aliases if not alias.exact and holds(alias.tensor, NonFinite.NAN)]
        if twins and tensor.producer is None:
            self._pass_on(rest, NonFinite.NAN, list(map(Contribution, twins)))
            return
        if tensor.producer is None and tensor.role in (Role.COMPUTED, Role.GRADIENT):
            self.untraced.append(tensor)
        elif kind is NonFinite.INF and is_deliberate(tensor):
            self.deliberate.append(rest)
        else:
            self.origins.append(rest)

    def _mark_seen(self, lead: Taint) -> None:
        key = lead.tensor, lead.kind
        earlier = self._seen.get(key)
        mask = lead.mask if earlier is None or lead.mask is None else earlier | lead.mask
        self._seen[key] = None if mask is None or mask.all() else mask

    def _pass_on(self, lead: Taint, kind: NonFinite, found: list[Contribution]) -> Taint | None:
        """Queue the sources, and return the elements that none of them explains."""
        trail = TaintPath.of(lead)
        for each in found:
            self._add(Taint(each.source, kind, each.used, trail))
            if kind is NonFinite.INF:
                self._inf_readers[each.source].append(lead.tensor)
        if not found:
            return lead
        rest = lead.mask
        for each in found:
            if rest is None or each.explained is None:
                return None
            rest = rest & ~each.explained
        return Taint(lead.tensor, lead.kind, rest, lead.downstream) if rest is not None and rest.any() else None

    def _blame_ops_that_spoiled_deliberate_infinities(self) -> None:
        pending = [origin.tensor for origin in self.origins if origin.kind is NonFinite.INF] + self.untraced
        accidental: set[Tensor] = set()
        while pending:
            for reader in self._inf_readers.pop(pending.pop(), ()):
                accidental.add(reader)
                pending.append(reader)
        self.origins += [lead for lead in self._turned_to_nan if lead.tensor not in accidental]


def moment_of(lead: Taint) -> Moment:
    """When a tensor was made or, if no node made it, read."""
    tensors = itertools.chain([lead.tensor], (step.tensor for step in lead.downstream or ()))
    execution = next((tensor.producer for tensor in tensors if tensor.producer), None)
    return (execution.run_number, execution.position) if execution else (0, 0)
