"""Ranks the steps by their effect on the results."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from tfdbg_cli.analysis.diff.gap import TOTAL
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.steps import Step, Steps, added_error
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, all_finite, is_inexact, widened

_SMALLEST_SHARE = 1e-5
_MOST_REPLAYS = 4
_DOMINANT = 0.98


def follow_error(pairing: Pairing, results: Sequence[Pair]) -> dict[Pair, Step]:
    """Carry the results' error back. Each step keeps the part that it added, and passes the rest to its inputs."""
    steps, found = Steps(pairing), {}
    order = {tensor: place for place, tensor in enumerate(pairing.subject.tensors)}
    shares = _normalised({pair: pair.error**2 for pair in results})
    pending = [(-order.get(pair.subject, len(order)), count, pair) for count, pair in enumerate(shares)]
    heapq.heapify(pending)
    while pending:
        pair = heapq.heappop(pending)[2]
        if shares[pair] < _SMALLEST_SHARE:
            continue
        report_progress("Following the error", len(order) - order.get(pair.subject, 0), len(order))
        step = found[pair] = steps.step_to(pair)
        weights = _weights(step)
        own = step.added**2 / (step.added**2 + step.inherited**2 or 1) if weights else 1
        step.share = shares[pair] * own
        for source, weight in weights.items():
            if source not in shares:
                shares[source] = 0
                heapq.heappush(pending, (-order.get(source.subject, -1), len(shares), source))
            shares[source] += shares[pair] * (1 - own) * weight
    return found


def _weights(step: Step) -> dict[Pair, float]:
    """A sum takes on its operands' absolute errors, and most other ops their relative ones."""
    if step.pair.is_broken and (broken := [each for each in step.inputs if each.is_broken]):
        return _normalised(dict.fromkeys(broken, 1.0))
    maker = step.pair.subject.producer
    sums = maker and maker.node.kind in (OpKind.ADD, OpKind.SUBTRACT) and len(step.ours.made) == 1
    if sums and step.pair.gap and not (step.pair.gap.is_local or any(each.is_broken for each in step.inputs)):
        return _normalised({each: each.gap.rms**2 for each in step.inputs if each.gap})
    return _normalised({each: each.error**2 for each in step.inputs})


def _normalised(weights: Mapping[Pair, float]) -> dict[Pair, float]:
    total = sum(weights.values())
    return {pair: weight / total for pair, weight in weights.items() if weight} if 0 < total < np.inf else {}


def rank(pairing: Pairing, steps: Sequence[Step], results: Sequence[Pair]) -> list[Step]:
    """Where there is doubt and a side can replay, each likely step's error is tried alone."""
    ranked = sorted((step for step in steps if step.share), key=lambda step: -step.share)
    if not ranked or ranked[0].share > _DOMINANT or any(pair.is_broken for pair in results):
        return ranked
    largest = sorted((step for step in ranked if step.is_beyond_rounding), key=lambda step: -step.added)
    tried = list(dict.fromkeys([*ranked[:3], *largest[:1], *ranked]))[:_MOST_REPLAYS]
    for count, step in enumerate(tried):
        report_progress("Replaying", count, len(tried))
        step.effect = _effect(pairing, step, results)
    error = max(pair.error for pair in results)
    measured = [step for step in tried if step.effect is not None]
    # The steps that were not replayed keep their order, and their estimate cannot outrank a measured effect.
    rest = [step for step in ranked if step not in measured]
    unmeasured = [step for step in tried if step.effect is None]
    first = sorted([*measured, *unmeasured], key=lambda step: -effect_of(step, error))
    return [*first, *(step for step in rest if step not in unmeasured)]


def effect_of(step: Step, error: float) -> float:
    """Measured if it was replayed. Otherwise its share of the results' error, given that squared errors add up."""
    return error * step.share**0.5 if step.effect is None else step.effect


def _effect(pairing: Pairing, step: Step, results: Sequence[Pair]) -> float | None:
    """Adding the error to the reference is cleaner than taking it from a subject, whose later rounding would change."""
    pair, added = step.pair, added_error(step)
    if added is None or not is_inexact(pair.reference.dtype):
        return None
    if _can_swap(pairing.reference, pair.reference):
        value = pair.reference.value()
        changed = (widened(value) + pair.layout.restored(added, value.shape)).astype(value.dtype)
        replayed = _replayed(pairing.reference, pair.reference, changed)
        outcomes = [(each, _found(replayed, each.reference), each.reference) for each in results]
    elif _can_swap(pairing.subject, pair.subject):
        value = pair.subject.value()
        changed = pair.layout.encoded(widened(pair.layout.decoded(value)) - added, value.dtype)
        replayed = _replayed(pairing.subject, pair.subject, changed)
        outcomes = [(each, _found(replayed, each.subject), each.subject) for each in results]
    else:
        return None
    return max(TOTAL if new is None else each.between(new, old.value()).error for each, new, old in outcomes)


def error_after_swap(pairing: Pairing, step: Step, results: Sequence[Pair]) -> float | None:
    """What is left of the results' error when the subject is given the reference's value at this step."""
    pair = step.pair
    values = pair.values() if _can_swap(pairing.subject, pair.subject) else None
    if values is None or pair.subject.dtype in ("sequence", "none"):
        return None
    swapped = pair.layout.encoded(values[1], pair.subject.value().dtype)
    if all_finite(values[1]) and not all_finite(swapped):  # it would overflow again, and prove nothing
        return None
    replayed = _replayed(pairing.subject, pair.subject, swapped)
    errors = []
    for each in results:
        new, wanted = _found(replayed, each.subject), each.reference.value_or_none()
        if new is None or wanted is None:
            return None
        fits = new.size == wanted.size
        errors.append(each.between(new, each.layout.arranged(wanted, new.shape)).error if fits else TOTAL)
    return max(errors)


def _can_swap(run: Run, tensor: Tensor) -> bool:
    """A replay swaps by name, so a loop's tensor would be swapped in every iteration."""
    return run.replay is not None and run.named(tensor.name) == [tensor]


def _replayed(run: Run, tensor: Tensor, value: Value) -> Run:
    assert run.replay
    budget, run.store.budget = run.store.budget, 0  # only the results are wanted
    try:
        return run.replay({tensor.name: value})
    finally:
        run.store.budget = budget


def _found(run: Run, result: Tensor) -> Value | None:
    found = run.named(result.name)
    return found[-1].value_or_none() if found else None
