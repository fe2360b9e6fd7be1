"""Line mode's prompt: our completer and history, adapted to prompt_toolkit."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.output import create_output

from tfdbg_cli.service.protocol import Client
from tfdbg_cli.shell.text import escape_controls
from tfdbg_cli.ui.frontend import PROMPT
from tfdbg_cli.ui.history import History

_MAX_CANDIDATES = 2000
_STOP_SECONDS = 2
# Bracketed paste off, line wrapping on, cursor shown, colours reset.
_RESTORE_SEQUENCE = "\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[0m\r\n"


class _ClientCompleter(Completer):
    def __init__(self, client: Client) -> None:
        self._client = client

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        found = self._client.complete(document.text, document.cursor_position)
        for name, text in islice(found.candidates.items(), _MAX_CANDIDATES):
            yield Completion(text, found.start - document.cursor_position, display=escape_controls(name))


class LinePrompt:
    def __init__(self, client: Client, stream: TextIO) -> None:
        self._history = History()
        self._stream = stream
        self._session = PromptSession[str](
            [("bold", PROMPT)],
            history=InMemoryHistory(self._history.entries),
            completer=_ClientCompleter(client),
            auto_suggest=AutoSuggestFromHistory(),
            complete_while_typing=False,
            enable_history_search=True,
            reserve_space_for_menu=6,
            input=create_input(sys.stdin),
            output=create_output(stream),
        )

    def ask(self) -> str:
        with ExitStack() as stack:
            if os.name == "posix":
                if not os.isatty(self._stream.fileno()):
                    raise EOFError  # the terminal hung up
                from tfdbg_cli.ui.guard import TerminalGuard

                stack.callback(TerminalGuard(self._stream.fileno(), _RESTORE_SEQUENCE).dismiss)
            # In a thread of its own, the prompt leaves the program's event loop and signal handlers alone.
            stack.callback(self._stop_prompt)
            line = self._session.prompt(in_thread=True, set_exception_handler=False)
        self._history.add(line)
        return line

    def _stop_prompt(self) -> None:
        """If a signal handler has raised in this thread, the prompt's own thread still holds the terminal."""
        app, deadline = self._session.app, time.monotonic() + _STOP_SECONDS
        if app.is_running and app.loop:
            app.loop.call_soon_threadsafe(lambda: app.exit(result=""))
        while app.loop and time.monotonic() < deadline:
            time.sleep(0.01)
