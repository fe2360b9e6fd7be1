"""How each style looks. The colours are mid-tones, which read on a light background and on a dark one."""

import os
from typing import NamedTuple

from tfdbg_cli.shell.text import Rgb, Span, Style

TRUE_COLOR = 2**24


class Look(NamedTuple):
    """Colours are numbers of the terminal's palette, or exact on a true-colour terminal."""

    foreground: int | Rgb | None = None
    background: int | Rgb | None = None
    bold: bool = False
    underline: bool = False
    reverse: bool = False


_RED, _GREEN, _YELLOW, _MAGENTA, _CYAN = 1, 2, 3, 5, 6
# Each colour among 256, and among the basic 16.
_COLORS: dict[Style, tuple[int, int | None]] = {
    Style.DIM: (244, None),
    Style.COMMENT: (244, None),
    Style.GOOD: (28, _GREEN),
    Style.WARNING: (166, _YELLOW),
    Style.ERROR: (197, _RED),
    Style.KEYWORD: (134, _MAGENTA),
    Style.STRING: (64, _GREEN),
    Style.NUMBER: (30, _CYAN),
}
_LINK_COLORS = (32, _CYAN)
_BOLD = {Style.TITLE, Style.BOLD, Style.ERROR, Style.CURRENT}
_REVERSED = {Style.HIGHLIGHT, Style.CURRENT}
_BAR = Look(255, 24)
_BAR_COLORS = {Style.ERROR: (231, 160), Style.WARNING: (222, 24), Style.GOOD: (157, 24), Style.DIM: (110, 24)}
_MARKED = Look(16, 221)


def color_depth() -> int:
    """The colours that the terminal is said to have; 1 under NO_COLOR."""
    term = os.environ.get("TERM", "")
    if os.environ.get("NO_COLOR") or term == "dumb" or term.startswith("vt"):
        return 1
    if os.environ.get("COLORTERM") in ("truecolor", "24bit"):
        return TRUE_COLOR
    return 16 if term in ("", "linux", "ansi", "screen", "xterm-color") else 256


def look_of(span: Span, depth: int) -> Look:
    if span.colors and depth >= 256:
        foreground, background = span.colors
        return Look(*span.colors) if depth == TRUE_COLOR else Look(_nearest(foreground), _nearest(background))
    if span.style is Style.HIGHLIGHT and depth >= 256:
        return _MARKED
    # A link is told by its colour; where that is taken or absent, by a line under it. Whole columns of ops are spared.
    is_link = span.command is not None
    has_link_color = is_link and span.style not in _COLORS and depth > 1
    colors = _LINK_COLORS if has_link_color else _COLORS.get(span.style)
    return Look(
        foreground=colors[0 if depth >= 256 else 1] if colors and depth > 1 else None,
        bold=span.style in _BOLD,
        underline=is_link and not has_link_color and (depth == 1 or span.style is not Style.KEYWORD),
        reverse=span.style in _REVERSED,
    )


def bar_look_of(span: Span, depth: int) -> Look:
    """A span's look in the title bar."""
    look = Look(*_BAR_COLORS[span.style]) if span.style in _BAR_COLORS else _BAR
    return (look if depth >= 256 else Look(reverse=True))._replace(bold=span.style in _BOLD)


def _nearest(color: Rgb) -> int:
    """The nearest colour of the 6x6x6 cube, whose levels are 0, 95, 135, 175, 215 and 255, or of the greys."""
    if max(color) - min(color) < 10 and 4 < color[0] < 243:
        return 232 + (color[0] - 3) // 10
    red, green, blue = (0 if level < 48 else max((level - 35) // 40, 1) for level in color)
    return 16 + 36 * red + 6 * green + blue
