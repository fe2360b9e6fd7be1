"""Remembers which data set indices went into the last batches that the program's DataLoaders returned."""

import operator
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.runtimes.torch.capture.names import named_tensors
from tfdbg_cli.runtimes.torch.capture.values import lacks_memory
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.runtimes.torch.rescue import internals
from tfdbg_cli.runtimes.torch.rescue.internals import LoaderIterator

_MOST_BATCHES = 256
_MOST_HELD_BYTES = 16 << 20

Key = int | str


@dataclass(slots=True)
class _Batch:
    indices: Sequence[object]
    natives: list[ref[torch.Tensor]]


class Loaders:
    """Batches are matched to a step only when someone asks, since a loader may run several batches ahead of it."""

    def __init__(self) -> None:
        self._drawn: WeakKeyDictionary[LoaderIterator, dict[int, object]] = WeakKeyDictionary()  # indices, by task
        self._batches: deque[_Batch] = deque(maxlen=_MOST_BATCHES)
        # The step's tape keeps a batch from a worker alive. One that is collated here it can make again, and does not.
        self._held: deque[tuple[list[torch.Tensor], int]] = deque()
        self._held_bytes = 0

    def install(self, undo: ExitStack) -> None:
        patch_function(undo, *internals.NEXT_INDICES, self._drawing)
        patch_function(undo, *internals.NEXT_BATCH, self._returning)

    def _drawing(self, original: Function) -> Function:
        def next_indices(iterator: LoaderIterator) -> Any:
            indices = original(iterator)
            if internals.shows_indices(iterator):
                drawn = indices.copy() if isinstance(indices, list) else indices  # a sampler may reuse its list
                self._drawn.setdefault(iterator, {})[internals.next_task(iterator)] = drawn
            return indices

        return next_indices

    def _returning(self, original: Function) -> Function:
        def next_batch(iterator: LoaderIterator) -> Any:
            batch = original(iterator)
            indices = self._drawn.get(iterator, {}).pop(internals.last_task(iterator), None)
            if isinstance(indices, list | tuple | range):
                self._remember(indices, batch, hold=not internals.has_workers(iterator))
            return batch

        return next_batch

    def _remember(self, indices: Sequence[object], batch: object, hold: bool) -> None:
        with internals.without_function_modes():
            natives = [native for _, native in named_tensors("", batch) if native.layout is torch.strided]
            size = sum(native.nbytes for native in natives)
        self._batches.append(_Batch(indices, list(map(ref, natives))))
        if hold:
            self._held.append((natives, size))
            self._held_bytes += size
            while len(self._held) > _MOST_BATCHES or (self._held_bytes > _MOST_HELD_BYTES and len(self._held) > 1):
                self._held_bytes -= self._held.popleft()[1]

    def indices_of(self, tables: Sequence[torch.Tensor]) -> list[Key] | None:
        """The data set indices of a micro-batch, given its tensors with their rows on the first axis.

        None unless the rows are surely those of one batch, in the same order.
        """
        with unobserved():
            loaded = [
                (batch.indices, native)
                for batch in reversed(self._batches)
                for native in (reference() for reference in batch.natives)
                if native is not None and native.shape[:1] == (len(batch.indices),) and not lacks_memory(native)
            ]
            for table in tables:
                for indices, native in loaded:
                    if (first := _first_row_within(table, native)) is not None:
                        return _keys(indices[first : first + len(table)])
            # The largest tensor is the least likely to be the same in two batches.
            for table in sorted(tables, key=torch.numel, reverse=True):
                found = [_keys(indices) for indices, native in loaded if _has_same_rows(table, native)]
                if found and found.count(found[0]) == len(found):
                    return found[0]
        return None


def _keys(indices: Sequence[Any]) -> list[Key]:
    return [operator.index(index) if hasattr(index, "__index__") else str(index) for index in indices]


def _first_row_within(view: torch.Tensor, whole: torch.Tensor) -> int | None:
    """If the rows of `view` are parts of consecutive rows of `whole`, in the same memory, the first of those rows."""
    if view.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr() or view.dtype != whole.dtype:
        return None
    stride = whole.stride(0)
    if not stride or (len(view) > 1 and view.stride(0) != stride):
        return None
    first = int(view.storage_offset() - whole.storage_offset()) // stride
    return first if 0 <= first <= len(whole) - len(view) else None


def _has_same_rows(table: torch.Tensor, loaded: torch.Tensor) -> bool:
    """Whether `table` is `loaded` after a copy, cast or reshape, or after each column was shifted and scaled."""
    if len(table) != len(loaded) or table.numel() != loaded.numel() or not table.numel():
        return False
    if table.is_complex() or loaded.is_complex():
        return False
    first, second = (native.reshape(len(native), -1).cpu().double() for native in (table, loaded))
    usable = (first.isfinite() & second.isfinite()).all(dim=0)
    if torch.equal(first.nan_to_num(), second.nan_to_num()):
        # Rows that are all alike, as in a mask of ones, could be any batch's.
        return len(first) == 1 or bool((first.nan_to_num() != first[0].nan_to_num()).any())
    if not usable.any():  # a whole row is non-finite, so compare the others
        rows = first.isfinite().all(dim=1) & second.isfinite().all(dim=1)
        first, second = first[rows], second[rows]
    else:
        first, second = first[:, usable], second[:, usable]
    if len(first) < 3 or first.numel() < 16 or not (second != second[0]).any():  # too little to rule out chance
        return False
    return torch.allclose(_standardised(first), _standardised(second), atol=0.02)


def _standardised(columns: torch.Tensor) -> torch.Tensor:
    return (columns - columns.mean(dim=0)) / columns.std(dim=0).clamp_min(1e-12)
