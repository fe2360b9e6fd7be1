"""A TensorFlow graph as a list of instructions to interpret.

A tensor keeps one name, even inside the functions that it is passed to. A variable's handle has the variable's name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow.graph.phases import assign_phases
from tfdbg_cli.trace.model import Compute, Node
from tfdbg_cli.trace.ops.kinds import OpKind


@dataclass(frozen=True)
class TrainingRole:
    """What a call of a graph does for training."""

    differentiates: bool = False
    updates: bool = False
    counters: tuple[str, ...] = ()  # the variables in which optimizers count the graph's updates
    updates_in_loop: bool = False  # one call may make many updates, as with Keras's `steps_per_execution`


class InstructionKind(Enum):
    """How the interpreter runs an instruction."""

    PURE = auto()  # can be computed again; so can an op on variables, given their values
    EFFECT = auto()  # must run only once, so its outputs are taken from the real call
    NO_OP = auto()  # computes nothing: it orders other ops, or passes a variable's handle on
    CONTAINER = auto()  # puts tensors in a list, or takes them out
    CALL = auto()
    BRANCH = auto()
    WHILE = auto()
    DATASET_LOOP = auto()  # a `for` loop over a dataset: its body starts with an effect for each part of the element
    FRAME = auto()  # a loop made of Switch and Merge
    SWITCH = auto()
    MERGE = auto()


@dataclass(slots=True, eq=False)
class Instruction:
    """One op of the graph, with all that is needed to replay it."""

    kind: InstructionKind
    node: Node
    op: tf.Operation  # None for a FRAME
    compute: Compute | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    control_inputs: Sequence[str] = ()  # it runs only if all of these are live: `^op`, or `^op:0` for a handle
    control_outputs: Sequence[str] = ()  # the control inputs that become live when it runs
    bodies: Sequence[Block] = ()
    last_reads: list[str] = field(default_factory=list)  # the tensors that nothing reads after it
    lowered: str = ""  # its kernel's name once TensorFlow has inlined the functions
    tappable: bool = True  # whether the real call can give us its outputs


@dataclass(slots=True, eq=False)
class Block:
    """Instructions in running order: the whole graph, or the body of a call, a branch or a loop."""

    instructions: list[Instruction]
    outputs: Sequence[str] = ()
    state: Sequence[str] = ()  # in a loop's condition or body, the names of the loop's variables

    @property
    def graph(self) -> tf.Graph | None:
        return next((instruction.op.graph for instruction in self.instructions if instruction.op is not None), None)

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, with those of a body before the instruction that owns it."""
        for instruction in self.instructions:
            for body in instruction.bodies:
                yield from body.walk()
            yield instruction

    def plan_releases(self, kept: Collection[str]) -> None:
        """Fill in each instruction's `last_reads`, leaving out `kept` and the block's outputs."""
        last: dict[str, Instruction] = dict.fromkeys(self.state, self.instructions[0]) if self.instructions else {}
        for instruction in self.instructions:
            last.update((name, instruction) for name in instruction.node.inputs if name in last)
            last.update((name, instruction) for name in instruction.node.outputs)
        for name, instruction in last.items():
            if name not in kept and name not in self.outputs:
                instruction.last_reads.append(name)


@dataclass(eq=False)
class Program:
    """A graph that has been read. It is shared by all calls with the same fetches and feed names."""

    block: Block
    read: Sequence[str]  # the variables whose values it needs
    written: Sequence[str]
    notices: Sequence[str]
    has_references: bool  # it has reference variables, whose updates also change the tensors read from them
    calls: int = 0
    role: TrainingRole | None = None  # worked out at the first call
    # For each set of feed shapes, how many runs kept all their values and were replayed bit for bit.
    exact_replays: Counter[tuple[tuple[int, ...], ...]] = field(default_factory=Counter)
    rounds_differently: bool = False  # a replay did not match, so TensorFlow's rewrites change this graph's bits

    @cached_property
    def instructions(self) -> Sequence[Instruction]:
        return list(self.block.walk())

    @cached_property
    def effects(self) -> Sequence[Instruction]:
        return [instruction for instruction in self.instructions if instruction.kind is InstructionKind.EFFECT]

    @cached_property
    def updated(self) -> Sequence[str]:
        """The variables whose old values a call destroys, and a replay needs."""
        read = set(self.read)
        return [name for name in self.written if name in read]

    @cached_property
    def by_kernel(self) -> Mapping[str, Instruction]:
        """The instructions, by both names that a kernel may have: with the functions around it, and without."""
        instructions = [
            instruction for instruction in self.instructions if instruction.kind is not InstructionKind.FRAME
        ]
        return {instruction.op.name: instruction for instruction in instructions} | {
            instruction.lowered: instruction for instruction in instructions
        }

    @cached_property
    def fetchable(self) -> Sequence[Instruction]:
        """The instructions whose outputs the real call may return too, so that they need not be computed again.

        Fetching a tensor stops TensorFlow from fusing kernels, which computes float16 in wider floats, and from
        rewriting log(softmax(x)) and the like into stable forms. Where that could change more than rounding, nothing is
        fetchable.
        """
        instructions = [instruction for instruction in self.block.instructions if _is_worth_fetching(instruction)]
        is_narrow = any(
            tensor.dtype.is_floating and tensor.dtype.size < 4
            for instruction in instructions
            for tensor in instruction.op.outputs
        )
        has_log_or_exp = any(instruction.node.kind in (OpKind.LOG, OpKind.EXP) for instruction in self.instructions)
        return () if self.has_references or is_narrow or has_log_or_exp else instructions

    @cached_property
    def nodes(self) -> Sequence[Node]:
        shown = [
            instruction
            for instruction in self.instructions
            if instruction.kind not in (InstructionKind.NO_OP, InstructionKind.FRAME)
        ]
        assign_phases([(instruction.node, instruction.op) for instruction in shown])
        return [instruction.node for instruction in shown]


def _is_worth_fetching(instruction: Instruction) -> bool:
    if (
        instruction.kind is not InstructionKind.PURE
        or not instruction.tappable
        or instruction.compute is list
        or instruction.node.op == "Const"
    ):
        return False
    outputs = instruction.op.outputs
    return len(outputs) == len(instruction.node.outputs) > 0 and all(
        tensor.dtype.is_numpy_compatible for tensor in outputs
    )
