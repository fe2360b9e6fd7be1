"""Keeps standard output for JSON alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def own_stdout(exclusive: bool) -> Iterator[TextIO]:
    """The stream for tfdbg's output. With `exclusive`, what the program prints goes to standard error from now on."""
    if not exclusive:
        yield sys.stdout
        return
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as ours:
        # Redirecting the descriptor also covers native code and child processes. It is never undone, because the
        # program's atexit hooks may still print.
        os.dup2(2, 1)
        yield ours
