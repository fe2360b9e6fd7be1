"""Works out each row's part in a fault or a spike, from trials in which some rows take the places of others.

A trial keeps the batch's shape, since the program may depend on it. A search is a generator: it yields the row to put
in each place, and is sent the outcome. So one trial of the step can serve a search in each of its micro-batches.
"""

import math
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

_MOST_GROUPS = 128
_GROUPS_SPLIT = 4
_FILLERS_TRIED = 5

NO_CLEAN_ROWS = "The fault comes whichever rows are used. Look at the weights, the code, and any data that has no rows."
ONLY_TOGETHER = "No row sets off the fault among healthy rows: it takes several rows together."


class Outcome(NamedTuple):
    loss: float
    grad_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass
class Parts:
    """What a search found. A row that is left out has no part."""

    by_row: dict[int, float] = field(default_factory=dict)
    estimated: set[int] = field(default_factory=set)
    note: str | None = None


Search = Generator[list[int], Outcome, Parts]


def _replacing(size: int, replaced: Collection[int], fillers: Sequence[int]) -> list[int]:
    filler = cycle(fillers)
    return [next(filler) if row in replaced else row for row in range(size)]


def _groups(rows: Sequence[int], count: int) -> list[Sequence[int]]:
    length = math.ceil(len(rows) / count)
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def search_fault(size: int, suspects: Collection[int]) -> Search:
    """Give a part of 1 to each row that sets off the fault among healthy rows. `suspects` hold a NaN or an Inf."""
    if size == 1:
        return Parts({0: 1.0})
    rows = range(size)
    healthy = yield from _healthy_rows(size, [row for row in rows if row not in suspects])
    if not healthy:
        # With no healthy row to try them among, a non-finite row is known only by what it holds.
        return Parts(dict.fromkeys(suspects, 1.0), note=None if len(suspects) == size else NO_CLEAN_ROWS)
    doubtful = sorted(set(rows) - set(healthy))
    parts, waiting = Parts(), _groups(doubtful, 2)
    while waiting:
        group = waiting.pop()
        outcome = yield _replacing(size, set(doubtful) - set(group), healthy)
        if outcome.is_finite:
            continue
        if len(group) == 1:
            parts.by_row[group[0]] = 1.0
        else:
            waiting += _groups(group, 2)
    parts.note = None if parts.by_row else ONLY_TOGETHER
    return parts


def _healthy_rows(size: int, candidates: Sequence[int]) -> Generator[list[int], Outcome, Sequence[int]]:
    """Some rows that give a finite step when they fill the batch: all the candidates, or a half, a quarter..."""
    count = 1 if len(candidates) < size else 2
    while candidates and count <= _MOST_GROUPS:
        for group in _groups(candidates, count):
            if (yield _replacing(size, set(range(size)) - set(group), group)).is_finite:
                return group
        if count >= len(candidates):
            break
        count *= 2
    return ()


def search_spike(size: int, whole: float, figure: Callable[[Outcome], float]) -> Search:
    """Give each row the fall in the figure, from `whole`, when an ordinary row takes its place."""
    if size == 1:
        return Parts({0: whole})
    rows = range(size)
    alone = {}
    for group in _groups(rows, _FILLERS_TRIED):
        alone[group[0]] = figure((yield [group[0]] * size))
    filler = min(alone, key=lambda row: alone[row] if math.isfinite(alone[row]) else math.inf)

    def fall(group: Sequence[int]) -> Generator[list[int], Outcome, float]:
        without = figure((yield _replacing(size, set(group), [filler])))
        return whole - without if math.isfinite(without) else 0.0

    # A large batch is tried in groups, and only the rows of the worst groups one by one.
    parts, groups = Parts(), _groups(rows, _MOST_GROUPS)
    for group in groups:
        parts.by_row |= dict.fromkeys(group, (yield from fall(group)) / len(group))
    groups = sorted((group for group in groups if len(group) > 1), key=lambda group: -parts.by_row[group[0]])
    for group in groups[:_GROUPS_SPLIT]:
        for row in group:
            parts.by_row[row] = yield from fall([row])
    parts.estimated = {row for group in groups[_GROUPS_SPLIT:] for row in group}
    return parts
