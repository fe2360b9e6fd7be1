"""What an adapter declares before its framework is imported: its model formats, its variants and how it is fed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from types import FrameType

    from tfdbg_cli.core.collective import Collective, Store
    from tfdbg_cli.runtimes.adapter import RuntimeAdapter
    from tfdbg_cli.runtimes.models import ModelFormat, Variant
    from tfdbg_cli.trace.values import Value

Arguments = Mapping[str, object] | Sequence[object]  # a feed, by input name or by position


class Collectives(Protocol):
    """Tells what a runtime's ranks are doing. It is called on another thread than the program's."""

    def place(self) -> tuple[int, int] | None:
        """This process's rank and the job's size, once the program has set them."""

    def started(self) -> object:
        """A value that changes whenever this rank starts a collective."""

    def waited_in(self, frame: FrameType) -> Collective | None:
        """The collective that the rank waits in. `frame` is the innermost of the program's thread."""

    def failed_in(self, error: BaseException) -> Collective | None:
        """The collective that raised, if this exception says that another rank has gone or is late."""

    def share_store(self, undo: ExitStack, share: Callable[[Store | None], None]) -> None:
        """Until `undo` closes, call `share` with the store once the ranks have met, and with None just before that.

        Unlike the other methods, this and `share` are called on the program's thread.
        """


class Feeder:
    """Calls a runtime's Python objects on a feed, for `diff` and the assertions.

    These defaults suit a runtime whose programs are callables that take numpy arrays.
    """

    def to_value(self, native: Any) -> Value:
        """One of this runtime's tensors as a numpy array, so that another runtime can be fed with it."""
        from tfdbg_cli.trace.values import as_value

        return as_value(native)

    def can_call(self, target: object) -> bool:
        return callable(target)

    def uncompiled(self, target: object) -> object:
        """The module or function that `target` is the compiled form of, or None."""
        return None if inspect.isfunction(target) else getattr(target, "__wrapped__", None)  # not any decorator

    def randomness_restored(self) -> AbstractContextManager[None]:
        """Puts the runtime's random state back after the block, so that a second side draws the same numbers."""
        return nullcontext()

    def to_argument(self, data: object, target: object) -> object:
        """One item of a feed, as `target` takes it. Other runtimes' tensors have already become numpy arrays."""
        return data

    def call(self, target: Any, wrapped: Any, feed: Arguments) -> None:
        """Call `wrapped`, which is what the adapter's `decorate` made of `target`, once."""
        plain = self.uncompiled(target)  # a compiled module takes *args and **kwargs
        if isinstance(feed, Mapping) and _has_parameters(target if plain is None else plain, feed):
            wrapped(**{name: self.to_argument(data, target) for name, data in feed.items()})
        else:
            wrapped(*(self.to_argument(data, target) for data in in_order(feed)))


@dataclass(frozen=True)
class Plugin:
    """A factory of adapters, for DebugGraphDecoratorRegistry, that also declares what else its runtime offers."""

    create_adapter: Callable[[object], RuntimeAdapter]
    formats: Sequence[ModelFormat] = ()
    variants: Sequence[Variant] = ()  # of any format, not only of its own
    feeder: Feeder = field(default_factory=Feeder)

    def __call__(self, options: object) -> RuntimeAdapter:
        return self.create_adapter(options)


def in_order(feed: Arguments) -> Sequence[object]:
    return list(feed.values()) if isinstance(feed, Mapping) else feed


def _has_parameters(target: Any, names: Mapping[str, object]) -> bool:
    try:
        signature = inspect.signature(getattr(target, "forward", target))
    except (TypeError, ValueError):
        return False
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
    takes_only_keywords = takes_any_keyword and all(
        name in names or parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        for name, parameter in signature.parameters.items()
    )
    return takes_only_keywords or all(name in signature.parameters for name in names)
