"""Lets a program say where its steps end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Listeners(threading.local):
    def __init__(self) -> None:
        self.callbacks: list[Callable[[], None]] = []


_listeners = _Listeners()


def step() -> None:
    """End the training step here. Call it once a step, after the update. Without tfdbg, it does nothing."""
    for callback in _listeners.callbacks:
        callback()


@contextmanager
def on_step(callback: Callable[[], None]) -> Iterator[None]:
    """While the block lasts, `step()` on this thread calls the callback."""
    callbacks = _listeners.callbacks
    callbacks.append(callback)
    try:
        yield
    finally:
        callbacks.remove(callback)
