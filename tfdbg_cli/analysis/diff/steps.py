"""Splits a pair's error into what its own nodes add and what they inherit."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdbg_cli.analysis.diff.culprit import Culprit, computes, find_culprit, odd_one_out
from tfdbg_cli.analysis.diff.flow import Segment, segment_of
from tfdbg_cli.analysis.diff.gap import Gap
from tfdbg_cli.analysis.diff.layout import is_numeric
from tfdbg_cli.analysis.diff.pair import Basis, Pair
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.tolerance import EIGHT_BITS, Rounding, rounding_of, rounding_of_tensors
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.values import Value, widened

# How many times larger an op may make its inputs' relative error, where it cannot be run again to find out.
_GAIN_OF_A_CHANGED_OP = 2
_GAIN_OF_A_LIKE_OP = 30
_GAIN_OF_THE_SAME_OP = 1e4
_KEEPS_RELATIVE_ERROR = {OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.CAST}
_MOST_DOUBTS = 3
_MOST_TWINS = 12


@dataclass(eq=False)
class Step:
    """The nodes, on each side, that lead from paired tensors to the next pair."""

    pair: Pair
    inputs: Sequence[Pair]
    ours: Segment
    theirs: Segment
    added: float = 0.0
    inherited: float = 0.0
    added_gap: Gap | None = None  # None if the split is an estimate
    added_values: tuple[Value, Value] | None = None  # what the subject's nodes and the reference's make of one input
    share: float = 0.0  # of the results' error, by following it back
    effect: float | None = None  # the results' error that this step causes alone, by a replay

    @cached_property
    def rounding(self) -> Rounding:
        executions = [*self.ours.executions, *self.theirs.executions]
        return rounding_of(executions, [self.pair.subject, self.pair.reference])

    @property
    def is_beyond_rounding(self) -> bool:
        return self.added > self.rounding.node

    def expected(self) -> Value:
        """What the subject's nodes should have made of their own inputs, as nearly as is known."""
        pair, added = self.pair, added_error(self)
        ours = pair.subject.value()
        wanted = pair.layout.arranged(pair.reference.value(), ours.shape)
        if added is not None and self.inherited > self.added / 100 and np.isfinite(added).all():
            wanted = widened(pair.layout.decoded(ours)) - added
        return pair.layout.encoded(wanted, ours.dtype) if pair.layout.scale else wanted

    @cached_property
    def culprit(self) -> Culprit:
        return find_culprit(self.pair, self.inputs, self.ours, self.theirs)


class Steps:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing

    def step_to(self, pair: Pair) -> Step:
        """An input that was wrongly paired makes a sound node look bad, so a bad one is tried without each."""
        step = self._measured(pair, ())
        skipped: list[Pair] = []
        trial = step
        for _ in range(_MOST_DOUBTS if step.added_gap and step.is_beyond_rounding else 0):
            doubted = [each for each in trial.inputs if self._is_doubtful(each, step)]
            if not doubted:
                break
            groups = [[each] for each in doubted[:_MOST_DOUBTS] if doubted[1:]] + [doubted]
            for group in groups:
                trial = self._measured(pair, [*skipped, *group])
                if trial.added_gap and trial.added < step.added / 4:
                    for each in (*skipped, *group):
                        self._pairing.pairs.pop(each.subject, None)
                    return trial
            skipped += doubted
        return step

    def narrow_down(self, step: Step) -> None:
        """Where a fused op hides which node is wrong, another layer that spells it out soundly shows the odd one."""
        maker = next(filter(computes, reversed(step.theirs.executions)), None)
        if maker is None or not step.culprit.suspects:
            return
        makers = ((pair, pair.reference.producer) for pair in self._pairing.pairs.values() if pair is not step.pair)
        alike = (pair for pair, other in makers if other and other.node.op == maker.node.op)
        for pair in itertools.islice(alike, _MOST_TWINS):
            twin = self._measured(pair, ())
            is_sound = twin.ours.executions and not twin.is_beyond_rounding
            if is_sound and (found := odd_one_out(step.ours, twin.ours)):
                step.culprit = found
                return

    def _is_doubtful(self, pair: Pair, step: Step) -> bool:
        sure = pair.is_result or pair.basis is Basis.ORDER or not pair.subject.producer
        return not sure and pair.error > max(step.rounding.node, step.added / 100)

    def _measured(self, pair: Pair, skipped: Collection[Pair]) -> Step:
        pairs, roots = self._pairing.pairs, self._pairing.roots
        ours = segment_of(pair.subject, lambda each: each in pairs and pairs[each] not in (pair, *skipped))
        inputs = [pairs[each] for each in ours.edge]
        by_root = {roots[each.reference]: each for each in inputs}
        passed = {roots[each.reference] for each in (pair, *skipped)}

        def is_known(tensor: Tensor) -> bool:
            return roots[tensor] in by_root or (tensor in self._pairing.taken and roots[tensor] not in passed)

        step = Step(pair, inputs, ours, segment_of(pair.reference, is_known))
        if (pair.is_broken and any(each.is_broken for each in inputs)) or _only_rearranges(step):
            step.inherited = pair.error
        elif not (pair.fits and self._measure(step, by_root)):
            _estimate(step)
        return step

    def _measure(self, step: Step, by_root: Mapping[Tensor, Pair]) -> bool:
        """Give one side's nodes the other side's inputs."""
        pair = step.pair
        values = pair.values() if is_numeric(pair.subject) and is_numeric(pair.reference) else None
        is_real_result = any(not alias.exact for alias in pair.subject.aliases)
        if values is None or is_real_result or not step.inputs or not all(each.fits for each in step.inputs):
            return False
        ours, theirs = values
        # Rounding the reference's inputs to a narrower dtype would itself add error.
        narrower = any(_is_narrower(each) for each in step.inputs)
        forced = None if narrower else self._subject_on_reference_inputs(step)
        if forced is not None:
            step.added_values, inherited = (forced, theirs), (ours, forced)
        elif (expected := self._reference_on_subject_inputs(step, by_root)) is not None:
            step.added_values, inherited = (ours, expected), (expected, theirs)
        else:
            return False
        step.added_gap = pair.between(*step.added_values)
        if pair.is_result and _was_made_otherwise(step):
            step.added_gap = step.added_values = None
            step.added, step.inherited = pair.error, max(each.error for each in step.inputs)
            return True
        step.added = step.added_gap.error
        step.inherited = pair.between(*inherited).error if step.added > pair.error / 100 else pair.error
        return True

    def _subject_on_reference_inputs(self, step: Step) -> Value | None:
        def value_of(tensor: Tensor) -> Value:
            pair = self._pairing.pairs[tensor]
            if not is_numeric(tensor):
                return pair.reference.value()
            return pair.layout.encoded(pair.layout.arranged(pair.reference.value(), tensor.shape), tensor.value().dtype)

        forced = step.ours.evaluate(value_of)
        return None if forced is None else step.pair.layout.decoded(forced)

    def _reference_on_subject_inputs(self, step: Step, by_root: Mapping[Tensor, Pair]) -> Value | None:
        def value_of(tensor: Tensor) -> Value:
            pair = by_root.get(self._pairing.roots[tensor])
            if pair is None:
                return tensor.value()
            restored = pair.layout.restored(pair.layout.decoded(pair.subject.value()), pair.reference.shape)
            return np.ascontiguousarray(restored).reshape(tensor.shape).astype(tensor.value().dtype)

        expected = step.theirs.evaluate(value_of)
        return None if expected is None else step.pair.layout.arranged(expected, step.pair.subject.shape)


