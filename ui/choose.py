"""Pick a front end that works where the program runs. A toolkit is imported only when its screen first opens."""

import os
import sys
from collections.abc import Sequence
from typing import TextIO

from tfdbg_cli.core.display import in_notebook
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.ui.batch import Batch, JsonBatch
from tfdbg_cli.ui.frontend import Frontend
from tfdbg_cli.ui.plain import is_terminal

KINDS = ("auto", "curses", "readline", "batch")


def open_frontend(
    kind: str = "auto", commands: Sequence[str] | None = None, json: bool = False, stream: TextIO | None = None
) -> Frontend:
    """`commands` run first; in batch they replace standard input. `stream` is where batch output goes."""
    if kind not in KINDS:
        raise BadArguments(f'"{kind}" is not a front end. Choose from {", ".join(KINDS)}.')
    if isinstance(commands, str):
        commands = [commands]
    if json:
        return JsonBatch(commands, stream)
    if kind in ("auto", "curses") and stream is None and in_notebook():
        from tfdbg_cli.ui.notebook import Notebook

        return Notebook(commands)
    if kind == "batch" or (kind == "auto" and _is_unattended(commands, stream or sys.stdout)):
        return Batch(commands, stream)
    if kind != "readline" and _has_full_terminal():
        from tfdbg_cli.ui.full_screen import FullScreen

        return FullScreen(commands)
    from tfdbg_cli.ui.line_mode import LineMode

    line_mode = LineMode(commands, stream)
    if kind == "curses":
        line_mode.notify("The full screen needs a terminal that can move its cursor, so this is line mode.")
    return line_mode


def _is_unattended(commands: Sequence[str] | None, output: TextIO) -> bool:
    if commands is None:
        # The consoles of IDEs are not terminals, yet a person answers input() there.
        in_console = "idlelib.run" in sys.modules or "PYCHARM_HOSTED" in os.environ
        return not is_terminal(sys.stdin) and not in_console
    under_pytest = "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ
    return under_pytest or not (is_terminal(sys.stdin) and is_terminal(output))


def _has_full_terminal() -> bool:
    return os.name == "posix" and is_terminal(sys.stdin) and os.environ.get("TERM", "") not in ("", "dumb", "unknown")
