"""Measures how far apart two values of one shape are."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdbg_cli.trace.values import Value, widened

TOTAL = 2.0  # the largest relative error there is: that of a tensor against its negative
# One channel of many is often several times worse than the whole by chance, so its error counts for less.
CHANNEL_SLACK = 4
_SMALLEST_CHANNEL = 8
_MASK_LEVEL = -9000  # masks are written as anything from -1e4 to -inf
_SMALLEST_SQUARED = 1e-12  # in float32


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
        self._first_nonfinite = 0
        ours, theirs, difference = self._arrays()
        self._squares = _squares(ours), _squares(theirs), _squares(difference)
        self._dot = float(np.vdot(ours, theirs).real)

    def _arrays(self) -> tuple[Value, Value, Value]:
        """Made again for each later question, since keeping them for every pair would double the memory."""
        ours, theirs = (_numbers(each).reshape(-1) for each in self._given)
        with np.errstate(all="ignore"):
            largest = max(float(np.abs([each.min(initial=0), each.max(initial=0)]).max()) for each in (ours, theirs))
            if not (largest < -_MASK_LEVEL and largest > _SMALLEST_SQUARED and _finite_sum(ours, theirs)):
                ours, theirs = self._tamed(ours, theirs)
            difference = ours - theirs
            if self._atol:
                difference = np.maximum(np.abs(difference) - self._atol, 0)
        return ours, theirs, difference

    def _tamed(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        """In doubles, without the elements whose squares would drown or spoil the rest."""
        ours, theirs = (each.astype(np.promote_types(each.dtype, np.float64)) for each in (ours, theirs))
        level = -1e30
        if self._masks and all(_is_one_sided(each) for each in (ours, theirs)):
            level = _MASK_LEVEL
        agree = ((ours.real <= level) & (theirs.real <= level)) | (np.isnan(ours) & np.isnan(theirs))
        agree |= np.isinf(ours) & (ours == theirs)
        clash = ~(agree | (np.isfinite(ours) & np.isfinite(theirs)))
        self.nonfinite, self._first_nonfinite = int(clash.sum()), int(clash.argmax()) if clash.size else 0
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
        ours, theirs, _ = self._squares
        return max(min(self._dot / math.sqrt(ours) / math.sqrt(theirs), 1), -1) if ours and theirs else None

    @property
    def snr(self) -> float:
        """In decibels."""
        return -20 * math.log10(self.relative) if self.relative else math.inf

    @cached_property
    def worst(self) -> tuple[tuple[int, ...], float]:
        """The index of the element that differs most, and by how much."""
        difference = np.abs(self._arrays()[2])
        if not difference.size:
            return (), 0.0
        place = self._first_nonfinite if self.nonfinite else int(difference.argmax())
        index = tuple(map(int, np.unravel_index(place, self.shape)))
        return index, math.inf if self.nonfinite else float(difference[place]) + self._atol * bool(difference[place])

    @cached_property
    def channel(self) -> Channel | None:
        """The slice, along any axis, with the largest relative error."""
        size = math.prod(self.shape)
        axes = [axis for axis, count in enumerate(self.shape) if count > 1 and size >= count * _SMALLEST_CHANNEL]
        if not (axes and self._squares[2]) or self.nonfinite:
            return None
        arrays = [np.abs(each) if each.dtype.kind == "c" else each for each in self._arrays()]
        found = []
        for axis in axes:
            count = self.shape[axis]
            grouped = (each.reshape(math.prod(self.shape[:axis]), count, -1) for each in arrays)
            ours, theirs, difference = (np.sqrt(np.einsum("ijk,ijk->j", each, each)) for each in grouped)
            excess = difference - self._noise * math.sqrt(max(self._squares[:2]) / count)
            with np.errstate(all="ignore"):
                errors = np.nan_to_num(np.where(excess > 0, excess / np.maximum(ours, theirs), 0), posinf=TOTAL)
            found.append(Channel(axis, int(errors.argmax()), float(errors.max())))
        return max(found, key=lambda channel: channel.error)

    @property
    def is_local(self) -> bool:
        """Whether one channel is far worse than the whole."""
        return self.error > self.relative

    @property
    def error(self) -> float:
        """The one figure that verdicts and rankings use."""
        return max(self.relative, self.channel.error / CHANNEL_SLACK if self.channel else 0)


def mismatch() -> Gap:
    """Of values that cannot be laid side by side."""
    return Gap(np.array(1.0), np.array(-1.0))


def _numbers(value: Value) -> Value:
    value = widened(value)
    return value if value.dtype.kind in "fc" else value.astype(np.float64)


def _squares(flat: Value) -> float:
    return float(np.vdot(flat, flat).real)


def _finite_sum(ours: Value, theirs: Value) -> bool:
    return math.isfinite(_squares(ours) + _squares(theirs))


def _is_one_sided(flat: Value) -> bool:
    """A mask, or scores with a mask added, as against data that is merely large."""
    real = flat.real[~np.isnan(flat)]
    return real.size > 1 and bool(real.max() < 0.1 * -real.min())
