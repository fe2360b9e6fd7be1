"""Finds the Tensor that a torch tensor holds now. It goes by storage, since views share what is written to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast
from weakref import ref

import numpy as np
import torch

from tfdbg_cli.core.errors import Unsupported, ValueMissing
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.runtimes.torch.capture.arrivals import Allocation, Arrival
from tfdbg_cli.runtimes.torch.capture.values import DTYPE_NAMES, to_native, to_sample, to_value
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.trace.model import Alias, Role, Tensor
from tfdbg_cli.trace.values import Value

# Shape, strides, offset and dtype. A tensor with no storage, such as a sparse one, has no strides.
Layout = tuple[tuple[int, ...], tuple[int, ...] | None, int, torch.dtype]


class StorageState(ref[Any]):
    """A weak reference to one storage, and the tensors that this run has seen in it."""

    # Most storages only ever have these three. The rest keep their defaults, and so cost nothing to set up.
    __slots__ = ("__dict__", "current", "key", "pending")

    key: int
    current: dict[Layout, TorchTensor]
    pending: dict[Any, Any] | None  # set while ops that used it wait in the Backlog, and `current` is behind
    writes: list[TorchTensor] | None = None  # oldest first
    outdated: dict[Layout, tuple[TorchTensor, int]] | None = None  # overwritten tensors, each with its write's index
    # These outlive the run.
    links: dict[Layout, NonfiniteLink] | None = None
    names: dict[Layout, tuple[str, Role]] | None = None
    arrival: Arrival | None = None  # where its elements came from, if no op has written them since
    allocation: Allocation | None = None  # set while no op has written to it, and a foreign kernel may
    is_guessed = False  # named after a variable, for want of a module that owns it
    is_initial = False  # it holds a weight's first values; followed only in an audit
    is_padded = False  # its kernel filled the unused end of each row with Inf
    is_weight = False
    is_read_in_part = False  # it is large, it was finite, and ops have since touched only a little of it at a time
    uninitialised = False
    was_finite = False  # all of it, when the last run ended

    def wrote(self, tensor: TorchTensor) -> None:
        """Note that the elements of this tensor were just written."""
        if self.writes is None or self.outdated is None:
            self.writes, self.outdated = [], {}
            self.arrival = self.allocation = None
        current, layout = self.current, tensor.layout
        current[layout] = tensor
        if len(current) > 1:
            for other in [other for other in current if other != layout and overlap(other, layout)]:
                self.outdated[other] = current.pop(other), len(self.writes)
        self.writes.append(tensor)

    def history(self, layout: Layout) -> tuple[TorchTensor | None, list[Alias]]:
        """For a layout with no current tensor: its last one, and what its elements may have come from."""
        last, first_missed = (self.outdated or {}).get(layout, (None, 0))
        before = [last] if last else [*(old for old, _ in (self.outdated or {}).values()), *self.current.values()]
        # Of several tensors with one layout, only the newest is still there.
        newest = {tensor.layout: tensor for tensor in (*before, *(self.writes or ())[first_missed:])}
        return last, [Alias(tensor, exact=False) for tensor in newest.values() if overlap(tensor.layout, layout)]

    def link(self, layout: Layout) -> NonfiniteLink | None:
        """The link to a non-finite tensor that an earlier run left in these elements."""
        links = self.links or {}
        near = (link for other, link in links.items() if overlap(other, layout))
        return links.get(layout) or next((NonfiniteLink(link.tensor, False, link.depth) for link in near), None)

    def forget(self) -> None:
        self.current = {}
        if self.writes is not None:
            self.writes = self.outdated = None


class StandIn:
    """Takes a native's place when its op joins the trace late. The native was finite, and may be gone by now."""

    __slots__ = ("layout", "storage")

    is_cpu = True
    is_meta = is_leaf = requires_grad = False

    def __init__(self, storage: StorageState, layout: Layout) -> None:
        self.storage, self.layout = storage, layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.layout[3]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


NATIVE_TYPES: Any = (torch.Tensor, StandIn)


