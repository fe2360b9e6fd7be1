"""Draws figures over training steps as bars, several curves above one axis."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tfdbg_cli.handlers.render.formatting import BARS, number
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link

_LABEL_WIDTH, _SCALE_WIDTH = 10, 8
_MARGIN = _LABEL_WIDTH + _SCALE_WIDTH + 2
_WIDEST_BAR = 6
_LOG_SCALE_RATIO = 30


class Curve(NamedTuple):
    label: str
    points: Sequence[tuple[int, float]]  # steps and figures
    height: int
    outliers: Collection[int] = ()  # the steps to mark
    is_linear: bool = False  # even if its figures span orders of magnitude


class _Bar(NamedTuple):
    step: int
    figure: float
    is_outlier: bool


class StepAxis:
    """Shares the screen's width out among a range of steps, so that a thinned log is drawn to scale."""

    def __init__(self, first: int, last: int, screen: Screen) -> None:
        self.first, self.last = first, last
        room = max(screen.width - _MARGIN - 1, 8)
        self._steps = last - first + 1
        self.width = min(room, self._steps * _WIDEST_BAR)
        if self._steps <= room:
            self.width -= self.width % self._steps  # so that all bars are equally wide

    def columns_of(self, step: int) -> range:
        offset = min(max(step, self.first), self.last) - self.first
        start = offset * self.width // self._steps
        return range(start, max((offset + 1) * self.width // self._steps, start + 1))

    def line(self, chosen: int) -> RichLine:
        """The first and last steps, with a pointer under the chosen one if there is room for it."""
        left, right = f"step {self.first:,} ", f"{self.last:,}" if self.last > self.first else ""
        text = left.rjust(_MARGIN) + right.rjust(self.width)
        pointer, column = f"↑ {chosen:,}", _MARGIN + self.columns_of(chosen)[0]
        if chosen == self.last or text[column : column + len(pointer) + 1].strip():
            return RichLine(dim(text))
        return RichLine(dim(text[:column]), Span(pointer, Style.BOLD), dim(text[column + len(pointer) :]))


def curve_lines(curve: Curve, axis: StepAxis) -> list[RichLine]:
    """Outliers are left out of the scale, or one spike would flatten all the rest. Each bar links to its step."""
    bars = _bars(curve, axis)
    usual = [bar.figure for bar in bars if bar and not bar.is_outlier and math.isfinite(bar.figure)]
    low, high = min(usual, default=0.0), max(usual, default=0.0)
    if low == high:
        curve = curve._replace(height=1)
    is_logarithmic = curve.height > 1 and not curve.is_linear and 0 < low < high / _LOG_SCALE_RATIO
    lines = []
    for row in reversed(range(curve.height)):
        is_top = row == curve.height - 1
        label = curve.label if is_top else "log scale" if is_logarithmic and not row else ""
        tick = number(high if is_top else low) if usual and (is_top or not row) else ""
        margin = [
            Span(label.ljust(_LABEL_WIDTH), Style.BOLD if is_top else Style.DIM),
            dim(f"{tick:>{_SCALE_WIDTH}} {'┤' if tick else '│'}"),
        ]
        cells: list[str | Span] = []
        for bar in bars:
            if bar is None:
                cells.append(" ")
                continue
            if not math.isfinite(bar.figure):
                mark, style = ("N" if math.isnan(bar.figure) else "I") if is_top else " ", Style.ERROR
            elif bar.is_outlier:
                mark, style = "▲" if is_top else BARS[-1], Style.WARNING
            else:
                eighths = _eighths(bar.figure, low, high, curve.height, is_logarithmic) - row * len(BARS)
                mark, style = BARS[min(eighths, len(BARS)) - 1] if eighths > 0 else " ", Style.PLAIN
            cells.append(mark if mark == " " else link(mark, f"health --step {bar.step}", style))
        lines.append(RichLine(*margin, *cells))
    return lines


def _bars(curve: Curve, axis: StepAxis) -> list[_Bar | None]:
    """A bar for each column. Of steps that share one, it shows the worst if that stands out, and else the median."""
    columns: list[list[_Bar]] = [[] for _ in range(axis.width)]
    for step, figure in curve.points:
        for column in axis.columns_of(step):
            columns[column].append(_Bar(step, figure, step in curve.outliers))
    bars: list[_Bar | None] = []
    for sharing in columns:
        nonfinite = [bar for bar in sharing if not math.isfinite(bar.figure)]
        outliers = [bar for bar in sharing if bar.is_outlier]
        if nonfinite or outliers:
            bars.append(nonfinite[0] if nonfinite else max(outliers, key=lambda bar: bar.figure))
        else:
            bars.append(sorted(sharing, key=lambda bar: bar.figure)[len(sharing) // 2] if sharing else None)
    return bars


def _eighths(figure: float, low: float, high: float, height: int, is_logarithmic: bool) -> int:
    """A bar's height, of which the lowest figure still gets one eighth of a row."""
    # On a linear scale the figures are halved, since high - low can overflow.
    low, at, high = (math.log(end) if is_logarithmic else end / 2 for end in (low, figure, high))
    return 1 + round((at - low) / (high - low) * (height * len(BARS) - 1)) if high > low else 1


def trend_line(figures: Sequence[float | None], width: int) -> str:
    """A sparkline from zero to the largest figure. Figures that share a cell give it their largest."""
    cells = min(len(figures), width)
    groups = [figures[cell * len(figures) // cells : (cell + 1) * len(figures) // cells] for cell in range(cells)]
    top = max((figure for figure in figures if figure is not None and math.isfinite(figure)), default=0)
    text = ""
    for group in groups:
        measured = [figure for figure in group if figure is not None]
        if not measured:
            text += " "
        elif not all(map(math.isfinite, measured)):
            text += "N" if any(map(math.isnan, measured)) else "I"
        else:
            text += BARS[round(max(*measured, 0) / top * (len(BARS) - 1)) if top > 0 else 0]
    return text
