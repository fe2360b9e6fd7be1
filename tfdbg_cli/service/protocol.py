"""What a front end may ask of the debugger, and what it is told.

Every argument and result is plain data: strings, numbers, enums, rich text, and dataclasses and collections of these.
An output may have millions of lines, so its lines stay in the service and are fetched a window at a time.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from tfdbg_cli.shell.output import Completions, Screen
from tfdbg_cli.shell.text import MenuItem, RichLine

__all__ = [
    "Answer",
    "Client",
    "Completions",
    "DisplaySettings",
    "Listener",
    "PageView",
    "Screen",
    "State",
    "StopEvent",
]


class State(Enum):
    """What the program is doing, as one client sees it."""

    PAUSED = "paused"  # it waits for this client's commands
    RUNNING = "running"  # it does not wait for this client, which may run only the commands that need no pause
    ATTACHED = "attached"  # it runs, yet this client has a prompt; a command that needs a pause waits for one
    STOPPED = "stopped"  # it has stopped while this client was ATTACHED, and `open_stop` will show where
    EXITING = "exiting"  # a command ended it, and it exits as soon as this client leaves the prompt


@dataclass(frozen=True)
class Answer:
    """Describes a command's output. `Client.lines` gives the lines themselves."""

    line_count: int
    is_page: bool  # the output is the current page; otherwise it is a remark to show under that page
    menu: list[MenuItem] | None
    scroll_to: int | None  # the line to show first
    match: tuple[int, int] | None  # the first and end cells of the search's match, on the page's `found` line


@dataclass(frozen=True)
class StopEvent:
    """The program has stopped. `answer` describes the stop's first page."""

    title: RichLine
    answer: Answer


@dataclass(frozen=True)
class PageView:
    """Describes the current page, and the reader's place in it. `Client.page_lines` gives its lines."""

    command: str  # the line that made the page; empty for a stop's first page
    line_count: int
    top: int  # the first line in view
    left: int  # the first cell in view
    found: int | None  # the line that the last search or jump went to
    has_search: bool
    menu: list[MenuItem] | None
    has_previous: bool
    has_next: bool


@dataclass(frozen=True)
class DisplaySettings:
    """The user's settings that bear on a front end, and any problems in reading the settings file."""

    mouse_mode: bool
    problems: list[str]


class Client(Protocol):
    """One front end's connection to the debugger. One thread uses it at a time.

    A command that fails, has a bug or is cancelled gives an ordinary answer, and raises nothing. The service remembers
    the last answer of each client, which `lines`, `succeeded` and `as_json` read.
    """

    def state(self) -> State:
        """Whether the program is waiting for this client."""

    def open_stop(self, screen: Screen) -> StopEvent:
        """Make the stop's first page, which becomes the last answer. Call it once, at the start of each pause."""

    def title(self) -> RichLine:
        """The title of the stop as it is now. A command that shows another run or node changes it."""

    def execute(self, line: str, screen: Screen) -> Answer:
        """Run a command line. While the state is RUNNING, a command that needs a pause is refused."""

    def lines(self, start: int, stop: int) -> list[RichLine]:
        """A window of the last answer's lines, cut short at its end."""

    def succeeded(self) -> bool:
        """Whether the last command succeeded. Ask after reading its lines, since making a lazy line can fail."""

    def as_json(self, command: str) -> str:
        """The whole last answer as `--json` prints it: one line with "command", "ok", "text" and "data"."""

    def as_html(self) -> str | None:
        """The last answer as a notebook shows it, or None if it has only its lines."""
        return None

    def complete(self, line: str, cursor: int) -> Completions:
        """What Tab offers at the cursor."""

    def page(self) -> PageView:
        """The current page, which is empty if there is none."""

    def page_lines(self, start: int, stop: int) -> list[RichLine]:
        """A window of the current page's lines, with the last search's matches marked."""

    def scroll(self, top: int, left: int) -> None:
        """Note the reader's place in the current page. A search starts from there, and `prev` returns there."""

    def lay_out(self, screen: Screen) -> bool:
        """Make the current page again if the screen's width has changed. True if it was remade."""

    def settings(self) -> DisplaySettings:
        """The settings as they are now. A command may change them."""


class Listener(Protocol):
    """The events that the service sends to the front end that has the prompt, while a request is being answered."""

    def progress(self, label: str, done: int, total: int | None) -> None:
        """Report on long work. It is called very often, and may raise KeyboardInterrupt to cancel the work."""

    def release(self) -> None:
        """Give up the terminal until it is next needed, so that a command such as `pdb` can use it."""
