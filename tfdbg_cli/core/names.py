"""Matching and suggesting the names of nodes and tensors, and wording counts and lists."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence

from tfdbg_cli.core.errors import BadArguments

_MOST_SUGGESTION_CANDIDATES = 5000


def scopes_of(name: str) -> list[str]:
    """The scopes that hold a name, outermost first."""
    return name.removeprefix("/").split("/")[:-1]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key to sort by, with which 2.npy comes before 10.npy."""
    pieces = re.split(r"([0-9]{1,100})", name)
    return [int(piece) if position % 2 else piece.casefold() for position, piece in enumerate(pieces)], name


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """A count with its noun: `1 node`, `2,048 nodes`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(items: Sequence[str], most: int) -> str:
    """A list cut short: `a, b and 3 more`."""
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence that offers the nearest candidates, with a space before it; empty if none is near."""
    known = list(dict.fromkeys(candidates))
    near = difflib.get_close_matches(name, known[:_MOST_SUGGESTION_CANDIDATES], n=3, cutoff=0.7)
    near = near or [candidate for candidate in known if name.lower() in candidate.lower()][:3]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a regular expression that a person typed."""
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise BadArguments(f'"{pattern}" is not a regular expression: {error}.') from None


def format_index(index: Iterable[int]) -> str:
    """An index or a shape as it is shown: `[2,5]`."""
    return "[" + ",".join(map(str, index)) + "]"


def matches(pattern: str, text: str) -> bool:
    """Whether a pattern fits, as a shell glob over the whole text or as a regular expression anywhere in it."""
    if pattern == text or fnmatch.fnmatchcase(text, pattern):
        return True
    # Someone who types `relu*` means a glob. As a regular expression it would match every name that holds `rel`.
    if re.search(r"(?<![.\])])\*", pattern):
        return False
    try:
        return re.search(pattern, text) is not None
    except re.error:
        return False
