"""Exact statistics of a value, in one pass over cache-sized chunks."""

import math
import threading
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tfdbg_cli.trace.values import Value, aligned_empty, comparable, dtype_name, is_sequence, row_dots, widened

_CHUNK = 32768
_ROW = 1024  # OpenBLAS hands a longer dot product to its threads, which costs far more than it saves
_ONES = aligned_empty((_ROW,), np.dtype(np.float64))
_ONES.fill(1)
# A variance taken from plain sums loses its digits to cancellation when it is below this share of mean².
_LEAST_SPREAD = 1e-3
SAMPLE_SIZE = 256
# Multiples of the golden ratio spread evenly and never fall in step with a tensor's rows.
_SAMPLE_POINTS = np.arange(SAMPLE_SIZE) * 0.6180339887498949 % 1


@dataclass(frozen=True, slots=True)
class Statistics:
    """A summary of a value.

    `min`, `max`, `mean` and `std` cover only the finite elements, and are None if there are none. Complex numbers count
    by their magnitude.
    """

    size: int
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    first_nonfinite: int | None = None  # an index into the flattened value
    sample: Value | None = field(default=None, compare=False)  # for sparklines only

    @property
    def inf(self) -> int:
        return self.posinf + self.neginf

    @property
    def absmax(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)


def measure(value: Value) -> Statistics:
    flat = _numbers(value)
    if flat is None or not flat.size:
        return Statistics(value.size if flat is None else 0)
    if flat.size == 1 and flat.dtype.kind in "iuf" and math.isfinite(number := flat.item()):  # scalars are common
        return Statistics(1, 0, 0, 0, number, number, float(number), 0.0, None, widened(flat).copy())
    with np.errstate(all="ignore"):
        return (flat.dtype == np.float32 and _measure_float32(flat)) or _measure_any(flat)


