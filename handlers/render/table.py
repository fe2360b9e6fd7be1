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
    """Only a column with `least` is ever cut: by `narrow` if it has one, or else at its end."""

    heading: str
    cell: Callable[[Row], Cell]
    right: bool = False
    command: str | None = None  # what a click on the heading runs
    least: int | None = None  # the width that it may shrink to
    narrow: Callable[[Row, int], Cell] | None = None
    optional: bool = False  # left out, rightmost first, if shrinking is not enough
    measure: Callable[[Row], int] | None = None  # a cell's width, where making the cell is costly


def table(
    rows: Sequence[Row], columns: Sequence[Column[Row]], screen: Screen, headings: bool = True, indent: int = 0
) -> LazyLines:
    """A line for each row, after one of headings.

    Widths come from a sample of the rows, so a rare long cell pushes its neighbours along. Nothing is cut for a screen
    that does not scroll: there a name cannot be clicked, and must be whole to be typed or searched for.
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
            cell = cell_of(column, limit if screen.scrolls and column.least else None)
            if taken := cell_width(cell.text):
                padding = max(start + (width - taken if column.right else 0) - used, 1 if used else 0)
                parts += [" " * padding, cell]
                used += padding + taken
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
    # The first screenful, then a spread that does not fall in step with a model's repeated layers.
    first = _MOST_MEASURED_ROWS // 4
    spread = (int(step * 0.6180339887 % 1 * len(rows)) for step in range(_MOST_MEASURED_ROWS - first))
    return [rows[position] for position in (*range(first), *spread, -1)]


def _natural_width(column: Column[Row], rows: Sequence[Row], headings: bool) -> int:
    measure = column.measure or (lambda row: cell_width(RichLine(column.cell(row)).text))
    return max([cell_width(column.heading) if headings else 0, *map(measure, rows)])


def _shrunk(sized: list[tuple[Column[Row], int]], room: int, gap: int) -> list[tuple[Column[Row], int]]:
    def floor(column: Column[Row], width: int) -> int:
        return min(column.least or width, width)

    for entry in reversed(sized.copy()):
        if entry[0].optional and sum(floor(*each) + gap for each in sized) - gap > room:
            sized.remove(entry)
    floors = [floor(*entry) for entry in sized]
    spare = max(room - sum(floors) - gap * (len(sized) - 1), 0)
    wanted = [width - least for (_, width), least in zip(sized, floors, strict=True)]
    shares = [min(want, want * spare // max(sum(wanted), 1)) for want in wanted]
    if any(wanted):
        shares[wanted.index(max(wanted))] += min(spare, sum(wanted)) - sum(shares)
    return [(column, least + share) for (column, _), least, share in zip(sized, floors, shares, strict=True)]
