"""The terminal under urwid's raw display: rows go out, keys and clicks come in."""

import fcntl
import os
import selectors
import sys
import termios
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Literal, cast

import urwid
from urwid.display.common import InputClosedError
from urwid.display.raw import Screen

from tfdbg_cli.shell.text import Rgb, RichLine
from tfdbg_cli.ui.ascii import terminal_is_utf8, to_ascii
from tfdbg_cli.ui.frontend import on_main_thread
from tfdbg_cli.ui.guard import StrayOutput, TerminalGuard
from tfdbg_cli.ui.theme import TRUE_COLOR, Appearance, appearance_of, bar_appearance_of, color_depth

Event = str | tuple[str, int, int, int]

# Mouse off, colours reset, cursor shown, and back to the normal screen.
_RESTORE_SEQUENCE = "\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[0m\x1b[?25h\x1b[?1049l"
_BASIC_COLORS = ("black", "dark red", "dark green", "brown", "dark blue", "dark magenta", "dark cyan", "light gray")


class _QuietScreen(Screen):
    """Sends the terminal no queries. Over a slow link, a late reply would be read by the program's own input()."""

    def _is_real_terminal(self) -> bool:
        return False


class Display:
    """The alternate screen, from construction until `close`. It draws on the terminal that standard input reads."""

    def __init__(self) -> None:
        self._depth = color_depth()
        self._printable = str if terminal_is_utf8() else to_ascii
        with ExitStack() as stack:
            # Open our own streams, because the program's may be redirected and `StrayOutput` is about to capture them.
            terminal = self._terminal = _open_terminal()
            reader = stack.enter_context(open(terminal, "rb", buffering=0))
            writer = stack.enter_context(
                open(terminal, "w", encoding=urwid.util.get_encoding(), errors="replace", closefd=False)
            )
            self.typed_ahead = _typed_ahead(terminal)
            self.stray = StrayOutput()
            stack.callback(self.stray.release)
            self._guard = TerminalGuard(terminal, _RESTORE_SEQUENCE, self.stray.release)
            stack.callback(self._guard.dismiss)
            self._screen = _QuietScreen(reader, writer, install_signal_handlers=on_main_thread())
            self._screen.set_terminal_properties(cast(Literal[1, 16, 256, 16777216], self._depth), bright_is_bold=False)
            self._screen.start()
            stack.callback(self._screen.stop)
            if not on_main_thread():
                # A signal would go to the main thread, so Ctrl-C has to arrive as a key.
                self._screen.tty_signal_keys(intr="undefined", susp="undefined")
            self._undo = stack.pop_all()

    def close(self) -> None:
        if not self._guard.has_restored:  # it has if the program exited while a daemon thread had the prompt
            self._undo.close()

    def size(self) -> tuple[int, int]:
        columns, rows = self._screen.get_cols_rows()
        return columns or 80, rows or 24

    def take_mouse(self, wanted: bool) -> None:
        self._screen.set_mouse_tracking(wanted)

    @contextmanager
    def ctrl_c_as_key(self) -> Iterator[None]:
        """While a line is typed, keep the terminal from sending SIGINT, which would reach child processes too."""
        try:
            modes = termios.tcgetattr(self._terminal)
            keys = list(modes[-1])
            keys[termios.VINTR] = os.fpathconf(self._terminal, "PC_VDISABLE")
            termios.tcsetattr(self._terminal, termios.TCSANOW, [*modes[:-1], keys])
        except termios.error:
            raise EOFError from None
        try:
            yield
        finally:
            with suppress(termios.error):
                termios.tcsetattr(self._terminal, termios.TCSANOW, modes)

    def invalidate(self) -> None:
        """Make the next `draw` paint every cell."""
        self._screen.clear()

    def draw(self, rows: list[RichLine], columns: int, cursor: int | None) -> None:
        """The first row is the title bar, and the cursor is in the last."""
        encoding = urwid.util.get_encoding()
        texts: list[bytes] = []
        runs: list[list[tuple[Hashable, int]]] = []
        for number, row in enumerate(rows):
            style = appearance_of if number else bar_appearance_of
            pieces = [(span, self._printable(span.text).encode(encoding, "replace")) for span in row.spans if span.text]
            texts.append(b"".join(piece for _, piece in pieces))
            runs.append([(_attribute(style(span, self._depth)), len(piece)) for span, piece in pieces])
        # The rows already fit the screen. Going through urwid's widgets and text layout would double the time.
        place = None if cursor is None else (cursor, len(rows) - 1)
        canvas = urwid.TextCanvas(texts, runs, cursor=place, maxcol=columns, check_width=False)
        self._screen.draw_screen((columns, len(rows)), canvas)

    def read(self, wait: float) -> list[Event]:
        """The keys and clicks that come within `wait` seconds. Raises EOFError once the terminal has hung up."""
        self._screen.set_input_timeouts(max_wait=wait, complete_wait=0.05)
        try:
            events = self._screen.get_input(raw_keys=False)
        except InputClosedError:
            raise EOFError from None
        return [cast(Event, event) for event in events if isinstance(event, str) or urwid.is_mouse_event(event)]


def _open_terminal() -> int:
    descriptor = sys.stdin.fileno()
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
        return os.dup(descriptor)
    return os.open(os.ttyname(descriptor), os.O_RDWR | os.O_NOCTTY)  # as after `< /dev/tty`


def _typed_ahead(terminal: int) -> list[Event]:
    """Read the lines that were typed while a model loaded or ran. Starting the screen would discard them."""
    keys: list[Event] = []
    with selectors.DefaultSelector() as waiting:
        waiting.register(terminal, selectors.EVENT_READ)
        while waiting.select(0) and (line := os.read(terminal, 4096).decode(errors="replace")):
            if line.strip().isprintable():
                keys += [*line.strip(), "enter"]
    return keys


@lru_cache(maxsize=4096)
def _attribute(appearance: Appearance) -> urwid.AttrSpec:
    wanted = {"bold": appearance.bold, "underline": appearance.underline, "standout": appearance.reverse}
    foreground = ",".join([_color(appearance.foreground), *(name for name in wanted if wanted[name])])
    depth = cast(Literal[256, 16777216], TRUE_COLOR if isinstance(appearance.foreground, tuple) else 256)
    return urwid.AttrSpec(foreground, _color(appearance.background), depth)


def _color(color: int | Rgb | None) -> str:
    if color is None:
        return "default"
    if isinstance(color, tuple):
        return "#{:02x}{:02x}{:02x}".format(*color)
    return _BASIC_COLORS[color] if color < len(_BASIC_COLORS) else f"h{color}"
