"""Correct programs, and the mistakes to plant in them. Each other file in this folder lists some as PROGRAMS."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from textwrap import dedent


@dataclass(frozen=True)
class Mutation:
    """Replaces `old` by `new`. The fair lines to blame are marked "# origin", or hold one of the texts in `also`."""

    rule: str
    old: str
    new: str
    also: Sequence[str] = ()


@dataclass(frozen=True)
class Program:
    name: str
    framework: str  # the module that it needs
    text: str  # it may use the name SEED
    mutations: Sequence[Mutation] = ()
    ranks: int = 1

    def source(self, seed, mutation=None):
        text = self.text
        if mutation:
            assert text.count(mutation.old) == 1, f"{self.name} must hold {mutation.old!r} once"
            text = text.replace(mutation.old, mutation.new)
        return f"SEED = {seed}\n{dedent(text)}"


def fair_lines(source, mutation):
    marks = ["# origin", *mutation.also]
    return [number for number, line in enumerate(source.split("\n"), 1) if any(mark in line for mark in marks)]


def complaint(answer, source, mutation):
    """What is wrong with the JSON of an audit of this mutated source, or None."""
    found = [(finding["rule"], finding["places"][0]["line"]) for finding in answer["findings"]]
    fair = fair_lines(source, mutation)
    if len(found) == 1 and found[0][0] == mutation.rule and found[0][1] in fair:
        return None
    return f"expected {mutation.rule} at one of the lines {fair}, and got {found}"


def all_programs():
    names = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if not path.stem.startswith("test_"))
    modules = [import_module(f"{__package__}.{name}") for name in names]
    return [program for module in modules for program in getattr(module, "PROGRAMS", ())]
