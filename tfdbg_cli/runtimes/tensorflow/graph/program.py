"""A TensorFlow graph as steps to interpret. Tensors have one name throughout, and a variable's handle has its name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from tfdbg_cli.runtimes.tensorflow import nodes
from tfdbg_cli.trace.model import Compute, Node
from tfdbg_cli.trace.op_kind import OpKind


class Kind(Enum):
    PURE = auto()  # ops on variables too
    EFFECT = auto()  # must run only once, so its outputs are taken from the program's own call
    TOKEN = auto()  # computes nothing: it orders other ops, or passes a variable's handle on
    CONTAINER = auto()  # puts tensors in a list, or takes them out
    CALL = auto()
    BRANCH = auto()
    WHILE = auto()
    EACH = auto()  # a `for` loop over a dataset: its body starts with an effect for each part of the element
    FRAME = auto()  # a loop made of Switch and Merge
    SWITCH = auto()
    MERGE = auto()


@dataclass(slots=True, eq=False)
class Step:
    kind: Kind
    node: Node
    op: Any
    compute: Compute | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    gates: Sequence[str] = ()  # it runs only if these did: ops as `^name`, and handles
    tokens: Sequence[str] = ()  # the gates that it opens
    bodies: Sequence[Block] = ()
    last_reads: list[str] = field(default_factory=list)
    lowered: str = ""  # its kernel's name once TensorFlow has inlined the functions
    tappable: bool = True  # whether the program's own call can give us its outputs


@dataclass(slots=True, eq=False)
class Block:
    steps: list[Step]
    outputs: Sequence[str] = ()
    state: Sequence[str] = ()  # of a loop's condition or body: its names for the loop's variables

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            for body in step.bodies:
                yield from body.walk()
            yield step

    def plan_releases(self, kept: Collection[str]) -> None:
        """Tell each step which of the block's own tensors nothing reads after it."""
        last: dict[str, Step] = dict.fromkeys(self.state, self.steps[0]) if self.steps else {}
        for step in self.steps:
            last.update((name, step) for name in step.node.inputs if name in last)
            last.update((name, step) for name in step.node.outputs)
        for name, step in last.items():
            if name not in kept and name not in self.outputs:
                step.last_reads.append(name)


@dataclass(eq=False)
class Program:
    block: Block
    read: Sequence[str]  # the variables whose values it needs
    written: Sequence[str]
    notices: Sequence[str]
    has_references: bool  # a reference variable is updated in place, under tensors that were read from it
    calls: int = 0
    # By the feeds' shapes: the runs whose values all fitted, and whose replay matched the real call bit for bit.
    exact_replays: Counter[tuple[tuple[int, ...], ...]] = field(default_factory=Counter)
    rounds_differently: bool = False  # a replay did not match, so TensorFlow's rewrites change this graph's bits

    @cached_property
    def steps(self) -> Sequence[Step]:
        return list(self.block.walk())

    @cached_property
    def effects(self) -> Sequence[Step]:
        return [step for step in self.steps if step.kind is Kind.EFFECT]

    @cached_property
    def updated(self) -> Sequence[str]:
        """The variables whose old values a call destroys, and a replay needs."""
        read = set(self.read)
        return [name for name in self.written if name in read]

    @cached_property
    def by_kernel(self) -> Mapping[str, Step]:
        """By every name that a step's kernel may have: its whole path, or the path less the functions around it."""
        steps = [step for step in self.steps if step.kind is not Kind.FRAME]
        return {step.op.name: step for step in steps} | {step.lowered: step for step in steps}

    @cached_property
    def fetchable(self) -> Sequence[Step]:
        """The steps whose outputs a call may give out as well. None, if that could change more than rounding: it stops
        TensorFlow from fusing kernels, which widens float16, and from making log(softmax(x)) and its like stable."""
        steps = [step for step in self.block.steps if _is_worth_fetching(step)]
        is_narrow = any(each.dtype.is_floating and each.dtype.size < 4 for step in steps for each in step.op.outputs)
        is_delicate = any(step.node.kind in (OpKind.LOG, OpKind.EXP) for step in self.steps)
        return () if self.has_references or is_narrow or is_delicate else steps

    @cached_property
    def nodes(self) -> Sequence[Node]:
        shown = [step for step in self.steps if step.kind not in (Kind.TOKEN, Kind.FRAME)]
        nodes.explain([(step.node, step.op) for step in shown])
        return [step.node for step in shown]


def _is_worth_fetching(step: Step) -> bool:
    if step.kind is not Kind.PURE or not step.tappable or step.compute is list or step.node.op == "Const":
        return False
    outputs = step.op.outputs
    return len(outputs) == len(step.node.outputs) > 0 and all(each.dtype.is_numpy_compatible for each in outputs)
