"""Names come from a model, and stay text wherever they go."""

import re
import subprocess
import sys

import pytest
from onnx import helper

from tests.onnx_models import build, floats
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.user_text import RichTextLines

NAMES = [
    "red\x1b[31m\x1b]0;title\x07",
    "two\nexit",
    '"it\'s" `x` $(id)',
    "a > b.txt",
    "-a",
    "a[0]",
    "b@1#2",
    "\u202e\x9b\\",
]
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202e]")
SCREENS = ["list_tensors -a", "run_info", "why", "list_sorted_nodes", "profile scope", "list_profile", "precision"]
READ_ONLY = ("pt", "pf", "ni", "plot", "why")


def at_run_end(name, visit):
    """Call `visit(shell)` once a model has run whose faulty node, its input and its output bear the name."""
    nodes = [helper.make_node("Log", [name + "in"], [name + "out"], name=name)]
    model, visited = build(nodes, {name + "in": floats([1, -2])}), []
    session = Session(Options(commands=["run -p", "visit"], ui="batch"))

    def handler(args, screen_info=None):
        visited.append(visit(session.shell))
        return RichTextLines([])

    session.register_command_handler("visit", handler, "")
    model.run(decorate(model.session, session.attach()))
    session.close()
    return visited[0]


@pytest.mark.parametrize("name", NAMES)
def test_every_link_on_a_name_opens_its_page_and_no_screen_holds_a_control_character(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def crawl(shell):
        pages, waiting = {}, list(SCREENS)
        while waiting:
            if (command := waiting.pop()) not in pages:
                output = shell.execute(command, Screen(200, 50, color=False))
                lines = list(output.lines)
                pages[command] = output.ok, "".join(line.text for line in lines)
                links = [span.command for line in lines for span in line.spans if span.command]
                waiting += [link for link in links if link.split()[0] in READ_ONLY]
        return pages

    pages = at_run_end(name, crawl)
    assert {"pt", "pf", "ni"} <= {command.split()[0] for command in pages}
    assert {command: text for command, (ok, text) in pages.items() if not ok or CONTROL.search(text)} == {}
    assert not list(tmp_path.iterdir())


def test_exports_and_what_a_repro_prints_hold_no_control_character(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = ["repro repro", "lt -a > tensors.txt", "profile -w profile.json", "profile -w timeline.trace.json"]
    screen = Screen(80, 24, color=False)
    assert at_run_end(NAMES[0], lambda shell: all(shell.execute(each, screen).ok for each in commands))
    done = subprocess.run([sys.executable, "repro/repro.py"], capture_output=True, text=True)
    texts = [done.stderr, *(path.read_text(encoding="utf-8") for path in tmp_path.glob("*.*"))]
    assert len(texts) == 4
    assert all("title" in text and "\x1b" not in text for text in texts)
