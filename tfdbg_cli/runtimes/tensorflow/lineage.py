"""Remembers the non-finite tensors that runs left behind, so that `why` can follow one back from a later run.

They are found again by their elements, since a session's result comes back as a numpy array that anyone may copy.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from tfdbg_cli.runtimes.links import Link, links_to_results
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, widened

_MOST_REMEMBERED = 256


class Lineage:
    def __init__(self) -> None:
        self._left: dict[str, tuple[Value, Link]] = {}  # by name, oldest first

    def __bool__(self) -> bool:
        return bool(self._left)

    def remember(self, name: str, value: Value, link: Link) -> None:
        self._left.pop(name, None)
        self._left[name] = value, link
        if len(self._left) > _MOST_REMEMBERED:
            del self._left[next(iter(self._left))]

    def find(self, name: str, value: Value) -> Link | None:
        namesake = [self._left[name]] if name in self._left else []
        for left, link in (*namesake, *reversed(list(self._left.values()))):
            if left.dtype == value.dtype and np.array_equal(widened(left), widened(value), equal_nan=True):
                return link
        return None

    def inherit(self, stored: Iterable[Tensor]) -> dict[Tensor, Link]:
        """Tie a graph's non-finite feeds and variables to the earlier runs that made them."""
        inherited = {}
        for tensor in stored:
            if tensor.is_nonfinite() and (link := self.find(tensor.name, tensor.value())):
                tensor.aliases, inherited[tensor] = [link.alias(tensor)], link
        return inherited

    def bequeath(self, run: Run, inherited: Mapping[Tensor, Link]) -> None:
        for tensor, link in links_to_results(run, inherited).items():
            self.remember(tensor.name, tensor.value(), link)
