"""Works out which non-finite elements of a tensor's sources account for which of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.findings import NonFinite
from tfdbg_cli.analysis.origin.elements import holds, mask_of
from tfdbg_cli.trace.model import Alias, Execution, Tensor
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.values import Mask, Value


@dataclass(frozen=True)
class Contribution:
    """What one source contributes to the wanted elements. A mask is None if it is unknown, and then all count."""

    source: Tensor
    used: Mask | None = None  # the source's non-finite elements that reach the wanted ones
    explained: Mask | None = None  # the wanted elements that they reach


def contributions(tensor: Tensor, wanted: Mask | None, kind: NonFinite) -> list[Contribution]:
    """The sources whose elements of this kind flow into the wanted elements of a tensor."""
    if tensor.aliases:
        found = [_through_alias(alias, wanted, kind) for alias in tensor.aliases if holds(alias.tensor, kind)]
    elif execution := tensor.producer:
        slots = [slot for slot, source in enumerate(execution.inputs) if holds(source, kind)]
        found = _through_op(execution, slots, tensor, wanted, kind) if slots else []
    else:
        found = []
    return [contribution for contribution in found if contribution.explained is None or contribution.explained.any()]


def _through_alias(alias: Alias, wanted: Mask | None, kind: NonFinite) -> Contribution:
    nonfinite = mask_of(alias.tensor, kind) if alias.exact and wanted is not None else None
    if nonfinite is None or wanted is None:
        return Contribution(alias.tensor)
    take, put = (tuple(slice(None) if at is None else at for at in index) for index in (alias.take, alias.put))
    if nonfinite[take].shape != wanted[put].shape:
        return Contribution(alias.tensor)
    used, explained = np.zeros_like(nonfinite), np.zeros_like(wanted)
    used[take] = explained[put] = nonfinite[take] & wanted[put]
    return Contribution(alias.tensor, used, explained)


def _through_op(
    execution: Execution, slots: Sequence[int], output: Tensor, wanted: Mask | None, kind: NonFinite
) -> list[Contribution]:
    sources = {slot: execution.inputs[slot] for slot in slots}
    masks = {slot: mask_of(source, kind) for slot, source in sources.items()} if wanted is not None else {}
    known = {slot: mask for slot, mask in masks.items() if mask is not None}
    if execution.node.kind is OpKind.TRANSPOSE and slots == [0] and wanted is not None and wanted.all():
        return [Contribution(sources[0])]  # this avoids fetching a value that may have to be recomputed
    if wanted is not None and execution.node.kind in (OpKind.MOVE, OpKind.TRANSPOSE):
        followed = _follow_markers(execution, known, output.slot, wanted) if len(known) == len(slots) else None
        if followed is not None:
            return followed
    found = []
    for slot, source in sources.items():
        flow = _flow(execution, slot, known[slot], wanted) if slot in known and wanted is not None else None
        found.append(Contribution(source, *flow) if flow else Contribution(source))
    return found


def _flow(execution: Execution, slot: int, nonfinite: Mask, wanted: Mask) -> tuple[Mask, Mask] | None:
    """The `used` and `explained` masks for one input. None if the op's kind or the shapes do not tell."""
    node = execution.node
    try:
        if node.kind is OpKind.SELECT and slot in (1, 2):
            condition = execution.inputs[0].value_or_none()
            if condition is not None:
                wanted = wanted & (condition.astype(bool) == (slot == 1))
        if slot and node.kind in (OpKind.QUANTIZE, OpKind.DEQUANTIZE):  # a scale may lie along any axis
            return None
        if node.kind in ELEMENTWISE_KINDS or (node.kind is OpKind.MATMUL and slot == 2):
            explained = np.broadcast_to(nonfinite, wanted.shape) & wanted
            return _unbroadcast(explained, nonfinite.shape), explained
        if node.kind is OpKind.MATMUL:
            return _along_matmul(execution, slot, nonfinite, wanted)
        if slot == 0 and node.kind is OpKind.RESHAPE:
            explained = nonfinite.reshape(wanted.shape) & wanted
            return explained.reshape(nonfinite.shape), explained
        if slot == 0 and node.kind in (OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE):
            return _along_axes(node.axes, nonfinite, wanted)
    except ValueError:
        pass
    return None


