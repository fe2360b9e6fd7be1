"""What a command is told of the screen, and what it gives back."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfdbg_cli.core.errors import TfdbgError, describe_exception
from tfdbg_cli.shell.lazy_lines import LazyLines
from tfdbg_cli.shell.text import Menu, RichLine, Span, Style


class Supplied:
    """A command's parameter of such a type comes from the dispatcher, not from the typed line."""


@dataclass(frozen=True)
class Screen(Supplied):
    """The room that a command's output has. `scrolls` is true in the full-screen front end."""

    width: int
    height: int
    color: bool
    scrolls: bool = False


@dataclass(frozen=True)
class Typed(Supplied):
    """The command line, less any `> file`. A link may add a flag to it, since the last of two wins."""

    line: str


@dataclass(frozen=True)
class Output:
    """A command's answer.

    `data` is what `--json` prints, or a function that gives it and is called only then.
    `locate` gives the line that holds an element, for `@[i,j]`.
    A `remark` is a line or two that the full screen shows under the page, in place of replacing it.
    """

    lines: Sequence[RichLine] = ()
    data: object = None
    ok: bool = True
    menu: Menu | None = None
    scroll_to: int | None = None
    locate: Callable[[tuple[int, ...]], int] | None = None
    remark: bool = False


def failure(error: BaseException) -> Output:
    """An error as a screen: the message if it was expected, the traceback if it is a bug."""
    if isinstance(error, KeyboardInterrupt):
        return Output([RichLine(Span("Cancelled.", Style.WARNING))], ok=False)
    first, *rest = describe_exception(error).split("\n")
    lines = [RichLine(Span(first, Style.ERROR)), *map(RichLine, rest)]
    if not isinstance(error, TfdbgError | OSError | MemoryError):
        report = "".join(traceback.format_exception(error)).splitlines()
        lines += [RichLine("The command failed; the program is unharmed."), RichLine()]
        lines += [RichLine(Span(line, Style.DIM)) for line in report]
    return Output(lines, ok=False)


class GuardedLines(LazyLines):
    """Lazy lines that show an error in place of a line that cannot be made, and remember that they did."""

    def __init__(self, lines: Sequence[RichLine]) -> None:
        super().__init__(len(lines), self._line_or_error)
        self._lines = lines
        self.failed = False

    def _line_or_error(self, number: int) -> RichLine:
        try:
            return self._lines[number]
        except Exception as error:
            self.failed = True
            return RichLine(Span(f"This line cannot be shown. {describe_exception(error)}", Style.ERROR))
