"""Lets a program say where its steps end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from tfdbg_cli.runtimes.steps.segmenter import Segmenter


class _Listeners(threading.local):
    def __init__(self) -> None:
        self.callbacks: list[Callable[[], None]] = []
        self.segmenters: WeakSet[Segmenter] = WeakSet()


_listeners = _Listeners()


def step() -> None:
    """End the training step here. Call it once a step, after the update. Without tfdbg, it does nothing."""
    for callback in _listeners.callbacks:
        callback()
    for segmenter in _listeners.segmenters:
        segmenter.step_ended_by_hand()


def count_steps_in(segmenter: Segmenter) -> None:
    """For as long as the segmenter lives, `step()` on this thread calls its `step_ended_by_hand`, after the callbacks.

    A wrapper needs this, because the program calls `step()` between the wrapper's calls, when no block is open.
    """
    _listeners.segmenters.add(segmenter)


@contextmanager
def on_step(callback: Callable[[], None]) -> Iterator[None]:
    """While the block lasts, `step()` on this thread calls the callback."""
    callbacks = _listeners.callbacks
    callbacks.append(callback)
    try:
        yield
    finally:
        callbacks.remove(callback)
