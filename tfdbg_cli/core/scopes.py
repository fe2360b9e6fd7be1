"""Each thread's stack of named scopes: the modules being called, and `with scope(name)` blocks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tfdbg_cli.core.traceable import TraceableObject, TraceableStack


class Scopes(threading.local):
    def __init__(self) -> None:
        self.stack: TraceableStack[str] = TraceableStack()
        self.prefix = ""  # of the names of nodes made now: "encoder/attention/"
        self.entries: tuple[TraceableObject[str], ...] = ()  # outermost first; never changed, so nodes can keep it

    def enter(self, name: str, offset: int = 0) -> None:
        """Credit the caller's line, or that of the frame `offset` calls further out."""
        self.stack.push_obj(name, offset + 1)
        self.prefix += name + "/"
        self.entries += (next(self.stack.peek_traceable_objs()),)

    def leave(self) -> None:
        self.prefix = self.prefix[: -len(self.stack.pop_obj()) - 1]
        self.entries = self.entries[:-1]


thread_scopes = Scopes()


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Put the ops of a block, or of a decorated function, under `name/`."""
    if not isinstance(name, str) or not name.strip("/"):
        raise ValueError(f"A scope needs a name, not {name!r}.")
    thread_scopes.enter(name.strip("/"), offset=2)  # past this generator and contextlib
    try:
        yield
    finally:
        thread_scopes.leave()
