"""Chooses the input whose rows are changed, and its axis that runs over the samples."""

import numpy as np

from tfdbg_cli.analysis.audit.flow.graph import behind, kind_of, size_of
from tfdbg_cli.analysis.audit.probes.anatomy import Anatomy, Comparison, is_integer, long_axes
from tfdbg_cli.analysis.audit.probes.samples import Batch
from tfdbg_cli.analysis.audit.probes.tokens import Alignment
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind


def batch_of_tokens(alignment: Alignment) -> Batch | None:
    """For targets that lie ahead of their tokens, which shows which axis is time."""
    rows, comparison = len(alignment.tokens), alignment.comparison
    if rows < 2 or comparison.class_axis is None:
        return None
    shape = list(comparison.prediction.shape)
    shape[comparison.class_axis] = 1
    own = np.isin(np.arange(alignment.lanes.size), alignment.lanes[rows // 2]).reshape(shape)
    axes = [axis for axis, size in enumerate(alignment.source.shape) if size > 1]
    return Batch(alignment.source, axes[alignment.is_sequence_first], own, is_certain=True)


def batch_of(anatomy: Anatomy, prediction: Tensor, comparison: Comparison | None) -> Batch | None:
    """The largest input that has a row for each of the prediction's."""
    count = prediction.shape[0]
    inputs = [
        tensor
        for tensor in anatomy.data_behind(prediction)
        if len(tensor.shape) > 1
        and count in (*tensor.shape[:2], tensor.shape[0] * tensor.shape[1])
        and _is_input(anatomy, tensor)
    ]
    if count < 2 or not inputs:
        return None
    source = max(inputs, key=size_of)  # the oldest of the largest, so before any reshape of the program's
    if count not in source.shape[:2]:
        return Batch(source, 0)
    axis = source.shape.index(count)
    if comparison is None:
        return Batch(source, axis)
    own = (np.arange(count) == count // 2).reshape([-1] + [1] * (len(prediction.shape) - 1))
    keeps_other_axis = source.shape[1 - axis] in prediction.shape[1:]
    return Batch(source, axis, own, len(long_axes(comparison.target.shape)) == 1 or not keeps_other_axis)


def _is_input(anatomy: Anatomy, tensor: Tensor) -> bool:
    """Whether it is the step's input, and not a mask, noise, or a data set that the batch was taken from."""
    if kind_of(behind(tensor)) is OpKind.RANDOM and tensor.role is not Role.FEED and not is_integer(tensor):
        return tensor in anatomy.entries
    return tensor.dtype != "bool" and size_of(tensor) <= max(map(size_of, anatomy.entries))
