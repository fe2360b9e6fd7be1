"""Compares two runs: whether they part, and where."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfdbg_cli.analysis.diff.blame import error_after_swap, follow_error, rank
from tfdbg_cli.analysis.diff.comparison import Comparison, Side
from tfdbg_cli.analysis.diff.culprit import Culprit
from tfdbg_cli.analysis.diff.flow import segment_of
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.analysis.diff.pair import Basis, Pair
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.steps import Step, Steps
from tfdbg_cli.analysis.diff.tolerance import FLOAT32, Tolerance, quantises, rounding_of
from tfdbg_cli.analysis.findings import Verdict
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted, first_few, format_index
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run

BUDGET = 4 << 30  # bytes of values, for each side
_MOST_NAMED = 3
_REQUANTISED_LIMIT = 0.25
_STALLED_SHARE = 0.5


def compare(first: Side, second: Side, tolerance: Tolerance | None = None) -> Comparison:
    tolerance = tolerance or Tolerance()
    subject, reference = sorted((second, first), key=lambda side: _suspicion(side.run), reverse=True)
    for side in (subject, reference):
        fetch_values(side.run)
    pairing = Pairing(subject.run, reference.run)
    rounding = rounding_of([*subject.run.executions, *reference.run.executions])
    results = sorted(dict.fromkeys([*pairing.results, *_summarised(pairing)]), key=lambda pair: -pair.error)
    comparison = Comparison(subject, reference, pairing, tolerance, rounding, results)
    if failed := [side for side in (subject, reference) if side.run.error]:
        where = next((each for each in reversed(failed[0].run.executions) if each.error), None)
        comparison.verdict, comparison.failure, comparison.results = Verdict.ERROR, (failed[0], where), []
    elif not any(pair.gap for pair in results):
        raise Unsupported(_nothing_to_compare(comparison))
    else:
        _judge(comparison)
        if comparison.verdict is Verdict.SAME:
            pairing.drop_wrong_guesses()
    comparison.notes += _notes(comparison)
    return comparison


def _suspicion(run: Run) -> tuple[float, bool]:
    """The coarser side is the one searched, then an export and not its source. In a tie it is the second."""
    return rounding_of(run.executions).typical, bool(run.graph.nodes)


def fetch_values(run: Run) -> None:
    """Recomputing the last value that was dropped brings back all those before it, in one replay."""
    if run.replay:
        run.store.budget = max(run.store.budget, BUDGET)
        if dropped := next((each for each in reversed(run.tensors) if each.held is None), None):
            dropped.value_or_none()


def _summarised(pairing: Pairing) -> Iterator[Pair]:
    """A script often reads out only a mean or a loss, in which errors cancel. What it was taken of counts too."""
    if pairing.subject.graph.nodes:
        return
    for pair in pairing.results:
        if size_of(pair.subject) == 1:
            edge = segment_of(pair.subject, lambda each: size_of(each) > 1 and each in pairing.pairs).edge
            yield from (pairing.pairs[each] for each in edge if each.producer)


def _judge(comparison: Comparison) -> None:
    """Results diverge if rounding cannot explain their error, or if one node adds more than rounding and it shows."""
    tolerance, pairing = comparison.tolerance, comparison.pairing
    atol = tolerance.atol or 0.0
    errors = {pair: gap.error for pair in comparison.results if (gap := pair.measure(atol) if atol else pair.gap)}
    error = max(errors.values())
    limit = _default_limit(comparison) if tolerance.rtol is None else tolerance.rtol
    beyond = error > limit or any(pair.is_broken for pair in errors)
    if not beyond and (tolerance.rtol is not None or error <= min(comparison.rounding.node, FLOAT32.node)):
        return
    comparison.steps = follow_error(pairing, list(errors))
    steps = list(comparison.steps.values())
    if not beyond:
        steps = [each for each in steps if each.is_beyond_rounding and error * each.share**0.5 > each.rounding.node]
        if not steps:
            return
    comparison.verdict = Verdict.DIVERGE
    comparison.ranked = rank(pairing, steps, list(errors))
    origin = comparison.origin
    is_drift = origin and (origin.culprit.operand or not origin.is_beyond_rounding)
    if is_drift and (stalled := _stalled_update(comparison)):
        comparison.ranked = [stalled, *(step for step in comparison.ranked if step.pair is not stalled.pair)]
    elif origin:
        Steps(pairing).narrow_down(origin)
        comparison.after_swap = error_after_swap(pairing, origin, list(errors))


def _default_limit(comparison: Comparison) -> float:
    """In two quantised runs the least rounding flips a step, which flips more, until each has noise of its own."""
    both = all(any(map(quantises, side.run.executions)) for side in comparison.sides)
    return _REQUANTISED_LIMIT if both else comparison.rounding.run


def _stalled_update(comparison: Comparison) -> Step | None:
    """Updates too small for a weight's dtype are rounding in each run, and add up over many to other weights."""
    for pair in comparison.results:
        kept = [_unchanged(each) for each in (pair.subject, pair.reference)]
        if kept[0] is not None and kept[1] is not None and kept[0] - kept[1] > _STALLED_SHARE:
            step = Steps(comparison.pairing).step_to(pair)
            reason = "In {here}, {0:.0%} of its updates are too small to change a {1}. Keep the weights in float32."
            step.culprit = Culprit(pair.subject.producer, pair.subject, reason, (kept[0], pair.subject.dtype))
            step.share = 1
            return step
    return None


