"""Cuts both runs into regions at the pairs, and splits each pair's error into an added and an inherited part."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdbg_cli.analysis.diff.culprits.causes import find_culprit, odd_one_out
from tfdbg_cli.analysis.diff.culprits.culprit import Culprit
from tfdbg_cli.analysis.diff.culprits.op_matching import computes, is_same_op
from tfdbg_cli.analysis.diff.flow import Subgraph, subgraph_of
from tfdbg_cli.analysis.diff.layout import is_numeric
from tfdbg_cli.analysis.diff.metrics import ErrorMetrics
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.tolerance import EIGHT_BITS, Rounding, rounding_of, rounding_of_tensors
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value, widened

# How many times an op is allowed to multiply its inputs' relative error, when it cannot be rerun to measure that.
_GAIN_OF_A_CHANGED_OP = 2
_GAIN_OF_A_LIKE_OP = 30
_GAIN_OF_THE_SAME_OP = 1e4
_KEEPS_RELATIVE_ERROR = {OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.CAST}
_MOST_DOUBTS = 3
_MOST_TWINS = 12


@dataclass(eq=False)
class Region:
    """The nodes, on both sides, that compute one pair from the nearest earlier pairs, its `inputs`.

    `added` is the relative error that these nodes would make from equal inputs, and `inherited` is what comes from
    their inputs. `ErrorSplitter` sets those two, and `blame` later sets `share` and `effect`.
    """

    pair: Pair
    inputs: Sequence[Pair]
    ours: Subgraph
    theirs: Subgraph
    added: float = 0.0
    inherited: float = 0.0
    added_metrics: ErrorMetrics | None = None  # None if the split is an estimate
    added_values: tuple[Value, Value] | None = None  # the subject's and the reference's output, from equal inputs
    share: float = 0.0  # the fraction of the results' squared error that was added here
    effect: float | None = None  # the results' error that this region causes alone, if a replay measured it

    @cached_property
    def rounding(self) -> Rounding:
        executions = [*self.ours.executions, *self.theirs.executions]
        return rounding_of(executions, [self.pair.subject, self.pair.reference])

    @property
    def is_beyond_rounding(self) -> bool:
        return self.added > self.rounding.node

    @property
    def shown_pair(self) -> Pair:
        """The pair whose worst element is reported: the weight that differs, or else the region's own."""
        return self.culprit.operand or self.pair

    @property
    def counterpart(self) -> Execution | None:
        """The node that stands in the culprit's place on the other side. If it lacks one, the nearest."""
        culprit = self.culprit
        if not (culprit.execution and culprit.is_measured):
            return None
        nodes = (self.ours if culprit.on_reference else self.theirs).executions
        blamed = culprit.execution.node
        alike = [execution for execution in nodes if execution.node.kind is blamed.kind]
        partner = self.pair.subject if culprit.on_reference else self.pair.reference
        return next(reversed(alike or list(filter(computes, nodes)) or nodes), partner.producer)

    def expected(self) -> Value:
        """The best estimate of what the subject's nodes should have computed from the inputs that they had."""
        pair, added = self.pair, added_error(self)
        ours = pair.subject.value()
        wanted = pair.layout.arranged(pair.reference.value(), ours.shape)
        if added is not None and self.inherited > self.added / 100 and np.isfinite(added).all():
            wanted = widened(pair.layout.decoded(ours)) - added
        return pair.layout.encoded(wanted, ours.dtype) if pair.layout.scale else wanted

    @cached_property
    def culprit(self) -> Culprit:
        return find_culprit(self.pair, self.inputs, self.ours, self.theirs)