def _was_made_otherwise(step: Step) -> bool:
    """A result is the real run's, whose fused kernels may not give what its nodes do one by one."""
    pair = step.pair
    if max(each.error for each in step.inputs) > pair.error / 100:
        return False
    for segment in (step.ours, step.theirs):
        again = segment.evaluate(Tensor.value)
        if again is not None and pair.between(again, segment.target.value()).error > pair.error / 2:
            return True
    return False


def _only_rearranges(step: Step) -> bool:
    """A transformer does much of this, and an unchanged error shows that both sides did it alike."""
    gap, before = step.pair.gap, step.inputs[0].gap if step.inputs else None
    moves = all(each.node.kind in (OpKind.RESHAPE, OpKind.TRANSPOSE) for each in step.ours.executions)
    return bool(moves and gap and before and gap.relative and math.isclose(gap.relative, before.relative, rel_tol=1e-5))


def _is_narrower(pair: Pair) -> bool:
    return rounding_of_tensors([pair.subject]) > rounding_of_tensors([pair.reference]) or bool(pair.layout.scale)


def _estimate(step: Step) -> None:
    """From the errors alone. The same op on both sides adds only rounding: anything more, it has amplified."""
    error, inherited = step.pair.error, max((each.error for each in step.inputs), default=0.0)
    explained = min(error, inherited * _gain(step)) if inherited and not step.pair.is_broken else 0.0
    step.added = max(math.sqrt(error**2 - explained**2), min(step.rounding.typical, error / 2))
    step.inherited = min(explained, math.sqrt(error**2 - step.added**2)) if explained < error else error - step.added
    if explained < error:
        step.inherited = min(step.inherited, inherited)


def _gain(step: Step) -> float:
    ours, theirs = step.ours.executions, step.theirs.executions
    if all(each.node.kind in _KEEPS_RELATIVE_ERROR for each in (*ours, *theirs)):
        return _GAIN_OF_A_CHANGED_OP if not any(each.aliases for each in step.ours.made) else _GAIN_OF_A_LIKE_OP
    ops = [
        sorted(each.node.op for each in side if each.node.kind not in _KEEPS_RELATIVE_ERROR) for side in (ours, theirs)
    ]
    if ops[0] != ops[1]:
        return _GAIN_OF_A_CHANGED_OP if step.rounding is EIGHT_BITS else _GAIN_OF_A_LIKE_OP
    if step.pair.error < _GAIN_OF_A_CHANGED_OP * max(each.error for each in step.inputs):
        return _GAIN_OF_THE_SAME_OP  # spares the comparison of weights
    if step.culprit.is_certain:
        return _GAIN_OF_A_CHANGED_OP
    return math.inf if any(map(_is_narrower, step.inputs)) else _GAIN_OF_THE_SAME_OP


def added_error(step: Step) -> Value | None:
    """What the step adds to each element, in the subject's shape."""
    if step.added_values is None:
        return None
    with np.errstate(all="ignore"):
        made, expected = (each.astype(np.promote_types(widened(each).dtype, np.float64)) for each in step.added_values)
        return np.asarray(np.where(made == expected, 0, made - expected))
