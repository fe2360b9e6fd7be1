"""Carries an exception from one of the program's signal handlers past tfdbg's own code.

Python runs a handler between any two instructions, so what it raises appears in whatever code was running. Much of that
is ours, inside a `try` that keeps our own failures from the program. Such an exception is therefore held, and is raised
at the first instruction outside our code, as if the signal had come a moment later. No guard needs to know of this.
"""

import ast
import linecache
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

from tfdbg_cli.trace.source import is_own_file, is_user_file

_LAUNCHER = os.path.join(os.path.dirname(__file__), "script.py")  # its frames, and those outside, enclose the program

_waits: list[None] = []  # one entry for each `waiting` block that the main thread is in


class WaitCutShort(BaseException):
    """Takes a handler's exception out of a `waiting` block, past every `except Exception` in it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def waiting() -> Iterator[None]:
    """For our own waits that have no end, such as a prompt. A handler that raises ends the block with WaitCutShort."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


def raise_in_program(error: Exception, frame: FrameType | None) -> None:
    """Raise the error now if `frame`, where the signal arrived, is the program's. Otherwise arrange to do so later."""
    if _waits:
        raise WaitCutShort(error)
    outermost = _outermost_own_frame(frame)
    if outermost is None or outermost.f_back is None:
        raise error
    _HeldException(error, outermost.f_back)


class _HeldException:
    """Uses Python's tracing to raise as soon as `resumed` goes on, or our code calls the program's."""

    def __init__(self, error: Exception, resumed: FrameType) -> None:
        self._error = error
        self._resumed = resumed
        self._their_trace = sys.gettrace()
        self._their_frame_trace = resumed.f_trace, resumed.f_trace_opcodes
        resumed.f_trace, resumed.f_trace_opcodes = self._on_resuming, True
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if _is_users(frame) and not _guards_around(frame.f_back):
            return self._on_resuming
        return None

    def _on_resuming(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "exception":  # wait to see where that one is caught
            return self._on_resuming
        self._resumed.f_trace, self._resumed.f_trace_opcodes = self._their_frame_trace
        if self._their_trace:
            # When a trace function raises, Python stops tracing and then drops the frame's `f_trace`. That is the
            # moment at which a debugger or a coverage tool can be given its own function back.
            frame.f_trace = partial(self._their_trace)
            weakref.finalize(frame.f_trace, sys.settrace, self._their_trace).atexit = False
        raise self._error


def _outermost_own_frame(frame: FrameType | None) -> FrameType | None:
    """The frame of ours that must return before an exception is safe from us. None if it is safe already."""
    guards = _guards_around(frame)
    outermost = guards[-1] if guards else frame
    if outermost is None or not _is_ours(outermost):
        return None
    while outermost.f_back and _is_ours(outermost.f_back):
        outermost = outermost.f_back
    return outermost


def _guards_around(frame: FrameType | None) -> list[FrameType]:
    """Our frames that could catch what `frame` raises, innermost first.

    The search ends at the user's code, which may wait for the signal without end. Our frames outside it are making the
    program's own call, and pass on what that raises.
    """
    guards = []
    while frame and not _is_users(frame) and (file := frame.f_code.co_filename) != _LAUNCHER:
        if is_own_file(file) and frame.f_lineno in _guarded_lines(file):
            guards.append(frame)
        frame = frame.f_back
    return guards


def _is_users(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename) and not _is_plumbing(frame)


def _is_ours(frame: FrameType) -> bool:
    return _is_plumbing(frame) or (is_own_file(frame.f_code.co_filename) and frame.f_code.co_filename != _LAUNCHER)


def _is_plumbing(frame: FrameType) -> bool:
    """Brief code that runs on our behalf: a generated method, a `with`, or a weak reference's callback."""
    code, module = frame.f_code, frame.f_globals.get("__name__")
    is_generated = code.co_filename == "<string>" and (code.co_name.startswith("__") or code.co_name == "<lambda>")
    is_our_call = frame.f_back is not None and is_own_file(frame.f_back.f_code.co_filename)
    is_with = code.co_name in ("__enter__", "__exit__") and (is_our_call or module == "contextlib")
    return is_generated or is_with or module in ("weakref", "_weakrefset")


@cache
def _guarded_lines(file: str) -> set[int]:
    """The lines under a `suppress`, or under a `try` with a clause that does not end by raising the same exception."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Try):
            endings = [handler.body[-1] for handler in node.handlers]
            catches = any(not isinstance(ending, ast.Raise) or ending.exc for ending in endings)
        elif isinstance(node, ast.With):
            catches = any("suppress(" in ast.unparse(item) for item in node.items)
        else:
            continue
        if catches:
            lines.update(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
    return lines
