"""Rich text, independent of any screen: lines of styled spans, any of which may carry a command."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum

Rgb = tuple[int, int, int]

# C0 and C1 controls, line separators, bidirectional marks, and lone surrogates (no stream can encode those).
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
    """Escape control characters as Python does, so that a terminal shows them and does not obey them."""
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


class RichLine:
    """One immutable line, joined from strings, spans and other lines."""

    __slots__ = ("spans",)
    spans: tuple[Span, ...]

    def __init__(self, *parts: "str | Span | RichLine") -> None:
        spans: list[Span] = []
        for part in parts:
            if isinstance(part, Span):
                spans.append(part)
            elif isinstance(part, RichLine):
                spans += part.spans
            elif not isinstance(part, str):
                raise TypeError(f"A RichLine is made of text, not {type(part).__name__}.")
            elif part:
                spans.append(Span(part))
        self.spans = tuple(spans)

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