def _along_axes(axes: tuple[int, ...] | None, nonfinite: Mask, wanted: Mask) -> tuple[Mask, Mask]:
    nonfinite_lanes = np.asarray(nonfinite.any(axis=axes, keepdims=True))
    if wanted.shape == nonfinite.shape:
        return nonfinite & wanted.any(axis=axes, keepdims=True), wanted & nonfinite_lanes
    return nonfinite & wanted.reshape(nonfinite_lanes.shape), wanted & nonfinite_lanes.reshape(wanted.shape)


def _along_matmul(execution: Execution, slot: int, nonfinite: Mask, wanted: Mask) -> tuple[Mask, Mask] | None:
    """An element of the left operand reaches a whole row of the product, and one of the right a whole column."""
    swapped = execution.node.transposed
    left, right = (
        (*source.shape[:-2], *source.shape[-2:][:: -1 if swap else 1])
        for source, swap in zip(execution.inputs, swapped, strict=False)
    )
    if min(len(left), len(right)) < 2 or left[-1] != right[-2] or wanted.shape[-2:] != (left[-2], right[-1]):
        return None
    summed = -1 if slot == 0 else -2
    nonfinite_lanes = np.asarray(
        (nonfinite.swapaxes(-1, -2) if swapped[slot] else nonfinite).any(axis=summed, keepdims=True)
    )
    explained = np.broadcast_to(nonfinite_lanes, wanted.shape) & wanted
    used_lanes = _unbroadcast(explained, nonfinite_lanes.shape)
    return nonfinite & (used_lanes.swapaxes(-1, -2) if swapped[slot] else used_lanes), explained


def _unbroadcast(mask: Mask, shape: tuple[int, ...]) -> Mask:
    if mask.shape == shape:
        return np.asarray(mask)
    padded = (1,) * (mask.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(mask.any(axis=spread, keepdims=True)).reshape(shape)


def _follow_markers(
    execution: Execution, masks: dict[int, Mask], output_slot: int, wanted: Mask
) -> list[Contribution] | None:
    """For an op that only moves elements: number the non-finite ones, and rerun the op to see where the numbers go.

    A narrow dtype cannot hold large numbers exactly, so each rerun carries one digit of them.
    """
    values = [source.value_or_none() for source in execution.inputs]
    arguments: list[Value] = [value for value in values if value is not None]
    if execution.rerun is None or len(arguments) < len(values):
        return None
    counts = {slot: int(np.count_nonzero(mask)) for slot, mask in masks.items()}
    total = sum(counts.values())
    numbers = dict(zip(masks, np.split(np.arange(1, total + 1), np.cumsum(list(counts.values()))), strict=False))
    # Every float of this size holds the integers below `base` exactly.
    base = {1: 4, 2: 256}.get(min(arguments[slot].itemsize for slot in masks), 1 << 24)
    landed = np.zeros(np.count_nonzero(wanted), np.int64)
    place = 1
    while place <= total:
        for slot, mask in masks.items():
            arguments[slot] = np.zeros(mask.shape, arguments[slot].dtype)
            arguments[slot][mask] = numbers[slot] // place % base
        try:
            digits = execution.rerun(arguments)[output_slot][wanted].real.astype(np.float64)
        except Exception:  # the caller falls back on blaming whole inputs
            return None
        landed += np.where(np.isfinite(digits), digits, 0).astype(np.int64) * place
        place *= base
    found = []
    for slot, mask in masks.items():
        used, explained = np.zeros_like(mask), np.zeros_like(wanted)
        used[mask] = np.isin(numbers[slot], landed)
        explained[wanted] = np.isin(landed, numbers[slot])
        found.append(Contribution(execution.inputs[slot], used, explained))
    return found