class ErrorSplitter:
    """Makes regions and splits their error: by rerunning their nodes where a runtime can, and otherwise by estimate."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing

    def region_of(self, pair: Pair) -> Region:
        """The region that computes a pair.

        A wrongly paired input makes a sound region look faulty. So a faulty region is measured again without its
        doubtful inputs, and if that removes most of its error, those pairs are deleted from the pairing.
        """
        region = self._measured(pair, ())
        if not (region.added_metrics and region.is_beyond_rounding):
            return region
        skipped: list[Pair] = []
        trial = region
        for _ in range(_MOST_DOUBTS):
            doubted = [source for source in trial.inputs if self._is_doubtful(source, region)]
            if not doubted:
                break
            groups = [[source] for source in doubted[:_MOST_DOUBTS] if doubted[1:]] + [doubted]
            for group in groups:
                trial = self._measured(pair, [*skipped, *group])
                if trial.added_metrics and trial.added < region.added / 4:
                    for wrong in (*skipped, *group):
                        self._pairing.pairs.pop(wrong.subject, None)
                    return trial
            skipped += doubted
        return region

    def narrow_down(self, region: Region) -> None:
        """Choose among a culprit's suspects, when the reference has one fused op in place of them all.

        If another layer has the same fused op and no error, the node that differs from that layer becomes the culprit.
        """
        maker = next(filter(computes, reversed(region.theirs.executions)), None)
        if maker is None or not region.culprit.suspects:
            return
        makers = ((pair, pair.reference.producer) for pair in self._pairing.pairs.values() if pair is not region.pair)
        alike = (pair for pair, other in makers if other and is_same_op(other, maker))
        for pair in itertools.islice(alike, _MOST_TWINS):
            twin = self._measured(pair, ())
            is_sound = twin.ours.executions and not twin.is_beyond_rounding
            if is_sound and (found := odd_one_out(region.ours, twin.ours)):
                region.culprit = found
                return

    def _is_doubtful(self, pair: Pair, region: Region) -> bool:
        sure = pair.is_result or pair.paired_by is PairedBy.ORDER or not pair.subject.producer
        return not sure and pair.error > max(region.rounding.node, region.added / 100)

    def _measured(self, pair: Pair, skipped: Collection[Pair]) -> Region:
        pairs, originals = self._pairing.pairs, self._pairing.originals
        ours = subgraph_of(pair.subject, lambda tensor: tensor in pairs and pairs[tensor] not in (pair, *skipped))
        inputs = [pairs[tensor] for tensor in ours.boundary]
        by_original = {originals[source.reference]: source for source in inputs}
        passed = {originals[excluded.reference] for excluded in (pair, *skipped)}

        def is_known(tensor: Tensor) -> bool:
            return originals[tensor] in by_original or (
                tensor in self._pairing.taken and originals[tensor] not in passed
            )

        region = Region(pair, inputs, ours, subgraph_of(pair.reference, is_known))
        if (pair.is_total_mismatch and any(source.is_total_mismatch for source in inputs)) or _only_rearranges(region):
            region.inherited = pair.error
        elif not (pair.fits and self._measure(region, by_original)):
            _estimate(region)
        return region

    def _measure(self, region: Region, by_original: Mapping[Tensor, Pair]) -> bool:
        """Split the error by running one side's nodes on the other side's inputs. False if neither side can."""
        pair = region.pair
        values = pair.values() if is_numeric(pair.subject) and is_numeric(pair.reference) else None
        is_real_result = any(not alias.exact for alias in pair.subject.aliases)
        if values is None or is_real_result or not region.inputs or not all(source.fits for source in region.inputs):
            return False
        ours, theirs = values
        # Rounding the reference's inputs to a narrower dtype would itself add error.
        narrower = any(_is_narrower(source) for source in region.inputs)
        forced = None if narrower else self._subject_on_reference_inputs(region)
        if forced is not None:
            region.added_values, inherited = (forced, theirs), (ours, forced)
        elif (expected := self._reference_on_subject_inputs(region, by_original)) is not None:
            region.added_values, inherited = (ours, expected), (expected, theirs)
        else:
            return False
        region.added_metrics = pair.between(*region.added_values)
        if pair.is_result and _was_made_otherwise(region):
            region.added_metrics = region.added_values = None
            region.added, region.inherited = pair.error, max(source.error for source in region.inputs)
            return True
        region.added = region.added_metrics.error
        region.inherited = pair.between(*inherited).error if region.added > pair.error / 100 else pair.error
        return True

    def _subject_on_reference_inputs(self, region: Region) -> Value | None:
        def value_of(tensor: Tensor) -> Value:
            pair = self._pairing.pairs[tensor]
            if not is_numeric(tensor):
                return pair.reference.value()
            return pair.layout.encoded(pair.layout.arranged(pair.reference.value(), tensor.shape), tensor.value().dtype)

        forced = region.ours.evaluate(value_of)
        return None if forced is None else region.pair.layout.decoded(forced)

    def _reference_on_subject_inputs(self, region: Region, by_original: Mapping[Tensor, Pair]) -> Value | None:
        def value_of(tensor: Tensor) -> Value:
            pair = by_original.get(self._pairing.originals[tensor])
            if pair is None:
                return tensor.value()
            restored = pair.layout.restored(pair.layout.decoded(pair.subject.value()), pair.reference.shape)
            return np.ascontiguousarray(restored).reshape(tensor.shape).astype(tensor.value().dtype)

        expected = region.theirs.evaluate(value_of)
        return None if expected is None else region.pair.layout.arranged(expected, region.pair.subject.shape)


def _was_made_otherwise(region: Region) -> bool:
    """Whether a result differs from a rerun of its nodes. It comes from the real run, whose kernels may be fused."""
    pair = region.pair
    if max(source.error for source in region.inputs) > pair.error / 100:
        return False
    for subgraph in (region.ours, region.theirs):
        again = subgraph.evaluate(Tensor.value)
        if again is not None and pair.between(again, subgraph.target.value()).error > pair.error / 2:
            return True
    return False


def _only_rearranges(region: Region) -> bool:
    """Whether the region only reshapes and transposes, and leaves the error unchanged, so that it needs no rerun."""
    metrics, before = region.pair.metrics, region.inputs[0].metrics if region.inputs else None
    moves = all(execution.node.kind in (OpKind.RESHAPE, OpKind.TRANSPOSE) for execution in region.ours.executions)
    return bool(
        moves
        and metrics
        and before
        and metrics.relative
        and math.isclose(metrics.relative, before.relative, rel_tol=1e-5)
    )


def _is_narrower(pair: Pair) -> bool:
    return rounding_of_tensors([pair.subject]) > rounding_of_tensors([pair.reference]) or bool(pair.layout.scale)


def _estimate(region: Region) -> None:
    """Split the error without a rerun: whatever the nodes could have amplified from their inputs is inherited."""
    error, inherited = region.pair.error, max((source.error for source in region.inputs), default=0.0)
    explained = min(error, inherited * _gain(region)) if inherited and not region.pair.is_total_mismatch else 0.0
    region.added = max(math.sqrt(error**2 - explained**2), min(region.rounding.typical, error / 2))
    region.inherited = (
        min(explained, math.sqrt(error**2 - region.added**2)) if explained < error else error - region.added
    )
    if explained < error:
        region.inherited = min(region.inherited, inherited)


def _gain(region: Region) -> float:
    """The same ops on both sides can add only rounding, so they are allowed to amplify far more than differing ops."""
    ours, theirs = region.ours.executions, region.theirs.executions
    if all(execution.node.kind in _KEEPS_RELATIVE_ERROR for execution in (*ours, *theirs)):
        return _GAIN_OF_A_CHANGED_OP if not any(tensor.aliases for tensor in region.ours.made) else _GAIN_OF_A_LIKE_OP
    ops = [
        sorted(execution.node.op for execution in side if execution.node.kind not in _KEEPS_RELATIVE_ERROR)
        for side in (ours, theirs)
    ]
    if ops[0] != ops[1]:
        return _GAIN_OF_A_CHANGED_OP if region.rounding is EIGHT_BITS else _GAIN_OF_A_LIKE_OP
    if region.pair.error < _GAIN_OF_A_CHANGED_OP * max(source.error for source in region.inputs):
        return _GAIN_OF_THE_SAME_OP  # without finding the culprit, which would compare the weights
    if region.culprit.is_certain:
        return _GAIN_OF_A_CHANGED_OP
    return math.inf if any(map(_is_narrower, region.inputs)) else _GAIN_OF_THE_SAME_OP


def added_error(region: Region) -> Value | None:
    """The error that a region adds to each element, in the subject's shape. None if it was only estimated."""
    if region.added_values is None:
        return None
    with np.errstate(all="ignore"):
        made, expected = (
            value.astype(np.promote_types(widened(value).dtype, np.float64)) for value in region.added_values
        )
        return np.asarray(np.where(made == expected, 0, made - expected))
