"""Line mode in a notebook's cell, where findings, tensors and curves are shown as HTML."""

import sys
from collections.abc import Sequence

from IPython.display import display

from tfdbg_cli.service.protocol import Answer, Client
from tfdbg_cli.ui.frontend import answer_lines
from tfdbg_cli.ui.line_mode import LineMode

_MOST_LINES = 200


class Notebook(LineMode):
    def __init__(self, commands: Sequence[str] | None) -> None:
        super().__init__(commands, None)
        self._was_given_commands = commands is not None

    def _read(self, client: Client) -> str | None:
        # Commands that were given in advance take the place of typed ones, as they do in batch.
        return None if self._was_given_commands else super()._read(client)

    def _show(self, client: Client, answer: Answer) -> None:
        html = client.as_html()
        if html is None:
            super()._show(client, answer)
            return
        text = "\n".join(line.text for line in answer_lines(client, answer, 0, _MOST_LINES))
        sys.stdout.flush()
        display({"text/html": html, "text/plain": text}, raw=True)
