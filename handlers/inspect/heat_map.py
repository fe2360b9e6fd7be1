"""A value as a picture. Where a cell covers several elements it shows the most extreme, so an outlier is never lost."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdbg_cli.core.names import format_index
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim, pack_lines
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import Rgb, RichLine, Span, Style
from tfdbg_cli.trace.values import Value, comparable, position_of

_SHADES = "·░▒▓█"
# Dark blue to yellow: lightness rises all the way, and red is left for NaN.
_RAMP = np.array([(40, 20, 90), (50, 90, 145), (35, 145, 140), (100, 200, 95), (250, 230, 40)])
_WIDEST_CELL = 4
_KEY_WIDTH = 10


@dataclass(frozen=True)
class Cells:
    """A value pooled down to the size of the picture. A band is one row of cells."""

    values: Value  # float64, with a row for each band; a cell is NaN or Inf if any of its elements is
    starts: list[int]  # the flat index of each band's first element
    lengths: list[int]  # the number of cells in each band, since the last may be short
    are_magnitudes: bool
    covers: str  # how many elements a cell covers, as text for the key; empty if only one

    @cached_property
    def scale(self) -> tuple[float, float] | None:
        """The lowest and the highest finite cell, if there is one."""
        finite = self.values[np.isfinite(self.values)]
        return (float(finite.min()), float(finite.max())) if finite.size else None

    @cached_property
    def levels(self) -> Value:
        """Each finite cell's place on the scale, from 0 to 1."""
        low, high = self.scale or (0.0, 0.0)
        unit = max(-low, high) or 1.0  # scaled down, since high - low can overflow
        with np.errstate(all="ignore"):
            return (self.values / unit - low / unit) / ((high / unit - low / unit) or 1.0)

    @property
    def meaning(self) -> str:
        """What a cell shows, for the key. Empty if that is simply one element."""
        if self.covers:
            return f"the largest {'magnitude' if self.are_magnitudes else 'value'} of each {self.covers}"
        return "magnitudes" if self.are_magnitudes else ""


def heat_map(value: Value, screen: Screen, height: int) -> list[RichLine]:
    """Draw at most `height` lines, then a key. The last axis longer than 1 runs across, and the others run down."""
    label_width = len(format_index(size - 1 for size in value.shape))
    room = max(screen.width - label_width - 2, 4)
    cells = pooled(value, room, height * 2 if screen.color else height)
    bands, columns = cells.values.shape
    repeat = min(max(room // columns, 1), _WIDEST_CELL)
    step = 1 if bands <= height else 2
    lines = []
    for band in range(0, bands, step):
        label = dim(format_index(position_of(cells.starts[band], value.shape)).rjust(label_width))
        spans = []
        for column in range(cells.lengths[band]):
            below = band + step - 1
            below = below if below < bands and column < cells.lengths[below] else band
            pair = [band, below], column
            spans.append(_cell(cells.values[pair], cells.levels[pair], repeat, screen.color))
        lines.append(RichLine(label, " ", *spans))
    return lines + _key(cells, screen)


def pooled(value: Value, most_columns: int, most_bands: int) -> Cells:
    length = next((size for size in reversed(value.shape) if size > 1), 1)
    if length == value.size:  # a value with a single row is wrapped over several bands, like text
        rows_per_cell, columns_per_cell = 1, -(-length // (most_columns * most_bands))
        length = min(length, columns_per_cell * most_columns)
    else:
        rows_per_cell, columns_per_cell = -(-value.size // length // most_bands), -(-length // most_columns)
    flat = value.reshape(-1)
    starts = list(range(0, flat.size, rows_per_cell * length))
    lows, highs = np.zeros((2, len(starts), -(-length // columns_per_cell)))
    lengths = []
    with np.errstate(all="ignore"):
        for band, start in enumerate(starts):
            report_progress("Plotting", band, len(starts))
            numbers = comparable(flat[start : start + rows_per_cell * length])
            numbers = numbers.reshape(-1, min(length, numbers.size))
            edges = np.arange(0, numbers.shape[1], columns_per_cell)
            lows[band], highs[band] = numbers.flat[0], numbers.flat[0]  # fills a short band without widening the scale
            lows[band, : edges.size] = np.minimum.reduceat(numbers.min(axis=0), edges)
            highs[band, : edges.size] = np.maximum.reduceat(numbers.max(axis=0), edges)
            lengths.append(edges.size)
    if rows_per_cell * columns_per_cell == 1:
        return Cells(highs, starts, lengths, value.dtype.kind == "c", "")
    signed = bool((lows[np.isfinite(lows)] < 0).any())
    extremes = np.where(np.isneginf(lows) & np.isfinite(highs), lows, np.maximum(highs, -lows) if signed else highs)
    covers = f"{rows_per_cell:,}×{columns_per_cell:,}" if rows_per_cell > 1 else f"{columns_per_cell:,}"
    return Cells(extremes, starts, lengths, signed or value.dtype.kind == "c", covers)


def _cell(values: Value, levels: Value, repeat: int, color: bool) -> Span:
    """Draw two bands in one character. A non-finite cell is a letter, so that it shows without colour too."""
    if np.isnan(values).any():
        return Span("N".center(repeat), Style.ERROR)
    if np.isinf(values).any():
        return Span(("I" if np.isposinf(values).any() else "i").center(repeat), Style.WARNING)
    return _shade(float(levels[0]), float(levels[1]), repeat, color)


def _shade(upper: float, lower: float, repeat: int, color: bool) -> Span:
    if color:
        return Span("▀" * repeat, colors=(color_at(upper), color_at(lower)))
    return Span(_SHADES[round(upper * (len(_SHADES) - 1))] * repeat)


def color_at(level: float) -> Rgb:
    stop = min(int(level * (len(_RAMP) - 1)), len(_RAMP) - 2)
    red, green, blue = _RAMP[stop] + (_RAMP[stop + 1] - _RAMP[stop]) * (level * (len(_RAMP) - 1) - stop)
    return int(red), int(green), int(blue)


def _key(cells: Cells, screen: Screen) -> list[RichLine]:
    parts: list[RichLine | Span] = []
    if scale := cells.scale:
        ramp = (_shade(level, level, 1, screen.color) for level in np.linspace(0, 1, _KEY_WIDTH).tolist())
        parts.append(RichLine(number(scale[0]), " ", *ramp, " ", number(scale[1])))
    parts.append(dim(cells.meaning))
    letters: list[tuple[str, str, Callable[[Value], Value], Style]] = [
        ("N", "NaN", np.isnan, Style.ERROR),
        ("I", "Inf", np.isposinf, Style.WARNING),
        ("i", "-Inf", np.isneginf, Style.WARNING),
    ]
    parts += [
        RichLine(Span(letter, style), dim(f" = {name}"))
        for letter, name, test, style in letters
        if test(cells.values).any()
    ]
    return pack_lines(parts, screen)
