"""Rich text that knows no screen: lines of styled spans, any of which may carry a command."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate
from typing import overload

Rgb = tuple[int, int, int]

# C0 and C1 controls, line separators, bidirectional marks, and lone surrogates, which no stream can encode.
CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Style(Enum):
    """What a piece of text means; each front end chooses how that looks."""

    PLAIN = "plain"
    TITLE = "title"
    BOLD = "bold"
    DIM = "dim"
    GOOD = "good"
    WARNING = "warning"
    ERROR = "error"
    HIGHLIGHT = "highlight"
    CURRENT = "current"
    KEYWORD = "keyword"
    STRING = "string"
    NUMBER = "number"
    COMMENT = "comment"


def escape_controls(text: str) -> str:
    """Spell control characters as Python does, so that a terminal shows them and does not obey them."""
    if text.isprintable():
        return text
    return CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@dataclass(frozen=True, slots=True)
class Span:
    """Text in one style. `colors` is an exact (foreground, background), for heat maps."""

    text: str
    style: Style = Style.PLAIN
    command: str | None = None
    colors: tuple[Rgb, Rgb] | None = None

    def __post_init__(self) -> None:
        if not self.text.isprintable():
            object.__setattr__(self, "text", escape_controls(self.text))


def link(text: str, command: str, style: Style = Style.PLAIN) -> Span:
    """Text that runs `command` when clicked. Pass any name in the command through `quote`."""
    return Span(text, style, command)


@dataclass
class MenuItem:
    """A caption, and the command that a click on it runs."""

    caption: str | None
    content: str
    enabled: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.content, str):
            raise TypeError(f"A MenuItem's content is the command to run, not a {type(self.content).__name__}.")


class Menu:
    """The row of commands above a screen."""

    def __init__(self, items: Iterable[MenuItem] = ()) -> None:
        self.items = list(items)

    def append(self, item: MenuItem) -> None:
        self.items.append(item)

    def captions(self) -> list[str]:
        return [item.caption or item.content for item in self.items]

    def as_line(self) -> "RichLine":
        spans: list[Span] = []
        for caption, item in zip(self.captions(), self.items, strict=True):
            spans += [Span("  "), link(caption, item.content) if item.enabled else Span(caption, Style.DIM)]
        return RichLine(*spans[1:])


FontAttr = str | MenuItem | Sequence[str | MenuItem]

_FONT_STYLES = {
    "bold": Style.BOLD,
    "red": Style.ERROR,
    "green": Style.GOOD,
    "yellow": Style.WARNING,
    "blue": Style.KEYWORD,
    "magenta": Style.STRING,
    "cyan": Style.NUMBER,
    "gray": Style.DIM,
}


def _with_font(span: Span, font_attr: FontAttr) -> Span:
    for attr in [font_attr] if isinstance(font_attr, str | MenuItem) else font_attr:
        if isinstance(attr, MenuItem):
            span = replace(span, command=attr.content) if attr.enabled else replace(span, style=Style.DIM)
        elif attr != "bold" or span.style is Style.PLAIN:
            span = replace(span, style=_FONT_STYLES.get(attr, span.style))
    return span


class RichLine:
    """One immutable line, joined from strings, spans and other lines.

    `font_attr` applies to all of it: "bold", a colour's name, a MenuItem (which makes a link), or a list of these.
    """

    __slots__ = ("spans",)
    spans: tuple[Span, ...]

    def __init__(self, *parts: "str | Span | RichLine", font_attr: FontAttr | None = None) -> None:
        spans: list[Span] = []
        for part in parts:
            if isinstance(part, Span):
                spans.append(part)
            elif isinstance(part, RichLine):
                spans += part.spans
            elif not isinstance(part, str):
                raise TypeError(f"A RichLine is made of text, not {type(part).__name__}; name a font with font_attr=.")
            elif part:
                spans.append(Span(part))
        self.spans = tuple(spans if font_attr is None else (_with_font(span, font_attr) for span in spans))

    @property
    def text(self) -> str:
        return "".join([span.text for span in self.spans])

    def restyled(self, start: int, end: int, change: Callable[[Span], Span]) -> "RichLine":
        """This line with `change` applied to the characters from `start` up to `end`."""
        spans: list[Span] = []
        for span in self.spans:
            low, high = max(start, 0), max(end, 0)
            before, inside, after = span.text[:low], span.text[low:high], span.text[high:]
            if inside:
                spans += [replace(span, text=before), change(replace(span, text=inside)), replace(span, text=after)]
            else:
                spans.append(span)
            start, end = start - len(span.text), end - len(span.text)
        return RichLine(*(span for span in spans if span.text))

    def __add__(self, other: "str | Span | RichLine") -> "RichLine":
        return RichLine(self, other)

    def __radd__(self, other: str | Span) -> "RichLine":
        return RichLine(other, self)

    def __len__(self) -> int:
        return len(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RichLine) and self.spans == other.spans

    def __hash__(self) -> int:
        return hash(self.spans)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"RichLine({self.text!r})"


class RichTextLines:
    """What a user's command handler returns: lines, and optionally the menu to show above them.

    `font_attr_segs` maps a line's number to `(start, end, font_attr)` triples.
    """

    def __init__(
        self,
        lines: str | Iterable[str | RichLine] = (),
        font_attr_segs: Mapping[int, Sequence[tuple[int, int, FontAttr]]] | None = None,
        *,
        menu: Menu | None = None,
    ) -> None:
        self.rich_lines: list[RichLine] = []
        self.menu = menu
        for number, line in enumerate(lines.splitlines() if isinstance(lines, str) else lines):
            self.append(line, (font_attr_segs or {}).get(number, ()))

    @property
    def lines(self) -> list[str]:
        return [line.text for line in self.rich_lines]

    def num_lines(self) -> int:
        return len(self.rich_lines)

    def append(self, line: str | RichLine, font_attr_segs: Sequence[tuple[int, int, FontAttr]] = ()) -> None:
        rich = RichLine(line)
        for start, end, font_attr in font_attr_segs:
            rich = rich.restyled(start, end, lambda span: _with_font(span, font_attr))  # noqa: B023 (called at once)
        self.rich_lines.append(rich)

    def extend(self, other: "RichTextLines | Iterable[str | RichLine]") -> None:
        self.rich_lines += [
            RichLine(line) for line in (other.rich_lines if isinstance(other, RichTextLines) else other)
        ]


class LazyLines(Sequence[RichLine]):
    """Lines made only when they are looked at, so a screen of ten million costs what its visible rows do."""

    def __init__(self, count: int, make_line: Callable[[int], RichLine]) -> None:
        self._count = count
        self._make_line = make_line

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[RichLine]:
        return map(self._make_line, range(self._count))

    @overload
    def __getitem__(self, index: int) -> RichLine: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyLines": ...
    def __getitem__(self, index: int | slice) -> "RichLine | LazyLines":
        if isinstance(index, slice):
            numbers = range(self._count)[index]
            return LazyLines(len(numbers), lambda position: self._make_line(numbers[position]))
        return self._make_line(range(self._count)[index])


def chain_lines(*sequences: Sequence[RichLine]) -> LazyLines:
    """Several runs of lines as one, without making any of them."""
    starts = list(accumulate(map(len, sequences), initial=0))

    def line_at(number: int) -> RichLine:
        part = bisect_right(starts, number) - 1
        return sequences[part][number - starts[part]]

    return LazyLines(starts[-1], line_at)


def cell_width(text: str) -> int:
    """The terminal cells that printable text takes: two for a Chinese character, none for an accent."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # its tables are slow to load, and most runs never draw

    return max(wcswidth(text), 0)


def take_cells(text: str, width: int) -> str:
    """The longest start of printable text that fits in `width` cells."""
    if text.isascii():
        return text[: max(width, 0)]
    return text[: max(bisect_right(range(len(text) + 1), width, key=lambda end: cell_width(text[:end])) - 1, 0)]


def fit(text: str, width: int) -> str:
    """Exactly `width` cells: padded, or cut in the middle, since both ends of a name tell it apart."""
    text = escape_controls(text)
    if cell_width(text) > width:
        if width <= 0:
            return ""
        head = take_cells(text, (width - 1) // 3)
        text = head + "…" + take_cells(text[::-1], width - 1 - cell_width(head))[::-1]
    return text + " " * (width - cell_width(text))
