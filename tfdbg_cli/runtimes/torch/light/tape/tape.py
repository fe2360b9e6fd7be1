"""The calls that a step made outside any module, kept so that they can be made again. It keeps no activation alive."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import ref

import torch

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.torch.capture.names import NamedNatives, named_arguments
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.tape.models import Holder, Model, ModelStart
from tfdbg_cli.runtimes.torch.light.tape.state import HostRandomState, Modes, RandomState, current_modes, random_state
from tfdbg_cli.trace.raw_stack import RawStack

ATOMS = frozenset({int, float, bool, str, type(None), slice, type(...), torch.dtype, torch.device, torch.Size})
_MODEL = CallKind.MODEL
_DEEPEST_NESTING = 6
_LONGEST_LIST_OF_OBJECTS = 256
_MOST_SAVED_BYTES = 4 << 20  # of tensors that the step writes in place
_MOST_RECEIVED_BYTES = 64 << 10  # of one collective
_MOST_ENTRIES = 200_000
_HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python


class Made(ref[torch.Tensor]):
    """Stands for a tensor that a taped call returned. A replay puts its own tensor in its place."""

    __slots__ = ()


class Alias(Made):
    """A tensor that the step did not compute, but reached through another, as `weight.data` is."""

    __slots__ = ()


class Gradient(Alias):
    __slots__ = ()


class _Object(NamedTuple):
    """An argument that a call may change, such as a cache. A replay gets a copy of it as it was."""

    kind: type
    attributes: dict[str, Any]
    items: Any


class Entry:
    """One call. Its arguments hold a Made for each tensor of this step, and the other tensors themselves."""

    __slots__ = (
        "args",
        "callee",
        "function",
        "kwargs",
        "model",
        "modes",
        "outputs",
        "random",
        "stack",
        "stored",
        "training",
    )

    callee: Callee
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    stack: RawStack
    modes: Modes
    random: RandomState | None
    model: Model | None
    training: bool  # whether its model was in training mode
    outputs: list[Made] | None  # in the order of `tensors_within`; None if it raised
    stored: list[tuple[Holder, str, Made]]  # the tensors that its model kept for itself

    def named_arguments(self, args: Any, kwargs: Any) -> NamedNatives:
        """The feeds of a model's call, given its thawed arguments, of which the first is the module."""
        if self.model is None or self.callee.kind is not CallKind.MODEL:
            return []
        return named_arguments(self.model.module.forward, args[1:], kwargs)

    def operands(self) -> Iterator[Made | torch.Tensor]:
        return _leaves((self.args, self.kwargs))


