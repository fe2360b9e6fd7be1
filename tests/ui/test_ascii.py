from pathlib import Path

import pytest

from tests.terminal import ROOT, Terminal
from tfdbg_cli.ui.ascii import to_ascii


def test_every_symbol_on_our_screens_has_a_stand_in_of_the_same_width():
    sources = [file.read_text("utf-8") for folder in ("handlers", "ui") for file in Path(ROOT, folder).rglob("*.py")]
    symbols = {char for source in sources for char in source if not char.isascii()}
    assert [symbol for symbol in symbols if to_ascii(symbol) in ("?", "??", "")] == []
    assert to_ascii("名 → é") == "?? > ?"


@pytest.mark.parametrize("ui", ["curses", "readline"])
def test_a_terminal_that_is_not_utf8_gets_ascii(ui):
    with Terminal(["tfdbg", "--ui", ui], env={"LC_ALL": "C"}) as terminal:
        terminal.enter("run")
        terminal.wait_for("was born at")
        terminal.enter("exit")
        assert terminal.wait_for_exit() == 0
        assert terminal.transcript.isascii() and b"??" not in terminal.transcript
