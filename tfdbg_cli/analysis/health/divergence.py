"""Finds the first step at which two jobs' health figures part. A light recording has nothing else to compare."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfdbg_cli.analysis.diff.tolerance import FLOAT32, Tolerance
from tfdbg_cli.trace.health import HealthEntry, StepHealth

_CURVES = {"lr": "the learning rate", "loss": "the loss", "grad_norm": "the gradient norm"}


class FigurePair(NamedTuple):
    name: str  # a field of StepHealth, or `WEIGHT.grad`
    words: str
    a: float | None  # None for a weight that has no gradient
    b: float | None
    scale: float = 0.0  # a difference is small beside this, as well as beside the figures themselves

    def differs(self, rtol: float, atol: float) -> bool:
        a, b = self.a, self.b
        if a is None or b is None:
            return True
        if math.isnan(a) and math.isnan(b):
            return False
        return not math.isclose(a, b, rel_tol=rtol, abs_tol=atol + rtol * self.scale)


@dataclass(frozen=True)
class LogComparison:
    steps: Sequence[int]  # that both jobs have figures for
    diverges_at: int | None  # the first step that differs by more than the tolerance
    differences: Sequence[FigurePair]  # at that step
    identical_until: int | None  # the last step up to which nothing differs at all


def compare_logs(first: Sequence[HealthEntry], second: Sequence[HealthEntry], tolerance: Tolerance) -> LogComparison:
    theirs = {entry.step: entry.health for entry in second}
    shared = [(entry.step, list(_pairs(entry.health, theirs[entry.step]))) for entry in first if entry.step in theirs]
    shared = [(step, pairs) for step, pairs in shared if pairs]
    steps = [step for step, _ in shared]
    rtol, atol = FLOAT32.run if tolerance.rtol is None else tolerance.rtol, tolerance.atol or 0.0
    identical_until, is_identical = None, True
    for step, pairs in shared:
        if differences := [pair for pair in pairs if pair.differs(rtol, atol)]:
            return LogComparison(steps, step, differences, identical_until)
        is_identical = is_identical and not any(pair.differs(0, 0) for pair in pairs)
        if is_identical:
            identical_until = step
    return LogComparison(steps, None, (), identical_until)


def _pairs(first: StepHealth, second: StepHealth) -> Iterator[FigurePair]:
    for name, words in _CURVES.items():
        a, b = getattr(first, name), getattr(second, name)
        if a is not None and b is not None:
            yield FigurePair(name, words, a, b)
    ours, theirs = (dict(zip(health.names, health.grad_norms, strict=True)) for health in (first, second))
    if ours.keys().isdisjoint(theirs):  # one side has thinned them away, or names its weights otherwise
        return
    # A gradient that is only rounding noise differs freely, so each is judged beside the whole.
    whole = first.grad_norm if first.grad_norm and math.isfinite(first.grad_norm) else 0.0
    for name in ours | theirs:
        yield FigurePair(f"{name}.grad", f"the gradient norm of {name}", ours.get(name), theirs.get(name), whole)
