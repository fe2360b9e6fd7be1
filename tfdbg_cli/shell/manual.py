"""Help screens, made from the commands' declarations."""

import textwrap
from collections.abc import Iterable

from tfdbg_cli.shell.declare import Command, Parameter
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.parser import metavar
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote

_FAMILY_ORDER = ("Run", "Explain", "Inspect", "Step", "Source", "Watch", "Profile", "Shell")
_KEYS = {
    "Tab": "Complete the line. On an empty line, go from link to link; Enter follows one.",
    "PgUp PgDn Home End": "Scroll. Shift-Up and Shift-Down move one line, Left and Right sideways.",
    "Up Down Ctrl-R": "Recall commands that start with, or hold, what is typed.",
    "Alt-Left Alt-Right": "The screen before, and after.",
    "Ctrl-C Ctrl-D": "Cancel a command; detach.",
}
_SYNTAX = {
    "/REGEX": "Search the last output. A bare / finds the next match.",
    "@[I,J]": "Go to an element of the tensor that was printed last.",
    "COMMAND > FILE": "Write a command's output to a file; >> appends.",
}


def by_family(commands: Iterable[Command]) -> dict[str, list[Command]]:
    families: dict[str, list[Command]] = {family: [] for family in _FAMILY_ORDER}
    for command in commands:
        families.setdefault(command.family, []).append(command)
    return {family: members for family, members in families.items() if members}


def usage(command: Command) -> str:
    words = [command.name]
    for argument in command.arguments:
        word = metavar(argument) + ("..." if argument.repeats else "")
        words.append(word if argument.required else f"[{word}]")
    words += [f"{flag.spellings[0]} {metavar(flag)}" for flag in command.flags if flag.required]
    if not all(flag.required for flag in command.flags):
        words.append("[FLAGS]")
    return " ".join(words)


def _flag_label(flag: Parameter) -> str:
    """A flag's spellings and value. `--max-depth` is left out where `--max_depth` is listed."""
    dashed = {"--" + name[2:].replace("_", "-") for name in flag.spellings if name.startswith("--") and "_" in name}
    return f"{', '.join(name for name in flag.spellings if name not in dashed)} {metavar(flag)}".rstrip()


def _flag_help(flag: Parameter) -> str:
    notes = ["repeatable"] if flag.repeats else []
    if isinstance(flag.default, int | float | str) and flag.default and "default" not in flag.help.lower():
        notes.append(f"default: {flag.default}")
    return f"{flag.help} ({'; '.join(notes)})".lstrip() if notes else flag.help


def _columns(label: RichLine, text: str, indent: int, width: int) -> list[RichLine]:
    """A label with its explanation wrapped beside it, or under it if the label is too wide."""
    indent = indent if width - indent >= 24 else 4
    rows = textwrap.wrap(text, max(width - indent, 12), break_on_hyphens=False)
    beside = rows.pop(0) if rows and len(label) + 2 <= indent else ""
    first = label + " " * (indent - len(label)) + beside if beside else label
    return [first, *(RichLine(" " * indent, row) for row in rows)]


def _aliases(command: Command) -> Span:
    return Span(f" ({', '.join(command.aliases)})" if command.aliases else "", Style.DIM)


def overview(commands: Iterable[Command], screen: Screen) -> list[RichLine]:
    lines: list[RichLine] = []
    width = screen.width
    for family, members in by_family(commands).items():
        lines.append(RichLine(Span(family, Style.TITLE)))
        for command in members:
            label = RichLine("  ", link(command.name, f"help {quote(command.name)}"), _aliases(command))
            lines += _columns(label, command.summary, 28, width)
    for heading, rows in ({"Anywhere": _SYNTAX, "Keys": _KEYS} if screen.scrolls else {"Anywhere": _SYNTAX}).items():
        lines.append(RichLine(Span(heading, Style.TITLE)))
        for form, text in rows.items():
            lines += _columns(RichLine("  ", form), text, 28, width)
    return lines


def _paragraphs(command: Command) -> list[tuple[str, bool]]:
    """Each paragraph of the help, and whether it is prose. One with indented or bulleted lines keeps its layout."""
    return [
        (paragraph, not any(line.startswith((" ", "- ")) for line in paragraph.splitlines()))
        for paragraph in command.help.split("\n\n")
    ]


def page(command: Command, width: int) -> list[RichLine]:
    lines = [RichLine(Span(usage(command), Style.TITLE), " ", _aliases(command))]
    for paragraph, is_prose in _paragraphs(command):
        flows = is_prose and not command.verbatim
        rows = textwrap.wrap(paragraph, max(min(width, 100) - 2, 12)) if flows else paragraph.splitlines()
        lines += [RichLine(), *(RichLine("  ", row) for row in rows)]
    if command.flags:
        lines += [RichLine(), RichLine(Span("Flags", Style.TITLE))]
    for flag in command.flags:
        lines += _columns(RichLine("  ", Span(_flag_label(flag), Style.BOLD)), _flag_help(flag), 32, width)
    return lines
