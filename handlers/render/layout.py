"""Lays prose and short pieces out to the width of the screen."""

import textwrap
from collections.abc import Sequence

from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.shell.widths import cell_width


def spaced(*parts: str | Span | RichLine, gap: str = " ") -> RichLine:
    """Join the parts that are not empty into one line, with `gap` between them."""
    lines = [line for line in map(RichLine, parts) if line.text]
    return RichLine(*[piece for line in lines for piece in (gap, line)][1:])


def dim(text: str) -> Span:
    return Span(text, Style.DIM)


def wrapped(text: str, screen: Screen, indent: int = 0, style: Style = Style.PLAIN) -> list[RichLine]:
    """Prose laid out to the screen's width. A long name is never split."""
    width = max(screen.width - indent, 20)
    return [
        RichLine(" " * indent, Span(line, style))
        for paragraph in text.splitlines()
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False) or [""]
    ]


def pack_lines(
    parts: Sequence[str | Span | RichLine], screen: Screen, indent: int = 0, gap: str = "  "
) -> list[RichLine]:
    """Put short pieces, such as links, side by side on as few lines as possible. A piece is never split."""
    rows: list[list[RichLine]] = []
    used = 0
    for part in (line for line in map(RichLine, parts) if line.text):
        used += len(gap) + cell_width(part.text)
        if not rows or used > screen.width:
            rows.append([])
            used = indent + cell_width(part.text)
        rows[-1].append(part)
    return [RichLine(" " * indent, spaced(*row, gap=gap)) for row in rows]
