"""Lines measured and cut in terminal cells."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.shell.widths import cell_width, take_cells

_MIN_SQUEEZED_CELLS = 6


@dataclass(frozen=True)
class Link:
    """A link's command, and its place in a line: in characters, and in cells."""

    command: str
    start: int
    end: int
    first_cell: int
    end_cell: int


def width_of(line: RichLine) -> int:
    return sum(cell_width(span.text) for span in line.spans)


def links_in(line: RichLine) -> list[Link]:
    """The links of a line. Adjacent spans with the same command make one link."""
    links: list[Link] = []
    start = cell = 0
    for span in line.spans:
        end, end_cell = start + len(span.text), cell + cell_width(span.text)
        if links and links[-1].end == start and links[-1].command == span.command:
            links[-1] = replace(links[-1], end=end, end_cell=end_cell)
        elif span.command is not None and span.text:
            links.append(Link(span.command, start, end, cell, end_cell))
        start, cell = end, end_cell
    return links


def window(line: RichLine, left: int, width: int) -> RichLine:
    """Exactly `width` cells of a line, from cell `left`. An ellipsis marks a side on which there is more."""
    more_before, more_after = left > 0 and bool(line.spans), width_of(line) > left + width
    if more_after:
        more_after = cell_width(line.text.rstrip()) > left + width
    if width < 3:
        more_before = more_after = False
    more = Span("…", Style.DIM)
    inside = list(_cut(line, left + more_before, left + width - more_after))
    padding = " " * (width - more_before - more_after - sum(cell_width(span.text) for span in inside))
    return RichLine(more if more_before else "", *inside, padding, more if more_after else "")


def squeezed(line: RichLine, width: int) -> RichLine:
    """Fit a line to a width by shortening its longest span, so that the end of the line still shows."""
    excess = width_of(line) - width
    if excess <= 0 or not line.spans:
        return line
    longest = max(line.spans, key=lambda span: len(span.text))
    shorter = take_cells(longest.text, max(cell_width(longest.text) - excess - 1, _MIN_SQUEEZED_CELLS)) + "…"
    return RichLine(*(replace(span, text=shorter) if span is longest else span for span in line.spans))


def _cut(line: RichLine, left: int, right: int) -> Iterator[Span]:
    cell = 0
    for span in line.spans:
        start, cell = cell, cell + cell_width(span.text)
        if start >= right:
            return
        if start >= left and cell <= right:
            yield span
        elif cell > left:
            skipped = take_cells(span.text, left - start)
            text = span.text[len(skipped) :]
            if cell_width(skipped) < left - start:
                text = " " + text[1:]  # half of a wide character
            yield replace(span, text=take_cells(text, right - max(left, start)))


def wrapped(line: RichLine, width: int) -> Iterator[RichLine]:
    """Break a line into rows of at most `width` cells, at spaces where possible."""
    text, left = line.text, 0
    while text:
        row = take_cells(text, width) or text[0]
        if len(row) < len(text) and " " in row[1:]:
            row = row[: row.rindex(" ") + 1]
        yield RichLine(*_cut(line, left, left + cell_width(row)))
        text, left = text[len(row) :], left + cell_width(row)
