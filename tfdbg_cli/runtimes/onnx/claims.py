"""Lets a call through the patches of both runtimes, once it is being reported or if it is our own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

CLAIMED = ContextVar("onnx_call_claimed", default=False)


def is_claimed() -> bool:
    """Whether a call is being reported already, or is our own, so that a patch further in must let it through."""
    return CLAIMED.get()


@contextmanager
def claim() -> Iterator[None]:
    token = CLAIMED.set(True)
    try:
        yield
    finally:
        CLAIMED.reset(token)
