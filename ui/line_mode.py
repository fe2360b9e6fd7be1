"""A prompt that scrolls with the terminal, as gdb's does."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TextIO

from tfdbg_cli.service.protocol import Answer, Client, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.cells import squeezed
from tfdbg_cli.ui.frontend import PROMPT, Frontend, answer_lines
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of

_MAX_LINES = 1000


class LineMode(Frontend):
    def __init__(self, commands: Sequence[str] | None, stream: TextIO | None) -> None:
        super().__init__(commands)
        self._given_stream = stream
        self._ask: Callable[[], str] | None = None

    @property
    def _stream(self) -> TextIO:
        """Standard output, or standard error if only that still goes to the terminal."""
        stream = self._given_stream or sys.stdout
        redirected = is_terminal(sys.stdin) and is_terminal(sys.stderr) and not is_terminal(stream)
        return sys.stderr if redirected else stream

    def _screen(self) -> Screen:
        return screen_of(self._stream)

    def _show_stop(self, client: Client) -> None:
        if self._ask is None:
            self._ask = self._prompt_for(client)
            for problem in client.settings().problems:
                self.notify(problem)
        stop = client.open_stop(self._screen())
        self._print([squeezed(stop.title, self._screen().width)])
        self._show(client, stop.answer)
        if stop.answer.menu is not None:
            # Here the menu is typed, not clicked, so it lists commands and not their captions.
            commands = "  ".join(item.content for item in stop.answer.menu if item.enabled)
            self._print([RichLine(Span("Next: ", Style.DIM), commands)])

    def _prompt_for(self, client: Client) -> Callable[[], str]:
        if is_terminal(sys.stdin) and is_terminal(self._stream) and os.environ.get("TERM") not in ("dumb", "unknown"):
            from tfdbg_cli.ui.line_prompt import LinePrompt

            return LinePrompt(client, self._stream).ask
        return lambda: input(PROMPT)

    def _read(self, client: Client) -> str | None:
        assert self._ask is not None
        try:
            return self._ask().removeprefix("\ufeff")
        except (EOFError, OSError, ValueError, NotImplementedError):  # the last comes from an unattended notebook
            return None

    def _execute(self, client: Client, line: str, typed: bool) -> None:
        if not typed:
            self._print([RichLine(Span(PROMPT, Style.BOLD), line)])
        self._show(client, client.execute(line, self._screen()))

    def _paused_by_command(self, client: Client) -> None:
        self._print([squeezed(client.title(), self._screen().width)])

    def _interrupted(self) -> None:
        self._print([RichLine(Span("Cancelled. Type exit to end the program, or detach to let it go on.", Style.DIM))])

    def _show(self, client: Client, answer: Answer) -> None:
        count = answer.line_count
        start = max(min((answer.scroll_to or 0) - 5, count - _MAX_LINES), 0)
        stop = min(start + _MAX_LINES, count)
        self._print(answer_lines(client, answer, start, stop))
        if count > _MAX_LINES:
            note = f"Lines {start + 1:,}-{stop:,} of {count:,}. /REGEX searches all; COMMAND > FILE saves all."
            self._print([RichLine(Span(note, Style.WARNING))])

    def _print(self, lines: Iterable[RichLine]) -> None:
        self._end_progress()
        with suppress(OSError):  # the terminal hung up; the next read will notice and detach
            print_lines(lines, self._stream)
