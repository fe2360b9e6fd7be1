"""The figures of each weight at one step, and the weights that stand out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from statistics import median
from typing import Literal, get_args

from tfdbg_cli.trace.health import HealthEntry

SampledFigure = Literal["weight_norms", "update_ratios", "dead_units"]

TREND_STEPS = 100
_FEWEST_TO_COMPARE_WITH = 4
_JUMP = 10  # times the weight's own usual gradient norm
_FAR_ABOVE, _FAR_BELOW = 100, 1e-4  # times the median weight's gradient norm
_LARGE_UPDATE = 0.1  # about 0.001 is usual
_MOSTLY_DEAD = 0.5


class Outlier(StrEnum):
    """Why a weight stands out, the most serious first. None of these proves that something is wrong."""

    NONFINITE = auto()
    JUMP = auto()
    ZERO_GRADIENT = auto()
    LARGE_GRADIENT = auto()
    SMALL_GRADIENT = auto()
    NOT_UPDATED = auto()
    LARGE_UPDATE = auto()
    MOSTLY_DEAD = auto()


@dataclass(frozen=True)
class WeightHealth:
    name: str
    grad_norm: float
    trend: Sequence[float | None]  # its gradient norm over the steps up to this one
    weight_norm: float | None
    update_ratio: float | None
    dead_units: float | None
    outlier: Outlier | None


@dataclass(frozen=True)
class WeightTable:
    weights: Sequence[WeightHealth]
    trend_steps: Sequence[int]
    sampled_at: Mapping[SampledFigure, int]  # the step that each sampled figure comes from


def weight_table(entries: Sequence[HealthEntry], position: int) -> WeightTable:
    """The weights at `entries[position]`. Each sampled figure is the latest that was taken by then."""
    health = entries[position].health
    recent = [entry for entry in entries[max(position + 1 - TREND_STEPS, 0) : position + 1] if entry.health.names]
    norms_by_step = [dict(zip(entry.health.names, entry.health.grad_norms, strict=True)) for entry in recent]
    samples = {figure: _latest_sample(entries, position, figure) for figure in get_args(SampledFigure)}
    sampled: list[Mapping[str, float]] = [
        getattr(entry.health, figure) if entry else {} for figure, entry in samples.items()
    ]
    weight_norms, update_ratios, dead_units = sampled
    typical = _usual(health.grad_norms)
    updating = samples["update_ratios"]
    was_to_move = updating is not None and updating.health.lr != 0 and not updating.health.skipped
    weights = []
    for name, norm in zip(health.names, health.grad_norms, strict=True):
        trend = [norms.get(name) for norms in norms_by_step]
        ratio, dead = update_ratios.get(name), dead_units.get(name)
        outlier = _gradient_outlier(name, norm, _usual(trend[:-1]), typical)
        outlier = outlier or _sampled_outlier(name, ratio if was_to_move else None, dead)
        weights.append(WeightHealth(name, norm, trend, weight_norms.get(name), ratio, dead, outlier))
    sampled_at = {figure: entry.step for figure, entry in samples.items() if entry}
    return WeightTable(weights, [entry.step for entry in recent], sampled_at)


def _latest_sample(entries: Sequence[HealthEntry], position: int, figure: SampledFigure) -> HealthEntry | None:
    earlier = (entries[index] for index in range(position, -1, -1))
    return next((entry for entry in earlier if getattr(entry.health, figure)), None)


def _usual(norms: Sequence[float | None]) -> float | None:
    positive = [norm for norm in norms if norm and math.isfinite(norm)]
    return median(positive) if len(positive) >= _FEWEST_TO_COMPARE_WITH else None


def _gradient_outlier(name: str, norm: float, usual: float | None, typical: float | None) -> Outlier | None:
    if not math.isfinite(norm):
        return Outlier.NONFINITE
    if usual and norm > _JUMP * usual:
        return Outlier.JUMP
    if typical and norm > _FAR_ABOVE * typical:
        return Outlier.LARGE_GRADIENT
    if _is_bias(name):  # one ahead of a normalization, or on attention's keys, rightly gets no gradient
        return None
    if norm == 0:
        return Outlier.ZERO_GRADIENT
    return Outlier.SMALL_GRADIENT if typical and norm < _FAR_BELOW * typical else None


def _sampled_outlier(name: str, update_ratio: float | None, dead_units: float | None) -> Outlier | None:
    if _is_bias(name):  # it starts near zero, so any update is large beside it
        return None
    if update_ratio == 0:
        return Outlier.NOT_UPDATED
    if update_ratio is not None and update_ratio > _LARGE_UPDATE:
        return Outlier.LARGE_UPDATE
    return Outlier.MOSTLY_DEAD if dead_units is not None and dead_units >= _MOSTLY_DEAD else None


def _is_bias(name: str) -> bool:
    return "bias" in name.lower()
