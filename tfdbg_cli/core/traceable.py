"""Objects that remember the line that made them, and a stack of such objects."""

import sys
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class TraceableObject(Generic[Item]):
    """An object, with the file and line that it is credited to."""

    SUCCESS, HEURISTIC_USED, FAILURE = range(3)

    __slots__ = ("filename", "lineno", "obj")

    def __init__(self, obj: Item, filename: str | None = None, lineno: int | None = None) -> None:
        self.obj = obj
        self.filename = filename
        self.lineno = lineno

    def set_filename_and_line_from_caller(self, offset: int = 0) -> int:
        """Take the caller's file and line, or those of the frame `offset` calls further out.

        Returns SUCCESS; HEURISTIC_USED if the offset passes the outermost frame, which is then used; or FAILURE,
        with nothing changed, if the offset is negative or no Python code is calling.
        """
        frame = sys._getframe().f_back
        if frame is None or offset < 0:
            return self.FAILURE
        while offset and frame.f_back is not None:
            frame, offset = frame.f_back, offset - 1
        self.filename, self.lineno = frame.f_code.co_filename, frame.f_lineno
        return self.HEURISTIC_USED if offset else self.SUCCESS

    def copy_metadata(self) -> "TraceableObject[None]":
        """The same file and line, holding no object."""
        return TraceableObject(None, self.filename, self.lineno)


class TraceableStack(Generic[Item]):
    """A stack that remembers where each object was pushed."""

    def __init__(self, existing_stack: list[TraceableObject[Item]] | None = None) -> None:
        """Start from a copy of `existing_stack`, which lists the oldest first."""
        self._stack = list(existing_stack or ())

    def push_obj(self, obj: Item, offset: int = 0) -> int:
        """Push, crediting the caller or the frame `offset` calls further out. Returns a TraceableObject status."""
        traceable = TraceableObject(obj)
        self._stack.append(traceable)
        return traceable.set_filename_and_line_from_caller(offset + 1 if offset >= 0 else offset)

    def pop_obj(self) -> Item:
        """Remove and return the newest object. Raises IndexError if there is none."""
        return self._stack.pop().obj

    def peek_top_obj(self) -> Item:
        """The newest object. Raises IndexError if there is none."""
        return self._stack[-1].obj

    def peek_objs(self) -> Iterator[Item]:
        """The objects, newest first."""
        return (traceable.obj for traceable in reversed(self._stack))

    def peek_traceable_objs(self) -> Iterator[TraceableObject[Item]]:
        """The objects with their files and lines, newest first."""
        return reversed(self._stack)

    def __len__(self) -> int:
        return len(self._stack)

    def copy(self) -> "TraceableStack[Item]":
        """A new stack of the same objects. Pushing to or popping from one does not change the other."""
        return TraceableStack(self._stack)
