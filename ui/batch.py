"""No prompt: commands come from a list or standard input, and go out as a transcript or as JSON."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TextIO

from tfdbg_cli.service.protocol import Answer, Client, Screen, State
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.frontend import PROMPT, Frontend, answer_lines, command_lines
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of


class Batch(Frontend):
    """Prints each command and its output, as a session at the prompt would look."""

    def __init__(self, commands: Sequence[str] | None, stream: TextIO | None) -> None:
        super().__init__(commands)
        self._reads_stdin = commands is None
        self._given_stream = stream
        self._pipe_closed = False

    @property
    def _stream(self) -> TextIO:
        return self._given_stream or sys.stdout

    @property
    def can_take_commands(self) -> bool:
        # A pipe that nobody writes to, as a scheduler may leave for standard input, would hold the job for ever.
        return bool(self._queued) or (self._reads_stdin and is_terminal(sys.stdin))

    def _screen(self) -> Screen:
        return screen_of(self._stream)

    def _show_stop(self, client: Client) -> None:
        stop = client.open_stop(self._screen())
        self._end_progress()
        self._print([stop.title])
        self._report(client, stop.answer)

    def _read(self, client: Client) -> str | None:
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

    def _execute(self, client: Client, line: str, typed: bool) -> None:
        self._print([RichLine(Span(PROMPT, Style.DIM), Span(line, Style.BOLD))])
        answer = client.execute(line, self._screen())
        self._end_progress()
        self._report(client, answer)

    def _interrupted(self) -> None:
        raise KeyboardInterrupt  # there is no prompt to return to, so Ctrl-C goes to the program

    def _report(self, client: Client, answer: Answer) -> None:
        self._print(answer_lines(client, answer))
        self.failed |= not client.succeeded()

    def _print(self, lines: Iterable[RichLine]) -> None:
        self._pipe_closed = self._pipe_closed or not print_lines(lines, self._stream)


class _Record(NamedTuple):
    command: str
    json: str
    ok: bool


class JsonBatch(Batch):
    """Prints one object for each command. One that resumes the program is answered by the stop that it leads to."""

    def __init__(self, commands: Sequence[str] | None, stream: TextIO | None) -> None:
        super().__init__(commands, stream)
        self._pending: _Record | None = None  # the resuming command's own answer, printed if no stop follows

    @property
    def unfinished(self) -> list[list[str]]:
        return super().unfinished + ([[self._pending.command, self._pending.json]] if self._pending else [])

    def take_over(self, unfinished: list[list[str]]) -> None:
        super().take_over(unfinished)
        self._pending = next((_Record(command, json, True) for command, json in unfinished[1:]), None)

    def close(self) -> None:
        super().close()
        if self._pending and os.getpid() == self._process:
            self._print_record(self._pending)

    def _screen(self) -> Screen:
        screen = super()._screen()
        return Screen(screen.width, screen.height, color=False)

    def _show_stop(self, client: Client) -> None:
        client.open_stop(self._screen())
        pending, self._pending = self._pending, None
        if pending:
            self._print_record(_last_answer(client, pending.command))

    def _execute(self, client: Client, line: str, typed: bool) -> None:
        client.execute(line, self._screen())
        record = _last_answer(client, line)
        if client.state() is State.RUNNING:
            self._pending = record
        else:
            self._print_record(record)

    def _print_record(self, record: _Record) -> None:
        self._pending = None
        self._end_progress()
        self._print([RichLine(record.json)])
        self.failed |= not record.ok


def _last_answer(client: Client, command: str) -> _Record:
    return _Record(command, client.as_json(command), client.succeeded())
