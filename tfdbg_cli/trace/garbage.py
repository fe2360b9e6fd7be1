"""Frees the values of runs that were dropped.

A watched run is full of cycles, and Python's collector counts objects, not bytes: left alone, it lets gigabytes wait.
"""

import gc

from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import size_in_bytes

_MOST_WAITING_BYTES = 256 << 20


def bytes_outside_store(run: Run) -> int:
    """A run that can be replayed holds its feeds and results, whatever its budget."""
    tensors = (*run.feeds.values(), *run.results) if run.replay else ()
    return sum(size_in_bytes(tensor.held) for tensor in tensors if tensor.held is not None)


class Garbage:
    """Collects once enough has gathered to be worth the pause."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, run: Run) -> None:
        if self._bytes > _MOST_WAITING_BYTES:
            self._bytes = 0
            gc.collect()
        self._bytes += run.store.used + bytes_outside_store(run)
