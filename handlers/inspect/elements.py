"""Draws a value's elements in labelled rows. A row is formatted only when it is looked at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import format_index
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.shell.lazy_lines import LazyLines
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.values import Mask, Value, dtype_name, is_inexact, position_of, widened

Highlight = Callable[[Value], Mask]
Position = tuple[int, ...]

_EDGE = 3  # entries shown at each end of an elided axis
_MOST_AT_FULL_PRECISION = 8  # a value with no more elements than this is shown with every digit
_MOST_SAMPLED = 2000
_DIGITS_BY_ITEM_SIZE = {1: 3, 2: 4, 4: 6}
_MOST_DIGITS = 10
_GAP = 2


@dataclass(frozen=True)
class Grid:
    lines: Sequence[RichLine]
    locate: Callable[[Position], int]  # gives the line that holds an element; raises BadArguments if none does


def grid(value: Value, width: int, elided: bool, highlight: Highlight | None = None) -> Grid:
    """Lay a value out in lines, each starting with the index of its first element. `elided` shows only the ends."""
    if not value.size:
        return Grid([RichLine(dim("No elements."))], lambda index: len(checked_position(index, value.shape)))
    cells = _CellFormat(value, highlight)
    if not value.ndim:
        return Grid([RichLine(*cells.spans(value.reshape(1))[1:])], lambda index: len(checked_position(index, ())))
    layout = _Layout(value, cells, width)
    return layout.elided() if elided else layout.whole()


def checked_position(index: Position, shape: tuple[int, ...]) -> Position:
    """An element's index, with negative entries counted from the end and missing ones zero."""
    whole = (*index, *[0] * (len(shape) - len(index)))
    if len(index) > len(shape) or any(not -size <= at < size for at, size in zip(whole, shape, strict=True)):
        raise BadArguments(f"{format_index(index)} is outside the shape {format_index(shape)}.")
    return tuple(at % size for at, size in zip(whole, shape, strict=True))


def json_values(value: Value) -> object:
    """The elements as nested lists that JSON can hold. A complex number becomes a pair."""
    if value.dtype.kind == "c":
        return np.stack([value.real, value.imag], axis=-1).tolist()
    return _json_item(value.tolist()) if value.dtype.kind in "OS" else widened(value).tolist()


def _json_item(item: object) -> object:
    if isinstance(item, np.ndarray):
        return json_values(item)
    if isinstance(item, list):
        return [_json_item(inner) for inner in item]
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else item


class _CellFormat:
    """One format and width for all the elements, chosen from a sample.

    An element that this format would misstate, such as a tiny one among large ones, gets a format of its own.
    """

    def __init__(self, value: Value, highlight: Highlight | None) -> None:
        self._highlight = highlight
        self._inexact = is_inexact(dtype_name(value))
        # The sample is spaced by the golden ratio: a fixed stride could hit the same column of every row.
        spread = np.arange(_MOST_SAMPLED) * 0.6180339887498949 % 1 * value.size
        sample = value.flat[:] if value.size <= _MOST_SAMPLED else value.flat[spread.astype(np.intp)]
        self._format = _formatter(sample) if self._inexact else repr
        self._right = value.dtype.kind not in "OUST"
        self.width = max(cell_width(self._format(item)) for item in widened(sample).tolist())

    def spans(self, row: Value) -> list[Span]:
        """Two spans for each element of the row: the gap before it, and its text."""
        chosen = self._highlight(row).tolist() if self._highlight else [False] * row.size
        spans = []
        trailing = 0
        for item, highlighted in zip(widened(row).tolist(), chosen, strict=True):
            text = self._format(item)
            padding = max(self.width - cell_width(text), 0)
            usual_style = _style(item) if self._inexact else Style.PLAIN
            style = Style.HIGHLIGHT if highlighted else usual_style
            spans += [Span(" " * (_GAP + (padding if self._right else trailing))), Span(text, style)]
            trailing = padding
        return spans


def _style(item: complex) -> Style:
    if item != item:  # NaN
        return Style.ERROR
    return Style.WARNING if math.isinf(item.real) or math.isinf(item.imag) else Style.PLAIN


