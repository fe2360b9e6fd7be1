"""Works out what a graph does for training, so that its runs get a kind and a step number."""

from collections import Counter
from collections.abc import Iterable

from tfdbg_cli.runtimes.tensorflow.graph.phases import has_gradient_name
from tfdbg_cli.runtimes.tensorflow.graph.program import InstructionKind, Program, TrainingRole
from tfdbg_cli.runtimes.tensorflow.internals import (
    UPDATE_COUNTER,
)
from tfdbg_cli.trace.values import Value

_OPTIMIZER_OPS = ("Apply", "SparseApply", "ResourceApply", "ResourceSparseApply")
_ADDING_OPS = ("AssignAdd", "AssignAddVariableOp")
_LOOPS = (InstructionKind.WHILE, InstructionKind.DATASET_LOOP, InstructionKind.FRAME)


def training_role(program: Program) -> TrainingRole:
    """Goes by names and data flow. Phases would say more, but they need every op's stack, which is slow to read.

    A graph that computes gradients makes an update only if they reach a weight: it may also write metrics and moving
    averages. In any other graph a write may apply gradients that were passed in, and the segmenter knows if it does.
    """
    written = set(program.written)
    readers = Counter(
        name
        for instruction in program.instructions
        if instruction.kind is not InstructionKind.NO_OP
        for name in instruction.node.inputs
    )
    from_gradients: set[str] = set()
    differentiates = applies_gradients = writes = False
    for instruction in program.instructions:
        node = instruction.node
        is_gradient = has_gradient_name(node)
        differentiates |= is_gradient
        sources = [*node.inputs, *(name for body in instruction.bodies for name in body.outputs)]
        follows_gradient = is_gradient or not from_gradients.isdisjoint(sources)
        if follows_gradient:
            from_gradients.update(node.outputs)
        # A variable that is added to and never read is a counter, or a sum of gradients to be applied later.
        if any(name in written and not (node.op in _ADDING_OPS and readers[name] == 1) for name in node.outputs):
            writes = True
            applies_gradients |= follows_gradient or node.op.startswith(_OPTIMIZER_OPS)
    counters = tuple(filter(UPDATE_COUNTER.fullmatch, program.written))
    loops = [body for instruction in program.instructions if instruction.kind in _LOOPS for body in instruction.bodies]
    in_loop = any(
        name in counters for body in loops for instruction in body.walk() for name in instruction.node.outputs
    )
    updates = applies_gradients if differentiates else writes
    return TrainingRole(differentiates, updates, counters if updates else (), in_loop)


def update_count(counters: Iterable[Value]) -> int:
    """The highest count. A variable that is named like a counter, but is not one integer, is passed over."""
    return max((int(count) for count in counters if not count.shape and count.dtype.kind in "iu"), default=0)
