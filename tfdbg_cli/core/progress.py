"""Reports of long work, from any layer to whichever screen is open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressSink = Callable[[str, int, int | None], None]

_sink: ContextVar[ProgressSink | None] = ContextVar("progress_sink", default=None)


def report_progress(label: str, done: int, total: int | None = None) -> None:
    """Cheap enough to call once per node: the screen decides when to draw."""
    if sink := _sink.get():
        sink(label, done, total)


@contextmanager
def progress_to(sink: ProgressSink) -> Iterator[None]:
    """Send the progress that this thread reports inside the block to `sink`."""
    token = _sink.set(sink)
    try:
        yield
    finally:
        _sink.reset(token)


@contextmanager
def progress_step(label: str, done: int, total: int | None = None) -> Iterator[None]:
    """One step of a longer job. The bar keeps showing that job, whatever the work inside the block reports."""
    outer = _sink.get()
    report_progress(label, done, total)
    with progress_to(lambda *_: outer(label, done, total) if outer else None):
        yield
