"""Reads how many updates an Optax optimizer has made, so that a resumed job's steps go on from there."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Protocol, cast

import jax
import numpy as np

from tfdbg_cli.runtimes.jax.arrays import is_readable

# These bound the search, since a variable may hold a whole data set.
_MOST_ITEMS = 32
_MOST_LEVELS = 6
_STATE_ATTRIBUTE = re.compile("state|opt")


class _CountingState(Protocol):
    count: object


def updates_made(values: Iterable[object]) -> int | None:
    """The count of the optimizer states that the values hold; None if there is none, or if they disagree."""
    leaves = [leaf for value in values for leaf in jax.tree.leaves(list(_counts_in(value, _MOST_LEVELS)))]
    counts = {int(leaf) for leaf in leaves if (isinstance(leaf, int | np.integer) or _is_integer_scalar(leaf))}
    return counts.pop() if len(counts) == 1 else None


def _is_integer_scalar(leaf: object) -> bool:
    return is_readable(leaf) and leaf.shape == () and leaf.dtype.kind in "iu"


def _counts_in(value: object, levels: int) -> Iterator[object]:
    kind = type(value)  # Unlike isinstance, this wakes no lazy proxy among the program's variables.
    if levels == 0 or issubclass(kind, ModuleType | type):
        return
    if str(kind.__module__).startswith("optax.") and "count" in getattr(kind, "_fields", ()):
        yield cast(_CountingState, value).count
    elif any(base.__module__ == "flax.training.train_state" for base in kind.__mro__):
        yield vars(value).get("step")
    else:
        for child in list(islice(_children_of(value), _MOST_ITEMS)):
            yield from _counts_in(child, levels - 1)


def _children_of(value: object) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, tuple) or kind is list:
        return cast(Iterable[object], value)
    if kind is dict:
        return cast(dict[object, object], value).values()
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return [child for name, child in list(attributes.items()) if _STATE_ATTRIBUTE.search(str(name))]
