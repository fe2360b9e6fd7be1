"""Breakpoints: a place, a condition on a node's outputs, or both."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import did_you_mean, matches
from tfdbg_cli.trace.model import Execution, Node, Tensor

_STATISTICS = ("min", "max", "mean", "std", "nan", "inf", "size")
CONDITION_WORDS = (*_STATISTICS, "absmax", "shape", "dtype", "iteration", "run", "value")
_HELPERS = {"np": np, "abs": abs, "len": len}


@dataclass(frozen=True)
class Place:
    """Where a breakpoint is: the text that was typed, and a test of whether a node is there."""

    text: str
    fits: Callable[[Node], bool]


def parse_place(text: str, known: Sequence[Node]) -> Place:
    """Read text as a node, a tensor, an op type, FILE:LINE or a pattern, tried in that order.

    All but the last two apply only if they match one of the `known` nodes.
    """
    for fits in (_named(text), _formerly_named(text), _making(text), _of_type(text)):
        if any(map(fits, known)):
            return Place(text, fits)
    if line := re.fullmatch(r"(.+\.\w+):(\d+)", text):
        return Place(text, _at_line(PurePath(line[1]), int(line[2])))
    if re.search(r"[*?+|^$\[\\]", text):
        return Place(text, lambda node: matches(text, node.name) or matches(text, node.op))
    # The word names a scope, or a node that has not run yet. It must match whole parts of a name, between slashes.
    part = f"/{text.strip('/')}/"
    others = (_formerly_named(text), _of_type(text), _making(text))
    return Place(text, lambda node: part in f"/{node.name}/" or any(fits(node) for fits in others))


def _named(name: str) -> Callable[[Node], bool]:
    return lambda node: node.name == name


def _formerly_named(name: str) -> Callable[[Node], bool]:
    return lambda node: node.former_name == name


def _making(name: str) -> Callable[[Node], bool]:
    return lambda node: name in node.outputs


def _of_type(op: str) -> Callable[[Node], bool]:
    """`Softmax` also finds `aten._softmax`."""
    return lambda node: op == node.op or op.lower() == node.op.rpartition(".")[2].strip("_").lower()


def _at_line(file: PurePath, line: int) -> Callable[[Node], bool]:
    def fits(node: Node) -> bool:
        return any(
            frame.line == line and PurePath(frame.file).parts[-len(file.parts) :] == file.parts
            for frame in node.frames()
        )

    return fits


class Condition:
    """A Python expression over one output's statistics."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            tree = ast.parse(text, mode="eval")
        except (SyntaxError, ValueError, RecursionError) as error:
            raise BadArguments(f'"{text}" is not a condition: {error}. Try: nan, or max > 0.99') from None
        self._words = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - set(_HELPERS)
        for word in sorted(self._words - set(CONDITION_WORDS)):
            known = ", ".join(CONDITION_WORDS)
            raise BadArguments(f'A condition cannot use "{word}".{did_you_mean(word, CONDITION_WORDS)} It has {known}.')
        self._code = compile(tree, "<condition>", "eval")

    def holds(self, execution: Execution, tensor: Tensor) -> bool:
        names = {word: _lookup(word, execution, tensor) for word in self._words}
        return bool(eval(self._code, {"__builtins__": {}, **_HELPERS}, names))


def _lookup(word: str, execution: Execution, tensor: Tensor) -> object:
    match word:
        case "value":
            return tensor.value()
        case "shape" | "dtype":
            return getattr(tensor, word)
        case "iteration":
            return execution.iteration[-1] if execution.iteration else math.nan
        case "run":
            return execution.run_number
        case "nan" | "inf" if not tensor.is_nonfinite():
            return 0
    number = getattr(tensor.statistics(), word, None)
    return math.nan if number is None else number  # a missing statistic then makes `<`, `>` and `==` false


@dataclass
class Breakpoint:
    number: int
    place: Place | None
    condition: Condition | None
    hits: int = 0

    def __str__(self) -> str:
        parts = [self.place.text if self.place else "", f"if {self.condition.text}" if self.condition else ""]
        return " ".join(filter(None, parts)).replace("\n", "\\n")

    def stops(self, execution: Execution) -> bool:
        if self.place and not self.place.fits(execution.node):
            return False
        condition = self.condition
        return condition is None or any(condition.holds(execution, tensor) for tensor in execution.outputs)
