"""What a report is made of. Each piece is plain data, and `templates/pieces.html` has a macro of its name to draw it.

To keep a page small, whoever makes pieces limits their number and cuts their texts with the functions at the end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, escape_controls

TRANSCRIPT = Screen(110, 40, color=False)
UNWRAPPED = Screen(100_000, 40, color=False)  # for lines that the terminal's code makes, and the browser wraps

_LONGEST_NAME = 160
_LONGEST_PARAGRAPH = 2000
_PATH_START, _PATH_END = 5, 3  # the boxes that are shown of a long path

_Link = TypeVar("_Link")


class Piece:
    """One block of a report."""


@dataclass(frozen=True)
class Heading(Piece):
    text: str


@dataclass(frozen=True)
class Headline(Piece):
    """The sentence that states a verdict or a fault."""

    line: RichLine


@dataclass(frozen=True)
class Paragraph(Piece):
    line: RichLine


@dataclass(frozen=True)
class Transcript(Piece):
    """Lines as the terminal shows them, for an answer that has no pieces of its own."""

    lines: Sequence[RichLine]


@dataclass(frozen=True)
class Source(Piece):
    title: str
    lines: Sequence[RichLine]
    first_number: int
    marked_number: int


class Stop(NamedTuple):
    """A box of a path. One with no name stands for the boxes that were left out."""

    name: str
    detail: str
    label: str = ""  # such as "NaN", or the error there
    style: Style = Style.PLAIN


@dataclass(frozen=True)
class Path(Piece):
    stops: Sequence[Stop]


class Shape(NamedTuple):
    """An SVG path."""

    path: str
    fill: str


@dataclass(frozen=True)
class HeatMap:
    columns: int
    rows: int
    shapes: Sequence[Shape]
    ramp: Sequence[str]  # the colours from the lowest value to the highest
    ends: tuple[str, str] | None  # those two values; None if no element is finite
    special: Sequence[tuple[str, str]]  # the name and colour of each kind of non-finite cell that it has
    note: str


@dataclass(frozen=True)
class Histogram:
    heights: Sequence[float]  # from 0 to 1
    ends: tuple[str, str]
    tallest: int


@dataclass(frozen=True)
class TensorCard:
    label: str  # its part in the finding, such as "input"
    name: str
    facts: RichLine
    heat_map: HeatMap | None = None
    histogram: Histogram | None = None
    absence: str = ""  # why there is no picture


@dataclass(frozen=True)
class Tensors(Piece):
    cards: Sequence[TensorCard]


class Tick(NamedTuple):
    at: float  # from 0 to 1 along its axis
    text: str


class Marker(NamedTuple):
    x: float  # from 0 to 1
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    points: Sequence[tuple[float, float]]  # from 0 to 1 on both axes
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    markers: Sequence[Marker]


@dataclass(frozen=True)
class Charts(Piece):
    charts: Sequence[Chart]


class Cell(NamedTuple):
    text: str
    key: float | None = None  # what a column of numbers is sorted by


@dataclass(frozen=True)
class Table(Piece):
    headings: Sequence[str]
    text_columns: int  # the columns after these hold numbers
    rows: Sequence[Sequence[Cell]]
    marked: int | None = None


def paragraph(text: str, style: Style = Style.PLAIN) -> list[Piece]:
    """A paragraph for each line of the text, and none if it is empty."""
    return [Paragraph(RichLine(Span(line, style))) for line in _cut(text, _LONGEST_PARAGRAPH).splitlines() if line]


def path_of(links: Sequence[_Link], stop: Callable[[_Link], Stop]) -> Path:
    skipped = len(links) - _PATH_START - _PATH_END
    if skipped < 2:
        return Path(list(map(stop, links)))
    return Path([*map(stop, links[:_PATH_START]), Stop("", f"{skipped:,} more"), *map(stop, links[-_PATH_END:])])


def short_name(name: str) -> str:
    return _cut(escape_controls(name), _LONGEST_NAME)


def short_line(line: RichLine) -> RichLine:
    return RichLine(*(Span(_cut(span.text, 2 * _LONGEST_NAME), span.style) for span in line.spans[:_LONGEST_NAME]))


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"
