"""The kinds of argument that a command can take. A kind parses its own text and offers its own completions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args, get_origin

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import compile_pattern

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger


@dataclass(frozen=True)
class ArgumentKind:
    """How typed text becomes a value: `Annotated[T, ArgumentKind(...)]`.

    With `rest`, the argument is all the remaining positional words, joined by spaces. With `expression`, it is the rest
    of the line exactly as typed, without any flags at its start or end, and `complete` offers the names that go
    between backticks.
    """

    metavar: str
    parse: Callable[[Debugger, str], object]
    complete: Callable[[Debugger], Iterable[str]] | None = None
    rest: bool = False
    expression: bool = False


def as_typed(debugger: Debugger, text: str) -> str:
    return text


def _number(convert: Callable[[str], object], description: str) -> Callable[[Debugger, str], object]:
    def parse(debugger: Debugger, text: str) -> object:
        try:
            return convert(text)
        except ValueError:
            raise BadArguments(f'"{text}" is not {description}.') from None

    return parse


def parse_path(text: str) -> Path:
    try:
        if not text or "\0" in text:
            raise ValueError(text)
        return Path(text).expanduser()
    except (ValueError, RuntimeError):
        raise BadArguments(f'"{text}" is not a path.') from None


def _choice(values: tuple[object, ...]) -> ArgumentKind:
    by_text = {str(value): value for value in values}

    def parse(debugger: Debugger, text: str) -> object:
        if text not in by_text:
            raise BadArguments(f'"{text}" is not one of {", ".join(by_text)}.')
        return by_text[text]

    return ArgumentKind("|".join(by_text), parse, lambda debugger: by_text)


TEXT = ArgumentKind("TEXT", as_typed)
PATH = ArgumentKind("FILE", lambda debugger, text: parse_path(text))
COMMAND_NAME = ArgumentKind("COMMAND", as_typed)
_BUILT_IN: dict[object, ArgumentKind] = {
    str: TEXT,
    int: ArgumentKind("N", _number(int, "a whole number")),
    float: ArgumentKind("X", _number(float, "a number")),
    Path: PATH,
    re.Pattern: ArgumentKind("REGEX", lambda debugger, text: compile_pattern(text)),
}


def built_in_kind(annotation: object) -> ArgumentKind:
    if get_origin(annotation) is Literal:
        return _choice(get_args(annotation))
    if kind := _BUILT_IN.get(get_origin(annotation) or annotation):
        return kind
    raise TypeError(f"A command cannot parse {annotation!r}: annotate it with an ArgumentKind.")
