"""What a comparison of two runs found."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfdbg_cli.analysis.diff.blame import effect_of
from tfdbg_cli.analysis.diff.gap import Gap
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.pairing import Pairing, is_comparable
from tfdbg_cli.analysis.diff.steps import Step
from tfdbg_cli.analysis.diff.tolerance import Rounding, Tolerance
from tfdbg_cli.analysis.findings import Verdict, place_json
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.run import Run

MOST_RANKED = 10


@dataclass(frozen=True)
class Side:
    label: str  # "A" or "B"
    description: str
    run: Run


@dataclass
class Comparison:
    subject: Side
    reference: Side
    pairing: Pairing
    tolerance: Tolerance
    rounding: Rounding
    results: Sequence[Pair]  # the worst first
    verdict: Verdict = Verdict.SAME
    steps: Mapping[Pair, Step] = field(default_factory=dict)  # those that the results' error passes through
    ranked: Sequence[Step] = ()
    after_swap: float | None = None  # the results' error once the origin has the reference's value
    failure: tuple[Side, Execution | None] | None = None  # the side that raised, and where
    notes: list[str] = field(default_factory=list)

    @property
    def sides(self) -> list[Side]:
        return sorted((self.subject, self.reference), key=lambda side: side.label)

    @property
    def error(self) -> float:
        return self.results[0].error if self.results else 0.0

    @property
    def origin(self) -> Step | None:
        return self.ranked[0] if self.verdict is Verdict.DIVERGE and self.ranked else None

    def side_of(self, step: Step) -> Side:
        return self.reference if step.culprit.on_reference else self.subject

    def node_of(self, step: Step) -> Execution | None:
        """For a feed, its first reader."""
        culprit = step.culprit
        readers = (each for each in self.side_of(step).run.executions if culprit.tensor in each.inputs)
        return culprit.execution or next(readers, None)

    def reason(self, step: Step) -> str:
        here = self.side_of(step)
        there = self.subject if here is self.reference else self.reference
        return step.culprit.reason.format(*step.culprit.details, here=here.label, there=there.label)

    def effect(self, step: Step) -> float:
        return effect_of(step, self.error)

    def pairs(self) -> list[Pair]:
        """In running order."""
        run, pairs = self.subject.run, self.pairing.pairs
        return [
            pairs[each] for each in dict.fromkeys((*run.feeds.values(), *run.tensors, *run.results)) if each in pairs
        ]

    def coverage(self, side: Side) -> tuple[int, int]:
        """How many of a side's computed tensors have a partner, and how many there are."""
        roots = self.pairing.roots
        paired = {
            roots[each.subject if side is self.subject else each.reference] for each in self.pairing.pairs.values()
        }
        tensors = [each for each in side.run.tensors if is_comparable(each)]
        return sum(roots[each] in paired for each in tensors), len(tensors)

    def bases(self) -> dict[str, int]:
        return dict(Counter(pair.basis.value for pair in self.pairs() if pair.subject.producer).most_common())

    def chain(self) -> list[Step]:
        """The path with the largest errors from the origin to a result."""
        if self.origin is None:
            return []
        previous: dict[Pair, Step | None] = {self.origin.pair: None}
        for step in reversed(list(self.steps.values())):
            reached = [each for each in step.inputs if each in previous]
            if reached and step.pair not in previous:
                previous[step.pair] = self.steps[max(reached, key=lambda each: each.error)]
        end = next((self.steps[each] for each in self.results if each in previous), None)
        path = []
        while end:
            path.append(end)
            end = previous[end.pair]
        return path[::-1] or [self.origin]

    def amplifier(self) -> Step | None:
        """The step after the origin that makes its error at least ten times larger, if there is one."""
        chain = self.chain()
        gains = {later: later.pair.error / (earlier.pair.error or 1) for earlier, later in itertools.pairwise(chain)}
        largest = max(gains, key=gains.__getitem__, default=None)
        return largest if largest and gains[largest] >= 10 else None

    def to_json(self) -> dict[str, Any]:
        ranked = [self._step_json(step) for step in self.ranked[:MOST_RANKED]] if self.origin else []
        origin = ranked[0] if ranked else None
        if self.failure:
            side, execution = self.failure
            origin = place_json(execution, None) | {"side": side.label, "cause": side.run.error}
        return {
            "verdict": self.verdict.value,
            "origin": origin,
            "chain": [_place(step.pair.subject) | {"error": step.pair.error} for step in self.chain()],
            "ranked": ranked,
            "error": self.error,
            "error_after_swap": self.after_swap,
            "results": [self.pair_json(pair) for pair in self.results],
            "sides": {side.label: self._side_json(side) for side in self.sides},
            "paired_by": self.bases(),
            "notes": list(self.notes),
        }

    def _side_json(self, side: Side) -> dict[str, Any]:
        paired, total = self.coverage(side)
        return {"name": side.description, "runtime": side.run.runtime.name, "tensors": total, "paired": paired}

    def _step_json(self, step: Step) -> dict[str, Any]:
        culprit, pair = step.culprit, step.pair
        shown = culprit.operand or pair
        gap = shown.gap if culprit.operand else step.added_gap or pair.gap
        has_index = gap and shown.fits and not gap.sampled and gap.shape == culprit.tensor.shape
        return place_json(self.node_of(step), culprit.tensor, gap.worst[0] if gap and has_index else None) | {
            "side": self.side_of(step).label,
            "cause": self.reason(step),
            "added": step.added,
            "inherited": step.inherited,
            "effect": self.effect(step),
            "replayed": step.effect is not None,
            "suspects": [each.node.name for each in culprit.suspects],
            "other": _place(pair.subject if culprit.on_reference else pair.reference),
        }

    def pair_json(self, pair: Pair) -> dict[str, Any]:
        names = {self.subject.label: pair.subject.name, self.reference.label: pair.reference.name}
        return {
            **dict(sorted(names.items())),
            "paired_by": pair.basis.value,
            **_gap_json(pair.gap if pair.fits else None),
        }


def _place(tensor: Tensor) -> dict[str, Any]:
    return place_json(tensor.producer, tensor)


def _gap_json(gap: Gap | None) -> dict[str, Any]:
    channel = gap.channel if gap else None
    return {
        "absolute": gap and gap.worst[1],
        "relative": gap and gap.relative,
        "cosine": gap and gap.cosine,
        "snr": gap and gap.snr,
        "index": list(gap.worst[0]) if gap and not gap.sampled else None,
        "channel": channel and {"axis": channel.axis, "index": channel.index, "relative": channel.error},
        "sampled": bool(gap and gap.sampled),
    }