@dataclass(slots=True, eq=False, init=False, repr=False)
class TorchTensor(Tensor):
    """A Tensor that can be read and written while the program's memory holds it. It never keeps that memory alive."""

    storage: StorageState = None  # type: ignore[assignment]
    layout: Layout = None  # type: ignore[assignment]
    viewed: TorchTensor | None = None  # a tensor whose kept value holds this one's elements
    successor: TorchTensor | None = None  # stands for the same elements, under another name
    may_be_weight: bool = False  # made outside any module, and not yet read as requiring a gradient

    def __init__(self, name: str, role: Role, storage: StorageState, layout: Layout) -> None:
        Tensor.__init__(self, name, DTYPE_NAMES[layout[3]], layout[0], role)
        self.storage, self.layout, self.viewed, self.successor, self.may_be_weight = storage, layout, None, None, False
        self.load = _load

    def is_current(self) -> bool:
        """Whether nothing has been written over it, as far as this run has seen."""
        tensor = self
        while tensor.successor:
            tensor = tensor.successor
        return self.storage.current.get(self.layout) is tensor

    def share_value_of(self, source: TorchTensor) -> bool:
        """Let a view use its source's kept value in place of a copy. Returns False if their layouts rule that out."""
        base = source.viewed or source
        if (
            base.cached_value is None
            or base.dtype != self.dtype
            or base.storage is not self.storage
            or not self.layout[1]
        ):
            return False
        (start, end), (base_start, base_end) = extent(self.layout), extent(base.layout)
        steps = zip(base.shape, base.layout[1] or (), base.cached_value.strides, strict=False)
        alike = all(size == 1 or step * base.cached_value.itemsize == kept for size, step, kept in steps)
        self.viewed = base if alike and base_start <= start and end <= base_end else None
        return self.viewed is not None

    def native(self) -> torch.Tensor | None:
        """None once its memory is freed or overwritten, or the run is over."""
        untyped = self.storage()
        shape, strides, offset, dtype = self.layout
        if untyped is None or not self.is_current():
            return None
        if strides is None:
            return cast(torch.Tensor, untyped)  # a tensor with no storage stands for its own
        if untyped.device.type == "meta" or untyped.nbytes() < extent(self.layout)[1]:
            return None
        with unobserved():
            return torch.empty(0, dtype=dtype, device=untyped.device).set_(untyped, offset, shape, strides)

    def sample(self) -> Value | None:
        native = None if self.cached_value is not None else self.native()
        try:
            return Tensor.sample(self) if native is None else to_sample(native)
        except ValueMissing:
            return None

    def assemble(self, values: Mapping[Tensor, Value]) -> Value:
        """Writes each value where its tensor lay in the storage, and reads this tensor's elements from there."""
        if all(alias.exact for alias in self.aliases):
            return Tensor.assemble(self, values)
        parts = [(part.layout, value) for part, value in values.items() if isinstance(part, TorchTensor)]
        layouts = [self.layout, *(layout for layout, _ in parts)]
        if len(parts) < len(values) or any(layout[1] is None or layout[3] != self.layout[3] for layout in layouts):
            return Tensor.assemble(self, values)
        memory = np.zeros(max(extent(layout)[1] for layout in layouts), np.uint8)

        def view(layout: Layout, dtype: np.dtype[Any]) -> Value:
            steps = [stride * dtype.itemsize for stride in layout[1] or ()]
            return np.ndarray(layout[0], dtype, memory, extent(layout)[0], steps)

        for layout, value in parts:
            view(layout, value.dtype)[...] = value
        return view(self.layout, parts[0][1].dtype).copy()

    def repeats_elements(self) -> bool:
        shape, strides = self.layout[:2]
        return any(size > 1 and not stride for size, stride in zip(shape, strides or (), strict=False))

    def overwrite(self, value: Value) -> None:
        native = self.native()
        if native is None:
            raise Unsupported(f"{self.name} is no longer in the program's memory; stop at its node to inject.")
        if self.repeats_elements():
            raise Unsupported(f"{self.name} is an expanded view; stop at its node, or inject into its input.")
        with unobserved():
            native.copy_(to_native(value))
        self.successor = None
        self.storage.wrote(self)


def _load(tensor: Tensor) -> Value:
    assert isinstance(tensor, TorchTensor)
    base = tensor.viewed
    if base is not None and base.cached_value is not None and not base.marks:
        shape, strides, offset, _ = tensor.layout
        width = base.cached_value.itemsize
        start = (offset - base.layout[2]) * width
        return np.ndarray(
            shape, base.cached_value.dtype, base.cached_value, start, [stride * width for stride in strides or ()]
        )
    native = tensor.native()
    if native is None:
        raise ValueMissing(f"The value of {tensor.name} was not kept; break at its node to see it in the next run.")
    return to_value(native)


@lru_cache(maxsize=4096)
def extent(layout: Layout) -> tuple[int, int]:
    """The first byte, and the one after the last."""
    shape, strides, offset, dtype = layout
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides or (), strict=False))
    return offset * dtype.itemsize, (offset + (reach + 1 if all(shape) else 0)) * dtype.itemsize