def _measure_float32(flat: Value) -> Statistics | None:
    """The fast path: the square of a float32 cannot overflow a float64, so plain sums will do.

    Returns None if an element is not finite, or if rounding would spoil a variance taken from those sums.
    """
    doubles, extremes = _scratch.doubles, list[float]()
    rows, whole = doubles.reshape(-1, _ROW), flat.size - flat.size % _CHUNK
    total = squares = 0.0
    if whole < flat.size:
        rest = doubles[: flat.size - whole]
        rest[:] = flat[whole:]
        extremes += _extremes(rest)
        total, squares = _sums(rest)
    if whole:
        sums = np.empty((2, whole // _CHUNK, len(rows)))
        # Go backwards: the op has just left its output's end in the CPU cache, and the next op reads the start first.
        for chunk, row_totals, row_squares in zip(flat[:whole].reshape(-1, _CHUNK)[::-1], *sums, strict=True):
            doubles[:] = chunk
            extremes += _extremes(chunk)
            if not math.isfinite(extremes[-1]):
                return None
            row_totals[:], row_squares[:] = row_dots(rows, _ONES), row_dots(rows, rows)
        total, squares = total + float(sums[0].sum()), squares + float(sums[1].sum())
    low, high, mean = min(extremes), max(extremes), total / flat.size
    mean, variance = (low, 0.0) if low == high else (mean, squares / flat.size - mean * mean)
    if not math.isfinite(squares) or (low < high and variance < _LEAST_SPREAD * mean * mean):
        return None
    return Statistics(flat.size, 0, 0, 0, low, high, mean, math.sqrt(variance), None, _sample(flat))


def _measure_any(flat: Value) -> Statistics:
    moments = _Moments()
    nan = posinf = neginf = 0
    first_nonfinite = None
    for start in range(0, flat.size, _CHUNK):
        chunk = comparable(flat[start : start + _CHUNK])
        low, high = _extremes(chunk)
        # The extremes reveal NaN and Inf, so only such a chunk pays for counting them.
        if not (math.isfinite(low) and math.isfinite(high)):
            if math.isnan(low) and np.isnan(chunk).all():  # common once a NaN has spread
                nan, first_nonfinite = nan + chunk.size, start if first_nonfinite is None else first_nonfinite
                continue
            finite = np.isfinite(chunk)
            if first_nonfinite is None:
                first_nonfinite = start + int(finite.argmin())
            nan += int(np.count_nonzero(np.isnan(chunk)))
            posinf += int(np.count_nonzero(chunk == np.inf))
            neginf += int(np.count_nonzero(chunk == -np.inf))
            chunk = chunk[finite]
            if not chunk.size:
                continue
            low, high = _extremes(chunk)
        moments.add(chunk, low, high)
    return Statistics(flat.size, nan, posinf, neginf, *moments.summary(), first_nonfinite, _sample(flat))


def _extremes(chunk: Value) -> tuple[float, float]:
    """The least and the greatest element. Both are NaN if any element is."""
    return chunk.item(chunk.argmin()), chunk.item(chunk.argmax())  # faster than min and max


def _sample(flat: Value) -> Value:
    return comparable(flat[sample_places(flat.size)])


@lru_cache(maxsize=256)
def sample_places(size: int) -> Value:
    """The flat indices of the elements that `Statistics.sample` holds. Never written to."""
    return (_SAMPLE_POINTS * size).astype(np.intp) if size > SAMPLE_SIZE else np.arange(size)


def _numbers(value: Value) -> Value | None:
    """A value's numbers as one flat array, or None if it holds none, as with strings and dates."""
    if value.dtype.kind not in "OUSTMm":
        return value.reshape(-1)
    if not is_sequence(value):
        return None
    arrays = [item for item in value if isinstance(item, np.ndarray) and dtype_name(item) != "string"]
    return np.concatenate([array.reshape(-1) for array in arrays]) if arrays else None


def _sums(numbers: Value) -> tuple[float, float]:
    """The sum of the numbers, and the sum of their squares."""
    whole = numbers.size - numbers.size % _ROW
    total = squares = 0.0
    if whole:
        rows = numbers[:whole].reshape(-1, _ROW)
        total, squares = sum(row_dots(rows, _ONES).tolist()), sum(row_dots(rows, rows).tolist())
    if whole < numbers.size:
        rest = numbers[whole:]
        total, squares = total + rest.dot(_ONES[: rest.size]), squares + rest.dot(rest)
    return float(total), float(squares)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.doubles = aligned_empty((_CHUNK,), np.dtype(np.float64))


_scratch = _Scratch()


class _Moments:
    """A running mean and variance in float64, merged chunk by chunk with Chan's parallel algorithm."""

    # Outside this range, squares may overflow or underflow, so the data is first divided by a `unit` of its own size.
    _SAFE = (1e-120, 1e120)

    def __init__(self) -> None:
        self.count = 0
        self.low, self.high = math.inf, -math.inf
        self.mean = self.squares = 0.0
        self.unit = 1.0

    def add(self, chunk: Value, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        largest = max(-self.low, self.high)
        if largest and not self._SAFE[0] < largest / self.unit < self._SAFE[1]:
            self.mean, self.squares = self.mean * self.unit / largest, self._rescaled(self.squares, largest)
            self.unit = largest
        numbers = _scratch.doubles[: chunk.size]
        numbers[:] = chunk
        if self.unit != 1.0:
            numbers /= self.unit
        count = numbers.size
        mean, squares = _sums(numbers)
        mean /= count
        squares -= count * mean * mean
        if squares < _LEAST_SPREAD * count * mean * mean:
            if low == high:
                mean, squares = float(numbers[0]), 0.0
            else:
                numbers -= mean
                squares = _sums(numbers)[1]
        total = self.count + count
        gap = mean - self.mean
        self.squares += squares + gap * gap * self.count * count / total
        self.mean += gap * count / total
        self.count = total

    def _rescaled(self, squares: float, unit: float) -> float:
        return squares and squares * (self.unit / unit) ** 2

    def summary(self) -> tuple[float | None, float | None, float | None, float | None]:
        if not self.count:
            return None, None, None, None
        return self.low, self.high, self.mean * self.unit, math.sqrt(self.squares / self.count) * self.unit
