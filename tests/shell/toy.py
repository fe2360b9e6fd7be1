"""A debugger with no runtime and a few commands, to test the shell and the front ends by themselves.

As a program it stops twice: `python -m tests.shell.toy UI [thread|daemon|asyncio] [-x COMMAND]...`.
"""

import asyncio
import atexit
import itertools
import re
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.handlers import shell_commands
from tfdbg_cli.service.server import Service
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.lazy_lines import LazyLines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.ui.choose import open_frontend

NAMES = ["dense/kernel:0", "dense/bias:0", "my input", "my other input", "層/出力", "x > gotcha\nexit \x1b[2J"]
SCREEN = Screen(80, 24, color=False)

Name = Annotated[str, ArgumentKind("NAME", lambda debugger, text: text, lambda debugger: NAMES, rest=True)]
Expression = Annotated[
    str, ArgumentKind("EXPRESSION", lambda debugger, text: text, lambda debugger: NAMES, expression=True)
]


class ToyDebugger:
    paused = True
    detached = False


@command(aliases=["r"], family="Run")
def run(debugger):
    """Go on."""
    debugger.paused = False
    return Output()


@command(family="Run")
def detach(debugger):
    """Go on for good."""
    debugger.paused, debugger.detached = False, True
    return Output()


@command(family="Run")
def exit_(debugger):
    """End the program."""
    raise SystemExit(0)


@command()
def show(
    debugger,
    name: Name,
    *,
    all_: Annotated[bool, Flag("-a", help="Everything.")] = False,
    reverse: Annotated[bool, Flag("-r")] = False,
    max_depth: Annotated[int, Flag("-d", "-max_depth", help="How deep.")] = 3,
    above: Annotated[str | None, Flag("-e")] = None,
    pattern: Annotated[re.Pattern[str] | None, Flag("-n")] = None,
    sort_by: Annotated[Literal["name", "size"], Flag("-s")] = "name",
    tag: list[str] | None = None,
    write: Annotated[Path | None, Flag("-w")] = None,
):
    """Show a name."""
    data = {"name": name, "all": all_, "reverse": reverse, "depth": max_depth, "above": above, "sort": sort_by}
    return Output([RichLine(f"showing <{name}>")], data | {"pattern": pattern and pattern.pattern, "tags": tag})


@command(name="eval")
def evaluate(
    debugger,
    expression: Expression,
    *,
    all_: Annotated[bool, Flag("-a")] = False,
    write: Annotated[Path | None, Flag("-w")] = None,
):
    """Echo an expression."""
    return Output([RichLine(expression)], {"expression": expression, "all": all_, "write": write and write.name})


@command()
def names(debugger):
    """List the names, as links."""
    return Output([RichLine("日本 ", link(name, f"show {quote(name)}"), " ", link("help", "help")) for name in NAMES])


@command()
def count(debugger, screen: Screen, lines: int = 100_000_000):
    """Count, lazily."""
    made = LazyLines(lines, lambda number: RichLine(f"row {number} at width {screen.width}"))
    return Output(made, lambda: {"lines": lines}, locate=lambda index: index[0])


@command()
def fail(debugger, how: Literal["politely", "badly", "late"]):
    """Fail."""
    if how == "politely":
        raise BadArguments("That will not do.")
    lines = LazyLines(2, lambda number: RichLine(str(1 // number)))
    return Output(lines if how == "late" else list(lines))


@command()
def spin(debugger):
    """Work until cancelled."""
    for done in itertools.count():
        report_progress("Spinning", done % 1000, 1000)


@command()
def chatter(debugger):
    """Write to the terminal behind the screen's back."""
    print("stray words", file=sys.stderr)
    return Output([RichLine("chattered")])


@command()
def ask(debugger, shell: Shell):
    """Borrow the terminal."""
    with shell.terminal_released():
        return Output([RichLine("you said " + input("say: "))])


def toy_shell():
    toys = [run, detach, exit_, show, evaluate, names, count, fail, spin, chatter, ask]
    return Shell(ToyDebugger(), [*toys, *shell_commands.COMMANDS])


def text_of(output):
    return "\n".join(line.text for line in output.lines)


def opening(screen):
    menu = Menu([MenuItem("run", "run"), MenuItem("names", "names"), MenuItem("exit", "exit")])
    return Output([RichLine("welcome to ", link("the names", "names"))], {"stopped": True}, menu=menu)


def stop_twice(frontend):
    shell = toy_shell()
    service = Service(shell)
    for number in (1, 2):
        if not shell.debugger.detached:
            shell.debugger.paused = True
            with service.paused(frontend, opening, partial(RichLine, f"stop {number}")) as client:
                frontend.interact(client)
    frontend.close()


def main(kind, *options):
    commands = [value for option, value in itertools.pairwise(options) if option == "-x"]
    frontend = open_frontend(kind, commands or None)

    async def host():
        stop_twice(frontend)

    if "thread" in options:
        worker = threading.Thread(target=stop_twice, args=[frontend])
        worker.start()
        worker.join()
    elif "daemon" in options:
        atexit.register(frontend.close)
        threading.Thread(target=stop_twice, args=[frontend], daemon=True).start()
        threading.Event().wait()
    elif "asyncio" in options:
        asyncio.run(host())
    else:
        stop_twice(frontend)
    print("the program went on")


if __name__ == "__main__":
    main(*sys.argv[1:])
