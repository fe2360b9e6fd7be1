"""One annotated function gives a command its parser, aliases, completion, help and reference page."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Union, get_args, get_origin, get_type_hints

from tfdbg_cli.shell.kinds import ArgumentKind, built_in_kind
from tfdbg_cli.shell.output import Output, ShellProvided

if TYPE_CHECKING:
    from tfdbg_cli.trace.run import Capability

__all__ = ["ArgumentKind", "Command", "Flag", "Parameter", "command"]


class Flag:
    """Gives a keyword-only parameter other spellings, such as `-a`, and a line of help."""

    def __init__(self, *spellings: str, help: str = "") -> None:
        self.spellings = spellings
        self.help = help


@dataclass(frozen=True)
class Parameter:
    """A positional argument, or a flag if it has spellings. A flag whose `kind` is None takes no value."""

    name: str
    kind: ArgumentKind | None
    default: object = inspect.Parameter.empty
    spellings: tuple[str, ...] = ()
    help: str = ""
    repeats: bool = False

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass(frozen=True)
class Command:
    """A command, as `@command` declares it.

    `provided` maps the names of the parameters that the shell fills in to their types. A `verbatim` command is one that
    a user registered: it gets its words as a list, with no parsing of flags. A built-in command that
    `gives_way` lets a user's command take its name or one of its aliases.
    """

    name: str
    function: Callable[..., Output]
    help: str
    aliases: tuple[str, ...] = ()
    family: str = "Inspect"
    needs: Capability | None = None
    arguments: tuple[Parameter, ...] = ()
    flags: tuple[Parameter, ...] = ()
    provided: dict[str, type[ShellProvided]] = field(default_factory=dict, compare=False)
    verbatim: bool = False
    needs_pause: bool = True
    gives_way: bool = False

    @property
    def summary(self) -> str:
        return " ".join(self.help.split("\n\n")[0].split())

    def flag(self, spelling: str) -> Parameter | None:
        return next((flag for flag in self.flags if spelling in flag.spellings), None)


def command(
    name: str | None = None,
    aliases: Sequence[str] = (),
    family: str = "Inspect",
    needs: Capability | None = None,
    needs_pause: bool = True,
) -> Callable[[Callable[..., Output]], Command]:
    """Declare a command. The docstring is its help, and the first parameter takes the debugger.

    Positional parameters are arguments, and keyword-only ones are flags. The shell fills in a parameter of type
    `Screen`, `Shell` or `CommandLine`. The command is refused where the runtime lacks the capability in `needs`.

    A command that takes the `Screen` is run again when the terminal is resized, so it must have no side effect. The
    exceptions are a command that resumed the program and one that was given a path, which are never run again.

    With `needs_pause=False` the command may also be run from another thread while the program runs. It then gets a
    `Debugger.snapshot()`, and must only read the kept runs.
    """

    def declare(function: Callable[..., Output]) -> Command:
        hints = get_type_hints(function, include_extras=True)
        provided: dict[str, type[ShellProvided]] = {}
        parameters: list[Parameter] = []
        for parameter in list(inspect.signature(function).parameters.values())[1:]:
            hint = hints[parameter.name]
            if isinstance(hint, type) and issubclass(hint, ShellProvided):
                provided[parameter.name] = hint
            else:
                parameters.append(_parameter(parameter, hint))
        spellings = [spelling for parameter in parameters for spelling in parameter.spellings]
        if len(spellings) != len(set(spellings)):
            raise TypeError(f"Two flags of {function.__name__} share a spelling.")
        return Command(
            name=name or function.__name__.removesuffix("_"),
            function=function,
            help=inspect.getdoc(function) or "",
            aliases=tuple(aliases),
            family=family,
            needs=needs,
            needs_pause=needs_pause,
            arguments=tuple(parameter for parameter in parameters if not parameter.spellings),
            flags=tuple(parameter for parameter in parameters if parameter.spellings),
            provided=provided,
        )

    return declare


def _parameter(parameter: inspect.Parameter, hint: object) -> Parameter:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"A command cannot take {parameter}: use a list.")
    kind: ArgumentKind | None = None
    flag, repeats = Flag(), False
    while True:  # unwrap Annotated, `list` and `| None`, down to the type of one value
        origin, inner = get_origin(hint), [argument for argument in get_args(hint) if argument is not NoneType]
        if origin is Annotated:
            flag = next((note for note in inner if isinstance(note, Flag)), flag)
            kind = kind or next((note for note in reversed(inner) if isinstance(note, ArgumentKind)), None)
        elif origin in (list, Sequence) and kind is None:
            repeats = True
        elif origin not in (Union, UnionType) or len(inner) > 1:
            break
        hint = inner[0]
    is_flag = parameter.kind is parameter.KEYWORD_ONLY
    if kind is None and not (is_flag and hint is bool):
        kind = built_in_kind(hint)
    long = "--" + parameter.name.removesuffix("_")
    spellings = (*flag.spellings, long, "--" + long[2:].replace("_", "-")) if is_flag else ()
    return Parameter(parameter.name, kind, parameter.default, tuple(dict.fromkeys(spellings)), flag.help, repeats)
