"""Remembers the non-finite results of earlier runs, so that `why` can follow one back from a later run.

A result is recognised by its elements, since a session returns a numpy array that the program may copy.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from tfdbg_cli.runtimes.links import NonfiniteLink, links_to_results
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, widened

_MOST_REMEMBERED = 256


class Lineage:
    def __init__(self) -> None:
        self._remembered: dict[str, tuple[Value, NonfiniteLink]] = {}  # by name, oldest first

    def __bool__(self) -> bool:
        return bool(self._remembered)

    def remember(self, name: str, value: Value, link: NonfiniteLink) -> None:
        self._remembered.pop(name, None)
        self._remembered[name] = value, link
        if len(self._remembered) > _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]

    def find(self, name: str, value: Value) -> NonfiniteLink | None:
        """The link to an earlier result that has these elements. A result with the same name is tried first."""
        same_name = [self._remembered[name]] if name in self._remembered else []
        for earlier, link in (*same_name, *reversed(list(self._remembered.values()))):
            if earlier.dtype == value.dtype and np.array_equal(widened(earlier), widened(value), equal_nan=True):
                return link
        return None

    def link_inputs(self, stored: Iterable[Tensor]) -> dict[Tensor, NonfiniteLink]:
        """Tie a graph's non-finite feeds and variables to the earlier runs that made them."""
        inherited = {}
        for tensor in stored:
            if tensor.is_nonfinite() and (link := self.find(tensor.name, tensor.value())):
                tensor.aliases, inherited[tensor] = [link.alias(tensor)], link
        return inherited

    def remember_results(self, run: Run, inherited: Mapping[Tensor, NonfiniteLink]) -> None:
        for tensor, link in links_to_results(run, inherited).items():
            self.remember(tensor.name, tensor.value(), link)
