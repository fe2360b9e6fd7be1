"""The pages shown so far, and the ways to move in them: back, forward, search, and jump to an element."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import compile_pattern
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.shell.output import GuardedLines, Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style

_MAX_PAGES = 50
_MAX_LISTED_MATCHES = 1000
_ELEMENT = re.compile(r"@\s*\[?\s*(-?\d{1,18}(?:\s*,\s*-?\d{1,18})*)?\s*,?\s*\]?")


@dataclass
class Page:
    """One command's output, and the reader's place in it."""

    command: str
    output: Output
    screen: Screen
    lay_out: Callable[[Screen], Output] | None = None  # makes the output again for a screen of another size
    top: int = 0  # the first line in view
    left: int = 0  # the first cell in view
    found: int | None = None  # the line that the last search or jump went to
    pattern: re.Pattern[str] | None = None

    def line(self, number: int) -> RichLine:
        """A line with the matches of the last search marked."""
        line = self.output.lines[number]
        marks: dict[int, int] = {}  # maps a mark's end to its start, so that adjacent matches merge
        for match in self.pattern.finditer(line.text) if self.pattern else ():
            if match[0]:
                marks[match.end()] = marks.pop(match.start(), match.start())
        for end, start in marks.items():
            line = line.restyled(start, end, lambda span: replace(span, style=Style.HIGHLIGHT, colors=None))
        return line

    def matches(self, pattern: re.Pattern[str], numbers: Iterable[int]) -> Iterator[int]:
        lines = self.output.lines
        for done, number in enumerate(numbers):
            report_progress("Searching", done, len(lines))
            if pattern.search(lines[number].text):
                yield number


class Pages:
    """The history of pages, as in a web browser: adding a page drops those ahead of the current one."""

    def __init__(self) -> None:
        self._pages: list[Page] = []
        self._position = -1
        self._last_pattern: re.Pattern[str] | None = None

    @property
    def current(self) -> Page | None:
        return self._pages[self._position] if self._pages else None

    def add(self, page: Page) -> None:
        page.top = page.output.scroll_to or 0
        self._pages = [*self._pages[: self._position + 1], page][-_MAX_PAGES:]
        self._position = len(self._pages) - 1

    def can_move(self, steps: int) -> bool:
        return 0 <= self._position + steps < len(self._pages)

    def move(self, steps: int) -> Output:
        if not self.can_move(steps):
            raise BadArguments(f"There is no {'earlier' if steps < 0 else 'later'} screen.")
        self._position += steps
        return self._pages[self._position].output

    def lay_out_again(self, screen: Screen) -> bool:
        """Make the current page again if the width has changed, keeping the reader's place. True if it was remade."""
        page = self.current
        if page is None or page.lay_out is None or page.screen.width == screen.width:
            return False
        page.screen, output = screen, page.lay_out(screen)
        if output.ok:
            page.top = page.top * len(output.lines) // max(len(page.output.lines), 1)
            page.output, page.left, page.found = output, 0, None
        return output.ok

    def drop_lazy_pages(self) -> None:
        """Call before values change. A lazy page would show new values as if they were old, and keep its run alive."""
        self._pages = [
            Page(page.command, Output(page.output.lines, ok=page.output.ok), page.screen, top=page.top)
            for page in self._pages[: self._position + 1]
            if not isinstance(page.output.lines, GuardedLines)
        ]
        self._position = len(self._pages) - 1

    def search(self, text: str, screen: Screen) -> Output:
        """Scroll to the next match. On a screen that cannot scroll, return the matching lines."""
        page = self._page_to("search")
        pattern = self._last_pattern = compile_pattern(text) if text else self._last_pattern
        if pattern is None:
            raise BadArguments("Nothing has been searched for yet. Type /REGEX.")
        count = len(page.output.lines)
        if screen.scrolls:
            in_view = page.found is not None and page.top <= page.found < page.top + screen.height
            start = page.found + 1 if page.found is not None and in_view and pattern == page.pattern else page.top
            numbers, wanted = chain(range(start, count), range(min(start, count))), 1
        else:
            numbers, wanted = chain(range(count)), _MAX_LISTED_MATCHES
        found = [number for _, number in zip(range(wanted), page.matches(pattern, numbers), strict=False)]
        if not found:
            raise BadArguments(f'No line matches "{pattern.pattern}".')
        page.pattern = pattern
        return self._show(page, found, screen)

    def jump(self, text: str, screen: Screen) -> Output:
        page = self._page_to("jump in")
        element = _ELEMENT.fullmatch(text)
        if not element:
            raise BadArguments(f'"{text}" is not an index. Type one such as @[2,5].')
        if page.output.locate is None:
            raise BadArguments("This screen shows no tensor's elements. Use print_tensor first.")
        number = page.output.locate(tuple(map(int, element[1].split(","))) if element[1] else ())
        return self._show(page, [number], screen)

    def _page_to(self, verb: str) -> Page:
        if self.current is None:
            raise BadArguments(f"There is no output to {verb} yet.")
        return self.current

    def _show(self, page: Page, numbers: list[int], screen: Screen) -> Output:
        if screen.scrolls:
            page.found = numbers[0]
            if not page.top <= page.found < page.top + screen.height:
                page.top = max(page.found - screen.height // 3, 0)
            return page.output
        lines = [page.line(number) for number in numbers]
        data = [{"line": number + 1, "text": line.text} for number, line in zip(numbers, lines, strict=True)]
        if len(numbers) == _MAX_LISTED_MATCHES:
            lines.append(RichLine(Span(f"The search stopped at {_MAX_LISTED_MATCHES:,} matches.", Style.DIM)))
        return Output(lines, data)
