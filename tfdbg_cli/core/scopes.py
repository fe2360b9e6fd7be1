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
        self.stack.push_obj(name, offset=-1)  # a negative offset leaves the line unset
        entry = next(self.stack.peek_traceable_objs())
        entry.filename, entry.lineno = caller.f_code.co_filename, caller.f_lineno
        self.prefix += name + "/"
        self.entries += (entry,)

    def leave(self) -> None:
        self.prefix = self.prefix[: -len(self.stack.pop_obj()) - 1]
        self.entries = self.entries[:-1]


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
