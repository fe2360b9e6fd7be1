"""What every front end does at a stop. Each supplies only how it reads a line and shows an answer."""

import os
import re
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from traceback import format_exception

from tfdbg_cli.service.protocol import Answer, Client, Screen, State
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.ascii import terminal_is_utf8, to_ascii
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of
from tfdbg_cli.ui.progress_bar import ProgressClock, progress_line

PROMPT = "tfdbg> "
_LINES_PER_REQUEST = 200


class Frontend(ABC):
    """A way to talk to the user, and the service's `Listener`.

    It does not touch the terminal before the first `interact`. One thread uses it at a time.
    """

    def __init__(self, commands: Sequence[str] | None) -> None:
        self.failed = False  # a batch command failed, or the screen did
        self.ran_out_of_commands = False  # the last stop ended because its input did
        self._queued = deque(line for text in commands or () for line in command_lines(text))
        self._clock = ProgressClock()
        self._bar_width = 0
        self._process = os.getpid()

    @property
    def can_take_commands(self) -> bool:
        """Whether a stop that a signal asks for would be of use to anyone."""
        return True

    @property
    def unfinished(self) -> list[list[str]]:
        """The work that is left, as JSON data, for another rank's front end to `take_over`. First come the commands."""
        return [list(self._queued)]

    def take_over(self, unfinished: list[list[str]]) -> None:
        self._queued = deque(unfinished[0])

    def interact(self, client: Client) -> None:
        """Show a stop, and run commands until one resumes the program or ends it."""
        try:
            with _ctrl_c_raises():
                self._command_loop(client)
        except Exception as error:
            # Without a screen no command can be read, and our failure must not end the user's program.
            self.release()
            self.failed = True
            for line in ["The screen failed, so tfdbg is detaching.", *"".join(format_exception(error)).splitlines()]:
                self.notify(line)
            client.execute("detach", Screen(80, 24, color=False))
        except BaseException:
            self.release()
            raise

    def _command_loop(self, client: Client) -> None:
        self._end_progress()
        self.ran_out_of_commands = False
        self._show_stop(client)
        while (state := client.state()) not in (State.RUNNING, State.EXITING):
            try:
                if state is State.STOPPED:
                    self._show_stop(client)
                    continue
                line = self._queued.popleft() if self._queued else None
                typed = line is None
                if typed:
                    line = self._read(client)
                if line is None:
                    self.ran_out_of_commands = True
                    client.execute("detach", self._screen())
                    return
                if state is State.ATTACHED:
                    self._execute_while_running(client, line, typed)
                else:
                    self._execute(client, line, typed)
            except KeyboardInterrupt:
                self._interrupted()
        if state is State.EXITING:
            self.release()

    def _execute_while_running(self, client: Client, line: str, typed: bool) -> None:
        if client.state() is State.STOPPED:  # it has stopped while the line was being typed
            self._show_stop(client)
            self._execute(client, line, typed)
            return
        self._execute(client, line, typed)
        if client.state() is State.PAUSED:
            self._paused_by_command(client)

    def _paused_by_command(self, client: Client) -> None:  # noqa: B027 (only a front end with no title bar needs it)
        """A command has had to pause a job that was running."""

    def progress(self, label: str, done: int, total: int | None) -> None:
        """Report on long work. It is cheap to call, and draws a bar only after the work has taken a while."""
        if total is not None and done >= total:
            self._erase_bar()
        elif self._clock.is_due() and os.getpid() == self._process:
            self._draw_progress(label, done, total)

    def release(self) -> None:
        """Give the terminal back to the program. The next prompt takes it again."""
        self._end_progress()

    def notify(self, text: str) -> None:
        """Print a notice outside a stop."""
        self._erase_bar()
        with suppress(OSError, ValueError):
            print_lines([RichLine(Span("tfdbg: ", Style.WARNING), text)], sys.stderr)

    def close(self) -> None:
        """No more stops will come."""
        self.release()

    @abstractmethod
    def _screen(self) -> Screen:
        """The room that output has now."""

    @abstractmethod
    def _show_stop(self, client: Client) -> None:
        """Open the stop, and show its title and first page."""

    @abstractmethod
    def _read(self, client: Client) -> str | None:
        """The next line, or None at the end of input."""

    @abstractmethod
    def _execute(self, client: Client, line: str, typed: bool) -> None:
        """Run a line and show its output. `typed` is false for a line that was given in advance."""

    @abstractmethod
    def _interrupted(self) -> None:
        """Ctrl-C came while no command was running."""

    def _draw_progress(self, label: str, done: int, total: int | None) -> None:
        if is_terminal(sys.stderr):
            self._bar_width = screen_of(sys.stderr).width - 1
            _overwrite(progress_line(label, done, total, self._bar_width).text.ljust(self._bar_width))

    def _erase_bar(self) -> None:
        if self._bar_width:
            _overwrite(" " * self._bar_width)
            self._bar_width = 0

    def _end_progress(self) -> None:
        self._erase_bar()
        self._clock.reset()


def answer_lines(client: Client, answer: Answer, start: int = 0, stop: int | None = None) -> Iterator[RichLine]:
    """The lines of the client's last answer, fetched as they are read."""
    stop = answer.line_count if stop is None else stop
    for first in range(start, stop, _LINES_PER_REQUEST):
        yield from client.lines(first, min(first + _LINES_PER_REQUEST, stop))


def command_lines(text: str) -> list[str]:
    """The commands in a script, without its byte-order mark, line ends, blank lines and comments."""
    lines = (line.strip() for line in re.split("[\r\n]", text.removeprefix("\ufeff")))
    return [line for line in lines if line and not line.startswith("#")]


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _overwrite(text: str) -> None:
    with suppress(OSError, ValueError):
        print(f"\r{text if terminal_is_utf8() else to_ascii(text)}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def _ctrl_c_raises() -> Iterator[None]:
    """Make Ctrl-C raise KeyboardInterrupt during a stop, even if the program or asyncio has set its own handler."""
    previous = signal.getsignal(signal.SIGINT)
    if not on_main_thread() or not callable(previous) or previous is signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
