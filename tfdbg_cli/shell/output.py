"""What the shell passes to a command, and what the command returns."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tfdbg_cli.core.errors import TfdbgError, describe_exception
from tfdbg_cli.shell.lazy_lines import LazyLines
from tfdbg_cli.shell.text import Menu, RichLine, Span, Style


class ShellProvided:
    """Marks a type whose parameters the shell fills in. They are not parsed from the typed line."""


@dataclass(frozen=True)
class Screen(ShellProvided):
    """The size, in cells, that a command lays its output out for. `scrolls` is true in the full-screen front end."""

    width: int
    height: int
    color: bool
    scrolls: bool = False


PLAIN_SCREEN = Screen(110, 40, color=False)  # for the text that the Python API returns


@dataclass(frozen=True)
class CommandLine(ShellProvided):
    """The line that ran the command, without any `> file`.

    A link can append a flag to it to change one option, because the last value of a repeated flag wins.
    """

    line: str


@dataclass(frozen=True)
class Completions:
    """What Tab offers. `candidates` maps each name to the text that replaces the line from `start` to the cursor.

    `common` is the start that all the replacements share, or None if it adds nothing to what was typed.
    """

    start: int
    candidates: dict[str, str] = field(default_factory=dict)
    common: str | None = None


@dataclass(frozen=True)
class Output:
    """A command's answer.

    `data` is what `--json` prints, or a function that gives it and is called only then.
    `locate` gives the number of the line that holds a tensor's element, for `@[i,j]`.
    A `remark` is a line or two that the full screen shows under the current page, which stays in place.
    `subject` is what the lines describe, such as a tensor or a comparison, for a notebook to draw in their place.
    """

    lines: Sequence[RichLine] = ()
    data: object = None
    ok: bool = True
    menu: Menu | None = None
    scroll_to: int | None = None
    locate: Callable[[tuple[int, ...]], int] | None = None
    remark: bool = False
    subject: object = None


def failure(error: BaseException) -> Output:
    """The output for an error: its message, and also its traceback if it is a bug."""
    if isinstance(error, KeyboardInterrupt):
        return Output([RichLine(Span("Cancelled.", Style.WARNING))], ok=False)
    first, *rest = describe_exception(error).split("\n")
    lines = [RichLine(Span(first, Style.ERROR)), *map(RichLine, rest)]
    if not isinstance(error, TfdbgError | OSError | MemoryError):
        report = "".join(traceback.format_exception(error)).splitlines()
        lines += [RichLine("The command failed. Your program was not affected."), RichLine()]
        lines += [RichLine(Span(line, Style.DIM)) for line in report]
    return Output(lines, ok=False)


class GuardedLines(LazyLines):
    """Lazy lines that never raise. If making a line fails, the error is shown in its place and `failed` is set."""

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