@lru_cache(maxsize=4096)
def overlap(first: Layout, second: Layout) -> bool:
    """Whether they may share an element."""
    (start, end), (other_start, other_end) = extent(first), extent(second)
    return start < other_end and other_start < end


def storage_address(native: torch.Tensor) -> int:
    """0 if it has no storage, as a sparse tensor has not."""
    try:
        return native.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


class StorageTable:
    """The state of each storage that a thread has used. An entry goes when the program frees its storage."""

    def __init__(self) -> None:
        self.by_identity: dict[int, StorageState] = {}  # of the storage
        self.catch_up: Callable[[], None] = lambda: None  # the Backlog sets it
        self.logged: Mapping[int, Any] = {}  # the `Outputs.makers` of the ops that wait in an OpLog
        self._gone: list[StorageState] = []  # freed in this run; `end_run` breaks their cycles with their tensors
        self._on_freed = self._freed  # one bound method, not one for each storage

    def locate(self, native: torch.Tensor) -> tuple[StorageState, Layout]:
        """Where a native lies. The ops that used its storage are in the trace by the time that this returns."""
        if type(native) is StandIn:  # type: ignore[comparison-overlap]
            return native.storage, native.layout
        located = self.peek(native)
        if self.is_behind(native, located[0]):
            self.catch_up()
        return located

    def is_behind(self, native: torch.Tensor, storage: StorageState) -> bool:
        """Whether an op that was put off may have used this storage. A logged op does not say what it has read."""
        if storage.pending is not None or not self.logged:
            return storage.pending is not None
        is_new = not (storage.current or storage.names or id(native) in self.logged)
        return not is_new or storage_address(native) in self.logged

    def peek(self, native: torch.Tensor) -> tuple[StorageState, Layout]:
        """Like `locate`, for a caller that needs no more than what outlives a run, such as the names."""
        layout: Any  # torch types an offset as symbolic, which it never is here
        untyped: object
        try:
            untyped = native.untyped_storage()
            layout = (*native.shape,), native.stride(), native.storage_offset(), native.dtype
        except RuntimeError:
            untyped, layout = native, (() if native.is_nested else (*native.shape,), None, 0, native.dtype)
        return self.by_identity.get(id(untyped)) or self.add(untyped), layout

    def add(self, untyped: object) -> StorageState:
        key = id(untyped)
        storage = self.by_identity[key] = StorageState(untyped, self._on_freed)
        storage.key, storage.current, storage.pending = key, {}, None
        return storage

    def known(self, native: torch.Tensor) -> TorchTensor | None:
        storage, layout = self.locate(native)
        return storage.current.get(layout)

    def _freed(self, storage: StorageState) -> None:
        del self.by_identity[storage.key]
        if storage.current:
            self._gone.append(storage)

    def note_freed(self, storages: Iterable[StorageState]) -> None:
        """For storages that may have been freed before their tensors joined the trace."""
        self._gone += [storage for storage in storages if storage() is None]

    def __iter__(self) -> Iterator[StorageState]:
        return iter(self.by_identity.copy().values())

    def nonfinite(self) -> list[TorchTensor]:
        """The non-finite tensors that live memory may still hold."""
        found = []
        for storage in self:
            if storage.outdated:
                found += [old for old, _ in storage.outdated.values() if old.finite is False]
            for tensor in storage.current.values():
                if tensor.finite is False:
                    found.append(tensor)
        return found

    def drop_links(self) -> None:
        """Call after a run that was not traced, since its ops may have written anywhere."""
        for storage in self:
            if storage.links or storage.allocation:
                storage.links = storage.allocation = None

    def end_run(self, links: dict[Tensor, NonfiniteLink]) -> None:
        gone, self._gone = self._gone, []
        for storage in (*self, *gone):
            if storage.links and storage.current:
                storage.links = {
                    layout: link for layout, link in storage.links.items() if layout not in storage.current
                }
            if storage.writes or storage.was_finite:
                storage.was_finite = bool(storage.writes) and all(tensor.finite for tensor in storage.current.values())
            if storage.allocation:
                storage.allocation.inputs = ()
            if storage.current:
                for held in storage.current.values():
                    held.write = None
                storage.forget()
        for tensor, link in links.items():
            assert isinstance(tensor, TorchTensor)
            tensor.storage.links = {**(tensor.storage.links or {}), tensor.layout: link}