def _unchanged(tensor: Tensor) -> float | None:
    """The share of its elements that an in-place op left as they were."""
    inputs = tensor.producer.inputs if tensor.producer and tensor.version else ()
    before = next((each.value_or_none() for each in inputs if each.name == tensor.name), None)
    after = None if before is None else tensor.value_or_none()
    return None if before is None or after is None or not after.size else float(np.mean(before == after))


def _nothing_to_compare(comparison: Comparison) -> str:
    if comparison.results:
        return "Neither the results' values nor their statistics were kept. Watch or record the runs in full."
    lists = [f"{side.label} gives {_listed(side.run.results) or 'nothing'}" for side in comparison.sides]
    return f"No result of one side could be paired with one of the other: {', and '.join(lists)}."


def _notes(comparison: Comparison) -> Iterator[str]:
    paired = {tensor for pair in comparison.results for tensor in (pair.subject, pair.reference)}
    said: set[str] = set()
    for side in comparison.sides:
        run = side.run
        for text in run.caveats:
            if text not in said:
                said.add(text)
                yield f"{side.label}: {text}"
        if not comparison.failure and (alone := [each for each in run.results if each not in paired]):
            yield f"Not compared, since only {side.label} gives it: {_listed(alone)}."
    has_graph = comparison.subject.run.graph.nodes
    guessed = [pair for pair in comparison.results if pair.basis is Basis.ORDER]
    if guessed and has_graph and len(comparison.results) > 1:
        yield f"Paired only by their order: {_listed([pair.subject for pair in guessed])}."
    for pair in comparison.pairing.results[:_MOST_NAMED]:
        if pair.layout.axes:
            yield f"{pair.subject.name} has its axes in another order on each side, and was compared transposed."
        elif pair.fits and pair.subject.shape != pair.reference.shape:
            shapes = " and ".join(format_index(each.shape) for each in (pair.subject, pair.reference))
            yield f"{pair.subject.name} has the shapes {shapes}, and was compared element by element."
    if bad := [pair.subject for pair in comparison.results if pair.subject.is_nonfinite() and not pair.is_broken]:
        yield f"Both sides have NaN or Inf in {_listed(bad)}. (tfdbg check finds their origin)"
    measured = [pair.gap for pair in (*comparison.results, *comparison.steps)]
    if sampled := sum(1 for gap in measured if gap and gap.sampled):
        yield f"The values of {counted(sampled, 'tensor')} were not kept, so samples or statistics stood in."
    if unknown := [pair.subject for pair in comparison.results if pair.gap is None]:
        yield f"Not compared, since nothing was kept of it: {_listed(unknown)}."


def _listed(tensors: Sequence[Tensor]) -> str:
    return first_few([each.name + format_index(each.shape) for each in tensors], _MOST_NAMED)
