"""Measures how far apart two values of one shape are."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdbg_cli.trace.values import Value, position_of, widened

TOTAL = 2.0  # the largest relative error there is: that of a tensor against its negative
# One channel of many is often several times worse than the whole by chance, so its error counts for less.
CHANNEL_SLACK = 4
_SMALLEST_CHANNEL = 8
MASK_LEVEL = -9000  # masks are written as anything from -1e4 to -inf
_SMALLEST_SQUARE = 1e-24  # that float32 sums well


@dataclass(frozen=True)
class Channel:
    axis: int
    index: int
    error: float


class Gap:
    """Relative errors are root-mean-square differences over the larger side's root mean square, so they are symmetric.

    `noise` is the share of the whole tensor's magnitude that rounding may leave in any channel, however small.
    With `masks`, hugely negative elements are equal whatever their values.
    """

    sampled = False

    def __init__(
        self, subject: Value, reference: Value, noise: float = 0.0, atol: float = 0.0, masks: bool = False
    ) -> None:
        self.shape = subject.shape
        self._noise, self._atol, self._masks = noise, atol, masks
        self._given = subject, reference
        self.nonfinite = 0  # elements that are NaN or Inf on one side only
        self._clashes: Value | None = None
        ours, theirs = self._flat()
        with np.errstate(all="ignore"):
            squares = _squares(ours), _squares(theirs)
            self._is_wild = not (_SMALLEST_SQUARE < sum(squares) < MASK_LEVEL**2) and not _is_ordinary(ours, theirs)
            ours, theirs, difference = self._arrays()
            squares = (_squares(ours), _squares(theirs)) if self._is_wild else squares
            self._squares = *squares, _squares(difference)

    def _flat(self) -> tuple[Value, Value]:
        return _numbers(self._given[0]).reshape(-1), _numbers(self._given[1]).reshape(-1)

    def _arrays(self) -> tuple[Value, Value, Value]:
        """Made again for each later question, since keeping them for every pair would double the memory."""
        ours, theirs = self._tamed(*self._flat()) if self._is_wild else self._flat()
        with np.errstate(all="ignore"):
            difference = ours - theirs
            if self._atol:
                difference = np.maximum(np.abs(difference) - self._atol, 0)
        return ours, theirs, difference

    def _tamed(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        """In doubles, without the elements whose squares would drown or spoil the rest."""
        ours, theirs = (each.astype(np.promote_types(each.dtype, np.float64)) for each in (ours, theirs))
        level = -1e30
        if self._masks and all(_is_one_sided(each) for each in (ours, theirs)):
            level = MASK_LEVEL
        agree = ((ours.real <= level) & (theirs.real <= level)) | (np.isnan(ours) & np.isnan(theirs))
        agree |= np.isinf(ours) & (ours == theirs)
        clash = ~(agree | (np.isfinite(ours) & np.isfinite(theirs)))
        self.nonfinite = int(clash.sum())
        self._clashes = clash if self.nonfinite else None
        ours[agree | clash] = theirs[agree | clash] = 0
        return ours, theirs

    @property
    def relative(self) -> float:
        if self.nonfinite:
            return TOTAL
        ours, theirs, difference = self._squares
        ratio = math.sqrt(difference / max(ours, theirs)) if difference else 0.0
        return ratio if math.isfinite(ratio) else TOTAL

    @property
    def rms(self) -> float:
        return math.sqrt(self._squares[2] / max(math.prod(self.shape), 1))

    @property
    def cosine(self) -> float | None:
        ours, theirs, difference = self._squares
        dot = (ours + theirs - difference) / 2
        return max(min(dot / math.sqrt(ours) / math.sqrt(theirs), 1), -1) if ours and theirs else None

    @property
    def snr(self) -> float:
        """In decibels."""
        return -20 * math.log10(self.relative) if self.relative else math.inf

    def differences(self) -> Value:
        """How far apart each element is, in flat order; infinitely where only one side is finite."""
        difference = np.abs(self._arrays()[2])
        return difference if self._clashes is None else np.where(self._clashes, np.inf, difference)

    @cached_property
    def worst(self) -> tuple[tuple[int, ...], float]:
        """The index of the element that differs most, and by how much."""
        difference = self.differences()
        if not difference.size:
            return (), 0.0
        return position_of(int(difference.argmax()), self.shape), float(difference.max())

    @cached_property
    def channel(self) -> Channel | None:
        """The slice, along any axis, with the largest relative error."""
        size = math.prod(self.shape)
        axes = [axis for axis, count in enumerate(self.shape) if count > 1 and size >= count * _SMALLEST_CHANNEL]
        if not (axes and self._squares[2]) or self.nonfinite:
            return None
        arrays = [np.abs(each) if each.dtype.kind == "c" else each for each in self._arrays()[1:]]
        found = []
        for axis in axes:
            count = self.shape[axis]
            floor = self._noise * math.sqrt(max(self._squares[:2]) / count)
            if self._squares[2] <= floor**2:
                continue
            theirs, difference = (_norms_along(each, self.shape, axis) for each in arrays)
            with np.errstate(all="ignore"):
                errors = np.where(difference > floor, (difference - floor) / np.maximum(theirs, difference), 0)
            found.append(Channel(axis, int(errors.argmax()), min(1.0, float(errors.max()))))
        return max(found, key=lambda channel: channel.error, default=None)

    @property
    def is_local(self) -> bool:
        """Whether one channel is far worse than the whole."""
        return self.error > self.relative

    @property
    def error(self) -> float:
        """The one figure that verdicts and rankings use."""
        if self.relative * CHANNEL_SLACK >= 1:
            return self.relative
        return max(self.relative, self.channel.error / CHANNEL_SLACK if self.channel else 0)


def mismatch() -> Gap:
    """Of values that cannot be laid side by side."""
    return Gap(np.array(1.0), np.array(-1.0))


def _numbers(value: Value) -> Value:
    value = widened(value)
    return value if value.dtype.kind in "fc" else value.astype(np.float64)


def _squares(flat: Value) -> float:
    # Not through BLAS, whose threads cost more than they save here.
    real = np.abs(flat) if flat.dtype.kind == "c" else flat
    return float(np.einsum("i,i", real, real))


def _norms_along(flat: Value, shape: tuple[int, ...], axis: int) -> Value:
    grouped = flat.reshape(math.prod(shape[:axis]), shape[axis], -1)
    if grouped.shape[2] == 1:
        return np.asarray(np.sqrt(np.einsum("ij,ij->j", grouped[..., 0], grouped[..., 0])))
    return np.asarray(np.sqrt(np.einsum("ijk,ijk->j", grouped, grouped)))


def _is_ordinary(ours: Value, theirs: Value) -> bool:
    """Whether all are finite, none is as large as a mask, and their squares do not vanish."""
    largest = np.abs([(each.min(initial=0), each.max(initial=0)) for each in (ours, theirs)]).max()
    return bool(largest == 0 or math.sqrt(_SMALLEST_SQUARE) < largest < -MASK_LEVEL)


def _is_one_sided(flat: Value) -> bool:
    """A mask, or scores with a mask added, as against data that is merely large."""
    real = flat.real[~np.isnan(flat)]
    return real.size > 1 and bool(real.max() < 0.1 * -real.min())
