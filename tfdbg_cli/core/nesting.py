"""Walks nested lists, tuples and mappings, such as a call's fetches and arguments."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(nested: object) -> Iterator[Any]:
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(item)
    else:
        yield nested
