"""Both prompts in a real pseudo-terminal, as guests in a small program."""

import os
import re
import signal
import sys

import pytest

from tests.terminal import Terminal

TOY = ["python", "-m", "tests.shell.toy"]


def test_full_screen_by_mouse_and_keyboard():
    with Terminal([*TOY, "auto"]) as terminal:
        terminal.click("the names")
        terminal.click("gotcha")
        terminal.wait_for(r"showing <x > gotcha\nexit \x1b[2J>")
        terminal.click("‹")
        terminal.click("出力")
        terminal.wait_for("showing <層/出力>")
        terminal.type("show my ot\t\r")
        terminal.wait_for("showing <my other input>")
        terminal.enter("count")
        terminal.wait_for("row 0 at width 77")
        terminal.click_at(10, 10, button=65)
        terminal.wait_for("line 4-")
        terminal.resize(20, 5)
        terminal.wait_for("at width 17")
        terminal.resize(80, 24)
        terminal.wait_for("at width 77")
        terminal.enter("mouse off")
        terminal.wait_until(lambda: not terminal.screen.reports_mouse)
        terminal.enter("chatter")
        terminal.wait_for("chattered")
        terminal.enter("run")
        terminal.wait_for("stop 2")
        terminal.enter("run")
        assert terminal.wait_for_exit() == 0
        assert terminal.text.strip() == "stray words\nthe program went on"
        assert terminal.transcript.count(b"\x1b[?1049h") == 1
        assert terminal.is_restored


@pytest.mark.parametrize("host", ["thread", "asyncio"])
def test_ctrl_c_cancels_a_search_in_any_host(host):
    with Terminal([*TOY, "curses", host, "-x", "count"]) as terminal:
        terminal.enter("/absent")
        terminal.wait_for("%  Searching")
        terminal.press("ctrl c")
        terminal.wait_for("Cancelled.")
        terminal.resize(60, 20)
        terminal.wait_for("at width 57")
        terminal.press("ctrl c")
        terminal.wait_for("Type exit")
        terminal.press("ctrl d")
        assert terminal.wait_for_exit() == 0
        assert terminal.text.strip() == "the program went on"
        assert terminal.is_restored


@pytest.mark.parametrize("arguments", ["curses", "curses thread", "readline"])
def test_sigterm_leaves_the_terminal_usable(arguments):
    # A shell outlives the program, as it does for a person.
    program = f'sh -c \'echo $$ > "$XDG_STATE_HOME/pid"; exec "$0" -m tests.shell.toy {arguments}\' "$0"'
    with Terminal(["/bin/sh", "-c", f"{program}; echo status $?; read line", sys.executable]) as terminal:
        terminal.wait_for_prompt()
        os.kill(int((terminal.home / "pid").read_text()), signal.SIGTERM)
        terminal.wait_until(lambda: terminal.is_restored and b"status 143" in terminal.transcript)


def test_main_thread_dying_under_a_daemon_threads_prompt_shows_its_traceback():
    with Terminal([*TOY, "curses", "daemon"]) as terminal:
        terminal.wait_for_prompt()
        terminal.child.kill(signal.SIGINT)
        assert terminal.wait_for_exit() == -signal.SIGINT
        assert terminal.text.strip().endswith("KeyboardInterrupt")
        assert terminal.is_restored


def test_command_can_borrow_the_terminal_and_exit_restores_it():
    with Terminal([*TOY, "curses"], env={"NO_COLOR": "1"}) as terminal:
        terminal.wait_for_prompt()
        assert terminal.cell("the names").underscore
        assert {(cell.fg, cell.bg) for row in terminal.screen.buffer.values() for cell in row.values()} == {
            ("default", "default")
        }
        terminal.enter("ask")
        terminal.wait_for("say:")
        assert terminal.is_restored
        terminal.type("hello\r")
        terminal.wait_for("you said hello")
        terminal.enter("exit")
        assert terminal.wait_for_exit() == 0
        assert "went on" not in terminal.text
        assert not re.search(rb"\x1b\[[?>\d]*(c|n|t|\$p)", terminal.transcript), "the terminal was asked something"
        assert terminal.is_restored


@pytest.mark.parametrize("kind", ["curses", "readline"])
def test_program_goes_on_after_a_hang_up_with_its_output_redirected(tmp_path, kind):
    log = tmp_path / "log"
    os.mkfifo(log)
    script = f'trap "" HUP; exec "$0" -m tests.shell.toy {kind} > "$1"'
    with Terminal(["/bin/sh", "-c", script, sys.executable, log]) as terminal, log.open() as output:
        terminal.wait_for("welcome")
        terminal.wait_for_prompt()
        terminal.hang_up()
        assert output.read() == "the program went on\n"


def test_commands_typed_before_the_screen_opens_are_kept():
    with Terminal(["/bin/sh", "-c", '"$0" -m tests.shell.toy auto < /dev/tty', sys.executable]) as terminal:
        terminal.type("run\rshow early\r")
        terminal.wait_for("showing <early>")
        terminal.wait_for("stop 2")


def test_line_mode_completes_recalls_and_cancels():
    with Terminal([*TOY, "readline", "asyncio"]) as terminal:
        terminal.wait_for_prompt()
        terminal.type("show dense/k\t")
        terminal.wait_for("show dense/kernel:0")
        terminal.press("enter")
        terminal.wait_for("showing <dense/kernel:0>")
        terminal.enter("spin")
        terminal.wait_for("Spinning")
        terminal.press("ctrl c")
        terminal.wait_for("Cancelled.")
        terminal.wait_for_prompt()
        terminal.press("up", "up", "enter")
        terminal.wait_until(lambda: terminal.text.count("showing <dense/kernel:0>") == 2)
        terminal.wait_for_prompt()
        terminal.press("ctrl d")
        assert terminal.wait_for_exit() == 0
        assert "Spinning" not in terminal.text
        assert terminal.is_restored


def test_dumb_terminal_gets_no_escape_sequences():
    with Terminal([*TOY, "auto"], env={"TERM": "dumb"}) as terminal:
        terminal.enter("names")
        terminal.wait_for("dense/bias:0")
        terminal.enter("detach")
        assert terminal.wait_for_exit() == 0
        assert b"\x1b" not in terminal.transcript
