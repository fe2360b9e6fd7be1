"""Explains why an op made a NaN or an Inf from its inputs: a code, a sentence and advice."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, NonFinite
from tfdbg_cli.analysis.origin.elements import holds
from tfdbg_cli.trace.model import Execution, Mark, Phase, Role, Tensor
from tfdbg_cli.trace.op_details import compiler_of
from tfdbg_cli.trace.op_kind import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.values import dtype_name, largest_finite, widened

Index = tuple[int, ...] | None


def cause_of(tensor: Tensor, kind: NonFinite, index: Index) -> Cause:
    """Why the element at `index` is non-finite, for a tensor that the walk has found to be an origin."""
    execution = tensor.producer
    if Mark.INJECTED in tensor.marks:
        return Cause(CauseCode.INJECTED, f"you injected the {kind}", "inject --undo takes it back")
    if execution and (compiler := compiler_of(execution.node)):
        return Cause(
            CauseCode.COMPILED_ONLY,
            f"only the compiled code has this {kind}: it is there under {compiler}, "
            "and not when the same ops run one by one",
            "keep this line out of the compiled code, and see the rest with: tfdbg diff --compiled SCRIPT",
        )
    if execution is None or execution.node.kind is OpKind.CONSTANT:
        return _stored_cause(tensor, kind)
    if any(Mark.UNINITIALISED in source.marks for source in tensor.sources()):
        return Cause(
            CauseCode.UNINITIALIZED_MEMORY,
            "it reads memory that was never written",
            "start from zeros, or fill every element first",
        )
    if execution.node.kind is OpKind.COLLECTIVE:
        return Cause(
            CauseCode.OTHER_RANK,
            f"another rank sent the {kind}, or the sum over ranks overflowed",
            "see the other ranks' reports; on a recording (tfdbg record), why follows it there",
        )
    operands = operands_at(execution, index)
    numbers = [number for number in operands if isinstance(number, float)]
    known = numbers if len(numbers) == len(operands) else []
    if _is_half_precision_update(tensor, execution, operands):
        return _EPSILON_LOST
    cause = _from_numbers(execution.node.kind, known) if known else None
    if cause is None:
        cause = _nan_cause(execution, known) if kind is NonFinite.NAN else _overflow(tensor, execution, index, known)
    forward = execution.node.forward
    if execution.node.phase is Phase.BACKWARD and forward:
        advice = _DERIVATIVE_ADVICE.get(forward.kind, cause.advice)
        return Cause(cause.code, f"{cause.text}, in the derivative of {forward.op}", advice)
    return cause


def operands_at(execution: Execution, index: Index) -> list[float | complex | None]:
    """Each input's element at an output index, where the op is elementwise and the value was kept."""
    return [_element(execution, source, index) for source in execution.inputs]


def _element(execution: Execution, source: Tensor, index: Index) -> float | complex | None:
    if index is None or execution.node.kind not in ELEMENTWISE_KINDS or len(source.shape) > len(index):
        return None
    value = source.value_or_none()
    if value is None or dtype_name(value) in ("string", "sequence", "none"):
        return None
    at = tuple(0 if size == 1 else i for size, i in zip(value.shape, index[len(index) - value.ndim :], strict=True))
    if any(i >= size for i, size in zip(at, value.shape, strict=True)):
        return None
    number = widened(np.asarray(value[at])).item()
    return number if isinstance(number, complex) else float(number)


_STEEP_AT_ZERO = (OpKind.SQRT, OpKind.RSQRT, OpKind.LOG, OpKind.POWER, OpKind.REDUCE, OpKind.DIVIDE)
_DERIVATIVE_ADVICE = dict.fromkeys(
    _STEEP_AT_ZERO, "the slope is infinite at 0: add a small epsilon to the forward op's input, or clamp it"
) | {OpKind.UNIT_DOMAIN: "the slope is infinite at -1 and 1: clamp the forward op's input to a little less"}
_KEEP_POSITIVE = "clamp the input to a small positive minimum, or find why it is not positive"
_GUARD_DIVISOR = "add a small epsilon to the divisor, or find why it is 0"
_FINITE_MASK = "mask with where, or with a large finite number, in place of arithmetic on Inf"
_EMPTY_ROW = "leave at least one position of each row unmasked, or mask with the lowest finite number"
_EPSILON_LOST = Cause(
    CauseCode.EPSILON_UNDERFLOW,
    "division by 0: the optimizer's epsilon and a small squared gradient both round to 0 in float16",
    "keep the weights in float32 and use autocast, or raise epsilon to 1e-4 or more",
)


