"""Answers the requests of `protocol.py` from a shell in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tfdbg_cli.core.display import html_of
from tfdbg_cli.core.progress import progress_to
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.service.protocol import Answer, Client, DisplaySettings, Listener, PageView, State, StopEvent
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Completions, GuardedLines, Output, Screen, failure
from tfdbg_cli.shell.pages import Page
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine
from tfdbg_cli.shell.widths import cell_width


@dataclass
class Pause:
    """One stop of the program, as a client that has the prompt sees it."""

    first_page: Callable[[Screen], Output]
    title: Callable[[], RichLine]
    exit: SystemExit | None = None


class Service:
    """Hands out the clients of one shell: one that has the prompt at each pause, and any number that only look."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._prompt_client = LocalClient(shell)

    def connect(self) -> Client:
        """A client for any thread, at any time. It runs the commands that need no pause, and never holds the program.

        It has no pages, and leaves those of the prompt alone.
        """
        return LocalClient(self._shell)

    @contextmanager
    def paused(
        self, listener: Listener, first_page: Callable[[Screen], Output], title: Callable[[], RichLine]
    ) -> Iterator[Client]:
        """Give the prompt's client, which is the same at every pause, the use of the debugger for the block.

        Enter the block and run its commands on the program's stopped thread: they use its frames and its framework's
        thread-local state. If a command ended the program, its SystemExit is raised when the block ends.
        """
        client = self._prompt_client
        pause = client.pause = Pause(first_page, title)
        self._shell.terminal_released = partial(_terminal_released, listener)
        try:
            with progress_to(listener.progress):
                yield client
        finally:
            client.pause = None
        if pause.exit:
            raise pause.exit


@contextmanager
def _terminal_released(listener: Listener) -> Iterator[None]:
    listener.release()
    yield


class LocalClient(Client):
    """`Client` states the contract of each method."""

    def __init__(self, shell: Shell) -> None:
        self.pause: Pause | None = None
        self._live_shell = shell
        self._output = Output()
        self._heading: list[RichLine] = []  # the title, while the last answer is a stop's first page

    @property
    def _shell(self) -> Shell:
        return self._live_shell if self.pause else self._live_shell.snapshot()

    @property
    def _page(self) -> Page:
        return self._shell.pages.current or Page("", Output(), Screen(0, 0, color=False))

    def state(self) -> State:
        if self.pause and self.pause.exit:
            return State.EXITING
        return State.PAUSED if self.pause and self._live_shell.debugger.paused else State.RUNNING

    def open_stop(self, screen: Screen) -> StopEvent:
        assert self.pause, "only the client that has the prompt is told of a stop"
        answer = self._remember(self._shell.open(self.pause.first_page, screen))
        self._heading = [self.title()]
        return StopEvent(self._heading[0], answer)

    def title(self) -> RichLine:
        try:
            return self.pause.title() if self.pause else RichLine("tfdbg")
        except (Exception, KeyboardInterrupt) as error:
            return RichLine("tfdbg │ ", failure(error).lines[0])

    def execute(self, line: str, screen: Screen) -> Answer:
        try:
            return self._remember(self._shell.execute(line, screen))
        except SystemExit as request:
            if self.pause is None:
                raise
            self.pause.exit = request
            return self._remember(Output())

    def lines(self, start: int, stop: int) -> list[RichLine]:
        return list(self._output.lines[start:stop])

    def succeeded(self) -> bool:
        lines = self._output.lines
        return self._output.ok and not (isinstance(lines, GuardedLines) and lines.failed)

    def as_html(self) -> str | None:
        return html_of(self._output.subject)

    def as_json(self, command: str) -> str:
        output = self._output
        try:
            text = "\n".join(line.text for part in (self._heading, output.lines) for line in part)
            data = output.data() if callable(output.data) else output.data
            return dumps({"command": command, "ok": self.succeeded(), "text": text, "data": data})
        except Exception as error:
            self._remember(failure(error))
            return self.as_json(command)

    def complete(self, line: str, cursor: int) -> Completions:
        return self._shell.complete(line, cursor)

    def page(self) -> PageView:
        shell, page = self._shell, self._page
        return PageView(
            command=page.command,
            line_count=len(page.output.lines),
            top=page.top,
            left=page.left,
            found=page.found,
            has_search=page.pattern is not None,
            menu=_items(page.output.menu or shell.menu),
            has_previous=shell.pages.can_move(-1),
            has_next=shell.pages.can_move(1),
        )

    def page_lines(self, start: int, stop: int) -> list[RichLine]:
        page = self._page
        return [page.line(number) for number in range(len(page.output.lines))[start:stop]]

    def scroll(self, top: int, left: int) -> None:
        page = self._page
        page.top, page.left = top, left

    def lay_out(self, screen: Screen) -> bool:
        return self._shell.pages.lay_out_again(screen)

    def settings(self) -> DisplaySettings:
        settings = self._live_shell.settings
        return DisplaySettings(settings.mouse_mode, list(settings.problems))

    def _remember(self, output: Output) -> Answer:
        """Make an output the last answer, and describe it."""
        self._output, self._heading = output, []
        page = self._page
        is_page = output is page.output
        match = _match_cells(page) if is_page else None
        return Answer(len(output.lines), is_page, _items(output.menu), output.scroll_to, match)


def _items(menu: Menu | None) -> list[MenuItem] | None:
    return list(menu.items) if menu else None


def _match_cells(page: Page) -> tuple[int, int] | None:
    if page.found is None or page.pattern is None:
        return None
    text = page.output.lines[page.found].text
    match = page.pattern.search(text)
    return (cell_width(text[: match.start()]), cell_width(text[: match.end()])) if match else None
