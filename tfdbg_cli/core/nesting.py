"""Things nested in lists, tuples and mappings, as fetches and arguments are."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(item)
    else:
        yield nested
