"""Floating-point operations, from shapes. A multiply-add is two."""

from math import prod

from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import is_inexact

_INDICES_AND_FLAGS = ("int32", "int64", "bool")
_PER_OUTPUT = dict.fromkeys(ELEMENTWISE_KINDS, 1) | {
    **dict.fromkeys([*MOVING_KINDS, OpKind.CAST, OpKind.SELECT, OpKind.CONSTANT, OpKind.UNINITIALISED], 0),
    OpKind.CONTROL: 0,  # its body's nodes count for themselves
    OpKind.SOFTMAX: 5,  # maximum, subtract, exp, sum, divide
    OpKind.NORMALIZE: 7,  # two sums, subtract, square, divide, scale, shift
}


def flops_of(execution: Execution) -> int | None:
    """The runtime's own count if it has one; None if unknown."""
    if execution.flops is not None or not execution.outputs:
        return execution.flops
    node, inputs, output = execution.node, execution.inputs, execution.outputs[0]
    if (per_element := _PER_OUTPUT.get(node.kind)) is not None:
        return per_element * prod(output.shape) if is_inexact(output.dtype) else 0
    if node.kind is OpKind.MATMUL and inputs and (left := inputs[0].shape):
        return 2 * prod(output.shape) * left[-2 if node.transposed[0] and len(left) > 1 else -1]
    if node.kind is OpKind.CONVOLUTION and len(inputs) > 1 and inputs[1].shape[:1] == output.shape[1:2]:
        return 2 * prod(output.shape) * prod(inputs[1].shape[1:])
    if node.kind is OpKind.REDUCE and inputs:
        return prod(inputs[0].shape) if is_inexact(inputs[0].dtype) else 0
    # An op that gives only a few indices or flags is bookkeeping.
    is_bookkeeping = all(tensor.dtype in _INDICES_AND_FLAGS for tensor in execution.outputs) and output.shape[1:] == ()
    return 0 if is_bookkeeping else None
