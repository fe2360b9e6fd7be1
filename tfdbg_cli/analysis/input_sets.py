"""What `check` or `diff` found over a set of inputs. It holds only figures and names, and so no run stays in memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MOST_RANKED = 10
_GUILTY_SHARE = 0.9  # of the squared error


@dataclass
class Blame:
    """One node's part in the outcome on one input."""

    origin: Mapping[str, Any]  # as an origin in the JSON
    effect: float | None = None  # the results' error that it causes alone; None for a NaN or an exception
    float_nodes: Sequence[str] = ()  # the nodes in its place in the model that is trusted


@dataclass
class Source:
    """One node's part over the whole set."""

    blame: Blame  # on the input where its effect was largest
    input: str  # that input's name
    leads: int = 0  # on how many inputs it is the origin
    squares: float = 0.0  # the sum of its squared effects


@dataclass
class FaultyInput:
    name: str
    index: int
    node: str | None
    error: float | None


@dataclass
class InputSet:
    count: int = 0
    unchecked: int = 0
    faulty: list[FaultyInput] = field(default_factory=list)
    worst: str | None = None  # the name of the input that the rest of the finding is about
    worst_index: int | None = None
    sources: dict[str, Source] = field(default_factory=dict)

    def add_fault(self, name: str, blames: Sequence[Blame], error: float | None = None) -> None:
        """Note that the input which was counted last is faulty. `blames` has its origin first."""
        self.faulty.append(FaultyInput(name, self.count - 1, blames[0].origin["node"] if blames else None, error))
        for blame in blames:
            # A feed or a weight is blamed along with the first node that reads it, so the node alone is not enough.
            key = repr([blame.origin.get(part) for part in ("side", "node", "tensor")])
            source = self.sources.setdefault(key, Source(blame, name))
            source.leads += blame is blames[0]
            source.squares += (blame.effect or 0) ** 2
            if (blame.effect or 0) > (source.blame.effect or 0):
                source.blame, source.input = blame, name

    def effect(self, source: Source) -> float:
        """The root mean square over all the inputs. An input that is not faulty counts as 0."""
        return math.sqrt(source.squares / self.count)

    def ranked(self) -> list[Source]:
        """Exceptions and NaNs come first, by how many inputs they spoil. The others are in order of effect."""
        return sorted(
            self.sources.values(), key=lambda source: (source.blame.effect is not None, -source.squares, -source.leads)
        )

    def ranked_json(self) -> list[dict[str, Any]]:
        ranked = []
        for source in self.ranked()[:MOST_RANKED]:
            entry = {**source.blame.origin, "input": source.input, "origin_on": source.leads}
            if source.blame.effect is not None:
                entry |= {"effect": self.effect(source), "largest_effect": source.blame.effect}
            ranked.append(entry)
        return ranked

    def guilty_nodes(self) -> list[str]:
        return guilty_nodes([(self.effect(source), source.blame.float_nodes) for source in self.ranked()])

    def to_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "faulty": len(self.faulty),
            "unchecked": self.unchecked,
            "worst": self.worst,
            "worst_index": self.worst_index,
            "faults": [vars(faulty) for faulty in self.faulty],
        }


def guilty_nodes(ranked: Sequence[tuple[float, Sequence[str]]]) -> list[str]:
    """The names of the nodes that make nine tenths of the squared error. Each entry is an effect and its nodes."""
    left = _GUILTY_SHARE * sum(effect**2 for effect, _ in ranked)
    names: list[str] = []
    for effect, nodes in ranked:
        names += nodes
        left -= effect**2
        if effect and left <= 0:
            break
    return list(dict.fromkeys(names))
