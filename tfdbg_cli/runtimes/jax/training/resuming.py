"""Reads how many updates an Optax optimizer has made, so that a resumed job's steps go on from there."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType

import jax
import numpy as np

from tfdbg_cli.runtimes.jax.arrays import is_readable

# These bound the search, since a variable may hold a whole data set.
_MOST_ITEMS = 32
_MOST_LEVELS = 6
_STATE_ATTRIBUTE = re.compile("state|opt")


def updates_made(values: Iterable[object]) -> int | None:
    """The count of the optimizer states that the values hold; None if there is none, or if they disagree."""
    leaves = [leaf for value in values for leaf in jax.tree.leaves(list(_counts_in(value, _MOST_LEVELS)))]
    counts = {int(leaf) for leaf in leaves if (isinstance(leaf, int | np.integer) or _is_integer_scalar(leaf))}
    return counts.pop() if len(counts) == 1 else None


def _is_integer_scalar(leaf: object) -> bool:
    return is_readable(leaf) and leaf.shape == () and leaf.dtype.kind in "iu"


def _counts_in(value: object, levels: int) -> Iterator[object]:
    """Goes by `type`, and reads no property, so that none of the program's code runs."""
    kind = type(value)
    if levels == 0 or issubclass(kind, ModuleType | type):
        return
    children: Iterable[object] = ()
    if kind.__module__.startswith("optax.") and "count" in getattr(kind, "_fields", ()):
        yield value.count  # type: ignore[attr-defined]
    elif any(base.__module__ == "flax.training.train_state" for base in kind.__mro__):
        yield vars(value).get("step")
    elif issubclass(kind, tuple) or kind is list:
        children = value  # type: ignore[assignment]
    elif kind is dict:
        children = list(islice(value.values(), _MOST_ITEMS))  # type: ignore[attr-defined]
    elif kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        children = [child for name, child in list(attributes.items()) if _STATE_ATTRIBUTE.search(str(name))]
    for child in islice(children, _MOST_ITEMS):
        yield from _counts_in(child, levels - 1)
