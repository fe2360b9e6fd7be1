"""The full-screen front end. The screen stays up from stop to stop, until the program is released."""

from __future__ import annotations

import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tfdbg_cli.core.collector import collector_paused
from tfdbg_cli.service.protocol import Client, Screen, State
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.frontend import Frontend, on_main_thread
from tfdbg_cli.ui.plain import screen_of
from tfdbg_cli.ui.progress_bar import progress_line
from tfdbg_cli.ui.theme import color_depth
from tfdbg_cli.ui.view import View

if TYPE_CHECKING:
    from tfdbg_cli.ui.display import Display, Event

# Only the main thread gets the signal for a resize, so a prompt on another thread polls the size.
_POLL_SECONDS = 0.25
_STRAY_LINES_SHOWN = 3


class FullScreen(Frontend):
    _view: View

    def __init__(self, commands: Sequence[str] | None) -> None:
        super().__init__(commands)
        self._client: Client | None = None
        self._display: Display | None = None
        self._events: deque[Event] = deque()
        self._at_stop = False

    def interact(self, client: Client) -> None:
        self._at_stop = True
        try:
            super().interact(client)
            if self._display:
                self._view.title = client.title()  # an attached job's no longer says that it is paused
        finally:
            self._at_stop = False

    def release(self) -> None:
        super().release()
        display, self._display = self._display, None
        if display and os.getpid() == self._process:
            with suppress(OSError):  # the terminal hung up
                display.close()

    def notify(self, text: str) -> None:
        if self._client:
            self._view.remarks.append(RichLine(Span(text, Style.WARNING)))
        super().notify(text)

    def _screen(self) -> Screen:
        if self._display:
            self._view.columns, self._view.rows = self._display.size()
        else:
            terminal = screen_of(sys.stdin)
            self._view.columns, self._view.rows = terminal.width, terminal.height
        return self._view.screen

    def _show_stop(self, client: Client) -> None:
        if client is not self._client:
            self._client, self._view = client, View(client, color=color_depth() >= 256)
            self._view.remarks += [RichLine(Span(problem, Style.WARNING)) for problem in self._view.settings.problems]
        self._view.show(client.open_stop(self._screen()).answer)

    def _read(self, client: Client) -> str | None:
        self._view.title = client.title()
        try:
            display = self._open()
            display.take_mouse(self._view.settings.mouse_mode)
            self._view.remarks += [
                RichLine(Span(line, Style.DIM)) for line in display.stray.new_lines()[-_STRAY_LINES_SHOWN:]
            ]
            with display.ctrl_c_as_key():
                return self._edit_line(client, display)
        except (EOFError, OSError):
            self.release()
            return None

    def _edit_line(self, client: Client, display: Display) -> str:
        """The line that is entered. It is empty if an attached job stops or ends first."""
        state = client.state()
        self._paint(display)
        while True:
            while not self._events:
                self._poll_for_events(display)
                if self._events:
                    break
                if client.state() is not state:
                    return ""
                if state is State.ATTACHED:
                    self._view.title = client.title()
                    self._paint(display)
            line = self._handle(display, self._events.popleft())
            if line and line.strip():
                self._view.editor.history.add(line)
                return line
            if not self._events:
                self._paint(display)

    def _open(self) -> Display:
        """Open the display. This waits for the first prompt, so that commands given in advance do not make it flash."""
        if self._display is None:
            with collector_paused():
                from tfdbg_cli.ui.display import Display

            self._display = Display()
            self._events += self._display.typed_ahead
        return self._display

    def _poll_for_events(self, display: Display) -> None:
        self._events += display.read(_POLL_SECONDS)
        if display.size() != (self._view.columns, self._view.rows):
            self._events.append("window resize")

    def _handle(self, display: Display, event: Event) -> str | None:
        if not isinstance(event, str):
            return self._view.mouse(*event)
        if event == "ctrl c":
            raise KeyboardInterrupt
        if event == "ctrl d" and not self._view.editor.text:
            raise EOFError
        if event in ("ctrl l", "window resize"):
            display.invalidate()
            self._screen()
            return None
        return self._view.press(event)

    def _paint(self, display: Display) -> None:
        self._screen()
        self._end_progress()
        rows, cursor = self._view.draw()
        display.draw(rows, self._view.columns, cursor)

    def _execute(self, client: Client, line: str, typed: bool) -> None:
        self._end_progress()
        self._paint_busy(RichLine(Span(f"{line} …", Style.DIM)))
        self._view.show(client.execute(line, self._screen()))

    def _interrupted(self) -> None:
        self._events.clear()
        hint = RichLine(Span("Type exit to end the program, or detach to let it go on.", Style.DIM))
        self._view.remarks = [] if self._view.editor.take() else [hint]

    def _draw_progress(self, label: str, done: int, total: int | None) -> None:
        if self._display is None:
            return super()._draw_progress(label, done, total)
        self._paint_busy(progress_line(label, done, total, self._view.screen.width))
        if not on_main_thread():
            self._look_for_ctrl_c(self._display)
        return None

    def _paint_busy(self, activity: RichLine) -> None:
        if self._display:
            self._screen()
            with suppress(OSError):
                self._display.draw(self._view.draw_busy(activity), self._view.columns, None)

    def _look_for_ctrl_c(self, display: Display) -> None:
        """Off the main thread Ctrl-C arrives as a key, so long work has to poll for it."""
        with suppress(EOFError):
            self._events += display.read(0)
        if "ctrl c" in self._events:
            self._events.clear()
            if self._at_stop:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)
