"""Runs command lines. Everything that is typed, clicked or scripted comes through `Shell.execute`."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tfdbg_cli.core.errors import BadArguments, Unsupported, writing
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.shell import manual
from tfdbg_cli.shell.completion import complete
from tfdbg_cli.shell.declare import Command
from tfdbg_cli.shell.kinds import parse_path
from tfdbg_cli.shell.output import CommandLine, Completions, GuardedLines, Output, Screen, ShellProvided, failure
from tfdbg_cli.shell.pages import Page, Pages
from tfdbg_cli.shell.parser import BadUsage, convert, parse_words
from tfdbg_cli.shell.registry import Handler, Registry, user_command
from tfdbg_cli.shell.settings import Settings
from tfdbg_cli.shell.text import Menu, RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import Redirection, quote, tokenize

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger

_MAX_LINE_LENGTH = 1_000_000
_MAX_REMARK_LINES = 2  # an error this short is shown under the current page, and does not replace it
_SLOWEST_REDRAW_SECONDS = 1.0


class Shell(ShellProvided):
    """Runs command lines against a debugger, and keeps the pages that they made.

    One thread uses it at a time, while the program is paused. Any other thread uses a `snapshot`.
    """

    def __init__(self, debugger: Debugger, commands: Iterable[Command]) -> None:
        self.debugger = debugger
        self.registry = Registry(commands)
        self.settings = Settings()
        self.pages = Pages()
        self.menu: Menu | None = None  # the stop's menu, shown above pages that have none of their own
        self._screen = Screen(80, 24, color=False)
        self._is_snapshot = False
        self.lacked_pause = False  # the last line was refused because it needs a pause
        # A context in which a command, such as `pdb`, may use the terminal itself. The service sets it at each stop.
        self.terminal_released: Callable[[], AbstractContextManager[object]] = nullcontext

    def register_command_handler(
        self, prefix: str, handler: Handler, help_info: str, prefix_aliases: Sequence[str] | None = None
    ) -> None:
        """Add `handler(args, screen_info=None) -> RichTextLines`. A name that is taken is a ValueError."""
        self.registry.add(user_command(prefix, handler, help_info, prefix_aliases or ()))

    def register_tab_comp_context(self, context_words: Sequence[str], items: Iterable[str]) -> None:
        """Offer `items` after any of the commands in `context_words`."""
        self.registry.add_completions(context_words, items)

    def snapshot(self) -> Shell:
        """A shell with the same commands and no pages, which runs only the commands that need no pause."""
        snapshot = copy.copy(self)
        snapshot.pages, snapshot.menu = Pages(), None
        snapshot.point_at(self.debugger.snapshot())
        return snapshot

    def point_at(self, debugger: Debugger) -> None:
        """Use a paused debugger, or a snapshot of one, from now on. The pages stay."""
        self.debugger, self._is_snapshot = debugger, not debugger.paused

    def complete(self, line: str, cursor: int) -> Completions:
        try:
            return complete(self.registry, self.debugger, line[:cursor])
        except Exception:  # the line is half typed, or the names cannot be listed at this stop
            return Completions(cursor)

    def open(self, opening: Callable[[Screen], Output], screen: Screen) -> Output:
        """Make the first page of a stop."""
        self._screen = screen
        return self._add_first_page(opening)

    def open_page(self, opening: Callable[[Screen], Output]) -> Output:
        """Make the stop's first page again. A command calls this after it changes what the stop shows."""
        self._require_pause("Showing another run")
        return self._add_first_page(opening)

    def _add_first_page(self, opening: Callable[[Screen], Output]) -> Output:
        self.pages.drop_lazy_pages()
        page = _page("", opening, self._screen)
        self.pages.add(page)
        self.menu = page.output.menu
        return page.output

    def execute(self, line: str, screen: Screen) -> Output:
        """Run a line. Errors, bugs and Ctrl-C become an output that is not ok; only SystemExit is raised.

        The output becomes the current page, unless it is a remark or a short error.
        """
        line, self._screen, self.lacked_pause = line.strip(), screen, False
        try:
            if len(line) > _MAX_LINE_LENGTH:
                raise BadArguments(f"A command may be {_MAX_LINE_LENGTH:,} characters long, and this one is longer.")
            if not line or line.startswith("#"):
                return Output()
            if line.startswith("/"):
                return self.pages.search(line[1:], screen)
            if line.startswith("@"):
                return self.pages.jump(line, screen)
            return self._run(line, screen)
        except (Exception, KeyboardInterrupt) as error:
            return self._keep(Page(line, failure(error), screen))

    def _run(self, line: str, screen: Screen) -> Output:
        name, *words = tokenize(line)
        command = self.registry.find(name.text)
        try:
            parsed = parse_words(command, line, words)
            if parsed.wants_help:
                return self._keep(_page(line, lambda screen: Output(manual.page(command, screen.width)), screen))
            if command.needs_pause:
                self._require_pause(command.name)
            if command.needs is not None:
                self.debugger.require(command.needs, command.name)
            values = convert(command, parsed, self.debugger)
        except BadUsage as error:
            help_command = f"help {quote(command.name)}"
            hint = RichLine(Span(f"Usage: {manual.usage(command)}   ", Style.DIM), link(help_command, help_command))
            return Output([*failure(error).lines, hint], ok=False)

        def call(screen: Screen) -> Output:
            typed = CommandLine(line[: parsed.redirection.start].rstrip() if parsed.redirection else line)
            by_type = {Screen: screen, Shell: self, CommandLine: typed}
            provided = {name: by_type[kind] for name, kind in command.provided.items()}
            return command.function(self.debugger, **values, **provided)

        if parsed.redirection:
            return _write(_page(line, call, replace(screen, color=False, scrolls=False)).output, parsed.redirection)
        page = _page(line, call, screen)
        writes = any(isinstance(value, Path) for value in values.values())
        if writes or command.verbatim or Screen not in command.provided.values():
            page.lay_out = None
        return self._keep(page)

    def _require_pause(self, what: str) -> None:
        if self._is_snapshot:
            self.lacked_pause = True
            names = ", ".join(command.name for command in self.registry.commands if not command.needs_pause)
            raise Unsupported(f"{what} needs the program to be paused at this prompt. These do not: {names}.")

    def _keep(self, page: Page) -> Output:
        """Add the page to the history of pages, if it deserves a place there, and return its output."""
        output, current = page.output, self.pages.current
        is_remark = output.remark or len(output.lines) <= (0 if output.ok else _MAX_REMARK_LINES)
        if not (self.debugger.paused or self._is_snapshot):
            self.pages.drop_lazy_pages()
        elif not is_remark and not (current and output is current.output):
            self.pages.add(page)
        return output


def _page(line: str, make: Callable[[Screen], Output], screen: Screen) -> Page:
    """Call `make` for a page. If that was quick, the page keeps `make` to lay itself out again after a resize."""

    def lay_out(screen: Screen) -> Output:
        try:
            output = make(screen)
            if isinstance(output.lines, list | tuple | GuardedLines):
                return output
            return replace(output, lines=GuardedLines(output.lines))
        except (Exception, KeyboardInterrupt) as error:
            return failure(error)

    started = time.monotonic()
    output = lay_out(screen)
    quick = time.monotonic() - started < _SLOWEST_REDRAW_SECONDS
    return Page(line, output, screen, lay_out if quick and output.ok else None)


def _write(output: Output, redirection: Redirection) -> Output:
    if not output.ok:
        return output
    path = parse_path(redirection.path)
    with writing(path), path.open("a" if redirection.append else "w", encoding="utf-8") as file:
        for done, line in enumerate(output.lines):
            report_progress(f"Writing {path.name}", done, len(output.lines))
            file.write(line.text + "\n")
    return Output([RichLine(f"Wrote {counted(len(output.lines), 'line')} to {path}")], output.data)
