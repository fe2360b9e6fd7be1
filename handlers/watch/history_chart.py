"""Draws a statistic over runs."""

import math
from collections.abc import Sequence

from tfdbg_cli.analysis.history import Point
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.run import RunKind

_LOG_SCALE_RATIO = 1000
_AXIS_WIDTH = 11


def command_for(point: Point, is_logged: bool) -> str:
    """What a click on a point runs. A point from the health log may have no kept run."""
    return f"health --step {point.step}" if is_logged else f"runs {point.run}"


def history_chart(points: Sequence[Point], screen: Screen, is_logged: bool) -> list[RichLine]:
    """Draw the chart. Each mark links to its run. Where several runs share a column, the most severe is drawn."""
    room, height = max(screen.width - _AXIS_WIDTH - 1, 8), min(max(screen.height - 9, 4), 14)
    count = min(len(points), room)
    shown = [
        max(points[n * len(points) // count : (n + 1) * len(points) // count], key=_severity) for n in range(count)
    ]
    column_width = min(room // count, 4)
    scale = _Scale([figure for point in shown for figure in (point.value, point.average) if figure is not None], height)
    grid = [[Span(" " * column_width)] * count for _ in range(height)]
    for column, point in enumerate(shown):
        if point.average is not None and point.value is not None:
            grid[scale.row(point.average)][column] = dim("─" * column_width)
        row = height - 1 if point.is_nonfinite or point.value is None else scale.row(point.value)
        mark, style = _mark(point)
        grid[row][column] = link(mark.ljust(column_width), command_for(point, is_logged), style)
    labels = scale.labels()
    lines = [
        RichLine(dim(f"{labels.get(row, ''):>{_AXIS_WIDTH - 2}} {'┤' if row in labels else '│'}"), *grid[row])
        for row in reversed(range(height))
    ]
    first, last = _axis_label(points[0]), _axis_label(points[-1]) if len(points) > 1 else ""
    runs = first + last.rjust(max((count - 1) * column_width + 1 - len(first), len(last) + 1))
    legend = "• value  ─ moving average  ▲▼ outside its band  N NaN  I Inf"
    if scale.is_logarithmic:
        legend += "  log scale"
    return [*lines, RichLine(" " * _AXIS_WIDTH, dim(runs)), RichLine(dim(legend))]


def _axis_label(point: Point) -> str:
    return f"#{point.run}" if point.step is None or point.kind is RunKind.INFERENCE else f"step {point.step}"


def _severity(point: Point) -> tuple[bool, bool, float]:
    return point.is_nonfinite, point.is_outside, abs(point.value or 0)


def _mark(point: Point) -> tuple[str, Style]:
    if point.is_nonfinite:
        return "N" if point.nan else "I", Style.ERROR
    if point.value is None:
        return " ", Style.PLAIN
    if point.band and point.is_outside:
        return "▲" if point.value > point.band[1] else "▼", Style.WARNING
    return "•", Style.NUMBER


class _Scale:
    """Maps a figure to a row of the chart, counted from the bottom."""

    def __init__(self, figures: Sequence[float], height: int) -> None:
        self._low, self._high = min(figures, default=None), max(figures, default=None)
        self._top = height - 1
        self.is_logarithmic = bool(self._low and self._high and 0 < self._low < self._high / _LOG_SCALE_RATIO)

    def row(self, figure: float) -> int:
        # On a linear scale the figures are halved, since high - low can overflow.
        low, at, high = (
            math.log(x) if self.is_logarithmic else x / 2 for x in (self._low or 0, figure, self._high or 0)
        )
        return round((at - low) / (high - low) * self._top) if high > low else 0

    def labels(self) -> dict[int, str]:
        return {self.row(figure): number(figure) for figure in (self._low, self._high) if figure is not None}
