"""Every built-in command, in the order that help lists them."""

from importlib import import_module
from importlib.util import find_spec

from tfdbg_cli.shell.declare import Command

_MODULES = """
    run tensor_list tensor_print plot hexdump evaluate nodes step breakpoints inject why
    diff precision repro source watch profile shell_commands
"""


def all_commands() -> list[Command]:
    names = [f"tfdbg_cli.handlers.{name}" for name in _MODULES.split()]
    return [command for name in names if find_spec(name) for command in import_module(name).COMMANDS]
