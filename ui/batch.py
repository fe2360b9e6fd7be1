"""No prompt: commands come from a list or standard input, and go out as a transcript or as JSON."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TextIO

from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import GuardedLines, Output, Screen, failure
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.frontend import PROMPT, Frontend, command_lines
from tfdbg_cli.ui.json_output import dumps
from tfdbg_cli.ui.plain import print_lines, screen_of


class Batch(Frontend):
    """Prints each command and its output, as a session at the prompt would look."""

    def __init__(self, commands: Sequence[str] | None, stream: TextIO | None) -> None:
        super().__init__(commands)
        self._reads_stdin = commands is None
        self._given_stream = stream
        self._reader_left = False

    @property
    def _stream(self) -> TextIO:
        return self._given_stream or sys.stdout

    def _screen(self) -> Screen:
        return screen_of(self._stream)

    def _begin(self, shell: Shell, opening: Callable[[Screen], Output]) -> None:
        output = shell.open(opening, self._screen())
        self._end_progress()
        self._print([self._title()])
        self._report(output)

    def _read(self, shell: Shell) -> str | None:
        try:
            while self._reads_stdin and sys.stdin and (text := sys.stdin.readline()):
                if lines := command_lines(text):
                    self._queued += lines[1:]
                    return lines[0]
        except UnicodeError as error:
            self.failed = True
            self.notify(f"The commands on standard input are not text: {error}")
        except (OSError, ValueError):
            pass  # a closed standard input holds no commands
        return None

    def _execute(self, shell: Shell, line: str, typed: bool) -> None:
        self._print([RichLine(Span(PROMPT, Style.DIM), Span(line, Style.BOLD))])
        output = shell.execute(line, self._screen())
        self._end_progress()
        self._report(output)

    def _interrupted(self) -> None:
        raise KeyboardInterrupt  # nobody is at a prompt to go on

    def _report(self, output: Output) -> None:
        self._print(output.lines)
        self.failed |= not _succeeded(output)

    def _print(self, lines: Iterable[RichLine]) -> None:
        self._reader_left = self._reader_left or not print_lines(lines, self._stream)


class JsonBatch(Batch):
    """Prints one object for each command. One that resumes the program is answered by the stop that it leads to."""

    def __init__(self, commands: Sequence[str] | None, stream: TextIO | None) -> None:
        super().__init__(commands, stream)
        self._unanswered: tuple[str, Output] | None = None

    def close(self) -> None:
        super().close()
        if self._unanswered and os.getpid() == self._process:
            self._answer(*self._unanswered)

    def _screen(self) -> Screen:
        screen = super()._screen()
        return Screen(screen.width, screen.height, color=False)

    def _begin(self, shell: Shell, opening: Callable[[Screen], Output]) -> None:
        output = shell.open(opening, self._screen())
        if self._unanswered:
            self._answer(self._unanswered[0], output, [self._title()])

    def _execute(self, shell: Shell, line: str, typed: bool) -> None:
        try:
            output = shell.execute(line, self._screen())
        except SystemExit:
            self._answer(line, Output())
            raise
        if shell.debugger.paused:
            self._answer(line, output)
        else:
            self._unanswered = line, output

    def _answer(self, command: str, output: Output, heading: Sequence[RichLine] = ()) -> None:
        self._unanswered = None
        try:
            text = "\n".join(line.text for part in (heading, output.lines) for line in part)
            data = output.data() if callable(output.data) else output.data
            answer = dumps({"command": command, "ok": _succeeded(output), "text": text, "data": data})
        except Exception as error:
            return self._answer(command, failure(error))
        self._end_progress()
        self._print([RichLine(answer)])
        self.failed |= not _succeeded(output)
        return None


def _succeeded(output: Output) -> bool:
    """Known only once the lines have been read, since a lazy one may fail."""
    return output.ok and not (isinstance(output.lines, GuardedLines) and output.lines.failed)
