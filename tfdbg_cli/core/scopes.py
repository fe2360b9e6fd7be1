"""Each thread's stack of named scopes: the modules being called, and `with scope(name)` blocks."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tfdbg_cli.core.traceable import TraceableObject, TraceableStack


class Scopes(threading.local):
    def __init__(self) -> None:
        self.stack: TraceableStack[str] = TraceableStack()
        self.prefix = ""  # starts the name of each node that is made now, such as "encoder/attention/"
        self.entries: tuple[TraceableObject[str], ...] = ()  # outermost first; a tuple, so that nodes can share it

    def enter(self, name: str, caller: FrameType) -> None:
        """Enter a scope, and note the line that `caller` is running as its start."""
        self._enter(name, caller.f_code.co_filename, caller.f_lineno)

    def _enter(self, name: str, file: str | None, line: int | None) -> None:
        self.stack.push_obj(name, offset=-1)  # a negative offset leaves the line unset
        entry = next(self.stack.peek_traceable_objs())
        entry.filename, entry.lineno = file, line
        self.prefix += name + "/"
        self.entries += (entry,)

    def leave(self) -> None:
        self.prefix = self.prefix[: -len(self.stack.pop_obj()) - 1]
        self.entries = self.entries[:-1]

    @contextmanager
    def set_to(self, entries: tuple[TraceableObject[str], ...]) -> Iterator[None]:
        """Go back for a while to the scopes of an earlier moment, to make a node that was put off."""
        present = self.prefix, self.entries
        self.prefix, self.entries = "".join(f"{entry.obj}/" for entry in entries), entries
        try:
            yield
        finally:
            self.prefix, self.entries = present

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Leave the open scopes, and afterwards enter them again, inside any that the block has left open."""
        entries = self.entries
        for _ in entries:
            self.leave()
        try:
            yield
        finally:
            for entry in entries:
                self._enter(entry.obj, entry.filename, entry.lineno)


thread_scopes = Scopes()


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Put the ops of a block, or of a decorated function, under `name/`."""
    if not isinstance(name, str) or not name.strip("/"):
        raise ValueError(f"A scope needs a name, not {name!r}.")
    # The scope starts at the `with` statement, which is outside this module and contextlib.
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame = frame.f_back
    thread_scopes.enter(name.strip("/"), frame)
    try:
        yield
    finally:
        thread_scopes.leave()
