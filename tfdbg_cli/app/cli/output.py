"""Keeps standard output for JSON alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def own_stdout(exclusive: bool) -> Iterator[TextIO]:
    """Our standard output. If it is exclusive, what the program prints goes to standard error from now on."""
    if not exclusive:
        yield sys.stdout
        return
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as ours:
        # By descriptor, for native code and child processes; never undone, for the program's atexit hooks.
        os.dup2(2, 1)
        yield ours