def _is_half_precision_update(tensor: Tensor, execution: Execution, operands: Sequence[object]) -> bool:
    """Whether a float16 optimizer divided by 0. A fused update, such as addcdiv, has its divisor as the third input."""
    node = execution.node
    if node.phase is not Phase.OPTIMIZER or tensor.dtype != "float16":
        return False
    divisors = {OpKind.DIVIDE: operands[1:2], OpKind.ELEMENTWISE: operands[2:3]}.get(node.kind, ())
    return 0 in divisors and not any(holds(source, NonFinite.INF) for source in execution.inputs)


def _stored_cause(tensor: Tensor, kind: NonFinite) -> Cause:
    if tensor.role is Role.FEED:
        return Cause(
            CauseCode.NONFINITE_FEED,
            f"a bad feed: the {kind} came in with the data",
            "check the code that prepares this input",
        )
    if tensor.role is Role.WEIGHT:
        return Cause(
            CauseCode.NONFINITE_WEIGHT,
            f"a bad weight: it held the {kind} before the run began",
            "check the checkpoint, and the training or conversion that wrote it",
        )
    return Cause(
        CauseCode.NONFINITE_CONSTANT,
        f"a bad constant: the program holds the {kind}",
        "check where this constant comes from",
    )


def _from_numbers(kind: OpKind, numbers: Sequence[float]) -> Cause | None:
    """The cause, if the op is undefined or infinite at exactly these operands."""
    x, y = numbers[0], numbers[min(1, len(numbers) - 1)]
    match kind:
        case OpKind.LOG if x == 0:
            return Cause(
                CauseCode.LOG_OF_ZERO, "log of 0", "add a small epsilon, or use log_softmax or a loss that takes logits"
            )
        case OpKind.LOG | OpKind.SQRT | OpKind.RSQRT if x < 0:
            name = "log" if kind is OpKind.LOG else "square root"
            return Cause(CauseCode.OUT_OF_DOMAIN, f"{name} of a negative number, {x:.4g}", _KEEP_POSITIVE)
        case OpKind.LOG1P if x <= -1:
            code = CauseCode.LOG_OF_ZERO if x == -1 else CauseCode.OUT_OF_DOMAIN
            return Cause(code, f"log of {1 + x:.4g}, as log1p({x:.4g})", "clamp the input above -1")
        case OpKind.RSQRT | OpKind.RECIPROCAL if x == 0:
            return Cause(CauseCode.DIVISION_BY_ZERO, "division by 0: 1/0", _GUARD_DIVISOR)
        case OpKind.DIVIDE if x == y == 0 and len(numbers) > 1:
            return Cause(CauseCode.ZERO_OVER_ZERO, "0/0", _GUARD_DIVISOR)
        case OpKind.DIVIDE if y == 0 and len(numbers) > 1:
            return Cause(CauseCode.DIVISION_BY_ZERO, f"division by 0: {x:.4g}/0", _GUARD_DIVISOR)
        case OpKind.POWER if x == 0 and y < 0:
            return Cause(CauseCode.DIVISION_BY_ZERO, f"division by 0: 0 to the power {y:.4g}", _GUARD_DIVISOR)
        case OpKind.POWER if x < 0 and len(numbers) > 1 and not y.is_integer():
            return Cause(
                CauseCode.OUT_OF_DOMAIN, f"a negative number to a fractional power: {x:.4g} ** {y:.4g}", _KEEP_POSITIVE
            )
        case OpKind.UNIT_DOMAIN if abs(x) >= 1:
            return Cause(
                CauseCode.OUT_OF_DOMAIN,
                f"{x:.9g} is not inside (-1, 1), where this op is finite",
                "clamp the input inside (-1, 1)",
            )
    return None


def _nan_cause(execution: Execution, numbers: Sequence[float]) -> Cause:
    kind = execution.node.kind
    if not any(holds(source, NonFinite.INF) for source in execution.inputs):
        return _nan_from_finite(execution)
    first = execution.inputs[0].statistics()
    if kind in (OpKind.SOFTMAX, OpKind.ATTENTION) and not (first and first.posinf):
        return Cause(
            CauseCode.MASKED_ROW,
            "a row that is all -inf: every position in it is masked, so softmax divides 0 by 0",
            _EMPTY_ROW,
        )
    if kind is OpKind.SUBTRACT and list(numbers) == [-math.inf] * 2:
        return Cause(CauseCode.MASKED_ROW, "-inf minus -inf, as when softmax meets a row that is all -inf", _EMPTY_ROW)
    words = {
        OpKind.ADD: "inf plus -inf",
        OpKind.SUBTRACT: "inf minus inf",
        OpKind.MULTIPLY: "0 times inf",
        OpKind.DIVIDE: "inf/inf",
        OpKind.MATMUL: "0 times inf, or inf plus -inf, inside the sum of products",
    }
    return Cause(
        CauseCode.INF_ARITHMETIC,
        words.get(kind, "it turns an Inf that the program wrote on purpose into NaN"),
        _FINITE_MASK,
    )


