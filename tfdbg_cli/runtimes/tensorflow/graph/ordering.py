"""Which ops of a graph a call needs, and an order to run them in."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import Any

_ENTER, _EXIT = ("Enter", "RefEnter"), ("Exit", "RefExit")
NEXT_ITERATION = ("NextIteration", "RefNextIteration")


@dataclass(frozen=True)
class Loop:
    """The ops of one frame: a `while_loop` built from Switch and Merge. Its Enter ops come before it."""

    name: str
    members: list[Any]  # ops and inner loops


def ordered(targets: Iterable[Any], fed: Collection[str]) -> list[Any]:
    """Ops and Loops, in the order in which the program made them wherever their dependencies allow."""
    parents: dict[Any, list[Any]] = {}
    pending = list(targets)
    while pending:
        op = pending.pop()
        if op not in parents:
            sources = [tensor.op for tensor in op.inputs if tensor.name not in fed]
            sources += [each for each in op.control_inputs if not (each.outputs and each.outputs[0].name in fed)]
            parents[op] = [source for source in sources if source.type not in NEXT_ITERATION]
            pending += sources
    frames: dict[Any, tuple[str, ...]] = {}
    for op in _sorted(parents, {op: op._id for op in parents}):
        frames[op] = max((_frame_after(parent, frames[parent]) for parent in parents[op]), key=len, default=())
    return _nested(list(parents), 0, parents, frames)


def _frame_after(op: Any, frame: tuple[str, ...]) -> tuple[str, ...]:
    if op.type in _ENTER:
        return (*frame, op.get_attr("frame_name").decode())
    return frame[:-1] if op.type in _EXIT else frame


def _nested(ops: list[Any], depth: int, parents: dict[Any, list[Any]], frames: dict[Any, tuple[str, ...]]) -> list[Any]:
    unit = {op: frames[op][depth] if len(frames[op]) > depth else op for op in ops}
    members: dict[Any, list[Any]] = {}
    for op in ops:
        members.setdefault(unit[op], []).append(op)
    needs = {
        each: [unit[parent] for op in group for parent in parents[op] if unit.get(parent, each) != each]
        for each, group in members.items()
    }
    ages = {each: min(op._id for op in group) for each, group in members.items()}
    return [
        Loop(each, _nested(members[each], depth + 1, parents, frames)) if isinstance(each, str) else each
        for each in _sorted(needs, ages)
    ]


def _sorted(needs: dict[Any, list[Any]], ages: dict[Any, int]) -> Iterator[Any]:
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[tuple[int, Any]] = []
    while sorter.is_active():
        for each in sorter.get_ready():
            heappush(ready, (ages[each], each))
        oldest = heappop(ready)[1]
        yield oldest
        sorter.done(oldest)
