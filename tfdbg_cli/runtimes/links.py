"""Ties a non-finite tensor that outlives its run to where it came from, so that a later run can explain it.

If step 7 puts a NaN in a weight, step 8 reads that weight through a NonfiniteLink to the tensor of step 7. A link keeps
its run in memory, so when a NaN is passed on from run to run, the later runs are cut out of the chain.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tfdbg_cli.trace.model import Alias, Tensor
from tfdbg_cli.trace.run import Run

_LONGEST_CHAIN = 4  # the most runs that one link keeps alive


@dataclass(frozen=True, slots=True)
class NonfiniteLink:
    """Where a non-finite tensor that outlived its run came from."""

    tensor: Tensor
    exact: bool = True  # false if runs that only passed the NaN on were cut out
    depth: int = 1  # how many runs it keeps alive

    def alias(self, holder: Tensor) -> Alias:
        """The alias to give `holder`, which is the later run's tensor for the same native tensor."""
        return Alias(self.tensor, exact=self.exact and holder.shape == self.tensor.shape)


def links_for(alive: Sequence[Tensor], inherited: Mapping[Tensor, NonfiniteLink]) -> dict[Tensor, NonfiniteLink]:
    """A link for each non-finite tensor that outlives this run. `inherited` has the links into earlier runs.

    A tensor is linked to itself, unless that would keep too many runs alive. It is then linked to the older non-finite
    tensor that it was computed from.
    """
    deepest = max((link.depth for link in inherited.values()), default=0)
    links = {}
    oldest: dict[Tensor, NonfiniteLink | None] = {}
    for tensor in alive:
        if tensor in inherited:
            links[tensor] = inherited[tensor]
            continue
        older = _link_behind(tensor, inherited, oldest) if deepest else None
        if older is None:
            links[tensor] = NonfiniteLink(tensor)
        elif older.depth < _LONGEST_CHAIN or (holds_nan(tensor) and not _may_hold_nan(older.tensor)):
            links[tensor] = NonfiniteLink(tensor, depth=older.depth + 1)
        else:
            links[tensor] = NonfiniteLink(older.tensor, exact=False, depth=older.depth)
    return links


def links_to_results(run: Run, inherited: Mapping[Tensor, NonfiniteLink]) -> dict[Tensor, NonfiniteLink]:
    """`links_for` the results of a graph's run. Unlike an eager run's, its tensors must be checked first."""
    nonfinite = [result for result in run.results if result.is_nonfinite()]
    if not nonfinite:
        return {}
    for tensor in (*run.stored(), *run.tensors, *run.results):
        tensor.finite = not tensor.is_nonfinite()
    return links_for(nonfinite, inherited)


def _link_behind(
    start: Tensor, inherited: Mapping[Tensor, NonfiniteLink], found: dict[Tensor, NonfiniteLink | None]
) -> NonfiniteLink | None:
    """The inherited link that a tensor's non-finite values came through. `found` caches the answers.

    Among several, one that may hold a NaN is preferred, and then the deepest.
    """
    pending = [start]
    while pending:
        tensor = pending[-1]
        sources = [] if tensor in inherited else [source for source in tensor.sources() if source.finite is False]
        if unknown := [source for source in sources if source not in found]:
            pending += unknown
            continue
        behind = {id(link): link for source in sources if (link := found[source])}.values()
        found[pending.pop()] = inherited.get(tensor) or max(
            behind, key=lambda link: (len(behind) > 1 and _may_hold_nan(link.tensor), link.depth), default=None
        )
    return found[start]


def nonfinite_ancestry(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    """The non-finite roots, their non-finite sources, the non-finite sources of those, and so on."""
    pending, seen = list(roots), set()
    while pending:
        tensor = pending.pop()
        if tensor.finite is False and tensor not in seen:
            seen.add(tensor)
            yield tensor
            pending += tensor.sources()


def holds_nan(tensor: Tensor) -> bool:
    """Whether a tensor is known to hold a NaN, and not only an Inf."""
    stats = tensor.statistics()
    return stats is not None and stats.nan > 0


def _may_hold_nan(tensor: Tensor) -> bool:
    return tensor.statistics() is None or holds_nan(tensor)
