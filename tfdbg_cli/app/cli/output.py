"""Gives tfdbg a standard output of its own, which the program cannot close or replace."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


@contextmanager
def own_stdout(exclusive: bool) -> Iterator[TextIO]:
    """The stream for tfdbg's output. With `exclusive`, what the program prints goes to standard error from now on."""
    if sys.stdout is None:  # tfdbg was started with it closed
        with open(os.devnull, "w") as nowhere:
            yield nowhere
        return
    if sys.stdout is not sys.__stdout__ and not exclusive:  # a host has redirected it, and wants our output there too
        yield sys.stdout
        return
    sys.stdout.flush()
    encoding = "utf-8" if exclusive else sys.stdout.encoding
    ours = os.fdopen(_duplicate(1), "w", encoding=encoding)
    try:
        if exclusive:
            # Redirecting the descriptor also covers native code and child processes. It is never undone, because the
            # program's atexit hooks may still print.
            with open(os.devnull, "w") as nowhere:
                os.dup2(2 if sys.__stderr__ else nowhere.fileno(), 1)
        yield ours
    finally:
        with suppress(OSError):  # each write has been flushed, and its failure dealt with
            ours.close()


def _duplicate(descriptor: int) -> int:
    """A copy that does not take the place of a closed standard stream."""
    copy = os.dup(descriptor)
    if copy > 2:
        return copy
    try:
        return _duplicate(descriptor)
    finally:
        os.close(copy)
