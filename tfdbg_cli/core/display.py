"""Lets a notebook show tfdbg's objects as HTML, although they are defined in layers below the code that draws them."""

import sys
from collections.abc import Callable

# `app/session.py` sets this. It returns None for an object that it cannot draw.
renderer: Callable[[object], str | None] = lambda subject: None  # noqa: E731


def html_of(subject: object) -> str | None:
    return None if subject is None else renderer(subject)


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel."""
    kernel = sys.modules.get("ipykernel.kernelbase")
    return kernel is not None and kernel.Kernel.initialized()
