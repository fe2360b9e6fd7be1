"""Output names nested in lists, tuples, namedtuples and dicts."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Fetches: TypeAlias = Any  # None, a name, or names nested to any depth


def is_flat(fetches: Fetches) -> bool:
    """Whether the runtime's own `run` takes these fetches as they are, and so returns a plain list."""
    if not isinstance(fetches, list | tuple):
        return not isinstance(fetches, str | Mapping) or not fetches
    return not hasattr(fetches, "_fields") and all(isinstance(name, str) for name in fetches)


def nest(fetches: Fetches, values: Iterator[object]) -> object:
    """Nest the values as the fetches are nested. They come in the order of `leaves(fetches)`."""
    if isinstance(fetches, Mapping):
        return {key: nest(inner, values) for key, inner in fetches.items()}
    if not isinstance(fetches, list | tuple):
        return next(values)
    items = [nest(inner, values) for inner in fetches]
    return fetches._make(items) if hasattr(fetches, "_make") else type(fetches)(items)
