"""Compares two runs: whether they diverge, and where."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tfdbg_cli.analysis.checkpoints.comparison import compare_checkpoints
from tfdbg_cli.analysis.diff.blame import error_after_swap, follow_error, rank
from tfdbg_cli.analysis.diff.comparison import Comparison, Side, has_results_only, region_without_nodes
from tfdbg_cli.analysis.diff.culprits.causes import epsilons_in
from tfdbg_cli.analysis.diff.culprits.culprit import Culprit
from tfdbg_cli.analysis.diff.culprits.known_mistakes import lone_dropout, unpair_inside_gelus
from tfdbg_cli.analysis.diff.flow import subgraph_of
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.regions import ErrorSplitter, Region
from tfdbg_cli.analysis.diff.tolerance import FLOAT32, Tolerance, quantises, rounding_of
from tfdbg_cli.analysis.diff.training import missing_training
from tfdbg_cli.analysis.findings import CauseCode, Verdict
from tfdbg_cli.analysis.origin.hidden import hidden_overflow_warning, hidden_overflows
from tfdbg_cli.analysis.origin.lineage import name_and_line
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted, first_few, format_index
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.checkpoints import is_checkpoint
from tfdbg_cli.trace.model import Phase, Tensor
from tfdbg_cli.trace.run import Run

BUDGET = 4 << 30  # bytes of values, for each side
_MOST_NAMED = 3
_REQUANTISED_LIMIT = 0.25  # the error that is allowed between two runs that are both quantised
_STALLED_SHARE = 0.5  # of a weight's elements, that an update changes in the reference only


def compare(first: Side, second: Side, tolerance: Tolerance | None = None) -> Comparison:
    """Raises Unsupported if no results can be compared. The runs may be replayed, but their results do not change."""
    tolerance = tolerance or Tolerance()
    if is_checkpoint(first.run) and is_checkpoint(second.run):
        return compare_checkpoints(first, second, tolerance)
    subject, reference = sorted((second, first), key=lambda side: _suspicion(side.run), reverse=True)
    for side in (subject, reference):
        fetch_values(side.run)
    pairing = Pairing(subject.run, reference.run)
    unpair_inside_gelus(pairing)
    unexplained = [result for side in (first, second) if has_results_only(side.run) for result in side.run.results]
    rounding = rounding_of([*subject.run.executions, *reference.run.executions], unexplained)
    results = sorted(dict.fromkeys([*pairing.results, *_summarised(pairing)]), key=lambda pair: -pair.error)
    comparison = Comparison(subject, reference, pairing, tolerance, rounding, results)
    if failed := [side for side in (subject, reference) if side.run.error]:
        where = next((execution for execution in reversed(failed[0].run.executions) if execution.error), None)
        comparison.verdict, comparison.failure, comparison.results = Verdict.ERROR, (failed[0], where), []
    elif not any(pair.metrics for pair in results):
        raise Unsupported(_nothing_to_compare(comparison))
    else:
        _judge(comparison)
        if not comparison.is_by_results:
            _judge_what_no_pair_shows(comparison)
        if comparison.verdict is Verdict.SAME:
            pairing.drop_wrong_guesses()
    comparison.notes += _notes(comparison)
    if comparison.verdict is Verdict.SAME:
        for side in comparison.sides:
            hidden = hidden_overflows(side.run)[:1]
            comparison.warnings += (f"{side.label}: {hidden_overflow_warning(tensor)}" for tensor in hidden)
    for unseen in _not_compared(comparison):
        comparison.missed(unseen)
    return comparison


def _suspicion(run: Run) -> tuple[float, bool]:
    """The higher side becomes the subject: the one with the coarser dtype, or else the exported graph, or else B."""
    return rounding_of(run.executions, () if run.executions else run.results).typical, bool(run.graph.nodes)


def fetch_values(run: Run) -> None:
    """Bring dropped values back into memory. Recomputing the last one recomputes all before it in the same replay."""
    if run.replay:
        run.store.budget = max(run.store.budget, BUDGET)
        if dropped := next((tensor for tensor in reversed(run.tensors) if tensor.cached_value is None), None):
            dropped.value_or_none()


def _summarised(pairing: Pairing) -> Iterator[Pair]:
    """The tensors behind each scalar result. They count as results too, since errors can cancel in a mean or a loss."""
    if pairing.subject.graph.nodes:
        return
    for pair in pairing.results:
        if size_of(pair.subject) == 1:
            boundary = subgraph_of(
                pair.subject, lambda tensor: size_of(tensor) > 1 and tensor in pairing.pairs
            ).boundary
            yield from (pairing.pairs[tensor] for tensor in boundary if tensor.producer)


def _judge(comparison: Comparison) -> None:
    """Set the verdict and the ranking.

    The runs diverge if rounding cannot explain the results' error, or if one region adds more error than rounding would
    and that much of it reaches a result.
    """
    tolerance, pairing = comparison.tolerance, comparison.pairing
    atol = tolerance.atol or 0.0
    errors = {
        pair: metrics.error for pair in comparison.results if (metrics := pair.measure(atol) if atol else pair.metrics)
    }
    error = max(errors.values())
    limit = _default_limit(comparison) if tolerance.rtol is None else tolerance.rtol
    beyond = error > limit or any(pair.is_total_mismatch for pair in errors)
    if tolerance == Tolerance() and comparison.rounding <= FLOAT32:
        # Rounding cannot excuse a count or an index that is off by one, however large it is.
        beyond |= any(error and pair.subject.dtype.startswith(("int", "uint")) for pair, error in errors.items())
    if comparison.is_by_results:
        if beyond:
            comparison.verdict, comparison.ranked = Verdict.DIVERGE, _differing_results(errors, limit)
        return
    if not beyond and (tolerance.rtol is not None or error <= min(comparison.rounding.node, FLOAT32.node)):
        return
    comparison.regions = follow_error(pairing, list(errors))
    regions = list(comparison.regions.values())
    if not beyond:
        regions = [
            region
            for region in regions
            if region.is_beyond_rounding and error * region.share**0.5 > region.rounding.node
        ]
        if not regions:
            return
    comparison.verdict = Verdict.DIVERGE
    comparison.ranked = _earliest_overflow_first(rank(pairing, regions, list(errors)))
    origin = comparison.origin
    is_drift = origin and (origin.culprit.operand or not origin.is_beyond_rounding)
    if is_drift and (stalled := _stalled_update(comparison)):
        comparison.ranked = [stalled, *(region for region in comparison.ranked if region.pair is not stalled.pair)]
    elif origin:
        ErrorSplitter(pairing).narrow_down(origin)
        comparison.after_swap = error_after_swap(pairing, origin, list(errors))


def _differing_results(errors: Mapping[Pair, float], limit: float) -> list[Region]:
    reason = "Only the results could be compared, so no node is named."
    worst_first = sorted(errors, key=lambda pair: -errors[pair])
    return [
        region_without_nodes(pair, Culprit(None, pair.subject, CauseCode.DIFFERENT_RESULT, reason))
        for pair in [pair for pair in worst_first if errors[pair] > limit] or worst_first[:1]
    ]


def _earliest_overflow_first(ranked: list[Region]) -> list[Region]:
    """When overflows wipe out a result several times over, the last gets the largest share, but the first began it."""
    if not (ranked and _overflows(ranked[0])):
        return ranked
    first = min(filter(_overflows, ranked), key=lambda region: region.ours.executions[-1].position)
    return [first, *(region for region in ranked if region is not first)]


def _overflows(region: Region) -> bool:
    is_born_here = region.pair.is_total_mismatch and not any(source.is_total_mismatch for source in region.inputs)
    return is_born_here and region.culprit.code is CauseCode.NARROWER_DTYPE


def _judge_what_no_pair_shows(comparison: Comparison) -> None:
    """Fail on a dropout, a gradient or an update that only one side has. It leads unless a clearer cause is known."""
    origin = comparison.origin
    node = comparison.node_of(origin) if origin else None
    culprit = lone_dropout(comparison.pairing)
    if culprit:
        if origin and origin.culprit.code is CauseCode.TRAINING_MODE:
            return
        vague = (CauseCode.EXTRA_OP, CauseCode.DIFFERENT_OP, CauseCode.RANDOMNESS)
        leads = origin is None or not origin.culprit.is_certain or origin.culprit.code in vague
    else:
        culprit = missing_training(comparison.pairing)
        makers = (node, origin.pair.subject.producer, origin.pair.reference.producer) if origin else ()
        leads = origin is None or any(maker and maker.node.phase is not Phase.FORWARD for maker in makers)
    if culprit is None:
        return
    pair = replace(comparison.results[0])
    ours, theirs = (subgraph_of(tensor, lambda _: True) for tensor in (pair.subject, pair.reference))
    region = Region(pair, [], ours, theirs)
    region.culprit = replace(culprit, is_measured=False)
    if leads:
        region.share = 1
        comparison.verdict, comparison.ranked, comparison.after_swap = Verdict.DIVERGE, [region], None
    elif culprit.execution:
        comparison.notes.append(f"Also, at {name_and_line(culprit.execution)}: {comparison.cause(region).text}")


def _not_compared(comparison: Comparison) -> Iterator[Unseen]:
    """The notes already give the reasons."""
    if comparison.failure:
        return
    covered = {tensor for pair in comparison.results if pair.metrics for tensor in (pair.subject, pair.reference)}
    for side in comparison.sides:
        yield from (unseen for unseen in side.run.unseen if unseen.cut_short)
        if left_out := [result.name for result in side.run.results if result not in covered]:
            yield Unseen(f"{first_few(left_out, _MOST_NAMED)} of {side.label}", "")


def _epsilon_note(comparison: Comparison) -> Iterator[str]:
    """An epsilon that makes no difference on this feed may make a large one on a feed of smaller variance."""
    if comparison.origin and "eps" in comparison.cause(comparison.origin).text:
        return
    first, second = (list(epsilons_in(side.run.executions)) for side in comparison.sides)

    def differ(ours: float, theirs: float) -> bool:
        return not math.isclose(ours, theirs, rel_tol=0.02, abs_tol=6e-8 * (comparison.rounding > FLOAT32))

    if len(first) == len(second):
        # The same numbers in another order are layers that ran in another order.
        ordered = (sorted(epsilon for _, epsilon in side) for side in (first, second))
        pairs = list(zip(first, second, strict=True)) if any(map(differ, *ordered)) else []
    elif all(differ(ours, theirs) for ours in {eps for _, eps in first} for theirs in {eps for _, eps in second}):
        pairs = list(zip(first, second, strict=False))
    else:
        pairs = []
    for (ours, epsilon), (theirs, other) in pairs:
        if differ(epsilon, other):
            place = name_and_line(ours if ours.node.location() else theirs)
            yield f"The epsilon of {place} is {epsilon:.3g} in A, and {other:.3g} in B. Other inputs may differ more."
            return


def _default_limit(comparison: Comparison) -> float:
    """Two quantised runs get a wide limit: a tiny difference changes an integer, which changes more in each layer."""
    both = all(any(map(quantises, side.run.executions)) for side in comparison.sides)
    return _REQUANTISED_LIMIT if both else comparison.rounding.run


def _stalled_update(comparison: Comparison) -> Region | None:
    """Blame an update that is too small to change a narrow weight.

    In any one run this looks like rounding, but over many runs the weights drift apart.
    """
    for pair in comparison.results:
        kept = [_unchanged(tensor) for tensor in (pair.subject, pair.reference)]
        if kept[0] is not None and kept[1] is not None and kept[0] - kept[1] > _STALLED_SHARE:
            region = ErrorSplitter(comparison.pairing).region_of(pair)
            reason = "In {here}, {0:.0%} of its updates are too small to change a {1}. Keep the weights in float32."
            region.culprit = Culprit(
                pair.subject.producer, pair.subject, CauseCode.STALLED_UPDATE, reason, (kept[0], pair.subject.dtype)
            )
            region.share = 1
            return region
    return None


def _unchanged(tensor: Tensor) -> float | None:
    """The share of its elements that an in-place op left as they were."""
    inputs = tensor.producer.inputs if tensor.producer and tensor.version else ()
    before = next((source.value_or_none() for source in inputs if source.name == tensor.name), None)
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
        if not comparison.failure and (alone := [result for result in run.results if result not in paired]):
            yield f"Not compared, since only {side.label} gives it: {_listed(alone)}."
    yield from _epsilon_note(comparison)
    has_graph = comparison.subject.run.graph.nodes
    guessed = [pair for pair in comparison.results if pair.paired_by is PairedBy.ORDER]
    if guessed and has_graph and len(comparison.results) > 1:
        yield f"Paired only by their order: {_listed([pair.subject for pair in guessed])}."
    for pair in comparison.pairing.results[:_MOST_NAMED]:
        if pair.layout.axes:
            yield f"{pair.subject.name} has its axes in another order on each side, and was compared transposed."
        elif pair.fits and pair.subject.shape != pair.reference.shape:
            shapes = " and ".join(format_index(tensor.shape) for tensor in (pair.subject, pair.reference))
            yield f"{pair.subject.name} has the shapes {shapes}, and was compared element by element."
    if nonfinite := [
        pair.subject for pair in comparison.results if pair.subject.is_nonfinite() and not pair.is_total_mismatch
    ]:
        yield f"Both sides have NaN or Inf in {_listed(nonfinite)}. (tfdbg check finds their origin)"
    measured = [pair.metrics for pair in (*comparison.results, *comparison.regions)]
    if sampled := sum(1 for metrics in measured if metrics and metrics.sampled):
        yield f"The values of {counted(sampled, 'tensor')} were not kept, so samples or statistics stood in."
    if unknown := [pair.subject for pair in comparison.results if pair.metrics is None]:
        yield f"Not compared, since nothing was kept of it: {_listed(unknown)}."


def _listed(tensors: Sequence[Tensor]) -> str:
    return first_few([tensor.name + format_index(tensor.shape) for tensor in tensors], _MOST_NAMED)
