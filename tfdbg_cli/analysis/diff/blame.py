"""Ranks the regions by their effect on the results."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from tfdbg_cli.analysis.diff.flow import rerun_from
from tfdbg_cli.analysis.diff.metrics import MAX_ERROR
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.regions import ErrorSplitter, Region, added_error
from tfdbg_cli.analysis.diff.tolerance import is_in_real_units
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, all_finite, is_inexact, widened

_SMALLEST_SHARE = 1e-5  # a smaller part of the results' error is not followed further
_MOST_REPLAYS = 4
_MOST_QUANTISED_REPLAYS = 8  # every layer of such a model adds error, so the shares say less
_DOMINANT = 0.98  # a region with this much of the error needs no replay to confirm it


def follow_error(pairing: Pairing, results: Sequence[Pair]) -> dict[Pair, Region]:
    """Follow the results' error backwards, and set each region's `share` of it.

    A region keeps the part that it added, and passes the rest to its inputs.
    """
    splitter, found = ErrorSplitter(pairing), {}
    order = {tensor: place for place, tensor in enumerate(pairing.subject.tensors)}
    shares = _normalised({pair: pair.error**2 for pair in results})
    pending = [(-order.get(pair.subject, len(order)), count, pair) for count, pair in enumerate(shares)]
    heapq.heapify(pending)
    while pending:
        pair = heapq.heappop(pending)[2]
        if shares[pair] < _SMALLEST_SHARE:
            continue
        report_progress("Following the error", len(order) - order.get(pair.subject, 0), len(order))
        region = found[pair] = splitter.region_of(pair)
        weights = _weights(region)
        own = region.added**2 / (region.added**2 + region.inherited**2 or 1) if weights else 1
        region.share = shares[pair] * own
        for source, weight in weights.items():
            if source not in shares:
                shares[source] = 0
                heapq.heappush(pending, (-order.get(source.subject, -1), len(shares), source))
            shares[source] += shares[pair] * (1 - own) * weight
    return found


def _weights(region: Region) -> dict[Pair, float]:
    """Divide a region's inherited error among its inputs: by absolute error for a sum, and otherwise by relative."""
    if region.pair.is_total_mismatch and (
        mismatched := [source for source in region.inputs if source.is_total_mismatch]
    ):
        return _normalised(dict.fromkeys(mismatched, 1.0))
    maker = region.pair.subject.producer
    sums = maker and maker.node.kind in (OpKind.ADD, OpKind.SUBTRACT) and len(region.ours.made) == 1
    if (
        sums
        and region.pair.metrics
        and not (region.pair.metrics.is_local or any(source.is_total_mismatch for source in region.inputs))
    ):
        return _normalised({source: source.metrics.rms**2 for source in region.inputs if source.metrics})
    return _normalised({source: source.error**2 for source in region.inputs})


def _normalised(weights: Mapping[Pair, float]) -> dict[Pair, float]:
    total = sum(weights.values())
    return {pair: weight / total for pair, weight in weights.items() if weight} if 0 < total < np.inf else {}


def rank(pairing: Pairing, regions: Sequence[Region], results: Sequence[Pair]) -> list[Region]:
    """Sort by share. If no region dominates, replay with the error of each likely one alone, and sort by effect."""
    ranked = sorted((region for region in regions if region.share), key=lambda region: -region.share)
    if not ranked or ranked[0].share > _DOMINANT or any(pair.is_total_mismatch for pair in results):
        return ranked
    largest = sorted((region for region in ranked if region.is_beyond_rounding), key=lambda region: -region.added)
    tried = list(dict.fromkeys([*ranked[:3], *largest[:1], *ranked]))[:_MOST_REPLAYS]
    if is_in_real_units(ranked[0].pair.subject):
        tried = list(dict.fromkeys([*tried, *_amplified(regions), *ranked]))[:_MOST_QUANTISED_REPLAYS]
    for count, region in enumerate(tried):
        report_progress("Replaying", count, len(tried))
        region.effect = _effect(pairing, region, results)
    error = max(pair.error for pair in results)
    measured = [region for region in tried if region.effect is not None]
    # The regions that were not tried keep their order, and come after those that were.
    rest = [region for region in ranked if region not in measured]
    unmeasured = [region for region in tried if region.effect is None]
    first = sorted([*measured, *unmeasured], key=lambda region: -effect_of(region, error))
    return [*first, *(region for region in rest if region not in unmeasured)]


