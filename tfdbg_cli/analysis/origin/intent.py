"""Tells an Inf that the program wrote on purpose from an accident."""

import math

from tfdbg_cli.analysis.origin.integers import has_wrapped
from tfdbg_cli.trace.model import Mark, Role, Tensor
from tfdbg_cli.trace.ops.details import Routine, arrival_of, routine_of
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import is_inexact, largest_finite

_LARGEST_HANDWRITTEN_CONSTANT = 16  # elements; a larger one may be a weight stored as a constant
_MOST_MASK_ANCESTORS = 64
_MASK_ARITHMETIC = {
    *MOVING_KINDS,
    *(OpKind.CAST, OpKind.SELECT, OpKind.ELEMENTWISE, OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY),
}


def is_deliberate(tensor: Tensor) -> bool:
    """Whether the program meant the Inf that first appears in this tensor.

    It did if the Inf is a literal or a fill, the log of a 0/1 mask, a sum or cast of the lowest finite number, or in a
    stored tensor that looks like a mask or a bound. So a bias of zeros with one -inf passes for a mask.
    """
    if Mark.INJECTED in tensor.marks:
        return False
    stats, execution = tensor.statistics(), tensor.producer
    if tensor.role is Role.CONSTANT or (execution and execution.node.kind is OpKind.CONSTANT):
        return stats is None or stats.size <= _LARGEST_HANDWRITTEN_CONSTANT or not stats.std or _is_mask(tensor, stats)
    if execution is None or arrival_of(execution.node):
        return stats is not None and _is_mask(tensor, stats)
    if routine_of(execution.node) is Routine.CTC:
        return tensor.slot > 0  # its table of scores has -inf for each path that is impossible
    kind = execution.node.kind
    if kind is OpKind.LOG:
        return bool(execution.inputs) and _is_zero_one_mask(execution.inputs[0])
    if kind in (OpKind.ADD, OpKind.CAST):
        return stats is not None and not stats.posinf and any(map(_holds_lowest_float, execution.inputs))
    # These compute nothing, so an Inf that came from none of their inputs is their own fill value.
    return kind in MOVING_KINDS or kind is OpKind.SELECT


def _is_mask(tensor: Tensor, stats: Statistics) -> bool:
    """Whether stored values look like a mask or a bound, and not like a weight or an input that has overflowed."""
    if stats.size == 1:
        return tensor.role is not Role.FEED or bool(stats.neginf)
    otherwise_zero = not stats.min and not stats.max
    if stats.posinf:
        return not stats.neginf and otherwise_zero and 1 < stats.posinf < stats.size
    return otherwise_zero or (len(tensor.shape) > 1 and stats.neginf >= max(3, stats.size / 4))


def _holds_lowest_float(tensor: Tensor) -> bool:
    """Masks are often written with the lowest finite number, which the next sum or cast takes to -inf."""
    stats = tensor.statistics() if tensor.dtype.startswith(("float", "bfloat")) else None
    return stats is not None and stats.min == -largest_finite(tensor.dtype)


def _is_zero_one_mask(tensor: Tensor) -> bool:
    """Checks how the tensor was made as well as its values, since a saturated softmax also holds only 0 and 1."""
    stats = tensor.statistics()
    if stats is None or not _is_zero_or_one(stats):
        return False
    if stats.max == 0 and not (tensor.producer and tensor.producer.node.kind is OpKind.CAST):
        return False
    pending = [tensor]
    for _ in range(_MOST_MASK_ANCESTORS):
        if not pending:
            break
        ancestor = pending.pop()
        if has_wrapped(ancestor):
            return False
        if not is_inexact(ancestor.dtype):
            continue
        if ancestor.stats is not None and not _is_zero_or_one(ancestor.stats):
            return False
        kind = ancestor.producer.node.kind if ancestor.producer and not ancestor.aliases else None
        if kind is None or kind in _MASK_ARITHMETIC:
            pending += ancestor.sources()
        elif kind not in (OpKind.CONSTANT, OpKind.RANDOM):
            return False
    return True


def _is_zero_or_one(stats: Statistics) -> bool:
    if stats.min not in (0, 1) or stats.max not in (0, 1) or stats.mean is None or stats.std is None:
        return False
    # Within [0, 1], only values at the two ends reach this variance.
    return math.isclose(stats.std**2, stats.mean * (1 - stats.mean), rel_tol=1e-9, abs_tol=1e-12)
