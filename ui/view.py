"""What the full screen shows, as rows of rich text, and what each key and click does to it. It needs no terminal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from tfdbg_cli.service.protocol import Answer, Client, Screen
from tfdbg_cli.shell.text import Menu, RichLine, Span, Style, link
from tfdbg_cli.shell.widths import cell_width, fit
from tfdbg_cli.ui.cells import Link, links_in, squeezed, width_of, window, wrapped
from tfdbg_cli.ui.editor import Choices, Editor
from tfdbg_cli.ui.frontend import PROMPT
from tfdbg_cli.ui.history import History

_MENU = -1  # stands for the menu where a line number is expected
_MARGINS = 3  # a blank column on each side, and the scrollbar
_MIN_ROWS_FOR_MENU = 7
_MIN_ROWS_FOR_RULE = 30
_MAX_FOOTER_LINES = 6
_WHEEL_LINES = 3
_LINK_SEARCH_LINES = 2000
_WHEEL_UP, _WHEEL_DOWN = 4, 5


@dataclass(frozen=True)
class Focus:
    """The link that Enter follows."""

    line: int
    link: Link


class View:
    """Holds no lines of the page: each `draw` fetches from the client only those that are in view."""

    def __init__(self, client: Client, color: bool) -> None:
        self.editor = Editor(History(), client.complete)
        self.settings = client.settings()
        self.columns, self.rows = 80, 24
        self.title = RichLine()
        self.remarks: list[RichLine] = []
        self._client = client
        self._page = client.page()
        self._color = color
        self._focus: Focus | None = None
        self._drawn: list[RichLine] = []
        self._body_rows = range(0)
        self._dragging = False

    @property
    def screen(self) -> Screen:
        return Screen(max(self.columns - _MARGINS, 1), max(self.rows - self._header_height - 2, 1), self._color, True)

    @property
    def _header_height(self) -> int:
        return 1 + (self.rows >= _MIN_ROWS_FOR_MENU) + (self.rows >= _MIN_ROWS_FOR_RULE)

    def show(self, answer: Answer) -> None:
        """Take in the client's last answer, which is either the current page or a remark to show under it."""
        self._focus = None
        self._page, self.settings = self._client.page(), self._client.settings()
        if not answer.is_page:
            self.remarks += self._client.lines(0, _MAX_FOOTER_LINES)
        elif answer.match:
            self._reveal(*answer.match)

    # Drawing

    def draw(self) -> tuple[list[RichLine], int]:
        """Return the terminal's rows, from the title to the prompt, and the cursor's column in the prompt."""
        prompt, cursor = self._prompt()
        if self._client.lay_out(self.screen):
            self._focus = None
        self._page = self._client.page()
        menu, focus = self._focused(_MENU, self._menu()), self._focus
        menu_left = max(focus.link.end_cell + 1 - self.columns, 0) if focus and focus.line == _MENU else 0
        header = [
            RichLine(" ", squeezed(self.title, self.columns - 2)),
            window(menu, menu_left, self.columns),
            self._rule(),
        ][: self._header_height]
        footer = self._footer()
        self._body_rows = range(len(header), len(header) + self.screen.height - len(footer))
        body = self._body(len(self._body_rows))
        rows = [*header, *body, *footer, RichLine(" ", self._status()), prompt]
        self._drawn = [window(row, 0, self.columns) for row in rows[-self.rows :]]
        return self._drawn, cursor

    def draw_busy(self, activity: RichLine) -> list[RichLine]:
        """The rows last drawn, with a new status. It asks the client nothing, since that is busy with a command."""
        title = [RichLine(" ", squeezed(self.title, self.columns - 2))] if len(self._drawn) > 2 else []
        rows = [*title, *self._drawn[1:-2], RichLine(" ", activity), RichLine(Span(PROMPT, Style.DIM))]
        rows[-2:-2] = [RichLine()] * (self.rows - len(rows))
        return [window(row, 0, self.columns) for row in rows[-self.rows :]]

    def _rule(self) -> RichLine:
        return RichLine(Span("─" * self.columns, Style.DIM))

    def _menu(self) -> RichLine:
        page = self._page
        back = link(" ‹ ", "prev") if page.has_previous else Span(" ‹ ", Style.DIM)
        forward = link("› ", "forward") if page.has_next else Span("› ", Style.DIM)
        return RichLine(back, forward, " ", link("help", "help") if page.menu is None else Menu(page.menu).as_line())

    def _body(self, height: int) -> list[RichLine]:
        count = self._page.line_count
        self._move_to(top=min(self._page.top, count - height))
        page = self._page
        lines = self._client.page_lines(page.top, page.top + height)
        thumb = range(0)
        if count > height > 0:
            size = max(height * height // count, 1)
            start = round(page.top * (height - size) / (count - height))
            thumb = range(start, start + size)
        rows = []
        for row, number in enumerate(range(page.top, page.top + height)):
            line = self._focused(number, lines[row]) if number < count else RichLine()
            mark = Span("›", Style.WARNING) if number == page.found else " "
            bar = Span("┃") if row in thumb else Span("│" if thumb else " ", Style.DIM)
            rows.append(RichLine(mark, window(line, page.left, self.screen.width), " ", bar))
        return rows

    def _focused(self, number: int, line: RichLine) -> RichLine:
        if self._focus is None or self._focus.line != number:
            return line
        return line.restyled(
            self._focus.link.start, self._focus.link.end, lambda span: replace(span, style=Style.CURRENT)
        )

    def _footer(self) -> list[RichLine]:
        width, height = self.screen.width, self.screen.height
        if self.editor.choices:
            rows = _choice_rows(self.editor.choices, width, min(height, _MAX_FOOTER_LINES))
        else:
            latest = self.remarks[-_MAX_FOOTER_LINES:]
            rows = list(islice((row for line in latest for row in wrapped(line, width)), height))
        rule = [self._rule()] if rows and len(rows) < height else []
        return [*rule, *(RichLine(" ", row) for row in rows)]

    def _status(self) -> RichLine:
        page, count = self._page, self._page.line_count
        if choices := self.editor.choices:
            parts = [f"{len(choices.names):,} candidates", "Tab takes the next"]
        elif self._focus:
            parts = [f"Enter runs {self._focus.link.command}", "arrows move", "Esc leaves"]
        else:
            last = min(page.top + len(self._body_rows), count)
            parts = [f"line {min(page.top + 1, count):,}-{last:,} of {count:,}"]
            parts += ["Tab completes" if self.editor.text else "Tab picks a link"]
            parts += ["/ finds the next" if page.has_search else "/ searches"]
            parts += [] if self.settings.mouse_mode else ["mouse off"]
            while len(parts) > 1 and cell_width(" · ".join(parts)) > self.screen.width:
                parts.pop()
            room = self.screen.width - cell_width(" · ".join(parts)) - 3
            parts[:0] = [fit(page.command, room).rstrip()] if page.command and room >= 8 else []
        return RichLine(Span(" · ".join(parts), Style.DIM))

    def _prompt(self) -> tuple[RichLine, int]:
        editor = self.editor
        room = max(self.columns - len(PROMPT), 1)
        cursor = cell_width(editor.text[: editor.cursor])
        left = max(cursor + 2 - room, 0)
        typed = window(RichLine(editor.text, Span(editor.suggestion, Style.DIM)), left, room)
        return RichLine(Span(PROMPT, Style.BOLD), typed), max(min(len(PROMPT) + cursor - left, self.columns - 1), 0)

    # Keys and clicks. Each returns the command to run, if it makes one.

    def press(self, key: str) -> str | None:
        page, idle = self._page, not self.editor.text
        height = max(len(self._body_rows) - 1, 1)
        scrolls = {"page up": -height, "page down": height, "shift up": -1, "shift down": 1}
        if idle:
            scrolls |= {"home": -page.top, "end": page.line_count}
        if key in scrolls:
            self._scroll(scrolls[key])
        elif key == "enter":
            self.remarks = []
            return self._focus.link.command if self._focus else self.editor.take()
        elif key == "esc":
            self._focus, self.remarks, self.editor.choices = None, [], None
        elif idle and key in ("meta left", "meta right"):
            return "prev" if key == "meta left" else "forward"
        elif self._focus and key in ("up", "down"):
            self._move_focus(1 if key == "down" else -1, by_line=True)
        elif (idle and key in ("tab", "shift tab")) or (self._focus and key in ("left", "right")):
            self._move_focus(1 if key in ("tab", "right") else -1, by_line=False)
        elif key in ("shift left", "shift right") or (idle and key in ("left", "right")):
            self._pan(self.screen.width // 2 * (1 if key.endswith("right") else -1))
        else:
            self._focus = None
            self.editor.press(key)
        return None

    def mouse(self, event: str, button: int, column: int, row: int) -> str | None:
        is_press = event.endswith("press")
        if is_press and button in (_WHEEL_UP, _WHEEL_DOWN):
            self._scroll(_WHEEL_LINES if button == _WHEEL_DOWN else -_WHEEL_LINES)
            return None
        if is_press or event.endswith("release"):
            self._dragging = is_press and button == 1 and column == self.columns - 1 and row in self._body_rows
        if self._dragging:
            height = len(self._body_rows)
            hidden = self._page.line_count - height
            self._scroll(hidden * (row - self._body_rows.start) // max(height - 1, 1) - self._page.top)
        elif is_press and button == 1 and row < len(self._drawn):
            for target in links_in(self._drawn[row]):
                if target.first_cell <= column < target.end_cell:
                    self.remarks = []
                    return target.command
        return None

    def _move_to(self, top: int | None = None, left: int | None = None) -> None:
        """Set the first line or first cell in view, here and in the service."""
        page = self._page
        top, left = page.top if top is None else max(top, 0), page.left if left is None else max(left, 0)
        if (top, left) != (page.top, page.left):
            self._page = replace(page, top=top, left=left)
            self._client.scroll(top, left)

    def _scroll(self, lines: int) -> None:
        self._focus = None
        self._move_to(top=min(self._page.top + lines, self._page.line_count - len(self._body_rows)))

    def _pan(self, cells: int) -> None:
        page = self._page
        widest = max(map(width_of, self._client.page_lines(page.top, page.top + self.screen.height)), default=0)
        self._move_to(left=min(page.left + cells, widest - self.screen.width))

    def _reveal(self, first_cell: int, end_cell: int) -> None:
        """Scroll sideways until these cells are in view."""
        left, width = self._page.left, self.screen.width
        if end_cell < width:
            self._move_to(left=0)
        elif first_cell <= left or end_cell >= left + width:
            self._move_to(left=min(end_cell + 2 - width, first_cell - 1))

    def _links_at(self, number: int) -> list[Link]:
        return links_in(self._menu() if number == _MENU else self._client.page_lines(number, number + 1)[0])

    def _move_focus(self, step: int, by_line: bool) -> None:
        focus, page = self._focus, self._page
        if focus and not by_line:
            further = [
                other for other in self._links_at(focus.line)[::step] if (other.start - focus.link.start) * step > 0
            ]
            if further:
                return self._set_focus(Focus(focus.line, further[0]))
        start = focus.line + step if focus else page.top if step > 0 else _MENU
        for number in self._lines_from(start, step):
            if links := self._links_at(number):
                if focus and by_line:
                    links.sort(key=lambda other: abs(other.first_cell - focus.link.first_cell))
                return self._set_focus(Focus(number, links[0 if by_line or step > 0 else -1]))
        return None

    def _lines_from(self, start: int, step: int) -> Iterator[int]:
        """The lines in which to look for the next link: a limited number from `start`, and then the menu."""
        count = self._page.line_count
        yield from range(start, count if step > 0 else _MENU, step)[:_LINK_SEARCH_LINES]
        yield _MENU

    def _set_focus(self, focus: Focus) -> None:
        self._focus = focus
        if focus.line != _MENU:
            self._move_to(top=max(min(self._page.top, focus.line), focus.line - len(self._body_rows) + 1))
            self._reveal(focus.link.first_cell, focus.link.end_cell)


def _choice_rows(choices: Choices, width: int, height: int) -> list[RichLine]:
    """Lay the candidates out in columns, and return the screenful that holds the chosen one."""
    cell = min(max(len(name) for name in choices.names) + 2, width)
    across = width // cell
    first = (choices.chosen or 0) // (across * height) * across * height
    spans = []
    for position, name in enumerate(choices.names[first : first + across * height], start=first):
        shown = fit(name, max(cell - 2, 1)).rstrip()
        style = Style.CURRENT if position == choices.chosen else Style.PLAIN
        spans.append(RichLine(Span(shown, style), " " * (cell - cell_width(shown))))
    return [RichLine(*spans[start : start + across]) for start in range(0, len(spans), across)]
