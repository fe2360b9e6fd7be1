"""Measures how far apart two values of one shape are."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdbg_cli.trace.values import Value, position_of, widened

MAX_ERROR = 2.0  # the largest relative error there is: that of a tensor against its negative
# One channel of many is often several times worse than the whole by chance, so its error counts for less.
CHANNEL_SLACK = 4
_SMALLEST_CHANNEL = 8
MASK_LEVEL = -9000  # masks are written as anything from -1e4 to -inf
_SMALLEST_SQUARE = 1e-24  # smaller squares lose accuracy when they are summed in float32


@dataclass(frozen=True)
class Channel:
    axis: int
    index: int
    error: float


class ErrorMetrics:
    """How far apart two arrays of one shape are. It keeps both arrays, which must not change afterwards.

    The relative error is the RMS of the difference over the RMS of the larger array, so it is symmetric.

    `noise` is the error that any channel may have from rounding alone, as a fraction of the whole array's magnitude.
    `atol` is subtracted from each element's difference. With `masks`, all hugely negative elements count as equal.
    """

    sampled = False  # set by a caller that measured samples or statistics in place of whole values

    def __init__(
        self, subject: Value, reference: Value, noise: float = 0.0, atol: float = 0.0, masks: bool = False
    ) -> None:
        self.shape = subject.shape
        self._noise, self._atol, self._masks = noise, atol, masks
        self._values = subject, reference
        self.nonfinite = 0  # elements that are NaN or Inf on one side only
        self._clashes: Value | None = None
        ours, theirs = self._flat()
        with np.errstate(all="ignore"):
            squares = _squares(ours), _squares(theirs)
            self._has_extremes = not (_SMALLEST_SQUARE < sum(squares) < MASK_LEVEL**2) and not _is_ordinary(
                ours, theirs
            )
            ours, theirs, difference = self._arrays()
            squares = (_squares(ours), _squares(theirs)) if self._has_extremes else squares
            self._squares = *squares, _squares(difference)

    def _flat(self) -> tuple[Value, Value]:
        return _numbers(self._values[0]).reshape(-1), _numbers(self._values[1]).reshape(-1)

    def _arrays(self) -> tuple[Value, Value, Value]:
        """Both flat arrays and their difference. Caching them would double the memory of each pair."""
        ours, theirs = self._without_extremes(*self._flat()) if self._has_extremes else self._flat()
        with np.errstate(all="ignore"):
            difference = ours - theirs
            if self._atol:
                difference = np.maximum(np.abs(difference) - self._atol, 0)
        return ours, theirs, difference

    def _without_extremes(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        """Copies in float64, with masks and non-finite elements set to 0, since those would swamp a sum of squares."""
        ours, theirs = (array.astype(np.promote_types(array.dtype, np.float64)) for array in (ours, theirs))
        level = -1e30
        if self._masks and all(_is_one_sided(array) for array in (ours, theirs)):
            level = MASK_LEVEL
        agree = ((ours.real <= level) & (theirs.real <= level)) | (np.isnan(ours) & np.isnan(theirs))
        agree |= np.isinf(ours) & (ours == theirs)
        clash = ~(agree | (np.isfinite(ours) & np.isfinite(theirs)))
        self.nonfinite = int(clash.sum())
        self._clashes = clash if self.nonfinite else None
        ours[agree | clash] = theirs[agree | clash] = 0
        return ours, theirs

    @property
    def squares(self) -> tuple[float, float, float]:
        return self._squares

    @property
    def relative(self) -> float:
        if self.nonfinite:
            return MAX_ERROR
        ours, theirs, difference = self._squares
        ratio = math.sqrt(difference / max(ours, theirs)) if difference else 0.0
        return ratio if math.isfinite(ratio) else MAX_ERROR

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
        """The signal-to-noise ratio, in decibels."""
        return -20 * math.log10(self.relative) if self.relative else math.inf

    def differences(self) -> Value:
        """The absolute difference of each element, in flat order. It is Inf where only one side is finite."""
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
        arrays = [np.abs(array) if array.dtype.kind == "c" else array for array in self._arrays()[1:]]
        found = []
        for axis in axes:
            count = self.shape[axis]
            floor = self._noise * math.sqrt(max(self._squares[:2]) / count)
            if self._squares[2] <= floor**2:
                continue
            theirs, difference = (_norms_along(array, self.shape, axis) for array in arrays)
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


class ErrorFigures(ErrorMetrics):
    """The same figures without the arrays: gathered piece by piece, or read back from a saved comparison."""

    def __init__(
        self,
        shape: Sequence[int],
        squares: Sequence[float],
        nonfinite: int,
        worst: tuple[tuple[int, ...], float],
        channel: Channel | None = None,
    ) -> None:
        """`squares` are the sums of the squares of the subject, of the reference and of their difference."""
        self.shape, self.nonfinite, self.worst, self.channel = tuple(shape), nonfinite, worst, channel
        self._squares = squares[0], squares[1], squares[2]

    @classmethod
    def of_equal_values(cls, shape: tuple[int, ...]) -> "ErrorFigures":
        return cls(shape, (1, 1, 0), 0, ((0,) * len(shape), 0.0))

    @classmethod
    def of_pieces(cls, shape: tuple[int, ...], pieces: Iterable[ErrorMetrics]) -> "ErrorFigures":
        """From the metrics of flat pieces, in order. No channel is measured."""
        squares, nonfinite, start, worst = np.zeros(3), 0, 0, (0, 0.0)
        for piece in pieces:
            squares += piece.squares
            nonfinite += piece.nonfinite
            if piece.worst[1] > worst[1]:
                worst = start + piece.worst[0][0], piece.worst[1]
            start += piece.shape[0]
        return cls(shape, squares.tolist(), nonfinite, (position_of(worst[0], shape) if start else (), worst[1]))


def mismatch() -> ErrorMetrics:
    """The largest possible error, for values whose sizes differ."""
    return ErrorMetrics(np.array(1.0), np.array(-1.0))


def _numbers(value: Value) -> Value:
    value = widened(value)
    return value if value.dtype.kind in "fc" else value.astype(np.float64)


def _squares(flat: Value) -> float:
    # einsum avoids BLAS, whose threads cost more than they save here.
    real = np.abs(flat) if flat.dtype.kind == "c" else flat
    return float(np.einsum("i,i", real, real))


def _norms_along(flat: Value, shape: tuple[int, ...], axis: int) -> Value:
    grouped = flat.reshape(math.prod(shape[:axis]), shape[axis], -1)
    if grouped.shape[2] == 1:
        return np.asarray(np.sqrt(np.einsum("ij,ij->j", grouped[..., 0], grouped[..., 0])))
    return np.asarray(np.sqrt(np.einsum("ijk,ijk->j", grouped, grouped)))


def _is_ordinary(ours: Value, theirs: Value) -> bool:
    """Whether all are finite, none is as large as a mask, and their squares do not vanish."""
    largest = np.abs([(array.min(initial=0), array.max(initial=0)) for array in (ours, theirs)]).max()
    return bool(largest == 0 or math.sqrt(_SMALLEST_SQUARE) < largest < -MASK_LEVEL)


def _is_one_sided(flat: Value) -> bool:
    """Whether the large elements are all negative, as in a mask or masked scores, unlike data that is just large."""
    real = flat.real[~np.isnan(flat)]
    return real.size > 1 and bool(real.max() < 0.1 * -real.min())
