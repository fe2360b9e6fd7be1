"""Output names nested in lists, tuples, namedtuples and dicts."""

from collections.abc import Iterator, Mapping
from typing import Any


def is_flat(fetches: Any) -> bool:
    """Whether the runtime itself takes them, and answers with a list."""
    if not isinstance(fetches, list | tuple):
        return not isinstance(fetches, str | Mapping) or not fetches
    return not hasattr(fetches, "_fields") and all(isinstance(each, str) for each in fetches)


def nest(fetches: Any, values: Iterator[Any]) -> Any:
    """Values in the shape of the fetches, taken in the order of `leaves`."""
    if isinstance(fetches, Mapping):
        return {key: nest(each, values) for key, each in fetches.items()}
    if not isinstance(fetches, list | tuple):
        return next(values)
    items = [nest(each, values) for each in fetches]
    return fetches._make(items) if hasattr(fetches, "_make") else type(fetches)(items)
