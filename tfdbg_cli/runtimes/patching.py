"""Replaces a framework's functions and attributes for a while, and then restores them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


_ABSENT = object()


@dataclass(eq=False)
class _Patch:
    original: object


_patches: dict[tuple[int, str], list[_Patch]] = {}  # for each attribute, oldest first


def patch(undo: ExitStack, owner: object, name: str, replacement: object) -> None:
    """Set an attribute until `undo` closes. Several patches of one attribute may be undone in any order."""
    applied = _Patch(vars(owner).get(name, _ABSENT))
    setattr(owner, name, replacement)
    _patches.setdefault((id(owner), name), []).append(applied)
    undo.callback(_restore, owner, name, applied)


def _restore(owner: object, name: str, applied: _Patch) -> None:
    stack = _patches[id(owner), name]
    position = stack.index(applied)
    del stack[position]
    if position < len(stack):  # a later patch is in place, and will restore the original when it goes
        stack[position].original = applied.original
    elif applied.original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, applied.original)
    if not stack:
        del _patches[id(owner), name]


def patch_function(undo: ExitStack, owner: object, name: str, decorator: Decorator) -> None:
    """Decorate a function or a method until `undo` closes."""
    patch(undo, owner, name, decorated(getattr(owner, name), decorator))


def decorated(original: Function, decorator: Decorator) -> Function:
    return wraps(original)(decorator(original))


class SharedPatches:
    """Patches that the first thread to enter `applied` puts in place, and the last one to leave removes."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self.users = 0
        self.undo = ExitStack()
        self._apply = apply
        self._renew_lock()
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock as the process forks
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self.users += 1
                if self.users == 1:
                    self._apply(self.undo)
            yield
        finally:
            with self._lock:
                self.users -= 1
                if not self.users:
                    self.undo.close()
