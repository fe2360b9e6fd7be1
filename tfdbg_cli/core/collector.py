"""Keeps Python's collector out of start-up, where it would walk every new module and find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # and unfreeze, which files everything as old without looking at it
            gc.unfreeze()
        if was_enabled:
            gc.enable()
