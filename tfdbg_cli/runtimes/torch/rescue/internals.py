"""The private names of torch's DataLoader that data set indices depend on. They are checked on import."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from tfdbg_cli.runtimes.torch.internals import _patch_point, _require

LoaderIterator: TypeAlias = Any

_MODULE = "torch.utils.data.dataloader"
NEXT_INDICES = _patch_point("_BaseDataLoaderIter._next_index", _MODULE)
NEXT_BATCH = _patch_point("_BaseDataLoaderIter.__next__", _MODULE)
_WITH_WORKERS: type = _require("_MultiProcessingDataLoaderIter", _MODULE)
_MAP_STYLE: int = _require("_DatasetKind.Map", _MODULE)
without_function_modes: Callable[[], AbstractContextManager[None]] = _require("_C.DisableTorchFunction")


def has_workers(iterator: LoaderIterator) -> bool:
    return isinstance(iterator, _WITH_WORKERS)


def shows_indices(iterator: LoaderIterator) -> bool:
    """An iterable data set has no indices, and with `in_order=False` a batch does not say which task made it."""
    return iterator._dataset_kind == _MAP_STYLE and getattr(iterator, "_in_order", True)


def next_task(iterator: LoaderIterator) -> int:
    """The number of the task that the indices now drawn will go to. A loader with no workers has one at a time."""
    return getattr(iterator, "_send_idx", 0)


def last_task(iterator: LoaderIterator) -> int:
    """The number of the task whose batch was returned last."""
    return getattr(iterator, "_rcvd_idx", 1) - 1
