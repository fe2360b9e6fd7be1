"""Exact statistics of a value, in one pass over cache-sized chunks."""

import math
from dataclasses import dataclass, field

import numpy as np

from tfdbg_cli.trace.values import Value, dtype_name, is_sequence, widened

_CHUNK = 65536
_ROW = 2048  # OpenBLAS hands a longer dot product to its threads, which costs far more than it saves
_ONES = np.ones(_ROW)
SAMPLE_SIZE = 256
# Multiples of the golden ratio spread evenly and never fall in step with a tensor's rows.
_SAMPLE_POINTS = np.arange(SAMPLE_SIZE) * 0.6180339887498949 % 1


@dataclass(frozen=True, slots=True)
class Statistics:
    """`min`, `max`, `mean` and `std` cover the finite elements (of complex ones, the magnitude), if there are any."""

    size: int
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    first_nonfinite: int | None = None  # flat index
    sample: Value | None = field(default=None, compare=False)  # for sparklines only

    @property
    def inf(self) -> int:
        return self.posinf + self.neginf

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)


def measure(value: Value) -> Statistics:
    flat = _numbers(value)
    if flat is None or not flat.size:
        return Statistics(value.size if flat is None else 0)
    moments = _Moments()
    nan = posinf = neginf = 0
    first_nonfinite = None
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = _real(flat[start : start + _CHUNK])
            low, high = chunk.item(chunk.argmin()), chunk.item(chunk.argmax())  # faster than min and max
            # The extremes reveal NaN and Inf, so only such a chunk pays for counting them.
            if not (math.isfinite(low) and math.isfinite(high)):
                if math.isnan(low) and np.isnan(chunk).all():  # as most are, once a NaN has spread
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
                low, high = chunk.min().item(), chunk.max().item()
            moments.add(chunk, low, high)
    sample = _real(flat[sample_places(flat.size)])
    return Statistics(flat.size, nan, posinf, neginf, *moments.summary(), first_nonfinite, sample)


def sample_places(size: int) -> Value:
    """The flat indices of the elements that `Statistics.sample` holds."""
    return (_SAMPLE_POINTS * size).astype(np.intp) if size > SAMPLE_SIZE else np.arange(size)


def _numbers(value: Value) -> Value | None:
    if value.dtype.kind not in "OUST":
        return value.reshape(-1)
    if not is_sequence(value):
        return None
    arrays = [item for item in value if isinstance(item, np.ndarray) and dtype_name(item) != "string"]
    return np.concatenate([array.reshape(-1) for array in arrays]) if arrays else None


def _real(chunk: Value) -> Value:
    if chunk.dtype.kind == "c":
        return np.where(np.isnan(chunk), np.nan, np.abs(chunk.astype(np.complex128)))
    return chunk.astype(np.uint8) if chunk.dtype == bool else widened(chunk)


def _sums(numbers: Value) -> tuple[float, float]:
    """Of the numbers, and of their squares."""
    whole = numbers.size - numbers.size % _ROW
    total = squares = 0.0
    if whole:
        rows = numbers[:whole].reshape(-1, _ROW)
        total, squares = sum(np.vecdot(rows, _ONES).tolist()), sum(np.vecdot(rows, rows).tolist())
    if whole < numbers.size:
        rest = numbers[whole:]
        total, squares = total + rest.dot(_ONES[: rest.size]), squares + rest.dot(rest)
    return float(total), float(squares)


class _Moments:
    """Chan's merge of per-chunk means and squared deviations, in float64."""

    # Squares of doubles beyond this range overflow or vanish, so the sums are kept in a unit near the data.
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
        numbers = chunk.astype(np.float64)
        if self.unit != 1.0:
            numbers /= self.unit
        count = numbers.size
        mean, squares = _sums(numbers)
        mean /= count
        squares -= count * mean * mean
        # The shortcut above cancels when the mean dwarfs the spread; only then take a second pass.
        if squares < 1e-3 * count * mean * mean:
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
