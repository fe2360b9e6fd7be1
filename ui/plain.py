"""Rich text printed to a stream, in colour if that is a terminal."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from tfdbg_cli.core.streams import flush_standard_streams
from tfdbg_cli.service.protocol import Screen
from tfdbg_cli.shell.text import Rgb, RichLine, Span
from tfdbg_cli.ui.ascii import is_utf, terminal_is_utf8, to_ascii
from tfdbg_cli.ui.theme import appearance_of, color_depth

_SIZE_WITHOUT_TERMINAL = (120, 40)


def is_terminal(stream: TextIO | None) -> bool:
    """Whether a stream, which the program may have closed or replaced with anything, is a real terminal."""
    try:
        return stream is not None and os.isatty(stream.fileno())
    except (OSError, ValueError, AttributeError):
        return False


def screen_of(stream: TextIO) -> Screen:
    width, height = _SIZE_WITHOUT_TERMINAL
    if not is_terminal(stream):
        return Screen(width, height, color=False)
    with suppress(OSError):
        width, height = os.get_terminal_size(stream.fileno())
    return Screen(width or 80, height or 24, color=color_depth() >= 256)


def print_lines(lines: Iterable[RichLine], stream: TextIO | None) -> bool:
    """Print the lines. Returns False if the program has closed the stream, or a reader such as `head` its pipe."""
    if stream is None or (stream in (sys.stdout, sys.stderr) and getattr(stream, "closed", False)):
        return False
    flush_standard_streams()  # what the program has printed comes first
    depth = color_depth() if is_terminal(stream) else 1
    encoding = getattr(stream, "encoding", None) or "utf-8"
    needs_ascii = not is_utf(encoding) or (is_terminal(stream) and not terminal_is_utf8())
    try:
        for line in lines:
            text = line.text if depth == 1 else "".join(_painted(span, depth) for span in line.spans)
            stream.write((to_ascii(text) if needs_ascii else text.encode(encoding, "replace").decode(encoding)) + "\n")
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:  # what is still buffered must go somewhere, or Python complains at exit
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True


def _painted(span: Span, depth: int) -> str:
    appearance = appearance_of(span, depth)
    effects = (("1", appearance.bold), ("4", appearance.underline), ("7", appearance.reverse))
    codes = [code for code, wanted in effects if wanted]
    layers = (("3", appearance.foreground), ("4", appearance.background))
    codes += [_color(layer, color) for layer, color in layers if color is not None]
    return f"\x1b[{';'.join(codes)}m{span.text}\x1b[0m" if codes else span.text


def _color(layer: str, color: int | Rgb) -> str:
    if isinstance(color, tuple):
        return f"{layer}8;2;{';'.join(map(str, color))}"
    return f"{layer}{color}" if color < 8 else f"{layer}8;5;{color}"
