"""Frees the values of runs that were dropped.

A watched run is full of reference cycles, so only Python's garbage collector can free it. The collector counts
objects and not bytes, so by itself it would leave gigabytes of arrays waiting.
"""

import gc

from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import size_in_bytes

_MOST_WAITING_BYTES = 256 << 20


def bytes_outside_store(run: Run) -> int:
    """The bytes that a run's budget does not count: a run that can be replayed always keeps its feeds and results."""
    tensors = (*run.feeds.values(), *run.results) if run.replay else ()
    return sum(size_in_bytes(tensor.cached_value) for tensor in tensors if tensor.cached_value is not None)


class DroppedRuns:
    """Counts the bytes of dropped runs, and runs the garbage collector once they are worth its pause."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, run: Run) -> None:
        if self._bytes > _MOST_WAITING_BYTES:
            self._bytes = 0
            gc.collect()
        self._bytes += run.store.used + bytes_outside_store(run)
