"""What the user's running code calls its objects."""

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


def name_in(variables: Mapping[str, Any], wanted: object) -> str | None:
    return next((name for name, each in list(variables.items()) if each is wanted), None)


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13, asking leaves a copy on the frame, which would keep the program's tensors alive.
    is_our_copy = isinstance(variables, dict) and sys.getrefcount(variables) <= 3 and sys.gettrace() is None
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_our_copy:
        variables.clear()
    return copy