def _amplified(regions: Sequence[Region]) -> list[Region]:
    """The regions just before those that multiply their inputs' error most.

    An outlier makes the steps of a tensor too coarse for its other elements. Beside the outlier, that error is no
    larger than any other layer's, so the shares do not show it. The next layer, which needs those elements, does.
    """
    by_pair = {region.pair: region for region in regions}

    def gain(region: Region) -> float:
        return region.inherited / (max((source.error for source in region.inputs), default=0.0) or np.inf)

    amplifiers = sorted(regions, key=gain, reverse=True)[:2]
    return [by_pair[source] for region in amplifiers for source in region.inputs if source in by_pair]


def effect_of(region: Region, error: float) -> float:
    """The results' error that a region causes alone: measured, or else estimated by taking squared errors to add up."""
    return error * region.share**0.5 if region.effect is None else region.effect


def _effect(pairing: Pairing, region: Region, results: Sequence[Pair]) -> float | None:
    """Measure a region's effect by a replay. None if neither side can replay with this tensor changed.

    It is best to add the error to the reference, since taking it out of the subject also changes its later rounding.
    """
    pair, added = region.pair, added_error(region)
    if added is None or not is_inexact(pair.reference.dtype):
        return None
    if _can_swap(pairing.reference, pair.reference):
        value = pair.reference.value()
        changed = (widened(value) + pair.layout.restored(added, value.shape)).astype(value.dtype)
        replayed = _replayed(pairing.reference, pair.reference, changed)
        outcomes = [(result, _found(replayed, result.reference), result.reference) for result in results]
    elif is_in_real_units(pair.subject):  # the subject would round the value again, and so put the error back
        value = pair.reference.value()
        changed = (widened(value) + pair.layout.restored(added, value.shape)).astype(value.dtype)
        if not (rerun := rerun_from(pairing.reference, pair.reference, changed)):
            return None
        outcomes = [
            (result, rerun[result.reference], result.reference) for result in results if result.reference in rerun
        ]
    elif _can_swap(pairing.subject, pair.subject):
        value = pair.subject.value()
        changed = pair.layout.encoded(widened(pair.layout.decoded(value)) - added, value.dtype)
        replayed = _replayed(pairing.subject, pair.subject, changed)
        outcomes = [(result, _found(replayed, result.subject), result.subject) for result in results]
    else:
        return None
    return (
        max(MAX_ERROR if new is None else result.between(new, old.value()).error for result, new, old in outcomes)
        if outcomes
        else None
    )


def error_after_swap(pairing: Pairing, region: Region, results: Sequence[Pair]) -> float | None:
    """What is left of the results' error when the subject is given the reference's value for this pair."""
    pair = region.pair
    # A tensor in real units is rounded again by the op that reads it, so a swap would prove nothing.
    values = pair.values() if _can_swap(pairing.subject, pair.subject) and not is_in_real_units(pair.subject) else None
    if values is None or pair.subject.dtype in ("sequence", "none"):
        return None
    swapped = pair.layout.encoded(values[1], pair.subject.value().dtype)
    if all_finite(values[1]) and not all_finite(swapped):  # it would overflow again, and prove nothing
        return None
    replayed = _replayed(pairing.subject, pair.subject, swapped)
    errors = []
    for result in results:
        new, wanted = _found(replayed, result.subject), result.reference.value_or_none()
        if new is None or wanted is None:
            return None
        fits = new.size == wanted.size
        errors.append(result.between(new, result.layout.arranged(wanted, new.shape)).error if fits else MAX_ERROR)
    return max(errors)


def _can_swap(run: Run, tensor: Tensor) -> bool:
    """The name must be unique: a replay swaps by name, so it would swap a loop's tensor in every iteration."""
    return run.replay is not None and run.named(tensor.name) == [tensor]


def _replayed(run: Run, tensor: Tensor, value: Value) -> Run:
    assert run.replay
    budget, run.store.budget = run.store.budget, 0  # keep no values but the results
    try:
        return run.replay({tensor.name: value})
    finally:
        run.store.budget = budget


def _found(run: Run, result: Tensor) -> Value | None:
    found = run.named(result.name)
    return found[-1].value_or_none() if found else None
