"""Line charts of a figure over steps, or along a model."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.report.pieces import Chart, Charts, Heading, Marker, Piece, Tick
from tfdbg_cli.trace.health import HealthEntry

_MOST_STRETCHES = 300
_LOG_SCALE_RATIO = 30
_MOST_DECADES = 12
_FIGURES = {"loss": "Loss", "grad_norm": "Gradient norm, before clipping", "lr": "Learning rate"}

Point = tuple[int, float]


class Curves(Protocol):
    @property
    def training(self) -> Sequence[HealthEntry]: ...

    @property
    def evaluation(self) -> Sequence[HealthEntry]: ...


def health_charts(health: Curves) -> list[Piece]:
    curves = [(title, health.training, field) for field, title in _FIGURES.items()]
    curves.insert(1, ("Evaluation loss", health.evaluation, "loss"))
    charts = []
    for title, entries, field in curves:
        measured = [(entry, figure) for entry in entries if (figure := getattr(entry.health, field)) is not None]
        # Gradients that overflow under a loss scale are no fault, since their update is skipped.
        broken = [
            (entry.step, f"{'NaN' if math.isnan(figure) else 'Inf'} at step {entry.step:,}")
            for entry, figure in measured
            if not (math.isfinite(figure) or (entry.health.skipped and field == "grad_norm"))
        ]
        points = [(entry.step, figure) for entry, figure in measured]
        if len(points) > 1:
            charts.append(line_chart(title, "step", points, broken[:1], may_be_logarithmic=field != "lr"))
    return [Heading("Training health"), Charts(charts)] if charts else []


def line_chart(
    title: str,
    x_title: str,
    points: Sequence[Point],
    markers: Sequence[tuple[int, str]] = (),
    may_be_logarithmic: bool = True,
    label: Callable[[float], str] = number,
) -> Chart:
    """Points that are not finite are left out. On a logarithmic scale, zeros lie on the floor."""
    first, last = min(x for x, _ in points), max(x for x, _ in points)
    finite = _extremes([point for point in points if math.isfinite(point[1])])
    figures = [y for _, y in finite]
    low, high = min(figures, default=0.0), max(figures, default=0.0)
    least = min((y for y in figures if y > 0), default=high)
    if may_be_logarithmic and low >= 0 and least < high / _LOG_SCALE_RATIO:
        title += " (log scale)"
        top = min(math.ceil(math.log10(high)), 308)
        bottom = max(math.floor(math.log10(least)), top - _MOST_DECADES)
        heights = [min(max((math.log10(y) - bottom) / (top - bottom), 0), 1) if y else 0 for y in figures]
        decades = range(top, bottom - 1, -math.ceil((top - bottom) / 4))
        y_ticks = [Tick((decade - bottom) / (top - bottom), label(10.0**decade)) for decade in decades]
    elif low < high:
        # The figures are halved, since high - low can overflow.
        heights = [(y / 2 - low / 2) / (high / 2 - low / 2 or 1) for y in figures]
        y_ticks = [Tick(share, label(low * (1 - share) + high * share)) for share in (0, 0.5, 1)]
    else:
        heights, y_ticks = [0.5] * len(figures), [Tick(0.5, label(low))] if figures else []

    def across(x: int) -> float:
        return (x - first) / (last - first or 1)

    x_ticks = [Tick(across(x), f"{x:,}") for x in sorted(set(np.linspace(first, last, 5).round().astype(int).tolist()))]
    placed = [(across(x), height) for (x, _), height in zip(finite, heights, strict=True)]
    return Chart(title, x_title, placed, x_ticks, y_ticks, [Marker(across(x), text) for x, text in markers])


def _extremes(points: Sequence[Point]) -> list[Point]:
    """The lowest and the highest point of each stretch, so that a long curve is thinned and keeps its spikes."""
    size = math.ceil(len(points) / _MOST_STRETCHES) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [
        point for stretch in stretches for point in sorted({pick(stretch, key=lambda p: p[1]) for pick in (min, max)})
    ]
