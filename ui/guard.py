"""Keep a terminal usable however the process ends, and keep the program's output off our screen."""

import atexit
import os
import signal
import subprocess
import tempfile
import termios
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from tfdbg_cli.core.streams import flush_standard_streams
from tfdbg_cli.ui.frontend import on_main_thread

_FATAL_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# `dismiss` sends the script a line. If its input ends without one, we were killed, and it restores the terminal.
_WATCHDOG_SCRIPT = """
trap '' HUP INT QUIT TERM TTOU
read -r line || { printf %s "$1"; stty icanon echo isig iexten intr ^C susp ^Z <&1; }
"""


class TerminalGuard:
    """Until `dismiss`, restores the terminal's modes and sends it `restore_sequence` on exit or on a fatal signal."""

    def __init__(self, terminal: int, restore_sequence: str, afterwards: Callable[[], None] = lambda: None) -> None:
        self._terminal, self._restore_sequence, self._afterwards = terminal, restore_sequence, afterwards
        self._modes = termios.tcgetattr(terminal)
        self._process = os.getpid()
        self.has_restored = False
        self._watchdog: subprocess.Popen[bytes] | None = None
        if on_main_thread():
            # The program's own handler is left in place. If it raises, the terminal is restored as the stack unwinds.
            for number in _FATAL_SIGNALS:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, self._die)
        else:
            # Only the main thread may handle signals, so a small watchdog process does the job.
            arguments = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "tfdbg", restore_sequence]
            self._watchdog = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=terminal, stderr=subprocess.DEVNULL
            )
        atexit.register(self._restore)

    def dismiss(self) -> None:
        atexit.unregister(self._restore)
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            watchdog.communicate(b"\n")
        for number in _FATAL_SIGNALS:
            if on_main_thread() and signal.getsignal(number) == self._die:
                signal.signal(number, signal.SIG_DFL)

    def _restore(self) -> None:
        # Write to the descriptor, because the signal may have interrupted a write to any of Python's streams.
        if os.getpid() == self._process:
            self.has_restored = True
            with suppress(OSError, termios.error):
                os.write(self._terminal, self._restore_sequence.encode())
                termios.tcsetattr(self._terminal, termios.TCSAFLUSH, self._modes)
            self._afterwards()
            self.dismiss()

    def _die(self, number: int, frame: FrameType | None) -> None:
        self._restore()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


class StrayOutput:
    """Holds what the program and its libraries write to the terminal, and prints it on `release`."""

    def __init__(self) -> None:
        self._held = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by release)
        self._seen = 0
        flush_standard_streams()
        self._originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2) if os.isatty(descriptor)}
        for descriptor in self._originals:
            os.dup2(self._held.fileno(), descriptor)

    def new_lines(self) -> list[str]:
        """The last lines written since the previous call."""
        flush_standard_streams()
        size = os.fstat(self._held.fileno()).st_size
        start, self._seen = max(self._seen, size - 2000), size
        text = os.pread(self._held.fileno(), size - start, start).decode(errors="replace")
        return [line for line in text.splitlines() if line.strip()]

    def release(self) -> None:
        flush_standard_streams()
        originals, self._originals = self._originals, {}
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        with self._held, suppress(OSError):
            if originals:
                self._held.seek(0)
                with open(min(originals), "wb", closefd=False) as terminal:
                    terminal.writelines(iter(lambda: self._held.read(1 << 16), b""))
