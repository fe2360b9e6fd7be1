"""A prompt that scrolls with the terminal, as gdb's does."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TextIO

from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.cells import squeezed
from tfdbg_cli.ui.frontend import PROMPT, Frontend
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of

_MOST_LINES = 1000


class LineMode(Frontend):
    def __init__(self, commands: Sequence[str] | None, stream: TextIO | None) -> None:
        super().__init__(commands)
        self._given_stream = stream
        self._ask: Callable[[], str] | None = None

    @property
    def _stream(self) -> TextIO:
        """Where the person is looking: not the file to which the program's output was sent."""
        stream = self._given_stream or sys.stdout
        redirected = is_terminal(sys.stdin) and is_terminal(sys.stderr) and not is_terminal(stream)
        return sys.stderr if redirected else stream

    def _screen(self) -> Screen:
        return screen_of(self._stream)

    def _begin(self, shell: Shell, opening: Callable[[Screen], Output]) -> None:
        if self._ask is None:
            self._ask = self._prompt_for(shell)
            for problem in shell.settings.problems:
                self.notify(problem)
        output = shell.open(opening, self._screen())
        self._print([squeezed(self._title(), self._screen().width)])
        self._show(output)
        if output.menu:
            # Here the menu is typed, not clicked, so it lists commands and not their captions.
            commands = "  ".join(item.content for item in output.menu.items if item.enabled)
            self._print([RichLine(Span("Next: ", Style.DIM), commands)])

    def _prompt_for(self, shell: Shell) -> Callable[[], str]:
        if is_terminal(sys.stdin) and is_terminal(self._stream) and os.environ.get("TERM") not in ("dumb", "unknown"):
            from tfdbg_cli.ui.line_prompt import LinePrompt

            return LinePrompt(shell, self._stream).ask
        return lambda: input(PROMPT)

    def _read(self, shell: Shell) -> str | None:
        assert self._ask is not None
        try:
            return self._ask().removeprefix("\ufeff")
        except (EOFError, OSError, ValueError, NotImplementedError):  # the last is a notebook run with no one at it
            return None

    def _execute(self, shell: Shell, line: str, typed: bool) -> None:
        if not typed:
            self._print([RichLine(Span(PROMPT, Style.BOLD), line)])
        self._show(shell.execute(line, self._screen()))

    def _interrupted(self) -> None:
        self._print([RichLine(Span("Cancelled. Type exit to end the program, or detach to let it go on.", Style.DIM))])

    def _show(self, output: Output) -> None:
        count = len(output.lines)
        start = max(min((output.scroll_to or 0) - 5, count - _MOST_LINES), 0)
        stop = min(start + _MOST_LINES, count)
        self._print(output.lines[start:stop])
        if count > _MOST_LINES:
            note = f"Lines {start + 1:,}-{stop:,} of {count:,}. /REGEX searches all; COMMAND > FILE saves all."
            self._print([RichLine(Span(note, Style.WARNING))])

    def _print(self, lines: Iterable[RichLine]) -> None:
        self._end_progress()
        with suppress(OSError):  # the terminal hung up, which the next read finds
            print_lines(lines, self._stream)
