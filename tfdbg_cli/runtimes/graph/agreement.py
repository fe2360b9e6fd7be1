"""Compares a node-by-node replay with the program's own run. Where they differ, the program's values are kept."""

import math
from collections.abc import Mapping

import numpy as np

from tfdbg_cli.trace.edits import set_value
from tfdbg_cli.trace.model import Alias, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, dtype_name, is_inexact, is_sequence, widened

# The differences that fused or reordered kernels can explain, as a share of the largest element. The keys are the
# bytes per element.
_ROUNDING = {1: 0.25, 2: 0.03}
_FULL_PRECISION_ROUNDING = 1e-3
_NEGLIGIBLE = 1e-7


def adopt_results(run: Run, real: Mapping[str, Value], replayed: Mapping[str, Tensor]) -> None:
    """Make the program's own values the run's results, and note where the replay gave others."""
    differences = []
    for name, value in real.items():
        traced = replayed.get(name)
        difference = _difference(value, traced.value()) if traced else None
        if traced and not difference:
            if traced.producer:
                set_value(traced, value.copy())
            run.results.append(traced)
            continue
        result = Tensor.of(name, value.copy())
        run.results.append(result)
        if traced:
            differences.append(f"{name} {difference}")
            # The real value becomes a later version of the replayed one, so `why` can still walk into the graph.
            result.version, result.aliases = traced.version + 1, [Alias(traced, exact=False)]
            run.tensors.append(result)
    if differences:
        more = f", and {len(differences) - 1} more" if len(differences) > 1 else ""
        run.disagreement = (
            f"The node-by-node replay disagrees with the real run: {differences[0]}{more}. "
            "Random ops, fused kernels or widened float16 can do this. "
            "The results are the real run's; every other tensor is the replay's."
        )


def _difference(real: Value, replayed: Value) -> str | None:
    """How the two values differ, as the end of a sentence; None if they agree within rounding."""
    if real.shape != replayed.shape:
        return f"has shape {list(real.shape)}, not {list(replayed.shape)}"
    if is_sequence(real):
        pairs = zip(real, replayed, strict=True)
        return next(filter(None, (_difference(np.asarray(a), np.asarray(b)) for a, b in pairs)), None)
    if not is_inexact(dtype_name(real)):
        return None if np.array_equal(real, replayed) else "has other elements"
    real_numbers, replayed_numbers = widened(real), widened(replayed)
    gap = _largest_gap(real_numbers, replayed_numbers)
    if not math.isfinite(gap):  # only then need the elements be looked at one by one
        finite = np.isfinite(real_numbers)
        if np.isfinite(replayed_numbers).all() and not finite.all():
            return "is finite only in the replay"
        if not np.array_equal(finite, np.isfinite(replayed_numbers)):
            return "is finite only in the real run" if finite.all() else "has its NaN or Inf elsewhere"
        if not np.array_equal(np.isnan(real_numbers), np.isnan(replayed_numbers)):
            return "has NaN and Inf in other places"
        real_numbers = real_numbers[finite]
        gap = _largest_gap(real_numbers, replayed_numbers[finite])
    if gap <= _NEGLIGIBLE:
        return None
    allowed = _ROUNDING.get(real.itemsize, _FULL_PRECISION_ROUNDING) * float(np.abs(real_numbers).max()) + _NEGLIGIBLE
    return f"differs by up to {gap:.3g}" if gap > allowed else None


def _largest_gap(real_numbers: Value, replayed_numbers: Value) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(real_numbers - replayed_numbers).max(initial=0))
