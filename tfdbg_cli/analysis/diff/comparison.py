"""What a comparison of two runs found."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tfdbg_cli.analysis.diff.blame import effect_of
from tfdbg_cli.analysis.diff.culprits.culprit import Culprit
from tfdbg_cli.analysis.diff.culprits.op_matching import computes
from tfdbg_cli.analysis.diff.flow import Originals, subgraph_of
from tfdbg_cli.analysis.diff.metrics import ErrorMetrics
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.partners import is_comparable
from tfdbg_cli.analysis.diff.regions import Region
from tfdbg_cli.analysis.diff.tolerance import Rounding, Tolerance, is_quantised
from tfdbg_cli.analysis.findings import Cause, CauseCode, PlaceJson, Verdict, origin_json, place_json
from tfdbg_cli.analysis.input_sets import MOST_RANKED, Blame, InputSet, guilty_nodes
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.checkpoints import is_checkpoint
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame, is_user_file

_MOST_BLAMED = 64  # nodes on one input, for the ranking over a set and for the list of guilty nodes
_LEAST_EFFECT = 1 / 30  # of the origin's; a node with less is not blamed
_WEIGHT_DIFFERENCES = {
    "missing": CauseCode.MISSING_WEIGHT,
    "extra": CauseCode.EXTRA_WEIGHT,
    "reshaped": CauseCode.DIFFERENT_SHAPE,
    "changed": CauseCode.DIFFERENT_WEIGHT,
}


@dataclass(frozen=True)
class Side:
    """One of the two runs, as the user named it."""

    label: str  # "A" or "B"
    description: str
    run: Run


class _KnownPairing(Pairing):
    """Pairs that need no search."""

    def __init__(self, subject: Run, reference: Run, pairs: Sequence[Pair]) -> None:
        self.subject, self.reference, self.originals = subject, reference, Originals()
        self.pairs = {pair.subject: pair for pair in pairs}
        self.taken = {pair.reference for pair in pairs}
        self.results = [pair for pair in pairs if pair.is_result]


def has_results_only(run: Run) -> bool:
    """Whether nothing is known of how its results were made, as with a checkpoint or saved outputs."""
    return not (run.executions or run.graph.nodes or run.light)


def region_without_nodes(pair: Pair, culprit: Culprit) -> Region:
    """For a difference that can be traced to no node."""
    ours, theirs = (subgraph_of(tensor, lambda _: True) for tensor in (pair.subject, pair.reference))
    region = Region(pair, [], ours, theirs, added=pair.error, effect=pair.error)
    region.culprit = culprit
    return region


@dataclass
class Comparison:
    """The answer of `search.compare`, which fills it in. Everyone else only reads it.

    If the verdict is ERROR, `failure` is set and `results` is empty. If it is DIVERGE, `origin` is the region to blame,
    unless too little was kept to find one. It reads values from both runs on demand, so they must stay open.
    """

    subject: Side
    reference: Side
    pairing: Pairing
    tolerance: Tolerance
    rounding: Rounding
    results: Sequence[Pair]  # the worst first
    verdict: Verdict = Verdict.SAME
    regions: Mapping[Pair, Region] = field(
        default_factory=dict
    )  # those that the results' error passes through, latest first
    ranked: Sequence[Region] = ()  # the largest effect on the results first
    after_swap: float | None = None  # the results' error once the origin has the reference's value
    failure: tuple[Side, Execution | None] | None = None  # the side that raised, and where
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # why "same" may not hold on another device; they lead the screen
    unseen: list[Unseen] = field(default_factory=list)  # the parts that were not compared
    inputs: InputSet | None = None  # the set that this is the worst input of

    @classmethod
    def of_pairs(
        cls, subject: Side, reference: Side, pairs: Sequence[Pair], tolerance: Tolerance, rounding: Rounding
    ) -> "Comparison":
        """One whose pairs are known already, for the caller to judge."""
        pairing = _KnownPairing(subject.run, reference.run, pairs)
        return cls(subject, reference, pairing, tolerance, rounding, sorted(pairing.results, key=lambda p: -p.error))

    def missed(self, unseen: Unseen) -> None:
        """Note a part that was not compared. If it should have been, "same" becomes "unchecked"."""
        if unseen not in self.unseen:
            self.unseen.append(unseen)
        if unseen.reason and not any(unseen.reason in note for note in self.notes):
            self.notes.append(unseen.reason)
        if unseen.cut_short and self.verdict is Verdict.SAME:
            self.verdict = Verdict.UNCHECKED

    @property
    def sides(self) -> list[Side]:
        return sorted((self.subject, self.reference), key=lambda side: side.label)

    @property
    def is_by_results(self) -> bool:
        """Whether a side has no nodes, so that none can be blamed."""
        return any(has_results_only(side.run) for side in self.sides)

    @property
    def is_of_checkpoints(self) -> bool:
        return all(is_checkpoint(side.run) for side in self.sides)

    def differing_weights(self) -> dict[str, list[Region]]:
        """For two checkpoints: the weights that are missing from B, extra in it, reshaped or changed."""
        return {
            kind: [region for region in self.ranked if region.culprit.code is code]
            for kind, code in _WEIGHT_DIFFERENCES.items()
        }

    @property
    def error(self) -> float:
        return self.results[0].error if self.results else 0.0

    @property
    def origin(self) -> Region | None:
        return self.ranked[0] if self.verdict is Verdict.DIVERGE and self.ranked else None

    def side_of(self, region: Region) -> Side:
        return self.reference if region.culprit.on_reference else self.subject

    def node_of(self, region: Region) -> Execution | None:
        """The blamed node or, if a feed or a weight is blamed, the first node that reads it."""
        culprit = region.culprit
        if self.is_by_results:
            return None
        readers = (execution for execution in self.side_of(region).run.executions if culprit.tensor in execution.inputs)
        return culprit.execution or next(readers, None)

    def line_of(self, region: Region) -> tuple[Side, Frame] | None:
        """The blamed node's source line or, if its side has none, that of the node in its place on the other side."""
        here = self.side_of(region)
        there = self.subject if here is self.reference else self.reference
        for side, execution in ((here, self.node_of(region)), (there, region.counterpart)):
            frame = execution.node.location() if execution else None
            if frame and (side is here or is_user_file(frame.file)):  # a line inside the other's library is no help
                return side, frame
        return None

    def cause(self, region: Region) -> Cause:
        culprit, here = region.culprit, self.side_of(region)
        there = self.subject if here is self.reference else self.reference
        text = culprit.reason.format(*culprit.details, here=here.label, there=there.label)
        return Cause(culprit.code, text, culprit.advice)

    def effect(self, region: Region) -> float:
        return effect_of(region, self.error)

    def pairs(self) -> list[Pair]:
        """Every pair, in the order in which the subject made its tensors."""
        run, pairs = self.subject.run, self.pairing.pairs
        return [
            pairs[tensor]
            for tensor in dict.fromkeys((*run.feeds.values(), *run.tensors, *run.results))
            if tensor in pairs
        ]

    def coverage(self, side: Side) -> tuple[int, int]:
        """How many of a side's computed tensors have a partner, and how many there are."""
        originals = self.pairing.originals
        paired = {
            originals[pair.subject if side is self.subject else pair.reference] for pair in self.pairing.pairs.values()
        }
        tensors = [tensor for tensor in side.run.tensors if is_comparable(tensor)]
        return sum(originals[tensor] in paired for tensor in tensors), len(tensors)

    def pairing_counts(self) -> dict[str, int]:
        """How many computed tensors were paired in each way, the commonest first."""
        return dict(Counter(pair.paired_by.value for pair in self.pairs() if pair.subject.producer).most_common())

    def chain(self) -> list[Region]:
        """The path with the largest errors from the origin to a result."""
        if self.origin is None:
            return []
        previous: dict[Pair, Region | None] = {self.origin.pair: None}
        for region in reversed(list(self.regions.values())):
            reached = [source for source in region.inputs if source in previous]
            if reached and region.pair not in previous:
                previous[region.pair] = self.regions[max(reached, key=lambda source: source.error)]
        end = next((self.regions.get(result) for result in self.results if result in previous), None)
        path = []
        while end:
            path.append(end)
            end = previous[end.pair]
        return path[::-1] or [self.origin]

    def amplifier(self) -> Region | None:
        """The region after the origin that multiplies the error most, if any multiplies it by ten or more."""
        chain = self.chain()
        gains = {later: later.pair.error / (earlier.pair.error or 1) for earlier, later in itertools.pairwise(chain)}
        largest = max(gains, key=gains.__getitem__, default=None)
        return largest if largest and gains[largest] >= 10 else None

    def float_nodes(self, region: Region) -> list[str]:
        """The reference's names for the nodes in a region's place. To keep a region wide, a converter needs these."""
        culprit, blamed = region.culprit, region.culprit.execution
        if culprit.code is not CauseCode.QUANTIZATION or blamed is None:
            twin = blamed if culprit.on_reference else region.counterpart
            return [twin.node.name] if twin else []
        nodes = [execution for execution in region.theirs.executions if execution.node.kind is not OpKind.RESHAPE]
        nodes = list(filter(computes, nodes)) or nodes
        is_quantiser = blamed.node.kind is OpKind.QUANTIZE
        pair = self.pairing.pairs.get(blamed.inputs[0], region.pair) if is_quantiser else region.pair
        if is_quantiser or is_quantised(blamed.outputs[0]):
            # A tensor stays quantised as long as the node that makes it, or any node that reads it, is quantised.
            nodes += [pair.reference.producer] if pair.reference.producer else []
            nodes += [execution for execution in self.reference.run.executions if pair.reference in execution.inputs]
        return list(dict.fromkeys(execution.node.name for execution in nodes))

    def _blamed(self) -> list[Region]:
        least = self.effect(self.origin) * _LEAST_EFFECT if self.origin else math.inf
        return [region for region in self.ranked[:_MOST_BLAMED] if self.effect(region) >= least]

    def blames(self) -> list[Blame]:
        """The origin and the other sources of error, as data that holds no value."""
        if self.failure:
            side, execution = self.failure
            origin = origin_json(place_json(execution, None), Cause(CauseCode.EXCEPTION, side.run.error or ""))
            return [Blame({**origin, "side": side.label})]
        regions = self._blamed()
        return [Blame(self._region_json(region), self.effect(region), self.float_nodes(region)) for region in regions]

    def guilty_nodes(self) -> list[str]:
        """The nodes that make most of the error, the guiltiest first, under the names that the reference has."""
        if self.inputs:
            return self.inputs.guilty_nodes()
        return guilty_nodes([(self.effect(region), self.float_nodes(region)) for region in self._blamed()])

    def to_json(self) -> dict[str, object]:
        """With many inputs, `origin`, `ranked` and `guilty_nodes` are of the set, and the rest of the worst input."""
        ranked = [self._region_json(region) for region in self.ranked[:MOST_RANKED]] if self.origin else []
        origin = self.blames()[0].origin if self.failure else ranked[0] if ranked else None
        extra: dict[str, object] = {}
        if self.inputs:
            ranked = self.inputs.ranked_json()
            extra["inputs"] = {**self.inputs.to_json(), "worst_origin": origin}
            origin = ranked[0] if ranked else None
        if self.is_of_checkpoints:
            differing = self.differing_weights().items()
            extra["weights"] = {kind: [region.pair.subject.name for region in regions] for kind, regions in differing}
        return {
            "verdict": self.verdict.value,
            "origin": origin,
            "chain": [{**_place(region.pair.subject), "error": region.pair.error} for region in self.chain()],
            "ranked": ranked,
            "guilty_nodes": self.guilty_nodes(),
            **extra,
            "error": self.error,
            "error_after_swap": self.after_swap,
            "results": [self.pair_json(pair) for pair in self.results],
            "sides": {side.label: self._side_json(side) for side in self.sides},
            "paired_by": self.pairing_counts(),
            "notes": [*self.warnings, *self.notes],
            "unseen": list(dict.fromkeys(unseen.part for unseen in self.unseen)),
        }

    def _side_json(self, side: Side) -> dict[str, object]:
        paired, total = self.coverage(side)
        return {"name": side.description, "runtime": side.run.runtime.name, "tensors": total, "paired": paired}

    def _region_json(self, region: Region) -> dict[str, object]:
        culprit, pair = region.culprit, region.pair
        shown = region.shown_pair
        metrics = shown.metrics if culprit.is_measured else None
        has_index = metrics and shown.fits and not metrics.sampled and metrics.shape == culprit.tensor.shape
        place = place_json(self.node_of(region), culprit.tensor, metrics.worst[0] if metrics and has_index else None)
        if line := self.line_of(region):
            place["file"], place["line"] = line[1].file, line[1].line
        return {
            **origin_json(place, self.cause(region)),
            "side": self.side_of(region).label,
            "line_side": line[0].label if line else None,
            "added": region.added,
            "inherited": region.inherited,
            "effect": self.effect(region),
            "replayed": region.effect is not None and not self.is_by_results,
            "suspects": [suspect.node.name for suspect in culprit.suspects],
            "other": _place(pair.subject if culprit.on_reference else pair.reference),
        }

    def pair_json(self, pair: Pair) -> dict[str, object]:
        names = {self.subject.label: pair.subject.name, self.reference.label: pair.reference.name}
        return {
            **dict(sorted(names.items())),
            "paired_by": pair.paired_by.value,
            **_metrics_json(pair.metrics if pair.fits else None),
        }


def _place(tensor: Tensor) -> PlaceJson:
    return place_json(tensor.producer, tensor)


def _metrics_json(metrics: ErrorMetrics | None) -> dict[str, object]:
    channel = metrics.channel if metrics else None
    return {
        "absolute": metrics and metrics.worst[1],
        "relative": metrics and metrics.relative,
        "cosine": metrics and metrics.cosine,
        "snr": metrics and metrics.snr,
        "index": list(metrics.worst[0]) if metrics and not metrics.sampled else None,
        "channel": channel and {"axis": channel.axis, "index": channel.index, "relative": channel.error},
        "sampled": bool(metrics and metrics.sampled),
    }
