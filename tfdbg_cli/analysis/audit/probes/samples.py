"""Changes some rows of a batch, to see whether the predictions for the others move, and which op lets them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from operator import mul

import numpy as np

from tfdbg_cli.analysis.audit.flow.graph import kind_of, size_of
from tfdbg_cli.analysis.audit.probes.anatomy import Anatomy, is_integer, long_axes
from tfdbg_cli.analysis.audit.probes.replay import Replay, Versions, moved, real_value
from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.values import Mask, Value, is_inexact, widened


class Mistake(Enum):
    RESHAPE = auto()  # a reshape stands where a transpose is needed
    SOFTMAX = auto()  # a softmax runs along the batch
    SEQUENCE = auto()  # attention or a recurrence runs along the batch


@dataclass(frozen=True)
class Mixing:
    mistake: Mistake
    culprit: Execution
    first: Execution | None  # the first op with an element that depends on two rows; None if rows only change places
    rows: int


@dataclass(frozen=True)
class Batch:
    """The axis of an input that is taken to run over the samples."""

    source: Tensor
    axis: int
    own: Mask | None = None  # the predictions that belong to its middle row, if that is known
    has_targets_for_rows: bool = False  # there is a target for each row, and not one for each position of a row
    is_certain: bool = False  # the other axis is known to be time


def without_statistics(versions: Versions, given: Sequence[Versions]) -> Versions:
    """An op's outputs as if the batch's statistics had stayed the same: an element moves only if its own input did."""
    before, source = versions[0], given[0]
    if source[0].shape != before.shape:
        return [before] * len(versions)
    return [
        before,
        *(np.where(new != source[0], after, before) for new, after in zip(source[1:], versions[1:], strict=True)),
    ]


class RowProbe:
    """Replays twice along one axis of an input: with one row changed, and with all the others changed.

    An element that moves both times depends on two rows, however its tensor is laid out.
    """

    def __init__(self, anatomy: Anatomy, source: Tensor, axis: int, wanted: Tensor) -> None:
        self._anatomy, self.source, self.axis, self._wanted = anatomy, source, axis, wanted
        self.count = source.shape[axis]
        self.row = self.count // 2
        self.statistics: set[Tensor] = set()  # they pool the rows, as in batch norm, and the change is not passed on
        self._mixed: dict[Tensor, bool] = {}  # each with whether nearly all of what moved in it is mixed
        self._scrambled: dict[Tensor, Execution] = {}  # each with the reshape that broke its rows up
        value = real_value(anatomy.forward, source)
        is_row = (np.arange(self.count) == self.row).reshape([-1] + [1] * (value.ndim - axis - 1))
        other = _other_values(value)
        replay = Replay(
            anatomy.forward, source, [np.where(is_row, other, value), np.where(is_row, value, other)], self._visit
        )
        before, one, others = replay.run([wanted])[wanted]
        if replay.blocked_by:
            raise ValueMissing(f"{replay.blocked_by.node.name} cannot be run again")
        self.by_row, self.by_others = moved(before, one), moved(before, others)

    @property
    def is_mixed(self) -> bool:
        return self._wanted in self._mixed

    @property
    def keeps_rows_apart(self) -> bool:
        return not self.is_mixed and bool(self.by_row.any() and self.by_others.any())

    def _visit(self, tensor: Tensor, versions: Versions, given: Sequence[Versions]) -> Versions:
        before, one, others = versions
        sources = self._anatomy.forward.sources[tensor]
        if before.dtype == object or tensor is self.source:
            return versions
        if ((before != one) & (before != others)).any():
            by_others = moved(before, others)
            if (both := moved(before, one) & by_others).any():
                if self._mixed.keys().isdisjoint(sources) and _is_statistic(tensor, self.count):
                    self.statistics.add(tensor)
                    return without_statistics(versions, given)
                self._mixed[tensor] = bool(both.sum() >= 0.9 * by_others.sum())
        reshape = next((self._scrambled[source] for source in sources if source in self._scrambled), None)
        if not reshape and self._scrambles(tensor, versions):
            reshape = tensor.producer
        if reshape and not self._has_own_axis(moved(before, one)):
            self._scrambled[tensor] = reshape
        return versions

    def _scrambles(self, tensor: Tensor, versions: Versions) -> bool:
        """Whether it is a reshape of rows that were in order, which makes a new axis as if for the batch."""
        producer = tensor.producer
        if producer is None or producer.node.kind is not OpKind.RESHAPE or tensor.aliases:
            return False
        old, new = list(long_axes(producer.inputs[0].shape)), list(long_axes(tensor.shape))
        for end in (0, -1):
            while old and new and old[end] == new[end]:
                del old[end], new[end]
        old_cuts, new_cuts = (set(accumulate(shape, mul)) for shape in (old, new))
        regroups = not (old_cuts <= new_cuts or new_cuts <= old_cuts)  # it neither only splits nor only merges
        if not (self.count in new or (regroups and any(size % self.count == 0 for size in new))):
            return False
        mask = moved(*versions[:2])
        was_in_order = self._is_in_order(mask.reshape(producer.inputs[0].shape))
        return was_in_order and (self.count in new or not self._is_in_order(mask))

    def _is_in_order(self, mask: Mask) -> bool:
        """Whether the rows lie along one axis, alone or merged with another. After a gather they may not."""
        for axis, size in enumerate(mask.shape):
            if size % self.count or not len(places := _places(mask, axis)):
                continue
            if (places // (size // self.count) == self.row).all() or (places % self.count == self.row).all():
                return True
        return False

    def _has_own_axis(self, mask: Mask) -> bool:
        axes = [axis for axis, size in enumerate(mask.shape) if size == self.count]
        return any(_places(mask, axis).tolist() == [self.row] for axis in axes)

    def first_mixed(self) -> Tensor:
        """The earliest tensor that depends on two rows and leads to the prediction through others that do."""
        forward, found = self._anatomy.forward, {self._wanted}
        for tensor in reversed(self._mixed):
            if tensor in found:
                found.update(source for source in forward.sources[tensor] if source in self._mixed)
        return min(found, key=forward.order.__getitem__)

    def unusual_statistic(self) -> Execution | None:
        """One that is written out, and of which no running average is kept. It may be a norm along the wrong axis."""
        anatomy, forward = self._anatomy, self._anatomy.forward
        pooled = sorted(self.statistics & anatomy.activations, key=forward.order.__getitem__)
        written_out = [tensor for tensor in pooled if kind_of(tensor) is OpKind.REDUCE]
        if not written_out:
            return None
        unused = forward.downstream(written_out) - forward.upstream(anatomy.losses)
        sizes = set(map(size_of, written_out))
        return None if any(size_of(tensor) in sizes for tensor in unused) else written_out[0].producer

    def scrambled_by(self, tensors: Sequence[Tensor]) -> Execution | None:
        return next((self._scrambled[tensor] for tensor in tensors if tensor in self._scrambled), None)

    def is_thoroughly_mixed(self, tensor: Tensor) -> bool:
        return self._mixed[tensor]


def judge(anatomy: Anatomy, batch: Batch, probe: RowProbe, prediction: Tensor) -> Mixing | None:
    """The mistake that mixes the rows, if they mix in a way that is never meant."""
    source, own = batch.source, batch.own
    if not probe.is_mixed:
        reshape = probe.scrambled_by([prediction])
        if reshape and own is not None and ((probe.by_row & ~own) | (probe.by_others & own)).any():
            return Mixing(Mistake.RESHAPE, reshape, None, probe.count)
        return None
    mixed = probe.first_mixed()
    first = mixed.producer
    if first is None or mixed.aliases:
        return None
    other_axis = 1 - probe.axis
    has_other_axis = len(source.shape) > 1 and source.shape[other_axis] > 1
    if not batch.is_certain and has_other_axis and RowProbe(anatomy, source, other_axis, prediction).keeps_rows_apart:
        return None  # the batch lies along that one
    if reshape := probe.scrambled_by(first.inputs):
        return Mixing(Mistake.RESHAPE, reshape, first, probe.count)
    is_pairwise = long_axes(prediction.shape) == (probe.count, probe.count)
    if own is None or is_pairwise or mixed not in anatomy.activations or probe.count < 3:
        return None
    if _is_softmax(first) and size_of(first.inputs[0]) > probe.count:
        return Mixing(Mistake.SOFTMAX, first, first, probe.count)
    is_sequence = has_other_axis and len(long_axes(source.shape)) == (2 if is_integer(source) else 3)
    if (batch.is_certain or batch.has_targets_for_rows) and is_sequence and _relates_positions(anatomy, probe, mixed):
        # A layer that was meant for the sequence leaves its positions apart. One that relates whole samples, as a
        # contrastive loss does, comes after they have been pooled.
        positions = RowProbe(anatomy, source, other_axis, mixed)
        if any(_is_narrow(positions.by_row, axis) for axis in range(len(mixed.shape))):
            return Mixing(Mistake.SEQUENCE, first, first, probe.count)
    return None


def _relates_positions(anatomy: Anatomy, probe: RowProbe, mixed: Tensor) -> bool:
    """Whether attention or a recurrence made it, and not a blend of chosen rows, as in mixup or along a graph."""
    assert mixed.producer
    kind, inputs = mixed.producer.node.kind, mixed.producer.inputs
    activations = sum(source in anatomy.activations for source in inputs)
    if kind in ELEMENTWISE_KINDS:
        return activations > 1 and probe.is_thoroughly_mixed(mixed)
    if kind is OpKind.OTHER and sum(source in anatomy.weights for source in inputs) > 1:
        return True  # a fused recurrent layer
    is_product = kind in (OpKind.MATMUL, OpKind.OTHER) and mixed.shape.count(probe.count) > 1
    return kind is OpKind.ATTENTION or (is_product and activations > 1 and not any(map(is_integer, inputs)))


def _is_narrow(mask: Mask, axis: int) -> bool:
    """Whether what moved is one short stretch of an axis."""
    places = _places(mask, axis)
    return 0 < len(places) <= mask.shape[axis] // 2 and places[-1] - places[0] < len(places)


def _is_softmax(execution: Execution) -> bool:
    """A fused one, or the sum of exponentials in one that is written out."""
    summed = execution.inputs[0].producer if execution.node.kind is OpKind.REDUCE else None
    return execution.node.kind is OpKind.SOFTMAX or (summed is not None and summed.node.kind is OpKind.EXP)


def _is_statistic(tensor: Tensor, rows: int) -> bool:
    """Whether it is a mean, a variance or the like over the batch, or a normalisation by those."""
    producer = tensor.producer
    if producer is None or tensor.aliases or _is_softmax(producer):
        return False
    kind, large = producer.node.kind, [source for source in producer.inputs if size_of(source) > 1]
    is_smaller = len(large) == 1 and size_of(tensor) * rows <= size_of(large[0])
    return kind in (OpKind.REDUCE, OpKind.NORMALIZE) or (kind is OpKind.OTHER and is_smaller)


def _places(mask: Mask, axis: int) -> Value:
    return np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))


def _other_values(value: Value) -> Value:
    """Another value for each element, within the range of those that are there, so that the model can take it."""
    if is_inexact(value.dtype.name):
        flat = widened(value).ravel()
        blend = 0.6 * flat + 0.4 * np.roll(flat, math.isqrt(flat.size) | 1)
        return blend.reshape(value.shape).astype(value.dtype)
    kinds, ranks = np.unique(value, return_inverse=True)
    return np.roll(kinds, -1)[ranks].reshape(value.shape)
