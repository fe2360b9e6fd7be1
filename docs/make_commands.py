"""Write commands.md from the commands' declarations: `python docs/make_commands.py`."""

from pathlib import Path

from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.manual import reference

PAGE = Path(__file__).with_name("commands.md")
HEAD = """\
# Commands

`help COMMAND` shows the same text inside tfdbg, and [terminal.md](terminal.md) covers keys, quoting and batch use.
A long flag may be spelled with dashes in place of underscores.
This page is made from the commands' declarations by `python docs/make_commands.py`.

"""


def page() -> str:
    return HEAD + reference(all_commands())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