def _nan_from_finite(execution: Execution) -> Cause:
    kind = execution.node.kind
    if any(0 in source.shape for source in execution.inputs):
        return Cause(CauseCode.EMPTY_INPUT, "0/0: its input has no elements", "handle the empty case before this op")
    if kind is OpKind.MOVE:
        return Cause(
            CauseCode.INDEX_OUT_OF_RANGE,
            "it filled a place with NaN, as for an index out of range",
            "check the indices against the size",
        )
    if kind is OpKind.NORMALIZE:
        return Cause(
            CauseCode.INVALID_VARIANCE,
            "the variance is 0, negative or too large for the dtype",
            "check epsilon and the input's scale",
        )
    if kind in (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ATTENTION):
        return Cause(
            CauseCode.PARTIAL_SUM_OVERFLOW,
            "partial sums overflowed to both inf and -inf",
            "scale the inputs down, or use a wider dtype",
        )
    if kind not in ELEMENTWISE_KINDS and (kind is OpKind.REDUCE or not execution.outputs[0].shape):
        return Cause(
            CauseCode.EMPTY_REDUCTION,
            "probably 0/0, as in a mean over no elements or the deviation of one",
            "check whether every target is ignored or masked, or the batch has a single sample",
        )
    return Cause(
        CauseCode.UNEXPLAINED_NAN,
        "the op is undefined for these inputs, though all are finite",
        "look at the inputs at that element",
    )


_EXACT: dict[OpKind, Callable[..., object]] = {
    OpKind.ADD: np.add,
    OpKind.SUBTRACT: np.subtract,
    OpKind.MULTIPLY: np.multiply,
    OpKind.DIVIDE: np.divide,
    OpKind.POWER: np.power,
}


def _overflow(tensor: Tensor, execution: Execution, index: Index, numbers: Sequence[float]) -> Cause:
    kind = execution.node.kind
    if kind is OpKind.ELEMENTWISE and 0 in numbers:
        return Cause(
            CauseCode.DIVISION_BY_ZERO,
            "division by 0: an input is 0 there",
            "add a small epsilon to it, or find why it is 0",
        )
    is_opaque = kind is OpKind.OTHER or (kind is OpKind.ELEMENTWISE and max(map(abs, numbers), default=0) <= 1)
    if is_opaque or not tensor.dtype.startswith(("float", "bfloat")):
        return Cause(
            CauseCode.UNEXPLAINED_INF, "an overflow or a division by 0 inside the op", "look at the range of its inputs"
        )
    if not numbers and kind in (OpKind.LOG, OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.RSQRT):
        return Cause(CauseCode.NEAR_ZERO_INPUT, "an input of 0, or nearly 0", "add a small epsilon to it")
    largest = largest_finite(tensor.dtype)
    exact = _exact_result(execution, index, numbers)
    subject = f"exp({numbers[0]:.4g})" if kind is OpKind.EXP and numbers else "the result"
    if exact is not None and abs(exact) > largest:
        subject = f"{exact:.0f}" if 1e3 < abs(exact) < 1e7 else f"{exact:.4g}"
    if largest < 1e6:
        advice = "keep this node in float32, or scale its input down"
    elif kind is OpKind.EXP:
        advice = "subtract the maximum before exp, or work with logarithms"
    else:
        advice = "find where its input grew so large; in training, lower the learning rate or clip gradients"
    return Cause(
        CauseCode.OVERFLOW, f"overflow of {tensor.dtype}: {subject} is beyond {largest:.5g}, its largest number", advice
    )


def _exact_result(execution: Execution, index: Index, numbers: Sequence[float]) -> float | None:
    """The overflowing element, recomputed in float64, where the op is simple enough."""
    kind = execution.node.kind
    with np.errstate(all="ignore"):
        if kind is OpKind.CAST and numbers:
            exact = numbers[0]
        elif kind in _EXACT and len(numbers) == 2:
            exact = float(np.asarray(_EXACT[kind](*numbers)))
        elif kind is OpKind.MATMUL and index is not None:
            exact = _dot_product(execution, index)
        else:
            return None
    return exact if math.isfinite(exact) else None


def _dot_product(execution: Execution, index: tuple[int, ...]) -> float:
    left, right = (source.value_or_none() for source in execution.inputs[:2])
    if left is None or right is None or min(left.ndim, right.ndim) < 2:
        return math.nan
    swap_left, swap_right = execution.node.transposed
    batch_shape = execution.outputs[0].shape[:-2]
    try:
        row, column = (
            np.broadcast_to(matrix, batch_shape + matrix.shape[-2:])[index[:-2]][at].astype(np.float64)
            for matrix, at in (
                (left.mT if swap_left else left, index[-2]),
                (right if swap_right else right.mT, index[-1]),
            )
        )
        return float(row @ column)
    except (ValueError, IndexError):
        return math.nan
