"""Keeps the patches of both runtimes from watching a call twice, or from watching a call of tfdbg's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PASSING_THROUGH = ContextVar("onnx_passing_through", default=False)


def is_passing_through() -> bool:
    """Whether a patched method must call the original and do nothing else."""
    return PASSING_THROUGH.get()


@contextmanager
def passing_through() -> Iterator[None]:
    token = PASSING_THROUGH.set(True)
    try:
        yield
    finally:
        PASSING_THROUGH.reset(token)
