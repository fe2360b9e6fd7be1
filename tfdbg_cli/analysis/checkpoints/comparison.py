"""Compares two checkpoints, weight by weight, by their names."""

from collections.abc import Iterator

import numpy as np

from tfdbg_cli.analysis.diff.comparison import Comparison, Side, region_without_nodes
from tfdbg_cli.analysis.diff.culprits.culprit import Culprit
from tfdbg_cli.analysis.diff.metrics import ErrorFigures, ErrorMetrics, mismatch
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.regions import Region
from tfdbg_cli.analysis.diff.tolerance import Tolerance, rounding_of_tensors
from tfdbg_cli.analysis.findings import CauseCode, Verdict
from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.core.names import counted, format_index
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.checkpoints import pieces_of
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import is_inexact


def compare_checkpoints(first: Side, second: Side, tolerance: Tolerance) -> Comparison:
    """A weight that has the same dtype in both must be equal. One that was converted may differ by its rounding."""
    theirs = {weight.name: weight for weight in first.run.results}
    pairs = [
        Pair(weight, theirs[weight.name], PairedBy.NAME, is_result=True)
        for weight in second.run.results
        if weight.name in theirs
    ]
    changed = []
    for done, pair in enumerate(pairs):
        report_progress("Comparing the weights", done, len(pairs))
        pair.metrics = _measured(pair)
        if culprit := _change_in(pair, tolerance):
            changed.append(region_without_nodes(pair, culprit))
    converted = [pair for pair in pairs if pair.subject.dtype != pair.reference.dtype]
    rounding = rounding_of_tensors(tensor for pair in converted for tensor in (pair.subject, pair.reference))
    comparison = Comparison.of_pairs(second, first, pairs, tolerance, rounding)
    comparison.ranked = [*_on_one_side(first, second), *sorted(changed, key=lambda region: -region.pair.error)]
    comparison.verdict = Verdict.DIVERGE if comparison.ranked else Verdict.SAME
    if converted:
        example = f"{converted[0].reference.dtype} in A and {converted[0].subject.dtype} in B"
        comparison.notes.append(f"The dtype of {counted(len(converted), 'weight')} differs, such as {example}.")
    for unseen in (*first.run.unseen, *second.run.unseen):
        comparison.missed(unseen)
    if unread := sum(pair.metrics is None for pair in pairs):
        comparison.missed(Unseen(f"the values of {counted(unread, 'weight')}", "", cut_short=True))
    return comparison


def _on_one_side(first: Side, second: Side) -> Iterator[Region]:
    for side, other, code in ((first, second, CauseCode.MISSING_WEIGHT), (second, first, CauseCode.EXTRA_WEIGHT)):
        names = {weight.name for weight in other.run.results}
        for weight in side.run.results:
            if weight.name not in names:
                reason = "Only {here} has this weight."
                culprit = Culprit(None, weight, code, reason, on_reference=side is first, is_measured=False)
                alone = Pair(weight, weight, PairedBy.NAME)
                alone.metrics = mismatch()
                yield region_without_nodes(alone, culprit)


def _change_in(pair: Pair, tolerance: Tolerance) -> Culprit | None:
    ours, theirs = pair.subject, pair.reference
    if ours.shape != theirs.shape:
        shapes = format_index(theirs.shape), format_index(ours.shape)
        reason = "Its shape is {0} in {there}, and {1} in {here}."
        return Culprit(None, ours, CauseCode.DIFFERENT_SHAPE, reason, shapes, is_measured=False)
    metrics = _measured(pair, tolerance.atol) if tolerance.atol and pair.error else pair.metrics
    limit = _rounding_between(ours, theirs) if tolerance.rtol is None else tolerance.rtol
    if metrics is None or (metrics.relative <= limit and not metrics.nonfinite):
        return None
    return Culprit(None, ours, CauseCode.DIFFERENT_WEIGHT, "This weight has other values in {here} than in {there}.")


def _rounding_between(ours: Tensor, theirs: Tensor) -> float:
    import ml_dtypes

    if ours.dtype == theirs.dtype or not (is_inexact(ours.dtype) and is_inexact(theirs.dtype)):
        return 0.0
    return max(float(ml_dtypes.finfo(weight.dtype).eps) for weight in (ours, theirs)) / 2  # type: ignore[no-untyped-call]


def _measured(pair: Pair, atol: float = 0.0) -> ErrorMetrics | None:
    """None if a value cannot be read."""
    ours, theirs = pair.subject, pair.reference
    if ours.shape != theirs.shape:
        return mismatch()
    try:
        both = zip(pieces_of(ours), pieces_of(theirs), strict=True)
        # Most weights of two checkpoints are either equal or differ at once, and comparing bytes is far quicker.
        if ours.dtype == theirs.dtype and all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in both):
            return ErrorFigures.of_equal_values(ours.shape)
        both = zip(pieces_of(ours), pieces_of(theirs), strict=True)
        return ErrorFigures.of_pieces(ours.shape, (ErrorMetrics(a, b, atol=atol) for a, b in both))
    except ValueMissing:
        return None
