"""Lines that are made only when they are looked at."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import overload

from tfdbg_cli.shell.text import RichLine


class LazyLines(Sequence[RichLine]):
    """Each line is made when it is read, so an output of ten million lines costs only the rows on the screen."""

    def __init__(self, count: int, make_line: Callable[[int], RichLine]) -> None:
        self._count = count
        self._make_line = make_line

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[RichLine]:
        return map(self._make_line, range(self._count))

    @overload
    def __getitem__(self, index: int) -> RichLine: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyLines": ...
    def __getitem__(self, index: int | slice) -> "RichLine | LazyLines":
        if isinstance(index, slice):
            numbers = range(self._count)[index]
            return LazyLines(len(numbers), lambda position: self._make_line(numbers[position]))
        return self._make_line(range(self._count)[index])


def chain_lines(*sequences: Sequence[RichLine]) -> LazyLines:
    """Join sequences of lines into one, without making any line."""
    starts = list(accumulate(map(len, sequences), initial=0))

    def line_at(number: int) -> RichLine:
        part = bisect_right(starts, number) - 1
        return sequences[part][number - starts[part]]

    return LazyLines(starts[-1], line_at)
