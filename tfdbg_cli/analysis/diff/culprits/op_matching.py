"""Matches the nodes of the two sides of a region with each other, to find those that only one side has."""

from collections.abc import Iterator, Sequence

from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.details import canonical_op
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import is_inexact

_NOT_COMPUTING = {*MOVING_KINDS, OpKind.CAST, OpKind.CONTROL}
# Two ops of one of these kinds may still compute quite different things.
_VAGUE = {OpKind.ELEMENTWISE, OpKind.SATURATING, OpKind.OTHER}
_SCALING = {OpKind.MULTIPLY, OpKind.DIVIDE, OpKind.SQRT, OpKind.RSQRT, OpKind.RECIPROCAL}
# For each kind of fused op, the kinds of the simple ops that the other side may have in its place.
_PARTS = {
    OpKind.MATMUL: {OpKind.ADD},
    OpKind.CONVOLUTION: {OpKind.ADD},
    OpKind.ATTENTION: {OpKind.MATMUL, OpKind.SOFTMAX, OpKind.ADD, OpKind.SELECT, *_SCALING},
    OpKind.NORMALIZE: {OpKind.REDUCE, OpKind.SUBTRACT, OpKind.POWER, OpKind.ADD, OpKind.SELECT, *_SCALING},
    OpKind.SOFTMAX: {OpKind.REDUCE, OpKind.SUBTRACT, OpKind.EXP, OpKind.DIVIDE},
}


def is_same_op(execution: Execution, other: Execution) -> bool:
    """Whether both are the very same op of one runtime, so that their attributes and inputs can be compared."""
    return execution.node.op == other.node.op


def is_equivalent_op(execution: Execution, other: Execution) -> bool:
    """Whether both are the same op, perhaps as two runtimes spell it."""
    return canonical_op(execution.node) == canonical_op(other.node)


def _is_same_kind(execution: Execution, other: Execution) -> bool:
    return execution.node.kind is other.node.kind and execution.node.kind not in _VAGUE


def unmatched_nodes(mine: Sequence[Execution], others: Sequence[Execution]) -> tuple[list[Execution], list[Execution]]:
    """The computing nodes of each side that have no counterpart on the other.

    Nodes are matched by op, then by kind. Last, a fused op accounts for the simple ops that it can be written as.
    """
    sides = [[execution for execution in side if computes(execution)] for side in (mine, others)]
    only_ours, only_theirs = sides[0].copy(), sides[1].copy()
    for matches in (is_equivalent_op, _is_same_kind):
        for execution in only_ours[::-1]:
            if twin := next((candidate for candidate in reversed(only_theirs) if matches(candidate, execution)), None):
                only_ours.remove(execution)
                only_theirs.remove(twin)
    for side, fused_side, spare in ((only_ours, sides[1], only_theirs), (only_theirs, sides[0], only_ours)):
        for fused in fused_side:
            has_parts = fused in spare or len(fused.inputs) > 2
            parts = _PARTS.get(fused.node.kind, set()) if has_parts and _fuse_differently(mine, others) else set()
            if covered := [part for part in side if part.node.kind in parts]:
                side[:] = [part for part in side if part not in covered]
                spare[:] = [execution for execution in spare if execution is not fused]
    # Scalars go last, since a scale that one side computes from a shape is often just a literal on the other.
    return sorted(only_ours, key=lambda execution: size_of(execution.outputs[0]) == 1), only_theirs


def _fuse_differently(mine: Sequence[Execution], others: Sequence[Execution]) -> bool:
    """Whether the sides use different fused ops. If they use the same ones, an op that one lacks is really missing."""
    ops = [{execution.node.op for execution in side if execution.node.kind in _PARTS} for side in (mine, others)]
    return ops[0] != ops[1]


def computes(execution: Execution) -> bool:
    """Whether a node does floating-point arithmetic, and does not just move data or work out a shape."""
    return execution.node.kind not in _NOT_COMPUTING and any(is_inexact(output.dtype) for output in execution.outputs)


def equivalent_nodes(mine: Sequence[Execution], others: Sequence[Execution]) -> Iterator[tuple[Execution, Execution]]:
    """Match each subject node with the first equivalent reference node that is still free."""
    free = list(others)
    for execution in mine:
        if twin := next((candidate for candidate in free if is_equivalent_op(candidate, execution)), None):
            free.remove(twin)
            yield execution, twin
