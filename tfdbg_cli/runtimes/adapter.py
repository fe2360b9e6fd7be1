"""What the layers above know of a runtime: its adapter, and the wrappers that an adapter puts around objects.

`declaration.py` has what an adapter declares besides, such as its model files.
"""

import copy
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from inspect import isfunction, ismethod
from typing import Any, Protocol, SupportsIndex

from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.facts import JobFacts
from tfdbg_cli.trace.run import Run, Runtime


class Controls(Protocol):
    """The part of the debugger that a program may call."""

    @property
    def current_run(self) -> Run | None: ...

    def add_tensor_filter(self, filter_name: str, tensor_filter: Callable[..., Any]) -> None: ...

    def register_command_handler(
        self, prefix: str, handler: Callable[..., Any], help_info: str, prefix_aliases: Sequence[str] | None = None
    ) -> None: ...

    def register_tab_comp_context(self, context_words: Sequence[str], comp_items: Sequence[str]) -> None: ...


@dataclass(frozen=True)
class Attachment:
    """What an adapter is given, so that it can report a program's runs to one debugger."""

    observer: Observer
    optimize: bool = True  # false turns the runtime's fused kernels off, for the program's own run too
    controls: Controls | None = None  # None where there is no prompt, as under `check`; DebuggerMethods then do nothing
    light: bool = False  # run natively and check each step's edges, unless the plan `needs_every_op`
    facts: JobFacts | None = None  # given for an audit; an adapter that watches a whole script adds to it
    auditing: bool = False  # also report what only the audit's rules read, which other modes need not pay for


def optimization_allowed() -> bool:
    return os.environ.get("TFDBG_DISABLE_OPTIMIZATION", "").strip().lower() in ("", "0", "false", "no")


class DebuggerMethods:
    """What a wrapped object offers beyond the interface of what it wraps."""

    _attachment: Attachment

    @property
    def current_run(self) -> Run | None:
        """The run that the debugger shows."""
        return self._attachment.controls.current_run if self._attachment.controls else None

    def add_tensor_filter(self, filter_name: str, tensor_filter: Callable[..., Any]) -> None:
        """Name a test, `tensor_filter(datum, tensor) -> bool`, for `run -f` and `list_tensors -f`."""
        if controls := self._attachment.controls:
            controls.add_tensor_filter(filter_name, tensor_filter)

    def register_command_handler(
        self, prefix: str, handler: Callable[..., Any], help_info: str, prefix_aliases: Sequence[str] | None = None
    ) -> None:
        """Add a command, `handler(args, screen_info=None) -> RichTextLines`. A name in use is a ValueError."""
        if controls := self._attachment.controls:
            controls.register_command_handler(prefix, handler, help_info, prefix_aliases)

    def register_tab_comp_context(self, context_words: Sequence[str], comp_items: Sequence[str]) -> None:
        """Offer these items when Tab is pressed after any of these commands."""
        if controls := self._attachment.controls:
            controls.register_tab_comp_context(context_words, comp_items)


class Wrapper(DebuggerMethods):
    """Stands in for an object: what a subclass does not define is the target's.

    `_target` and `_attachment` are for subclasses; the underscore keeps them clear of the target's own names.
    """

    def __init__(self, target: Any, attachment: Attachment) -> None:
        self._target = target
        self._attachment = attachment

    def __getattr__(self, name: str) -> Any:
        if name == "_target":  # not set yet, as while being copied
            raise AttributeError(name)
        return getattr(self._target, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Passes `isinstance` as the target would: a SavedModel silently leaves out a function that does not."""
        target = vars(self).get("_target")
        return type(self if target is None or isfunction(target) or ismethod(target) else target)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Copying or pickling a wrapper gives the plain target."""
        return copy.copy, (self._target,)


class FunctionWrapper(Wrapper):
    """Stands in for something callable: it has the target's name and docstring, and binds as a method if that does."""

    def __init__(self, target: Any, attachment: Attachment) -> None:
        super().__init__(target, attachment)
        functools.update_wrapper(self, target, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._target), "__get__") and not ismethod(self._target)
        return functools.partial(self, instance) if binds else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Functions are pickled by name. Where `wrap` was used as a decorator, that name leads to this wrapper."""
        name = vars(self).get("__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else super().__reduce_ex__(protocol)


class RuntimeAdapter(ABC):
    """Instruments one runtime's programs, so that an observer hears of each run."""

    runtime: Runtime

    @abstractmethod
    def decorate(self, target: Any, attachment: Attachment) -> Any:
        """An object that behaves as the target does, with DebuggerMethods. The target is left as it was.

        Each call of it is one run. Raises Unsupported for a target that the runtime does not know.
        """

    def install(self, attachment: Attachment) -> AbstractContextManager[None]:
        """Watch every use of the runtime while the block lasts, and leave no patch behind.

        Entered just after the runtime is imported. On leaving, finish any run that is still open, as failed if
        the exception that leaves the block came from one of its ops.
        """
        return nullcontext()
