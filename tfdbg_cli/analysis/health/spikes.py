"""Finds the step whose loss or gradient norm rises out of the band that the steps before it set.

The band's middle is the median of the last few steps, so it follows a trend. Its width comes from the changes between
neighbouring steps, which a trend hardly affects. Only a rise counts: a fall does the weights no harm.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from tfdbg_cli.analysis.findings import Cause, CauseCode, Finding, FindingJson, Verdict, origin_json, place_json
from tfdbg_cli.trace.health import HealthEntry, HealthLog
from tfdbg_cli.trace.run import Run, RunKind

_FEWEST_STEPS = 5
_LEVEL_STEPS = 9
_NOISE_STEPS = 100
_DEVIATIONS = 5.0  # the band's width, once there are many steps to measure the noise on
_PAST_THE_PEAK = 10.0  # however rough the curve is, this many times its peak is a spike
_STEPS_FOR_A_PEAK = 10
_NEGLIGIBLE = 0.01  # of the figure's level at the job's start
_ROUGH = 0.6  # a deviation of the logarithm from which a few rows decide each step's figure


@dataclass(frozen=True)
class Figure:
    field: str  # of StepHealth
    words: str
    code: CauseCode
    least_factor: float  # however smooth the curve is, a smaller rise is no spike


_FIGURES = (
    Figure("loss", "loss", CauseCode.LOSS_SPIKE, 1.75),
    Figure("grad_norm", "gradient norm", CauseCode.GRADIENT_SPIKE, 5.0),
)


@dataclass(frozen=True)
class Band:
    usual: float
    limit: float


@dataclass(frozen=True)
class Spike:
    figure: Figure
    value: float
    band: Band
    earlier: Sequence[float]  # the values that set the band, oldest first

    @property
    def cause(self) -> Cause:
        return Cause(
            self.figure.code,
            f"The {self.figure.words} is {self.value:.3g}. It has been about {self.band.usual:.3g}, "
            f"and its band ends at {self.band.limit:.3g}.",
        )


@dataclass(frozen=True)
class SpikeFinding(Finding):
    """A spike belongs to a whole step, so its place in the JSON has a step and no node."""

    spikes: Sequence[Spike] = ()
    run: Run | None = None

    def to_json(self) -> FindingJson:
        place = place_json(None, None)
        if self.run:
            place["run"], place["step"], place["rank"] = self.run.number, self.run.step, self.run.rank
        origins = [origin_json(place, spike.cause) for spike in self.spikes]
        return {**super().to_json(), "origin": origins[0], "origins": origins}


def band(earlier: Sequence[float], start: float, least_factor: float) -> Band:
    """The band for the value that follows these. `start` is the figure's level at the job's start."""
    usual = median(earlier[-_LEVEL_STEPS:])
    deviations = _DEVIATIONS * (1 + 8 / len(earlier))  # few steps say little about the noise
    if min(earlier) > 0:
        noise = _deviation([math.log(value) for value in earlier])
        limit = usual * max(least_factor, math.exp(min(deviations * noise, 100)))
        if len(earlier) >= _STEPS_FOR_A_PEAK:  # a small batch's dips would make the band far too high
            limit = min(limit, _PAST_THE_PEAK * max(earlier))
        # A model that fits nearly every row has a tiny loss, until a batch holds one hard row. That is no worse than
        # what the job began with.
        floor = 2 * start if noise > _ROUGH else _NEGLIGIBLE * start
    else:  # ratios mean nothing for a figure that reaches or crosses zero
        limit = usual + max(2 * deviations * _deviation(earlier), (least_factor - 1) * abs(usual))
        floor = abs(start) if min(earlier) == 0 else -math.inf
    return Band(usual, max(limit, floor))


def _deviation(values: Sequence[float]) -> float:
    """Estimate the noise's standard deviation from the changes between neighbours.

    The median change suits normal noise, and that of the last steps allows for noise that grows, as in a warm-up. The
    95th percentile allows for outliers that come regularly, such as each epoch's small last batch, and still leaves
    out a spike or two. The divisors are what these give for normal noise with a deviation of 1.
    """
    changes = [abs(after - before) for before, after in pairwise(values)]
    typical = max(median(changes), median(changes[-2 * _LEVEL_STEPS :]))
    return max(typical / 0.954, sorted(changes)[int(0.95 * (len(changes) - 1))] / 2.77)


def spikes_in(entries: Sequence[HealthEntry], position: int) -> list[Spike]:
    """The figures of `entries[position]` that rise out of their bands."""
    spikes = []
    for figure in _FIGURES:
        value = getattr(entries[position].health, figure.field)
        if value is None or not math.isfinite(value):
            continue
        # Nearly every step ends here, having read a few numbers.
        recent = _values(entries[max(position - _LEVEL_STEPS, 0) : position], figure)
        if recent and min(recent) > 0 and value <= figure.least_factor * median(recent):
            continue
        earlier = _values(entries[max(position - _NOISE_STEPS, 0) : position], figure)
        if len(earlier) < _FEWEST_STEPS:
            continue
        start = median(_values(entries[:_FEWEST_STEPS], figure) or earlier)
        found = band(earlier, start, figure.least_factor)
        # A figure that has jumped and stays there is one spike, not one for each step until the band catches up.
        stays = earlier[-1] > found.limit and value - earlier[-1] <= (figure.least_factor - 1) * abs(earlier[-1])
        if value > found.limit and not stays:
            spikes.append(Spike(figure, value, found, earlier))
    return spikes


def _values(entries: Iterable[HealthEntry], figure: Figure) -> list[float]:
    """A skipped step changed nothing, so it does not move the band."""
    values = (getattr(entry.health, figure.field) for entry in entries if not entry.health.skipped)
    return [value for value in values if value is not None and math.isfinite(value)]


class SpikeDetector:
    """Judges each training run by the runs before it in the job's log, to which the run must have been added."""

    def __init__(self, log: HealthLog) -> None:
        self._log = log

    def may_be_faulty(self, run: Run) -> bool:
        return bool(self._spikes(run))

    def findings(self, run: Run) -> Iterable[Finding]:
        if spikes := self._spikes(run):
            yield SpikeFinding(Verdict.SPIKE, notes=run.caveats, spikes=spikes, run=run)

    def _spikes(self, run: Run) -> list[Spike]:
        if run.health is None or run.kind is not RunKind.TRAINING:
            return []
        entries = self._log.training
        for position in reversed(range(len(entries))):
            if entries[position].health is run.health:
                return spikes_in(entries, position)
        return []
