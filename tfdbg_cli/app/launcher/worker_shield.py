"""Runs inside a worker process, so that the Ctrl-C which opens the debugger does not kill it.

The terminal sends SIGINT to every process of the job. The worker ignores it. If the Ctrl-C is meant for the program
after all, the parent sends SIGURG, and the worker then does what it would have done on SIGINT.

A spawned worker may be unable to import tfdbg, so this file is run by its path and imports nothing of ours.
"""

import signal
from types import FrameType


def shield() -> None:
    original = signal.getsignal(signal.SIGINT)

    def ignore(number: int, frame: FrameType | None) -> None:
        """Unlike SIG_IGN, this is not inherited by the programs that the worker starts."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        if signal.getsignal(signal.SIGINT) is ignore and callable(original):
            original(signal.SIGINT, frame)

    if callable(original) and getattr(original, "__qualname__", "") != ignore.__qualname__:
        signal.signal(signal.SIGINT, ignore)
        signal.signal(signal.SIGURG, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


if __name__ == "__shield__":
    shield()
