"""Match a line's words to a command's declaration."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.shell.declare import Command, Parameter
from tfdbg_cli.shell.tokens import Redirection, Word, is_plainly_a_file, trailing_redirection

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger

_FLAG = re.compile(r"-(?!(?:inf|nan)$)[-A-Za-z]", re.IGNORECASE)


class BadUsage(BadArguments):
    """The words do not fit the command's declaration, so its usage is worth showing."""


@dataclass
class ParsedWords:
    """A line's words, split into flags and arguments. `convert` turns them into values."""

    flags: list[tuple[Parameter, str]] = field(default_factory=list)
    positional: list[Word] = field(default_factory=list)
    redirection: Redirection | None = None
    awaiting_value: Parameter | None = None  # the line ends just after this flag
    wants_help: bool = False
    quote_is_open: bool = False


def looks_like_flag(word: Word) -> bool:
    return not word.quoted and bool(_FLAG.match(word.text))


def parse_words(command: Command, line: str, words: list[Word]) -> ParsedWords:
    """Split the words that follow a command's name into flags, arguments and a redirection."""
    parsed = ParsedWords(quote_is_open=any(not word.closed for word in words))
    if command.verbatim:
        parsed.positional, parsed.redirection = trailing_redirection(words)
        return parsed
    last_kind = command.arguments[-1].kind if command.arguments else None
    expression_at = len(command.arguments) - 1 if last_kind and last_kind.expression else None
    flags_ended = False
    for position, word in enumerate(words):
        is_flag = not flags_ended and looks_like_flag(word)
        at_expression = len(parsed.positional) == expression_at
        if parsed.awaiting_value:
            parsed.flags.append((parsed.awaiting_value, word.text))
            parsed.awaiting_value = None
        elif is_flag and word.text == "--":
            flags_ended = True
        elif is_flag and word.text in ("-h", "--help") and not command.flag(word.text):
            parsed.wants_help = True
        elif is_flag and (not at_expression or word.text[1] == "-" or command.flag(word.text)):
            _take_flag(command, word.text, parsed)
        elif word.redirects:
            left, parsed.redirection = trailing_redirection(words[position:])
            if left or not parsed.redirection:
                raise BadUsage('">" takes one file name, at the end of the line.')
            break
        elif at_expression:
            _take_expression(command, line, words[position:], parsed)
            break
        else:
            parsed.positional.append(word)
    return parsed


def _take_flag(command: Command, text: str, parsed: ParsedWords) -> None:
    spelling, equals, value = text.partition("=")
    if flag := command.flag(spelling):
        if equals and not flag.kind:
            raise BadUsage(f"{spelling} takes no value.")
        if flag.kind and not equals:
            parsed.awaiting_value = flag
        else:
            parsed.flags.append((flag, value))
        return
    # Short flags can be joined, as in `-rt` and `-t3`.
    for position, letter in enumerate(text[1:], start=2):
        flag = command.flag("-" + letter)
        if flag is None:
            known = [spelling for flag in command.flags for spelling in flag.spellings if len(spelling) > 2]
            raise BadUsage(f"{command.name} has no flag {spelling}.{did_you_mean(spelling, known)}")
        if flag.kind:
            if text[position:]:
                parsed.flags.append((flag, text[position:]))
            else:
                parsed.awaiting_value = flag
            return
        parsed.flags.append((flag, ""))


def _take_expression(command: Command, line: str, words: list[Word], parsed: ParsedWords) -> None:
    left, redirection = trailing_redirection(words)
    if left and redirection and is_plainly_a_file(redirection.path):
        words, parsed.redirection = left, redirection
    while len(words) > 1:
        before, last = words[-2:]
        spelling, equals, value = last.text.partition("=")
        if len(words) > 2 and looks_like_flag(before) and (flag := command.flag(before.text)) and flag.kind:
            parsed.flags.append((flag, last.text))
            words = words[:-2]
        elif looks_like_flag(last) and (flag := command.flag(spelling)):
            if flag.kind and not equals:
                parsed.awaiting_value = flag
            else:
                parsed.flags.append((flag, value))
            words = words[:-1]
        else:
            break
    parsed.quote_is_open = False  # quotes in an expression follow Python's rules, and Python reports errors
    start, end = words[0].start, words[-1].end
    parsed.positional.append(Word(line[start:end], start, end))


def convert(command: Command, parsed: ParsedWords, debugger: Debugger) -> dict[str, object]:
    """The keyword arguments of the command's function."""
    if parsed.quote_is_open:
        raise BadUsage("A quote is not closed.")
    left = [word.text for word in parsed.positional]
    if command.verbatim:
        return {"words": left}
    if parsed.awaiting_value:
        raise BadUsage(f"{parsed.awaiting_value.spellings[0]} needs a value.")
    texts: dict[str, list[str]] = {}
    for flag, text in parsed.flags:
        texts.setdefault(flag.name, []).append(text)
    for argument in command.arguments:
        if left and argument.kind and argument.kind.rest:
            texts[argument.name], left = [" ".join(left)], []
        elif left:
            count = len(left) if argument.repeats else 1
            texts[argument.name], left = left[:count], left[count:]
    if left:
        raise BadUsage(f'{command.name} does not expect "{left[0]}".')
    parameters = (*command.arguments, *command.flags)
    for parameter in parameters:
        if parameter.required and parameter.name not in texts:
            raise BadUsage(
                f"{command.name} needs {parameter.spellings[0] if parameter.spellings else metavar(parameter)}."
            )
    given = [parameter for parameter in parameters if parameter.name in texts]
    return {parameter.name: _value(parameter, texts[parameter.name], debugger) for parameter in given}


def _value(parameter: Parameter, texts: list[str], debugger: Debugger) -> object:
    if parameter.kind is None:
        return True
    values = [parameter.kind.parse(debugger, text) for text in texts]
    return values if parameter.repeats else values[-1]


def metavar(parameter: Parameter) -> str:
    """The placeholder for a parameter's value in help. A text or number argument is shown by its own name."""
    text = parameter.kind.metavar if parameter.kind else ""
    return parameter.name.upper() if not parameter.spellings and text in ("TEXT", "N", "X") else text
