"""What the patches of both runtimes need: a method replaced for a while, and a way to let inner calls through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

Method = Callable[..., Any]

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


@contextmanager
def replaced(owner: type, name: str, replace: Callable[[Method], Method]) -> Iterator[None]:
    inherited = name not in vars(owner)
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(replace(original)))
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
