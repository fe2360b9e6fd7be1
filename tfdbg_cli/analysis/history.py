"""Follows one statistic of a tensor over runs, and finds where it left the band expected from the runs before."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.recording.runs import as_runs, why_unreadable
from tfdbg_cli.trace.health import HealthEntry, StepHealth
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.statistics import Statistics

Statistic = Literal["absmax", "norm", "mean", "std", "min", "max", "nan", "inf"]
CURVES = ("loss", "grad_norm", "lr")  # the figures of the health log that can be followed by name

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
    kind: RunKind
    step: int | None

    @property
    def is_nonfinite(self) -> bool:
        return bool(self.nan or self.inf)

    @property
    def is_outside(self) -> bool:
        return self.band is not None and self.value is not None and not self.band[0] <= self.value <= self.band[1]


class Reading(NamedTuple):
    """What one run measured."""

    run: int
    kind: RunKind
    step: int | None
    value: float | None
    nan: int
    inf: int


@dataclass
class Readings:
    found: list[Reading] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)  # why, by the run's number


def tensor_readings(runs: Sequence[Run], rank: int | None, name: str, statistic: Statistic) -> Readings:
    """A reading for each run of this rank that measured the tensor."""
    listed, readings = as_runs(runs), Readings()
    for position in range(len(listed)):
        number, its_rank = listed.identity(position)
        if its_rank != rank:
            continue
        report_progress("Reading runs", position, len(listed))
        try:
            if stats := listed.statistics(position, name):
                kind, step = listed.place_in_job(position)
                readings.found.append(Reading(number, kind, step, _figure(stats, statistic), stats.nan, stats.inf))
        except BadInput as error:
            readings.unreadable[number] = why_unreadable(error)
    return readings


def logged_readings(entries: Iterable[HealthEntry], kind: RunKind, name: str, statistic: Statistic) -> list[Reading]:
    """The readings of one of the CURVES, or of the norm of `WEIGHT.grad`, from a health log."""
    readings = []
    for step, run, health, _ in entries:
        if (figure := _logged_figure(health, name, statistic)) is not None:
            nan, inf = int(math.isnan(figure)), int(math.isinf(figure))
            value = {"nan": nan, "inf": inf, "std": 0.0}.get(statistic, None if nan or inf else figure)
            readings.append(Reading(run, kind, step, value, nan, inf))
    return readings


def _logged_figure(health: StepHealth, name: str, statistic: Statistic) -> float | None:
    if name in CURVES:
        figure: float | None = getattr(health, name)
        return figure
    weight = name.removesuffix(".grad")
    is_logged = statistic == "norm" and weight != name and weight in health.names
    return health.grad_norms[health.names.index(weight)] if is_logged else None


def with_bands(readings: Iterable[Reading], window: int) -> list[Point]:
    recent: deque[float] = deque(maxlen=window)
    points = []
    for run, kind, step, value, nan, inf in readings:
        band = _band(recent, window)
        if value is not None:
            recent.append(value)
        points.append(Point(run, value, nan, inf, _mean(recent) if recent else None, band, kind, step))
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
