"""Writes reference/commands.md from the commands' declarations: `python -m docs.make_commands`."""

from pathlib import Path

from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.declare import Command
from tfdbg_cli.shell.manual import by_family, usage

PAGE = Path(__file__).parent / "reference/commands.md"
HEAD = """\
# Commands

At the prompt, `help COMMAND` explains each flag, and lists its other spellings. In the shell, `tfdbg --help` lists the
forms of the command line, and each form has its own `--help`. `python -m docs.make_commands` writes this page."""


def row(command: Command) -> str:
    names = [usage(command).removesuffix(" [FLAGS]"), *command.aliases[:1]]
    flags = [next(name for name in flag.spellings if name.startswith("--")) for flag in command.flags]
    text = " ".join([command.summary, *(f"`{flag}`" for flag in flags)])
    cells = [", ".join(f"`{name}`" for name in names), text]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    tables = [
        "\n".join([f"## {family}\n", "| Command | Does |", "|---|---|", *map(row, members)])
        for family, members in by_family(all_commands()).items()
    ]
    return "\n\n".join([HEAD, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
