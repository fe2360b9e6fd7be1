"""Tab completion, in two steps: decide what kind of thing fits at the cursor, then find those that match."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tfdbg_cli.shell.declare import Command
from tfdbg_cli.shell.kinds import COMMAND_NAME, PATH, ArgumentKind
from tfdbg_cli.shell.output import Completions
from tfdbg_cli.shell.parser import looks_like_flag, parse_words
from tfdbg_cli.shell.registry import Registry
from tfdbg_cli.shell.text import CONTROL_CHARACTER
from tfdbg_cli.shell.tokens import Word, quote, tokenize

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger


def complete(registry: Registry, debugger: Debugger, line: str) -> Completions:
    """Complete the end of a line."""
    words = tokenize(line)
    word = words.pop() if words and words[-1].end == len(line) else Word("", len(line), len(line))
    if not words:
        names = [command.name for command in registry.commands]
        return _words(word, [*names, *registry.completions.get("", ())], anywhere=False)
    if words[-1].redirects and not words[-1].text.strip(">"):
        return _files(word)
    command = registry.by_name.get(words[0].text)
    contexts = (command.name, *command.aliases) if command else (words[0].text,)
    extra = [item for context in contexts for item in registry.completions.get(context, ())]
    if command and any(argument.kind is COMMAND_NAME for argument in command.arguments):
        extra += [known.name for known in registry.commands]
    if command is None or command.verbatim:
        return _words(word, extra)
    return _for_command(command, debugger, line, words[1:], word, extra)


def _for_command(
    command: Command, debugger: Debugger, line: str, before: list[Word], word: Word, extra: list[str]
) -> Completions:
    parsed = parse_words(command, line, before)
    arguments, count = command.arguments, len(parsed.positional)
    flags = [spelling for flag in command.flags for spelling in flag.spellings if "-" not in spelling[2:]]
    kind: ArgumentKind | None = None
    if parsed.awaiting_value:
        kind = parsed.awaiting_value.kind
    elif looks_like_flag(word) or (word.text == "-" and not word.quoted):
        return _offer(word, {flag: flag + " " for flag in flags if flag.startswith(word.text)}, quoted=False)
    elif arguments and count < len(arguments):
        kind = arguments[count].kind
    elif arguments and (last := arguments[-1].kind) and (last.rest or last.expression or arguments[-1].repeats):
        kind = last
    if kind is PATH:
        return _files(word)
    names = [*(kind.complete(debugger) if kind and kind.complete else ()), *extra]
    if kind and kind.expression and line.count("`") % 2:
        start = line.rindex("`") + 1
        typed = Word(line[start:], start, len(line))
        safe = (name for name in names if not CONTROL_CHARACTER.search(name))
        return _offer(typed, {name: name + "`" for name in _matching(typed.text, safe)}, quoted=False)
    if kind and kind.expression and count >= len(arguments):
        return Completions(word.start)  # after an expression's first word, only names in backticks complete
    if kind and kind.rest and not parsed.awaiting_value and count >= len(arguments):
        earlier = parsed.positional[len(arguments) - 1 :]
        if earlier != before[-len(earlier) :]:
            return Completions(word.start)
        word = Word(" ".join(part.text for part in [*earlier, word]), earlier[0].start, word.end)
    if not names and not word.text and not kind:
        return _offer(word, {flag: flag + " " for flag in flags}, quoted=False)
    return _words(word, names)


def _matching(typed: str, names: Iterable[str], anywhere: bool = True) -> list[str]:
    """The names that start with the text. If none does, those that contain it, since few recall how a name starts."""
    known = list(dict.fromkeys(names))
    starting = [name for name in known if name.startswith(typed)]
    return starting if starting or not anywhere else [name for name in known if typed.lower() in name.lower()]


def _words(word: Word, names: Iterable[str], anywhere: bool = True) -> Completions:
    return _offer(word, {name: quote(name) + " " for name in _matching(word.text, names, anywhere)})


def _files(word: Word) -> Completions:
    folder, stem = os.path.split(word.text)
    candidates = {}
    for entry in sorted(os.scandir(os.path.expanduser(folder or ".")), key=lambda entry: entry.name):
        if entry.name.startswith(stem) and (stem or not entry.name.startswith(".")):
            path = os.path.join(folder, entry.name) + (os.sep if entry.is_dir() else "")
            candidates[path] = _open_quoted(path) if entry.is_dir() else quote(path) + " "
    return _offer(word, candidates)


def _offer(word: Word, candidates: dict[str, str], quoted: bool = True) -> Completions:
    if len(candidates) == 1:
        return Completions(word.start, candidates, *candidates.values())
    shared = os.path.commonprefix(list(candidates))  # noqa: RUF071 (names, not paths)
    if len(shared) <= len(word.text) or word.text.lower() not in shared.lower():
        return Completions(word.start, candidates)
    return Completions(word.start, candidates, _open_quoted(shared) if quoted else shared)


def _open_quoted(start: str) -> str:
    """Quote the start of a name if it needs that, and leave the quote open so that the rest can be typed."""
    quoted = quote(start)
    return start if quoted == start else quoted[:-1]
