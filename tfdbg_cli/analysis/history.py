"""Follows one statistic of a tensor over runs, and finds where it left the band expected from the runs before."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.recording.runs import as_runs
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.statistics import Statistics

Statistic = Literal["absmax", "norm", "mean", "std", "min", "max", "nan", "inf"]

_FEWEST_RUNS_FOR_A_BAND = 3
_DEVIATIONS = 4
# A steady series has almost no spread, so without a minimum width the slightest drift would leave the band.
_NARROWEST_BAND = 0.5  # of the average, each way


@dataclass(frozen=True)
class Point:
    run: int
    value: float | None  # over the finite elements, if there are any
    nan: int
    inf: int
    average: float | None  # of the window that ends here
    band: tuple[float, float] | None  # set by the window before it

    @property
    def is_nonfinite(self) -> bool:
        return bool(self.nan or self.inf)

    @property
    def is_outside(self) -> bool:
        return self.band is not None and self.value is not None and not self.band[0] <= self.value <= self.band[1]


def history_of(runs: Sequence[Run], rank: int | None, name: str, statistic: Statistic, window: int) -> list[Point]:
    """A point for each run of this rank that measured the tensor."""
    listed = as_runs(runs)
    recent: deque[float] = deque(maxlen=window)
    points = []
    for position in range(len(listed)):
        number, its_rank = listed.identity(position)
        if its_rank != rank or (stats := listed.statistics(position, name)) is None:
            continue
        report_progress("Reading runs", position, len(listed))
        value, band = _figure(stats, statistic), _band(recent, window)
        if value is not None:
            recent.append(value)
        points.append(Point(number, value, stats.nan, stats.inf, _mean(recent) if recent else None, band))
    return points


def departures(points: Sequence[Point]) -> list[Point]:
    """The first point of each stretch outside the band."""
    return [point for n, point in enumerate(points) if point.is_outside and not (n and points[n - 1].is_outside)]


def _figure(stats: Statistics, statistic: Statistic) -> float | None:
    if statistic != "norm":
        figure: float | None = getattr(stats, statistic)
    elif stats.mean is None or stats.std is None:
        return None
    else:
        figure = math.hypot(stats.mean, stats.std) * math.sqrt(max(stats.size - stats.nan - stats.inf, 0))
    return figure if figure is not None and math.isfinite(figure) else None


def _mean(values: Sequence[float]) -> float:
    return sum(value / len(values) for value in values)


def _band(recent: Sequence[float], window: int) -> tuple[float, float] | None:
    if len(recent) < min(_FEWEST_RUNS_FOR_A_BAND, window):
        return None
    mean = _mean(recent)
    deviation = math.hypot(*(value - mean for value in recent)) / math.sqrt(max(len(recent) - 1, 1))
    # A few runs understate the spread, so the band is widened for them, as Student's t distribution does.
    reach = max(_DEVIATIONS * deviation * (1 + 3 / len(recent)), _NARROWEST_BAND * abs(mean))
    return mean - reach, mean + reach
