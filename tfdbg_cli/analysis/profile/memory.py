"""Estimates the peak of live tensor memory, taking each tensor to be freed just after its last use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import is_view
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import dense_bytes


@dataclass(frozen=True)
class Peak:
    """The moment at which most memory is live. Feeds and weights, which live for the whole run, are not counted."""

    size: int
    execution: Execution
    alive: Sequence[tuple[Tensor, int]]  # with its bytes, largest first


def peak_memory(run: Run) -> Peak | None:
    end = len(run.executions)
    buffer_of: dict[Tensor, int] = {}
    owners: list[Tensor] = []
    born: list[int] = []
    last_read: list[int] = []
    for position, execution in enumerate(run.executions):
        for tensor in execution.inputs:
            if (buffer := buffer_of.get(tensor)) is not None:
                last_read[buffer] = position
        for tensor in execution.outputs:
            if shared := _shares_memory_with(tensor, execution):
                if shared in buffer_of:
                    last_read[buffer_of.setdefault(tensor, buffer_of[shared])] = position
            else:
                buffer_of[tensor] = len(owners)
                owners.append(tensor)
                born.append(position)
                last_read.append(position)
    if not owners:
        return None
    for result in run.results:
        if result in buffer_of:
            last_read[buffer_of[result]] = end - 1
    sizes = np.array([dense_bytes(tensor.dtype, tensor.shape) for tensor in owners])
    first, last = np.array(born), np.array(last_read)
    live = np.cumsum(np.bincount(first, sizes, end + 1) - np.bincount(last + 1, sizes, end + 1))
    moment = int(live.argmax())
    alive = sorted(np.flatnonzero((first <= moment) & (moment <= last)), key=lambda buffer: -sizes[buffer])
    return Peak(int(live[moment]), run.executions[moment], [(owners[buffer], int(sizes[buffer])) for buffer in alive])


def _shares_memory_with(tensor: Tensor, execution: Execution) -> Tensor | None:
    """A view, an in-place write or a loop's result allocates nothing."""
    if len(tensor.aliases) == 1:
        return tensor.aliases[0].tensor
    if tensor.version:
        return next((source for source in execution.inputs if source.name == tensor.name), None)
    node = execution.node
    shares = node.kind is OpKind.RESHAPE or (node.kind in MOVING_KINDS and is_view(node))
    return execution.inputs[0] if shares and execution.inputs else None
