"""Finds an overflow that a later op turns into a finite number that is wrong.

In `h * rsqrt(mean(h ** 2))`, a square that overflows makes the result 0 where it should be near 1. In
`1 / (1 + exp(100))` the result is 0 too, but should be 4e-44, so nothing is lost. To tell the two apart, the ops after
the overflow are computed again in float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, Hop, NonFinite, Origin
from tfdbg_cli.analysis.origin.causes import cause_of
from tfdbg_cli.analysis.origin.elements import holds
from tfdbg_cli.analysis.origin.exact import ExactValues, behind_aliases
from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.analysis.origin.lineage import ancestors, name_and_line
from tfdbg_cli.trace.faults import swallowing_executions
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import tests_for_inf
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import largest_finite, position_of

# A number is wrong if it is off by this share of itself, and also by this share of its tensor's largest number.
_SHARE_OF_ITSELF, _SHARE_OF_LARGEST = 0.1, 0.01
# 1 / Inf is rightly 0 though 1 / the largest number is not. So errors up to this many times the latter are let pass.
_SATURATION_MARGIN = 64
_NEGLIGIBLE = 1e-12
_ROUNDING = 1e-6
_MOST_FINITE_OPS = 256  # recomputed in one run


@dataclass(frozen=True)
class _Effect:
    """How a tensor came to differ from its exact value."""

    path: tuple[Hop, ...]  # from the overflow to this tensor
    error: str | None = None  # in words, once some tensor on the path has been plainly wrong

    @property
    def overflow(self) -> Tensor:
        return self.path[0].tensor


def swallowed_overflows(run: Run) -> list[Origin]:
    """The overflows that made a result wrong, earliest first."""
    swallowed = [source for execution in swallowing_executions(run) for source in execution.inputs]
    suspects = set(ancestors(filter(Tensor.is_nonfinite, swallowed), Tensor.is_nonfinite))
    if not suspects:
        return []
    search = _Search(run, suspects)
    harmful: dict[Tensor, _Effect] = {}
    for effect in search.harmful_effects():
        harmful.setdefault(effect.overflow, effect)
    # A loss scaler lets the backward pass overflow, and then skips the step.
    is_skipped = any(tensor.role is Role.GRADIENT and tensor.is_nonfinite() for tensor in run.tensors)
    origins = [
        search.origin(effect)
        for overflow, effect in harmful.items()
        if overflow not in search.tested and not (is_skipped and _maker(overflow).node.phase is Phase.BACKWARD)
    ]
    return sorted(origins, key=lambda origin: origin.execution.position if origin.execution else 0)


class _Search:
    """One pass over a run, which follows each overflow among `suspects` for as long as it makes a difference."""

    def __init__(self, run: Run, suspects: set[Tensor]) -> None:
        self.tested: set[Tensor] = set()  # overflows that the program looks for itself, and so handles
        self._run, self._suspects = run, suspects
        self._values = ExactValues()
        self._effects: dict[Tensor, _Effect] = {}
        self._first_overflowed: dict[Tensor, tuple[int, ...]] = {}
        self._finite_ops = 0

    def harmful_effects(self) -> Iterator[_Effect]:
        """Each wrong tensor that is a result, that no op reads, or that goes on into a result by ops not followed."""
        results = {behind_aliases(result) for result in self._run.results}
        behind_results = set(ancestors(self._run.results))
        read: set[Tensor] = set()
        for execution in self._run.executions:
            sources = [source for source in map(behind_aliases, execution.inputs) if source in self._effects]
            effects = [self._effects[source] for source in sources]
            read.update(sources)
            if effects and tests_for_inf(execution):
                self.tested.update(effect.overflow for effect in effects)
            elif not self._follow(execution, effects) and behind_results.intersection(execution.outputs):
                yield from (effect for effect in effects if effect.error)
        for tensor, effect in self._effects.items():
            if effect.error and (tensor in results or tensor not in read):
                yield effect

    def _follow(self, execution: Execution, effects: list[_Effect]) -> bool:
        """Work out the effect on an op's output. False if that cannot be done, or is not worth doing."""
        output = execution.outputs[0] if execution.outputs else None
        if output is None or not (effects or output in self._suspects):
            return False
        if holds(output, NonFinite.NAN):  # the search for NaN takes over, and the whole model need not be recomputed
            return False
        if not effects and is_deliberate(output):
            return False
        if not output.is_nonfinite():
            self._finite_ops += 1
            if execution.node.kind in (OpKind.REDUCE, OpKind.MATMUL) or self._finite_ops > _MOST_FINITE_OPS:
                return False
        if not self._values.recompute(execution):
            return False
        exact, real = self._values.exact(output), self._values.real(output)
        if exact is None or real is None:
            return True
        before = max(effects, key=lambda effect: bool(effect.error), default=_Effect(()))
        path = (*before.path, Hop(output, NonFinite.INF if output.is_nonfinite() else None))
        with np.errstate(all="ignore"):
            gap = np.where(np.isfinite(real) & np.isfinite(exact), np.abs(exact - real), 0)
        if not effects:
            self._first_overflowed[output] = position_of(int((np.isinf(real) & (exact != real)).argmax()), output.shape)
        if before.error and (gap > _ROUNDING * np.abs(exact)).any():
            self._effects[output] = _Effect(path, before.error)
            return True
        scale = np.abs(exact[np.isfinite(exact) & np.isfinite(real)]).max(initial=0)
        floor = max(_SHARE_OF_LARGEST * scale, _SATURATION_MARGIN / largest_finite(path[0].tensor.dtype), _NEGLIGIBLE)
        error = None
        if (wrong := gap > np.maximum(floor, _SHARE_OF_ITSELF * np.abs(exact))).any():
            at = int(np.where(wrong, gap, 0).argmax())
            error = f"{name_and_line(execution)} gives {real.flat[at] + 0:.4g} in place of {exact.flat[at]:.4g}"
        self._effects[output] = _Effect(path, error)
        return True

    def origin(self, effect: _Effect) -> Origin:
        overflow = effect.overflow
        index = self._first_overflowed[overflow]
        first = cause_of(overflow, NonFinite.INF, index)
        text = f"{first.text}. No result holds the Inf, but because of it {effect.error}"
        cause = Cause(CauseCode.SWALLOWED_OVERFLOW, text, first.advice)
        return Origin(overflow.producer, overflow, cause, NonFinite.INF, index, effect.path)


def _maker(tensor: Tensor) -> Execution:
    assert tensor.producer
    return tensor.producer