def _formatter(sample: Value) -> Callable[[Any], str]:
    """A function that formats one float or complex number, with the digits that suit the sample."""
    if sample.dtype.kind == "c":
        part = _formatter(np.concatenate([sample.real, sample.imag]))
        return lambda item: f"{part(item.real)}{'-' if item.imag < 0 else '+'}{part(abs(item.imag))}j"
    scalar = sample.dtype.type
    digits = _DIGITS_BY_ITEM_SIZE.get(sample.itemsize, _MOST_DIGITS)
    numbers = widened(sample).astype(np.float64)
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    typical = float(np.sort(sizes)[sizes.size * 9 // 10]) if sizes.size else 1.0
    if sample.size <= _MOST_AT_FULL_PRECISION:
        return lambda item: _shortest(item, scalar)
    if not 1e-3 <= typical < 1e6:
        return lambda item: number(item, digits)
    most = max(digits - max(math.floor(math.log10(typical)) + 1, 0), 1)
    with np.errstate(all="ignore"):
        exact = (
            places
            for places in range(most)
            if np.array_equal(widened(numbers.round(places).astype(sample.dtype)), numbers, equal_nan=True)
        )
        decimals = next(exact, most)

    def format_item(item: float) -> str:
        text = f"{item:.{decimals}f}"
        if abs(item) >= 1e6 or 0 < abs(item) < 10.0 ** (1 - most):
            return number(item, max(digits - 3, 3))
        return text if decimals == most or scalar(float(text)) == item else number(item, digits)

    return format_item


def _shortest(item: float, scalar: Callable[[float], SupportsFloat]) -> str:
    """The fewest digits that give the same number back in its own dtype."""
    with np.errstate(all="ignore"):
        texts = (number(item, digits) for digits in range(3, 18))
        return next((text for text in texts if float(scalar(float(text))) == item), repr(item))


class _Layout:
    """Splits a value's rows into lines that fit the screen's width."""

    def __init__(self, value: Value, cells: _CellFormat, width: int) -> None:
        self._value, self._cells = value, cells
        self._leading, self._length = value.shape[:-1], value.shape[-1]
        self._label_width = len(format_index(size - 1 for size in value.shape))
        fitting = max((width - self._label_width) // (cells.width + _GAP), 1)
        if self._length <= 2 * fitting:
            self._per_line = fitting if self._length <= fitting else -(-self._length // 2)
        else:
            self._per_line = fitting - fitting % 4 if fitting > 8 else fitting
        self._per_edge = max((width - self._label_width - _GAP - 1) // (cells.width + _GAP) // 2, 1)
        self._lines_per_row = -(-self._length // self._per_line)

    def _line(self, leading: Position, start: int) -> RichLine:
        row = self._value[leading][start : start + self._per_line]
        return RichLine(self._label((*leading, start)), *self._cells.spans(row))

    def _label(self, index: Position) -> Span:
        return dim(format_index(index).ljust(self._label_width))

    def whole(self) -> Grid:
        rows_per_matrix = self._leading[-1] if self._leading else 1
        matrices = math.prod(self._leading) // rows_per_matrix
        filled = rows_per_matrix * self._lines_per_row
        stride = filled + (filled > 1)  # with a blank line between matrices, unless each takes one line

        def line(number: int) -> RichLine:
            matrix, within = divmod(number, stride)
            if within == filled:
                return RichLine()
            row, part = divmod(within, self._lines_per_row)
            return self._line(position_of(matrix * rows_per_matrix + row, self._leading), part * self._per_line)

        def locate(index: Position) -> int:
            *leading, column = checked_position(index, self._value.shape)
            flat_row = int(np.ravel_multi_index(leading, self._leading)) if leading else 0
            matrix, row = divmod(flat_row, rows_per_matrix)
            return int(matrix * stride + row * self._lines_per_row + column // self._per_line)

        return Grid(LazyLines(matrices * stride - (stride - filled), line), locate)

    def elided(self) -> Grid:
        """Show only the ends of each axis. A value that is one long row gets several lines at each end."""
        starts: list[Position | None]
        one_row = self._value.size == self._length
        if one_row:
            zeros = (0,) * len(self._leading)
            parts = _ends(self._lines_per_row, 2 * _EDGE)
            starts = [None if part is None else (*zeros, part * self._per_line) for part in parts]
        else:
            starts = [None if leading is None else (*leading, 0) for leading in _elided_rows(self._leading)]

        def line(number: int) -> RichLine:
            start = starts[number]
            if start is None:
                return RichLine(dim("⋮"))
            if one_row or self._length <= self._per_line:
                return self._line(start[:-1], start[-1])
            row, edge = self._value[start[:-1]], min(self._per_edge, self._length // 2)
            middle = dim(" " * _GAP + "…") if 2 * edge < self._length else ""
            return RichLine(self._label(start), *self._cells.spans(row[:edge]), middle, *self._cells.spans(row[-edge:]))

        def locate(index: Position) -> int:
            *leading, column = checked_position(index, self._value.shape)
            start = (*leading, column - column % self._per_line if one_row else 0)
            at_edge = min(column, self._length - 1 - column) < self._per_edge
            if start not in starts or not (one_row or at_edge or self._length <= self._per_line):
                raise BadArguments(f"{format_index(index)} is among the elements left out. Add -a to show them all.")
            return starts.index(start)

        return Grid(LazyLines(len(starts), line), locate)


def _ends(size: int, edge: int) -> list[int | None]:
    """The indexes of the first and last `edge` entries of an axis, with None for the gap between them."""
    return [*range(size)] if size <= 2 * edge + 1 else [*range(edge), None, *range(size - edge, size)]


def _elided_rows(shape: Sequence[int]) -> list[Position | None]:
    """The rows to show, with None for each gap. Outer axes keep fewer, so that the whole is about a screenful."""
    rows: list[Position | None] = [()]
    innermost = 2 * _EDGE if sum(size > 1 for size in shape) == 1 else _EDGE
    for size in reversed(shape):
        kept = _ends(size, innermost if len(rows) == 1 else 1) if len(rows) < 30 or size == 1 else [0, None]
        inner, rows = rows, []
        for at in kept:
            rows += [None] if at is None else [None if row is None else (at, *row) for row in inner]
    return rows
