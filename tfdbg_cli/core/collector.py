"""Pauses Python's garbage collector during start-up, when it would scan every new module and free nothing."""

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
            # Freezing and unfreezing moves every object to the oldest generation without scanning it.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
