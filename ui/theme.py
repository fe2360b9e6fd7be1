"""How each style looks. The colours are mid-tones, which read on a light background and on a dark one."""

import os
from typing import NamedTuple

from tfdbg_cli.shell.text import Rgb, Span, Style

TRUE_COLOR = 2**24


class Appearance(NamedTuple):
    """Colours are numbers of the terminal's palette, or exact on a true-colour terminal."""

    foreground: int | Rgb | None = None
    background: int | Rgb | None = None
    bold: bool = False
    underline: bool = False
    reverse: bool = False


_RED, _GREEN, _YELLOW, _MAGENTA, _CYAN = 1, 2, 3, 5, 6
# Each style's colour in the palette of 256, and in the basic palette of 16.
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
_BAR = Appearance(255, 24)
_BAR_COLORS = {Style.ERROR: (231, 160), Style.WARNING: (222, 24), Style.GOOD: (157, 24), Style.DIM: (110, 24)}
_MARKED = Appearance(16, 221)


def color_depth() -> int:
    """How many colours the environment says that the terminal has. It is 1 under NO_COLOR."""
    term = os.environ.get("TERM", "")
    if os.environ.get("NO_COLOR") or term == "dumb" or term.startswith("vt"):
        return 1
    if os.environ.get("COLORTERM") in ("truecolor", "24bit"):
        return TRUE_COLOR
    return 16 if term in ("", "linux", "ansi", "screen", "xterm-color") else 256


def appearance_of(span: Span, depth: int) -> Appearance:
    if span.colors and depth >= 256:
        foreground, background = span.colors
        return (
            Appearance(*span.colors) if depth == TRUE_COLOR else Appearance(_nearest(foreground), _nearest(background))
        )
    if span.style is Style.HIGHLIGHT and depth >= 256:
        return _MARKED
    # A link gets the link colour. If its style has a colour already, or there are no colours, it is underlined.
    # Op names (KEYWORD) fill whole columns, so they are underlined only where there are no colours.
    is_link = span.command is not None
    has_link_color = is_link and span.style not in _COLORS and depth > 1
    colors = _LINK_COLORS if has_link_color else _COLORS.get(span.style)
    return Appearance(
        foreground=colors[0 if depth >= 256 else 1] if colors and depth > 1 else None,
        bold=span.style in _BOLD,
        underline=is_link and not has_link_color and (depth == 1 or span.style is not Style.KEYWORD),
        reverse=span.style in _REVERSED,
    )


def bar_appearance_of(span: Span, depth: int) -> Appearance:
    """A span's appearance in the title bar."""
    appearance = Appearance(*_BAR_COLORS[span.style]) if span.style in _BAR_COLORS else _BAR
    return (appearance if depth >= 256 else Appearance(reverse=True))._replace(bold=span.style in _BOLD)


def _nearest(color: Rgb) -> int:
    """The nearest colour of the 6x6x6 cube, whose levels are 0, 95, 135, 175, 215 and 255, or of the greys."""
    if max(color) - min(color) < 10 and 4 < color[0] < 243:
        return 232 + (color[0] - 3) // 10
    red, green, blue = (0 if level < 48 else max((level - 35) // 40, 1) for level in color)
    return 16 + 36 * red + 6 * green + blue
