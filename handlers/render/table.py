"""Aligned tables whose rows are made only when they are looked at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tfdbg_cli.shell.lazy_lines import LazyLines
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.shell.widths import cell_width, take_cells

Row = TypeVar("Row")
Cell = str | Span | RichLine

_MOST_MEASURED_ROWS = 200


@dataclass(frozen=True)
class Column(Generic[Row]):
    """How to draw one column from a table's rows.

    A column is shrunk only if it has a `min_width`. A cell that is then too wide is made again by `narrow`, if there is
    one, and cut at its end if it still does not fit.
    """

    heading: str
    cell: Callable[[Row], Cell]
    right: bool = False  # whether it is aligned to the right
    command: str | None = None  # what a click on the heading runs
    min_width: int | None = None
    narrow: Callable[[Row, int], Cell] | None = None  # makes a row's cell for a given width
    optional: bool = False  # left out, rightmost first, if shrinking is not enough
    measure: Callable[[Row], int] | None = None  # gives a cell's width without making it, where that is slow


def table(
    rows: Sequence[Row], columns: Sequence[Column[Row]], screen: Screen, headings: bool = True, indent: int = 0
) -> LazyLines:
    """A line of headings, then a line for each row.

    Widths come from a sample of the rows, so a rare long cell pushes the cells after it to the right. Nothing is cut on
    a screen that does not scroll: names cannot be clicked there, so they must be whole to be typed or searched for.
    """
    sample = _sample(rows)
    sized = [(column, _natural_width(column, sample, headings)) for column in columns]
    sized = [(column, width) for column, width in sized if width]
    room = screen.width - indent
    gap = 2
    if screen.scrolls and sum(width + gap for _, width in sized) - gap > room:
        gap = 1 if room < 110 else 2
        sized = _shrunk(sized, room, gap)

    def join(cell_of: Callable[[Column[Row], int | None], RichLine]) -> RichLine:
        parts: list[Cell] = []
        used, start = 0, indent
        for position, (column, width) in enumerate(sized, start=1):
            limit = max(width, screen.width - start) if position == len(sized) and not column.right else width
            cell = cell_of(column, limit if screen.scrolls and column.min_width else None)
            if text_width := cell_width(cell.text):
                padding = max(start + (width - text_width if column.right else 0) - used, 1 if used else 0)
                parts += [" " * padding, cell]
                used += padding + text_width
            start += width + gap
        return RichLine(*parts)

    def line(number: int) -> RichLine:
        if headings and number == 0:
            return join(lambda column, limit: cut(RichLine(Span(column.heading, Style.BOLD, column.command)), limit))
        return join(lambda column, limit: _cell(column, rows[number - headings], limit))

    return LazyLines(len(rows) + headings, line)


def cut(line: RichLine, width: int | None) -> RichLine:
    """The start of a line, ending in `…` if it is not the whole."""
    if width is None or cell_width(line.text) <= width:
        return line
    spans = []
    for span in line.spans:
        if cell_width(span.text) >= width:
            spans.append(replace(span, text=take_cells(span.text, width - 1) + "…"))
            break
        spans.append(span)
        width -= cell_width(span.text)
    return RichLine(*spans)


def _cell(column: Column[Row], row: Row, limit: int | None) -> RichLine:
    cell = RichLine(column.cell(row))
    if column.narrow and limit is not None and cell_width(cell.text) > limit:
        cell = RichLine(column.narrow(row, limit))
    return cut(cell, limit)


def _sample(rows: Sequence[Row]) -> Sequence[Row]:
    if len(rows) <= _MOST_MEASURED_ROWS:
        return rows
    # Take the first screenful, then rows spaced by the golden ratio: a fixed stride could hit one op in every layer.
    first = _MOST_MEASURED_ROWS // 4
    spread = (int(step * 0.6180339887 % 1 * len(rows)) for step in range(_MOST_MEASURED_ROWS - first))
    return [rows[position] for position in (*range(first), *spread, -1)]


def _natural_width(column: Column[Row], rows: Sequence[Row], headings: bool) -> int:
    measure = column.measure or (lambda row: cell_width(RichLine(column.cell(row)).text))
    return max([cell_width(column.heading) if headings else 0, *map(measure, rows)])


def _shrunk(sized: list[tuple[Column[Row], int]], room: int, gap: int) -> list[tuple[Column[Row], int]]:
    """Fit the columns in `room`: drop optional ones if need be, then share what is spare above the minimum widths."""

    def floor(column: Column[Row], width: int) -> int:
        return min(column.min_width or width, width)

    for entry in reversed(sized.copy()):
        if entry[0].optional and sum(floor(*other) + gap for other in sized) - gap > room:
            sized.remove(entry)
    floors = [floor(*entry) for entry in sized]
    spare = max(room - sum(floors) - gap * (len(sized) - 1), 0)
    wanted = [width - minimum for (_, width), minimum in zip(sized, floors, strict=True)]
    shares = [min(want, want * spare // max(sum(wanted), 1)) for want in wanted]
    if any(wanted):
        shares[wanted.index(max(wanted))] += min(spare, sum(wanted)) - sum(shares)
    return [(column, minimum + share) for (column, _), minimum, share in zip(sized, floors, shares, strict=True)]
