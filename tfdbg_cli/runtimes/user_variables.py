"""Finds the variables of the user's running code, so that tensors and modules can be shown by those names."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from tfdbg_cli.trace.raw_stack import user_frames


def user_variables() -> Iterator[Mapping[str, Any]]:
    """Each frame's locals and then its globals, innermost first."""
    for frame in user_frames():
        yield locals_of(frame)
        yield frame.f_globals


def name_in(variables: Mapping[str, object], wanted: object) -> str | None:
    """The name of a variable that refers to this very object."""
    return next((name for name, variable in list(variables.items()) if variable is wanted), None)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's local variables."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13, reading f_locals leaves a snapshot on the frame, which would keep the program's tensors
    # alive. It is cleared, unless other code or another debugger is using it too.
    is_our_copy = isinstance(variables, dict) and sys.getrefcount(variables) <= 3 and sys.gettrace() is None
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_our_copy:
        variables.clear()
    return copy
