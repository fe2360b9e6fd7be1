"""Parses numpy's index syntax without evaluating any code."""

import ast
from typing import Any

from tfdbg_cli.core.errors import BadArguments

Index = tuple[Any, ...]

_LONGEST_SLICE = 100_000


def split_slice(text: str) -> tuple[str, str | None]:
    """Split `x[0, [1, 2]]` into `x` and `0, [1, 2]`. The second is None if the text does not end in brackets."""
    depth = 0
    if text.endswith("]"):
        for position in reversed(range(len(text))):
            depth += (text[position] == "]") - (text[position] == "[")
            if depth == 0:
                return text[:position], text[position + 1 : -1]
    return text, None


def parse_index(text: str) -> Index:
    """Parse the text between the brackets: integers, slices, `...`, None, and lists of integers or booleans."""
    if len(text) > _LONGEST_SLICE:
        raise BadArguments(f"A slice may be {_LONGEST_SLICE:,} characters long, and this one is longer.")
    try:
        match ast.parse(f"_[{text}]", mode="eval").body:
            case ast.Subscript(ast.Name(), ast.Tuple(parts)):
                return tuple(map(_part, parts))
            case ast.Subscript(ast.Name(), part):
                return (_part(part),)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise BadArguments(f"[{text}] is not a slice. Type one such as [0, 2:5], [..., -1] or [[0, 3]]; eval takes more.")


def _part(node: ast.expr) -> object:
    match node:
        case ast.Slice(lower, upper, step):
            return slice(*(bound and ast.literal_eval(bound) for bound in (lower, upper, step)))
        case ast.Attribute(ast.Name("np" | "numpy"), "newaxis"):
            return None
    return ast.literal_eval(node)
