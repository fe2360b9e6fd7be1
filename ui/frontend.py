"""What every front end does at a stop. Each supplies only how it reads a line and shows an answer."""

import os
import re
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from traceback import format_exception

from tfdbg_cli.core.progress import progress_to
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen, failure
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of
from tfdbg_cli.ui.progress_bar import ProgressClock, progress_line

PROMPT = "tfdbg> "


class Frontend(ABC):
    """A way to talk to the user. It touches no terminal before the first `interact`; one thread uses it at a time."""

    def __init__(self, commands: Sequence[str] | None) -> None:
        self.failed = False  # a batch command failed
        self._queued = deque(line for text in commands or () for line in command_lines(text))
        self._clock = ProgressClock()
        self._make_title: Callable[[], RichLine] = RichLine
        self._bar_width = 0
        self._process = os.getpid()

    def interact(self, shell: Shell, opening: Callable[[Screen], Output], title: Callable[[], RichLine]) -> None:
        """Show a stop and run commands until one resumes the program. `exit` raises SystemExit through here."""
        self._make_title = title
        shell.terminal_released = self.suspended
        try:
            with _ctrl_c_raises(), progress_to(self.progress):
                self._converse(shell, opening)
        except Exception as error:
            # With no screen there is no way to ask, and the program must not pay for that.
            self.release()
            self.failed = True
            for line in ["The screen failed, so tfdbg is detaching.", *"".join(format_exception(error)).splitlines()]:
                self.notify(line)
            shell.execute("detach", Screen(80, 24, color=False))
        except BaseException:
            self.release()
            raise

    def _converse(self, shell: Shell, opening: Callable[[Screen], Output]) -> None:
        self._end_progress()
        self._begin(shell, opening)
        while shell.debugger.paused:
            try:
                line = self._queued.popleft() if self._queued else None
                typed = line is None
                if typed:
                    line = self._read(shell)
                if line is None:
                    shell.execute("detach", self._screen())
                    return
                self._execute(shell, line, typed)
            except KeyboardInterrupt:
                self._interrupted()

    def progress(self, label: str, done: int, total: int | None) -> None:
        """A sink for `core.progress`: cheap to call, and it draws only once the work has proved long."""
        if total is not None and done >= total:
            self._erase_bar()
        elif self._clock.is_due() and os.getpid() == self._process:
            self._draw_progress(label, done, total)

    def release(self) -> None:
        """Control goes back to the user's program, and so does the terminal."""
        self._end_progress()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lend the terminal to a command, such as `pdb`."""
        self.release()
        yield

    def notify(self, text: str) -> None:
        """Print a notice outside a stop."""
        self._erase_bar()
        with suppress(OSError, ValueError):
            print_lines([RichLine(Span("tfdbg: ", Style.WARNING), text)], sys.stderr)

    def close(self) -> None:
        """No more stops will come."""
        self.release()

    @abstractmethod
    def _screen(self) -> Screen: ...

    @abstractmethod
    def _begin(self, shell: Shell, opening: Callable[[Screen], Output]) -> None: ...

    @abstractmethod
    def _read(self, shell: Shell) -> str | None:
        """The next line, or None at the end of input."""

    @abstractmethod
    def _execute(self, shell: Shell, line: str, typed: bool) -> None:
        """Run a line and show its output."""

    @abstractmethod
    def _interrupted(self) -> None:
        """Ctrl-C came while no command was running."""

    def _title(self) -> RichLine:
        try:
            return self._make_title()
        except (Exception, KeyboardInterrupt) as error:
            return RichLine("tfdbg │ ", failure(error).lines[0])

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


def command_lines(text: str) -> list[str]:
    """The commands in text as people save it: less a byte-order mark, line ends, blank lines and comments."""
    lines = (line.strip() for line in re.split("[\r\n]", text.removeprefix("\ufeff")))
    return [line for line in lines if line and not line.startswith("#")]


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _overwrite(text: str) -> None:
    with suppress(OSError, ValueError):
        print(f"\r{text}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def _ctrl_c_raises() -> Iterator[None]:
    """At a stop Ctrl-C is ours, though the program (or asyncio, for it) has its own handler."""
    theirs = signal.getsignal(signal.SIGINT)
    if not on_main_thread() or not callable(theirs) or theirs is signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, theirs)
