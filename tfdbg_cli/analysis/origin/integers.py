"""Follows a fault back through integers, which hold no NaN to follow: to a NaN that was cast, or to a wrap-around."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, Hop, Origin
from tfdbg_cli.analysis.origin.exact import ExactValues, beyond_range, is_integer
from tfdbg_cli.analysis.origin.lineage import ancestors, name_and_line
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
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
    wraps, values, is_complete = _recomputed(execution.inputs)
    if not wraps:
        return origin
    is_complete = values.recompute(execution) and is_complete
    exact = values.exact(origin.tensor)
    if exact is not None and np.isfinite(exact[origin.index]):
        outcome = f"{name_and_line(execution)} makes {origin.kind}: {origin.cause.text}"
        return _at_wrap(wraps[0], outcome, origin.path)
    if is_complete:
        return origin
    return replace(origin, cause=replace(origin.cause, text=f"{origin.cause.text}. {_mention(wraps[0])}"))


def wrap_behind_negative_index(failed: Execution, operands: Sequence[Tensor], message: str) -> Origin | None:
    """For an op that raised: the wrap-around that made one of its integers negative."""
    integers = [operand for operand in operands if is_integer(operand.dtype)]
    wraps, values, _ = _recomputed(integers)
    for operand in integers:
        exact, real = values.exact(operand), values.real(operand)
        if wraps and exact is not None and real is not None and ((real < 0) & (exact >= 0)).any():
            lowest = real[exact >= 0].min()
            return _at_wrap(wraps[0], f"{name_and_line(failed)} is given {lowest:.0f}, and raises {message}", ())
    return None


def _recomputed(operands: Sequence[Tensor]) -> tuple[list[_Wrap], ExactValues, bool]:
    """The wrap-arounds behind the operands, the exact values since, and whether all of those could be worked out."""
    tensors = islice(ancestors(operands, _is_data), _MOST_ANCESTORS)
    makers = {tensor.producer for tensor in tensors if tensor.producer and not tensor.aliases}
    values, is_complete = ExactValues(), True
    wraps: list[_Wrap] = []
    affected: set[Tensor] = set()
    for execution in sorted(makers, key=lambda maker: (maker.run_number, maker.position)):
        output = execution.outputs[0]
        if not any(source in affected or values.exact(source) is not None for source in execution.inputs):
            if wrap := _wrap_in(execution, values):
                wraps.append(wrap)
        elif values.recompute(execution):
            continue
        elif _carries_magnitude(execution):
            affected.add(output)
            is_complete = False
    reaches = any(operand in affected or values.exact(operand) is not None for operand in operands)
    return wraps if reaches else [], values, is_complete


def _is_data(tensor: Tensor) -> bool:
    return tensor.dtype != "bool"


def _carries_magnitude(execution: Execution) -> bool:
    """False for a lookup, a remainder or an op on bits. Hashes and random generators end so, and wrap on purpose."""
    kind, dtype = execution.node.kind, execution.outputs[0].dtype
    if kind in MOVING_KINDS:
        return is_integer(dtype)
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
