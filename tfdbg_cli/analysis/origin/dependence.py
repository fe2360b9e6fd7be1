"""Which bad elements of a tensor's sources account for which of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.findings import NonFinite
from tfdbg_cli.analysis.origin.elements import holds, mask_of
from tfdbg_cli.trace.model import Alias, Execution, Tensor
from tfdbg_cli.trace.op_kind import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.values import Mask, Value


@dataclass(frozen=True)
class Contribution:
    """A mask of None stands for all the elements in question."""

    source: Tensor
    used: Mask | None = None  # the source's bad elements that matter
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
    return [each for each in found if each.explained is None or each.explained.any()]


def _through_alias(alias: Alias, wanted: Mask | None, kind: NonFinite) -> Contribution:
    bad = mask_of(alias.tensor, kind) if alias.exact and wanted is not None else None
    if bad is None or wanted is None:
        return Contribution(alias.tensor)
    take, put = (tuple(slice(None) if at is None else at for at in index) for index in (alias.take, alias.put))
    if bad[take].shape != wanted[put].shape:
        return Contribution(alias.tensor)
    used, explained = np.zeros_like(bad), np.zeros_like(wanted)
    used[take] = explained[put] = bad[take] & wanted[put]
    return Contribution(alias.tensor, used, explained)


def _through_op(
    execution: Execution, slots: Sequence[int], output: Tensor, wanted: Mask | None, kind: NonFinite
) -> list[Contribution]:
    sources = {slot: execution.inputs[slot] for slot in slots}
    masks = {slot: mask_of(source, kind) for slot, source in sources.items()} if wanted is not None else {}
    known = {slot: mask for slot, mask in masks.items() if mask is not None}
    if execution.node.kind is OpKind.TRANSPOSE and slots == [0] and wanted is not None and wanted.all():
        return [Contribution(sources[0])]  # spares fetching a value that may have to be recomputed
    if wanted is not None and execution.node.kind in (OpKind.MOVE, OpKind.TRANSPOSE):
        followed = _follow_markers(execution, known, output.slot, wanted) if len(known) == len(slots) else None
        if followed is not None:
            return followed
    found = []
    for slot, source in sources.items():
        flow = _flow(execution, slot, known[slot], wanted) if slot in known and wanted is not None else None
        found.append(Contribution(source, *flow) if flow else Contribution(source))
    return found


def _flow(execution: Execution, slot: int, bad: Mask, wanted: Mask) -> tuple[Mask, Mask] | None:
    """The used and the explained elements; None where the shapes do not fit the op's meaning."""
    node = execution.node
    try:
        if node.kind is OpKind.SELECT and slot in (1, 2):
            condition = execution.inputs[0].value_or_none()
            if condition is not None:
                wanted = wanted & (condition.astype(bool) == (slot == 1))
        if slot and node.kind in (OpKind.QUANTIZE, OpKind.DEQUANTIZE):  # a scale may lie along any axis
            return None
        if node.kind in ELEMENTWISE_KINDS or (node.kind is OpKind.MATMUL and slot == 2):
            explained = np.broadcast_to(bad, wanted.shape) & wanted
            return _unbroadcast(explained, bad.shape), explained
        if node.kind is OpKind.MATMUL:
            return _along_matmul(execution, slot, bad, wanted)
        if slot == 0 and node.kind is OpKind.RESHAPE:
            explained = bad.reshape(wanted.shape) & wanted
            return explained.reshape(bad.shape), explained
        if slot == 0 and node.kind in (OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE):
            return _along_axes(node.axes, bad, wanted)
    except ValueError:
        pass
    return None


def _along_axes(axes: tuple[int, ...] | None, bad: Mask, wanted: Mask) -> tuple[Mask, Mask]:
    bad_lanes = np.asarray(bad.any(axis=axes, keepdims=True))
    if wanted.shape == bad.shape:
        return bad & wanted.any(axis=axes, keepdims=True), wanted & bad_lanes
    return bad & wanted.reshape(bad_lanes.shape), wanted & bad_lanes.reshape(wanted.shape)


def _along_matmul(execution: Execution, slot: int, bad: Mask, wanted: Mask) -> tuple[Mask, Mask] | None:
    """A bad element spoils its row if it is on the left, and its column if it is on the right."""
    swapped = execution.node.transposed
    left, right = (
        (*source.shape[:-2], *source.shape[-2:][:: -1 if swap else 1])
        for source, swap in zip(execution.inputs, swapped, strict=False)
    )
    if min(len(left), len(right)) < 2 or left[-1] != right[-2] or wanted.shape[-2:] != (left[-2], right[-1]):
        return None
    summed = -1 if slot == 0 else -2
    bad_lanes = np.asarray((bad.mT if swapped[slot] else bad).any(axis=summed, keepdims=True))
    explained = np.broadcast_to(bad_lanes, wanted.shape) & wanted
    used_lanes = _unbroadcast(explained, bad_lanes.shape)
    return bad & (used_lanes.mT if swapped[slot] else used_lanes), explained


def _unbroadcast(mask: Mask, shape: tuple[int, ...]) -> Mask:
    if mask.shape == shape:
        return np.asarray(mask)
    padded = (1,) * (mask.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(mask.any(axis=spread, keepdims=True)).reshape(shape)


def _follow_markers(
    execution: Execution, masks: dict[int, Mask], output_slot: int, wanted: Mask
) -> list[Contribution] | None:
    """Number the bad elements, and let the op itself carry the numbers, a digit at a time, to where they land."""
    values = [source.value_or_none() for source in execution.inputs]
    arguments: list[Value] = [value for value in values if value is not None]
    if execution.rerun is None or len(arguments) < len(values):
        return None
    counts = {slot: int(np.count_nonzero(mask)) for slot, mask in masks.items()}
    total = sum(counts.values())
    numbers = dict(zip(masks, np.split(np.arange(1, total + 1), np.cumsum(list(counts.values()))), strict=False))
    # The largest count that every float of this size holds exactly.
    base = {1: 4, 2: 256}.get(min(arguments[slot].itemsize for slot in masks), 1 << 24)
    landed = np.zeros(np.count_nonzero(wanted), np.int64)
    place = 1
    while place <= total:
        for slot, mask in masks.items():
            arguments[slot] = np.zeros(mask.shape, arguments[slot].dtype)
            arguments[slot][mask] = numbers[slot] // place % base
        try:
            digits = execution.rerun(arguments)[output_slot][wanted].real.astype(np.float64)
        except Exception:  # whatever a runtime raises, the coarser answer still stands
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
