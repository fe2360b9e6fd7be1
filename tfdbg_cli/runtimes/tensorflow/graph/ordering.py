"""Which ops of a graph a call needs, and an order to run them in."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import TypeAlias

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow.internals import (
    creation_index,
)

_ENTER, _EXIT = ("Enter", "RefEnter"), ("Exit", "RefExit")
NEXT_ITERATION = ("NextIteration", "RefNextIteration")

_Parents = dict[tf.Operation, list[tf.Operation]]
_Frames = dict[tf.Operation, tuple[str, ...]]  # the names of the loops around each op, outermost first
_Unit: TypeAlias = tf.Operation | str  # what is ordered as one: an op, or a whole loop by its name


@dataclass(frozen=True)
class Loop:
    """The ops of one frame: a `while_loop` built from Switch and Merge. Its Enter ops come before it."""

    name: str
    members: "list[tf.Operation | Loop]"


def ordered(targets: Iterable[tf.Operation], fed: Collection[str]) -> list[tf.Operation | Loop]:
    """Ops and Loops, in the order in which the program made them wherever their dependencies allow."""
    parents: _Parents = {}
    pending = list(targets)
    while pending:
        op = pending.pop()
        if op not in parents:
            sources = [tensor.op for tensor in op.inputs if tensor.name not in fed]
            sources += [other for other in op.control_inputs if not (other.outputs and other.outputs[0].name in fed)]
            parents[op] = [source for source in sources if source.type not in NEXT_ITERATION]
            pending += sources
    frames: _Frames = {}
    for op in _sorted(parents, {op: creation_index(op) for op in parents}):
        frames[op] = max((_frame_after(parent, frames[parent]) for parent in parents[op]), key=len, default=())
    return _nested(list(parents), 0, parents, frames)


def _frame_after(op: tf.Operation, frame: tuple[str, ...]) -> tuple[str, ...]:
    if op.type in _ENTER:
        return (*frame, op.get_attr("frame_name").decode())
    return frame[:-1] if op.type in _EXIT else frame


def _nested(ops: list[tf.Operation], depth: int, parents: _Parents, frames: _Frames) -> list[tf.Operation | Loop]:
    unit_of = {op: frames[op][depth] if len(frames[op]) > depth else op for op in ops}
    members: dict[_Unit, list[tf.Operation]] = {}
    for op in ops:
        members.setdefault(unit_of[op], []).append(op)
    needs = {
        unit: [unit_of[parent] for op in group for parent in parents[op] if unit_of.get(parent, unit) != unit]
        for unit, group in members.items()
    }
    ages = {unit: min(creation_index(op) for op in group) for unit, group in members.items()}
    return [
        Loop(unit, _nested(members[unit], depth + 1, parents, frames)) if isinstance(unit, str) else unit
        for unit in _sorted(needs, ages)
    ]


def _sorted(needs: dict[_Unit, list[_Unit]], ages: dict[_Unit, int]) -> Iterator[_Unit]:
    """A topological order that takes the oldest unit that is ready."""
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[tuple[int, _Unit]] = []
    while sorter.is_active():
        for unit in sorter.get_ready():
            heappush(ready, (ages[unit], unit))
        oldest = heappop(ready)[1]
        yield oldest
        sorter.done(oldest)
