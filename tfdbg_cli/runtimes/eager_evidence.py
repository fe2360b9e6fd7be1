"""What is kept of a run that cannot be replayed, so that a NaN can be explained later, even from a later run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfdbg_cli.trace.meaning import MOVING_MEANINGS, Meaning
from tfdbg_cli.trace.model import Alias, Execution, Tensor
from tfdbg_cli.trace.values import Value, widened

EVIDENCE_BUDGET = 128 << 20  # bytes a run, for values that spread; births have as much again
_FIRST_BIRTHS = 4  # kept whatever their size
_LONGEST_CHAIN = 4  # of runs that one link keeps alive
_WRITES_ON_PURPOSE = {Meaning.CONSTANT, Meaning.SELECT, *MOVING_MEANINGS}


class Evidence:
    """The operands and outputs of the ops of one run that read or made a non-finite value, or raised."""

    def __init__(self, nbytes: Callable[[Any], int], copy: Callable[[Any], Value]) -> None:
        self._nbytes, self._copy = nbytes, copy
        self._kept: dict[Tensor, Value] = {}
        self._room = {"spread": EVIDENCE_BUDGET, "birth": EVIDENCE_BUDGET, "result": EVIDENCE_BUDGET}
        self._births = 0
        self._nan: set[Tensor] = set()

    def keep(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        pairs = list(zip((*execution.inputs, *execution.outputs), (*operands, *outputs), strict=True))
        if execution.error:
            self._hold(pairs, None)
        elif self._is_birth(execution, outputs):
            self._births += 1
            self._hold(pairs, None if self._births <= _FIRST_BIRTHS else "birth")
        elif not self._hold(pairs, "spread"):
            # A large weight beside a small bad activation should not cost us the activation.
            self._hold([pair for pair in pairs if pair[0].finite is False], "spread")

    def keep_operands(self, execution: Execution, operands: Sequence[Any]) -> None:
        self._hold(list(zip(execution.inputs, operands, strict=True)), "birth")

    def keep_result(self, tensor: Tensor, native: Any) -> None:
        self._hold([(tensor, native)], "result")

    def drop_all_but(self, roots: Iterable[Tensor]) -> None:
        """Masks leave evidence in every healthy run, which would otherwise wait for the garbage collector."""
        if not self._kept:
            return
        needed: set[Tensor] = set()
        for tensor in nonfinite_ancestry(roots):
            needed.update((tensor, *tensor.sources()))
        for tensor in self._kept.keys() - needed:
            tensor.held = None

    def _is_birth(self, execution: Execution, outputs: Sequence[Any]) -> bool:
        """Whether the op made an Inf or a NaN from finite inputs, or a NaN from infinite ones."""
        bad = [pair for pair in zip(execution.outputs, outputs, strict=True) if pair[0].finite is False]
        sources = [tensor for tensor in execution.inputs if tensor.finite is False]
        if any(tensor in self._nan or (tensor.producer is None and holds_nan(tensor)) for tensor in sources):
            self._nan.update(tensor for tensor, _ in bad)
            return False
        if not bad or execution.node.meaning in _WRITES_ON_PURPOSE:
            return False
        with_nan = [tensor for tensor, native in bad if native is not None and _has_nan(self._copy(native))]
        self._nan.update(with_nan)
        return bool(with_nan) or not sources

    def _hold(self, pairs: Sequence[tuple[Tensor, Any]], purse: str | None) -> bool:
        wanted = {
            tensor: native
            for tensor, native in pairs
            if tensor not in self._kept and (native is not None or tensor.held is not None)
        }
        if purse:
            size = sum(self._nbytes(native) for native in wanted.values() if native is not None)
            if size > self._room[purse]:
                return False
            self._room[purse] -= size
        for tensor, native in wanted.items():
            if tensor.held is None:
                tensor.held = self._copy(native)
            self._kept[tensor] = tensor.held
        return True

    def restore(self) -> None:
        """Put back the values that the run's store has since dropped."""
        for tensor, value in self._kept.items():
            if tensor.held is None:
                tensor.held = value


@dataclass(frozen=True, slots=True)
class Link:
    """Where a non-finite tensor that outlived its run came from."""

    tensor: Tensor
    exact: bool = True  # false if runs that only passed the NaN on were cut out
    depth: int = 1  # how many runs it keeps alive

    def alias(self, holder: Tensor) -> Alias:
        return Alias(self.tensor, exact=self.exact and holder.shape == self.tensor.shape)


def links_for(alive: Sequence[Tensor], inherited: Mapping[Tensor, Link]) -> dict[Tensor, Link]:
    """Link each tensor to itself, or if that would keep too many runs alive, to the old NaN that it passes on."""
    deepest = max((link.depth for link in inherited.values()), default=0)
    links = {}
    oldest: dict[Tensor, Link | None] = {}
    for tensor in alive:
        if tensor in inherited:
            links[tensor] = inherited[tensor]
            continue
        older = _link_behind(tensor, inherited, oldest) if deepest else None
        if older is None:
            links[tensor] = Link(tensor)
        elif older.depth < _LONGEST_CHAIN or (holds_nan(tensor) and not _may_hold_nan(older.tensor)):
            links[tensor] = Link(tensor, depth=older.depth + 1)
        else:
            links[tensor] = Link(older.tensor, exact=False, depth=older.depth)
    return links


def _link_behind(start: Tensor, inherited: Mapping[Tensor, Link], found: dict[Tensor, Link | None]) -> Link | None:
    """The link through which a tensor got its bad values: one with NaN if there is one, and then the deepest."""
    pending = [start]
    while pending:
        tensor = pending[-1]
        sources = [] if tensor in inherited else [each for each in tensor.sources() if each.finite is False]
        if unknown := [source for source in sources if source not in found]:
            pending += unknown
            continue
        behind = {id(link): link for source in sources if (link := found[source])}.values()
        found[pending.pop()] = inherited.get(tensor) or max(
            behind, key=lambda link: (len(behind) > 1 and _may_hold_nan(link.tensor), link.depth), default=None
        )
    return found[start]


def nonfinite_ancestry(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    """The non-finite roots, and what they were made from for as far back as that is non-finite too."""
    pending, seen = list(roots), set()
    while pending:
        tensor = pending.pop()
        if tensor.finite is False and tensor not in seen:
            seen.add(tensor)
            yield tensor
            pending += tensor.sources()


def holds_nan(tensor: Tensor) -> bool:
    """Whether it is known to hold a NaN, as against only an Inf."""
    stats = tensor.statistics()
    return stats is not None and stats.nan > 0


def _may_hold_nan(tensor: Tensor) -> bool:
    return tensor.statistics() is None or holds_nan(tensor)


def _has_nan(value: Value) -> bool:
    return bool(np.isnan(widened(value)).any())
