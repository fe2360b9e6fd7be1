"""The standard streams belong to the program, which may have closed them or set them to None."""

import sys
from contextlib import suppress


def flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, RuntimeError, AttributeError):  # closed, mid-write, or None
            stream.flush()


def print_to_stderr(text: str) -> None:
    """Unlike `print`, this never raises, and never falls back on standard output."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()
