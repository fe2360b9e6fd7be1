"""Follows a fault back through integers, which hold no NaN to follow: to a NaN that was cast, or to a wrap-around."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, Hop, Origin
from tfdbg_cli.analysis.origin.exact import ExactValues, behind_aliases, beyond_range, is_integer
from tfdbg_cli.analysis.origin.lineage import ancestors, name_and_line
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import position_of

_MOST_ANCESTORS = 300  # tensors
_WILD = 1 << 30  # a cast makes of NaN or Inf an integer at the end of its range, and no true index is so large
_LARGEST_EXACT_INTEGER = 1 << 53  # in float64
_MAY_WRAP = {OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY, OpKind.POWER, OpKind.CAST, OpKind.ELEMENTWISE}
_MAY_WRAP |= {OpKind.REDUCE, OpKind.MATMUL}


def cast_behind_wild_index(operands: Sequence[Tensor]) -> Execution | None:
    """The cast of a NaN or an Inf from which an operand has an integer that is far too large for any index."""
    wild = [operand for operand in operands if is_integer(operand.dtype) and _is_wild(operand)]
    for tensor in islice(ancestors(wild, lambda source: is_integer(source.dtype)), _MOST_ANCESTORS):
        maker = tensor.producer
        if maker and maker.node.kind is OpKind.CAST and maker.inputs and maker.inputs[0].is_nonfinite():
            return maker
    return None


def _is_wild(tensor: Tensor) -> bool:
    stats = tensor.statistics()
    return stats is not None and (stats.absmax or 0) >= _WILD


@dataclass(frozen=True)
class _Wrap:
    """An integer result that did not fit its dtype."""

    tensor: Tensor
    index: tuple[int, ...]
    text: str


def traced_to_wrap(origin: Origin) -> Origin:
    """The origin, moved back to an integer that wrapped round if exact integers would have left its element finite.

    If that cannot be worked out, the origin stays, and its cause mentions the wrap-around.
    """
    execution = origin.execution
    if not (execution and origin.tensor and origin.tensor.producer and origin.index is not None):
        return origin
    trail = _Trail(execution.inputs)
    wrap = trail.wrap_behind(execution.inputs)
    if wrap is None:
        return origin
    is_recomputed = trail.values.recompute(execution)
    exact = trail.values.exact(origin.tensor)
    if exact is not None and np.isfinite(exact[origin.index]):
        return _at_wrap(wrap, f"{name_and_line(execution)} makes {origin.kind}: {origin.cause.text}", origin.path)
    if is_recomputed and trail.is_complete:
        return origin
    return replace(origin, cause=replace(origin.cause, text=f"{origin.cause.text}. {_mention(wrap)}"))


def has_wrapped(tensor: Tensor) -> bool:
    """Whether these integers would be others, had none wrapped round on the way to them."""
    if not is_integer(tensor.dtype):
        return False
    trail = _Trail([tensor])
    return trail.wrap_behind([tensor]) is not None


def wrap_behind_negative_index(failed: Execution, operands: Sequence[Tensor], outcome: str) -> Origin | None:
    """For an op that raised: the wrap-around that made one of its integers negative."""
    integers = [operand for operand in operands if is_integer(operand.dtype)]
    trail = _Trail(integers)
    for operand in integers:
        wrap, exact = trail.wrap_behind([operand]), trail.values.exact(operand)
        real = trail.values.real(operand) if wrap else None
        if wrap and exact is not None and real is not None and (lowest := real[exact >= 0].min(initial=0)) < 0:
            return _at_wrap(wrap, f"{name_and_line(failed)} is given {lowest:.0f}, and {outcome}", ())
    return None


class _Trail:
    """Finds the wrap-arounds behind some operands, and the exact values of what was computed from them."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        self.values = ExactValues()
        self.is_complete = True  # false if some op after a wrap-around could not be computed again
        self._wraps: dict[Tensor, _Wrap] = {}  # for each tensor that one has changed, or may have
        tensors = islice(ancestors(operands, _is_data), _MOST_ANCESTORS)
        makers = {tensor.producer for tensor in tensors if tensor.producer and not tensor.aliases}
        for execution in sorted(makers, key=lambda maker: (maker.run_number, maker.position)):
            if wrap := self._wrap_in_output(execution):
                self._wraps[execution.outputs[0]] = wrap

    def wrap_behind(self, tensors: Sequence[Tensor]) -> _Wrap | None:
        return next(filter(None, (self._wraps.get(behind_aliases(tensor)) for tensor in tensors)), None)

    def _wrap_in_output(self, execution: Execution) -> _Wrap | None:
        wrap = self.wrap_behind(execution.inputs)
        if wrap is None:
            return _wrap_in(execution, self.values)
        if self.values.recompute(execution):
            return wrap if self.values.exact(execution.outputs[0]) is not None or not self.is_complete else None
        if not _carries_magnitude(execution, [source for source in execution.inputs if self.wrap_behind([source])]):
            return None
        self.is_complete = False
        return wrap


def _is_data(tensor: Tensor) -> bool:
    return tensor.dtype != "bool"


def _carries_magnitude(execution: Execution, changed: Sequence[Tensor]) -> bool:
    """False for a lookup, a remainder or an op on bits. Hashes and random generators end so, and wrap on purpose."""
    kind, dtype = execution.node.kind, execution.outputs[0].dtype
    if kind in MOVING_KINDS:
        return any(source.dtype == dtype for source in changed)
    return not (is_integer(dtype) and kind in (OpKind.DIVIDE, OpKind.ELEMENTWISE, OpKind.OTHER))


def _wrap_in(execution: Execution, values: ExactValues) -> _Wrap | None:
    output = execution.outputs[0]
    if not (is_integer(output.dtype) and execution.node.kind in _MAY_WRAP and values.recompute(execution)):
        return None
    exact, real = values.exact(output), values.real(output)
    if exact is None or real is None:
        return None
    limits = np.iinfo(output.dtype)
    is_congruent = ((exact - real) % 2.0**limits.bits == 0) | (np.abs(exact) > _LARGEST_EXACT_INTEGER)
    wrapped = beyond_range(exact, real, output.dtype) & is_congruent
    if not wrapped.any():
        values.forget(output)
        return None
    changed_sign = wrapped & (np.sign(exact) != np.sign(real))
    at = int((changed_sign if changed_sign.any() else wrapped).argmax())
    text = f"{exact.flat[at]:.15g} does not fit {output.dtype}, and wraps round to {real.flat[at]:.15g}"
    return _Wrap(output, position_of(at, output.shape), text)


def _mention(wrap: _Wrap) -> str:
    assert wrap.tensor.producer
    return f"Its input is computed from {name_and_line(wrap.tensor.producer)}, where {wrap.text}"


def _at_wrap(wrap: _Wrap, outcome: str, path: Sequence[Hop]) -> Origin:
    cause = Cause(
        CauseCode.INTEGER_WRAP,
        f"{wrap.text}. Because of that, {outcome}",
        "cast to a float or a wider integer before this op; clamping later would only hide the fault",
    )
    return Origin(wrap.tensor.producer, wrap.tensor, cause, None, wrap.index, [Hop(wrap.tensor, None), *path])