class Tape:
    """The calls of one step, and what they began with."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.made: dict[int, Made] = {}  # by the tensor's identity
        self.leaves: dict[int, torch.Tensor] = {}  # the tensors from outside the step that take a gradient
        self.models: dict[int, Model] = {}
        self._starts: dict[int, ModelStart] = {}  # with the same keys
        self.holders: list[tuple[list[Holder], list[Holder]]] = []  # dictionaries, and copies of what they held
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []  # tensors that the step wrote, and what they held
        self.saved_bytes = 0
        self.host_random: HostRandomState | None = None
        self.lost: str | None = None  # why it cannot be replayed, if it cannot

    def add(self, callee: Callee, function: Function, args: Any, kwargs: Any, stack: RawStack) -> Entry:
        """Call just before the function runs."""
        entry = Entry()
        entry.callee, entry.function, entry.stack = callee, function, stack
        entry.modes = current_modes()
        entry.model = entry.outputs = entry.random = None
        if self.lost:
            entry.args, entry.kwargs = (), {}
            return entry
        frozen: tuple[Any, ...] = ()
        for argument in args:
            is_module = callee.kind is _MODEL and not frozen
            frozen += (argument if is_module or type(argument) in ATOMS else self._freeze(argument, 0),)
        entry.args, entry.kwargs = frozen, kwargs
        if kwargs:
            entry.kwargs = kwargs = kwargs.copy()
            for key, argument in kwargs.items():
                if type(argument) not in ATOMS:
                    kwargs[key] = self._freeze(argument, 0)
        if callee.is_random:
            entry.random = random_state()
            if kwargs and isinstance(generator := kwargs.get("generator"), torch.Generator):
                entry.random.append((generator, generator.get_state()))
        self.entries.append(entry)
        if len(self.entries) > _MOST_ENTRIES:
            self.lose("it made too many calls outside any module")
        return entry

    def lose(self, reason: str) -> None:
        """Give up on replaying the step. What `drop` needs is kept."""
        self.lost, self.entries = self.lost or reason, []

    def add_model(self, model: Model, start: ModelStart) -> None:
        """Call before a model's first call in the step."""
        self.models[id(model.module)] = model
        self._starts[id(model.module)] = start
        self.holders.append((model.holders, start.copies))
        self.host_random = self.host_random or start.host_random
        self.saved += start.buffers

    def save(self, native: torch.Tensor) -> bool:
        """Copy a tensor that is about to be written. Returns False if it is too large."""
        size = native.numel() * native.element_size()
        if self.saved_bytes + size > _MOST_SAVED_BYTES:
            return False
        self.saved_bytes += size
        self.saved.append((native, native.detach().clone()))
        return True

    def source_of(self, native: torch.Tensor) -> Made | None:
        made = self.made.get(id(native))
        return made if made is not None and made() is native else None

    def returned(self, entry: Entry, natives: Iterable[torch.Tensor], args: Any = (), kind: type[Made] = Made) -> None:
        """Call when the function has returned. It may give back its first argument, as `to` often does."""
        outputs = entry.outputs = []
        for native in natives:
            made = self.made.get(id(native))
            if made is None or made() is not native:
                made = self.made[id(native)] = (Alias if args and native is args[0] else kind)(native)
            outputs.append(made)

    def keep_received(self, entry: Entry, args: Any, kwargs: Any) -> None:
        """Call when a collective has finished. One rank cannot repeat it, so a replay leaves it out.

        Counts and flags are the exception, since a loss may be divided by the number of tokens on all the ranks. They
        hold no NaN to trace, so the entry becomes a write of the values that came.
        """
        natives = tensors_within((args, kwargs))
        are_integers = not any(native.is_floating_point() or native.is_complex() for native in natives)
        if are_integers and sum(native.nbytes for native in natives) <= _MOST_RECEIVED_BYTES:
            entry.callee = Callee(entry.callee.name, CallKind.WRITES)
            entry.function = partial(_receive_again, [native.clone() for native in natives])

    def note_stored(self, entry: Entry, model: Model) -> None:
        """Find the tensors that a call has left in its model, such as a cache or a second loss."""
        entry.stored = []
        if model.stores:
            identity = id(model.module)
            for holder, key, member in self.models[identity].stored_since(self._starts[identity]):
                made = self.made[id(member)] = self.source_of(member) or Made(member)
                entry.stored.append((holder, key, made))

    def has(self, kind: CallKind) -> bool:
        return self.last(kind) is not None

    def last(self, kind: CallKind) -> Entry | None:
        return next((entry for entry in reversed(self.entries) if entry.callee.kind is kind), None)

    @property
    def has_compiled_code(self) -> bool:
        return self.has(CallKind.COMPILED) or any(model.is_compiled for model in self.models.values())

    def _freeze(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        if kind in ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            made = self.made.get(id(value))
            if made is not None and made() is value:
                return made
            if value.requires_grad and value.is_leaf:
                self.leaves[id(value)] = value
            return value
        if depth >= _DEEPEST_NESTING:
            return value
        if kind is list or isinstance(value, tuple):
            if len(value) > _LONGEST_LIST_OF_OBJECTS and not isinstance(value[0], torch.Tensor):
                return value
            return _like(value, [self._freeze(member, depth + 1) for member in value])
        if kind is dict:
            if len(value) > _LONGEST_LIST_OF_OBJECTS:
                return value
            return {key: self._freeze(member, depth + 1) for key, member in value.items()}
        if _is_plain_class(kind) and (vars(value) or isinstance(value, dict)):
            items = self._freeze(dict(value.items()), depth) if isinstance(value, dict) else None
            return _Object(kind, self._freeze(vars(value), depth + 1), items)
        return value


def _receive_again(received: list[torch.Tensor], /, *args: Any, **kwargs: Any) -> None:
    for native, content in zip(tensors_within((args, kwargs)), received, strict=True):
        native.copy_(content)


def thaw(frozen: Any, resolve: Callable[[Made | torch.Tensor], torch.Tensor | None]) -> Any:
    """Rebuild an entry's arguments, with the tensors that `resolve` gives."""
    if isinstance(frozen, Made | torch.Tensor):
        return resolve(frozen)
    if type(frozen) is _Object:
        copy = frozen.kind.__new__(frozen.kind)  # type: ignore[call-overload]
        vars(copy).update(thaw(frozen.attributes, resolve))
        for key, member in (frozen.items or {}).items():
            (OrderedDict if isinstance(copy, OrderedDict) else dict).__setitem__(copy, key, thaw(member, resolve))
        return copy
    if type(frozen) is dict:
        return {key: thaw(member, resolve) for key, member in frozen.items()}
    if type(frozen) is list or (isinstance(frozen, tuple) and type(frozen) not in ATOMS):
        return _like(frozen, [thaw(member, resolve) for member in frozen])
    return frozen


def _like(sequence: Any, members: list[Any]) -> Any:
    kind = type(sequence)
    if kind is list:
        return members
    # A named tuple's own constructor may check its members, as that of PackedSequence does.
    return tuple.__new__(kind, members) if hasattr(kind, "_fields") else tuple(members)


def _leaves(frozen: Any) -> Iterator[Made | torch.Tensor]:
    if isinstance(frozen, Made | torch.Tensor):
        yield frozen
    elif isinstance(frozen, tuple | list | dict):
        for member in frozen.values() if isinstance(frozen, dict) else frozen:
            yield from _leaves(member)


def tensors_within(value: Any, depth: int = 0) -> list[torch.Tensor]:
    """Every tensor that a call returned, in an order that is the same in a replay."""
    if isinstance(value, torch.Tensor):
        return [value]
    kind: type = type(value)
    if kind in ATOMS or depth >= _DEEPEST_NESTING:
        return []
    if isinstance(value, tuple | list):
        is_long = len(value) > _LONGEST_LIST_OF_OBJECTS and not isinstance(value[0], torch.Tensor)
        members: Iterable[Any] = () if is_long else value
    elif isinstance(value, dict):
        members = value.values()
    else:
        members = vars(value).values() if _is_plain_class(kind) else ()
    return [native for member in members for native in tensors_within(member, depth + 1)]


@cache
def _is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes and items, so that a copy can stand in for it."""
    bases = [base for base in kind.__mro__ if base not in (object, dict, OrderedDict)]
    if not bases or issubclass(kind, Enum | type | torch.optim.Optimizer) or not kind.__dictoffset__:
        return False
    if any(hasattr(kind, name) for name in ("__del__", "__enter__")) or "__call__" in dir(kind):
        return False
    is_python = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in bases)
    return is_python and not any(type(base).__name__.startswith("pybind11") for base in bases)
