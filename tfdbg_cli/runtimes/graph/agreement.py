"""Compares a node-by-node replay with the program's own run, which always has the last word."""

import math
from collections.abc import Mapping

import numpy as np

from tfdbg_cli.trace.edits import set_value
from tfdbg_cli.trace.model import Alias, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, dtype_name, is_inexact, is_sequence, widened

# As a share of the largest element, by bytes per element: what fusing and reordering kernels can explain.
_ROUNDING = {1: 0.25, 2: 0.03}
_FULL_PRECISION_ROUNDING = 1e-3
_NEGLIGIBLE = 1e-7


def adopt_results(run: Run, real: Mapping[str, Value], replayed: Mapping[str, Tensor]) -> None:
    """Make the program's own values the run's results, and note where the replay gave others."""
    differences = []
    for name, value in real.items():
        twin = replayed.get(name)
        difference = _difference(value, twin.value()) if twin else None
        if twin and not difference:
            if twin.producer:
                set_value(twin, value.copy())
            run.results.append(twin)
            continue
        result = Tensor.of(name, value.copy())
        run.results.append(result)
        if twin:
            differences.append(f"{name} {difference}")
            result.version, result.aliases = twin.version + 1, [Alias(twin, exact=False)]
            run.tensors.append(result)
    if differences:
        more = f", and {len(differences) - 1} more" if len(differences) > 1 else ""
        run.disagreement = (
            f"The node-by-node replay disagrees with the real run: {differences[0]}{more}. "
            "Random ops, fused kernels or widened float16 can do this. "
            "The results are the real run's; every other tensor is the replay's."
        )


def _difference(real: Value, replayed: Value) -> str | None:
    if real.shape != replayed.shape:
        return f"has shape {list(real.shape)}, not {list(replayed.shape)}"
    if is_sequence(real):
        pairs = zip(real, replayed, strict=True)
        return next(filter(None, (_difference(np.asarray(a), np.asarray(b)) for a, b in pairs)), None)
    if not is_inexact(dtype_name(real)):
        return None if np.array_equal(real, replayed) else "has other elements"
    ours, theirs = widened(real), widened(replayed)
    gap = _largest_gap(ours, theirs)
    if not math.isfinite(gap):  # only then need the elements be looked at one by one
        finite = np.isfinite(ours)
        if not np.array_equal(finite, np.isfinite(theirs)):
            return "is finite only in the real run" if finite.all() else "has its NaN or Inf elsewhere"
        if not np.array_equal(np.isnan(ours), np.isnan(theirs)):
            return "has NaN and Inf in other places"
        ours = ours[finite]
        gap = _largest_gap(ours, theirs[finite])
    if gap <= _NEGLIGIBLE:
        return None
    allowed = _ROUNDING.get(real.itemsize, _FULL_PRECISION_ROUNDING) * float(np.abs(ours).max()) + _NEGLIGIBLE
    return f"differs by up to {gap:.3g}" if gap > allowed else None


def _largest_gap(ours: Value, theirs: Value) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(ours - theirs).max(initial=0))
