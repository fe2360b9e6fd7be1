"""Text for a terminal that is not UTF-8: each of our symbols becomes one ASCII character, so columns stay aligned."""

import codecs
import locale
import os

from wcwidth import wcwidth

_LOOKALIKES = {
    "~": "…±",
    "-": "─▃",
    "=": "━▄▅",
    "<": "‹←≤",
    ">": "›→▸≥",
    "|": "│┤▏▎▍⋮",
    "#": "┃█▉▊▋▌▇▓",
    ".": "·░▂",
    "*": "•▆",
    "^": "▲▴↑",
    "v": "▼▾↓",
    "x": "✗×",
    "+": "✓├",
    "`": "└",
    "_": "▁",
    ":": "▒",
    " ": "▀",  # a heat map's cell, whose background colour still shows
    "2": "²",
}
_ASCII_FOR = {symbol: plain for plain, symbols in _LOOKALIKES.items() for symbol in symbols}


def to_ascii(text: str) -> str:
    """Any other character becomes a question mark for each cell that it would fill."""
    if text.isascii():
        return text
    return "".join(char if char.isascii() else _ASCII_FOR.get(char) or "?" * wcwidth(char) for char in text)


def is_utf(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf")


def terminal_is_utf8() -> bool:
    """Go by the locale. Under LC_ALL=C, Python writes UTF-8 although the terminal has said that it cannot show it."""
    return os.name != "posix" or is_utf(locale.getencoding())
