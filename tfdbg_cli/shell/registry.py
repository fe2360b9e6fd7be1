"""The commands of one shell, by name and alias, and the completions that users add."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tfdbg_cli.core.errors import BadArguments, UnknownCommand
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.shell.declare import Command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.shell.user_text import RichTextLines

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger

Handler = Callable[..., RichTextLines | None]

_COMMAND_NAME = re.compile(r"""[^\s/@#>'"`\[][^\s'"`\[]*""")


class Registry:
    def __init__(self, commands: Iterable[Command]) -> None:
        self.commands: list[Command] = []
        self.by_name: dict[str, Command] = {}
        self.completions: dict[str, list[str]] = {}
        for command in commands:
            self.add(command)

    def add(self, command: Command) -> None:
        names = (command.name, *command.aliases)
        for name in names:
            if not isinstance(name, str) or not _COMMAND_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot be typed as a command: use one word.")
            if name in self.by_name and not (command.verbatim and self.by_name[name].gives_way):
                raise ValueError(f'"{name}" already names the command {self.by_name[name].name}.')
        for name in names:
            if name in self.by_name:
                self._free(name)
        self.commands.append(command)
        self.by_name.update(dict.fromkeys(names, command))

    def _free(self, name: str) -> None:
        """Take a name away from its command, which stays under its other names if it has any."""
        command = self.by_name.pop(name)
        position = self.commands.index(command)
        others = [other for other in (command.name, *command.aliases) if other != name]
        if others:
            self.commands[position] = replace(command, name=others[0], aliases=tuple(others[1:]))
            self.by_name.update(dict.fromkeys(others, self.commands[position]))
        else:
            del self.commands[position]

    def find(self, name: str) -> Command:
        if name not in self.by_name:
            raise UnknownCommand(f'No command "{name}".{did_you_mean(name, self.by_name)} (help lists them all)')
        return self.by_name[name]

    def add_completions(self, context_words: Sequence[str], items: Iterable[str]) -> None:
        if isinstance(context_words, str) or isinstance(items, str):
            raise TypeError("The context words and the completion items must each be a list of strings.")
        added = [str(item) for item in items]
        for word in context_words:
            self.completions.setdefault(word, []).extend(added)


def user_command(prefix: str, handler: Handler, help_info: str, aliases: Sequence[str]) -> Command:
    """Make a command from a user's `handler(args, screen_info=None)`."""
    if not callable(handler):
        raise ValueError(f'The handler of "{prefix}" is not callable.')
    if not isinstance(help_info, str) or isinstance(aliases, str):
        raise ValueError(f'The help of "{prefix}" must be a string, and its aliases a list of strings.')

    def run(debugger: Debugger, words: list[str], screen: Screen) -> Output:
        try:
            answer = handler(words, screen_info={"cols": screen.width, "rows": screen.height})
        except SystemExit as stop:
            # argparse exits on bad arguments and after -h, which must not end the user's program.
            if stop.code:
                raise BadArguments(f'{prefix} refused its arguments. See "help {prefix}".') from None
            answer = None
        if not isinstance(answer, RichTextLines):
            answer = RichTextLines([answer] if isinstance(answer, RichLine) else answer or ())
        return Output(list(answer.rich_lines), menu=answer.menu)

    return Command(prefix, run, help_info, tuple(aliases), "Yours", provided={"screen": Screen}, verbatim=True)
