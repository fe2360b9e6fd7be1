"""Measures how much each layer's output changes when its own inputs and weights are rounded to int8."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.diff.flow import is_weight_or_literal
from tfdbg_cli.analysis.diff.metrics import MAX_ERROR, ErrorMetrics
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS, OpKind
from tfdbg_cli.trace.values import Value

_ACTIVATION_LEVELS = 255


@dataclass(frozen=True)
class LayerError:
    execution: Execution
    error: float  # relative


def is_layer(execution: Execution) -> bool:
    """Whether it is a matrix product or a convolution with a stored float32 weight."""
    multiplies = execution.node.kind in LINEAR_KINDS
    return multiplies and any(map(_is_matrix_of_weights, execution.inputs))


def layer_errors(executions: list[Execution], per_channel: bool = True, weight_bits: int = 8) -> Iterator[LayerError]:
    """An execution is left out if it cannot be run again."""
    for execution in executions:
        values = [tensor.value_or_none() for tensor in (*execution.inputs, *execution.outputs[:1])]
        *inputs, output = values
        if execution.rerun is None or not execution.outputs or output is None or any(given is None for given in inputs):
            continue
        axis = _channel_axis(execution) if per_channel else None
        rounded = [_rounded(tensor, axis, weight_bits) for tensor in execution.inputs]
        try:
            error = ErrorMetrics(execution.rerun(rounded)[0], output).relative
        except Exception:  # the op refuses the rounded values
            error = MAX_ERROR
        yield LayerError(execution, error)


def _is_matrix_of_weights(tensor: Tensor) -> bool:
    while tensor.producer and tensor.producer.node.kind in (OpKind.RESHAPE, OpKind.TRANSPOSE):
        if not tensor.producer.inputs:
            return False
        tensor = tensor.producer.inputs[0]
    return tensor.dtype == "float32" and len(tensor.shape) > 1 and is_weight_or_literal(tensor)


def _channel_axis(execution: Execution) -> int | None:
    """The axis of a layer's weight along which its output channels lie."""
    node = execution.node
    if node.kind is OpKind.MATMUL:
        return -2 if node.transposed[1] else -1
    return 0 if node.kind is OpKind.CONVOLUTION else None


def _rounded(tensor: Tensor, channel_axis: int | None, weight_bits: int) -> Value:
    """A weight's range is symmetric about 0, and an activation's is not. A bias is stored in 32 bits."""
    value, is_weight = tensor.value(), _is_matrix_of_weights(tensor)
    if tensor.dtype != "float32" or not value.size or (is_weight_or_literal(tensor) and not is_weight):
        return value
    with np.errstate(all="ignore"):
        if is_weight:
            axes = tuple(
                axis for axis in range(value.ndim) if channel_axis is None or axis != channel_axis % value.ndim
            )
            step = np.abs(value).max(axis=axes, keepdims=True) / (2 ** (weight_bits - 1) - 1)
        else:
            step = (value.max(initial=0) - value.min(initial=0)) / _ACTIVATION_LEVELS
        step = np.where(step > 0, step, 1)
        return np.asarray(np.rint(value / step) * step, np.float32)
