"""Explains why an op made a NaN or an Inf from its inputs: a code, a sentence and advice.

A sentence states only what the op's kind and the kept values show. Otherwise it says that the cause is not known.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, NonFinite
from tfdbg_cli.analysis.origin.elements import holds
from tfdbg_cli.analysis.origin.exact import ExactValues, is_integer
from tfdbg_cli.analysis.origin.lineage import earlier_on_line
from tfdbg_cli.analysis.origin.losses import ctc_cause, labels_cause
from tfdbg_cli.analysis.origin.matrices import matrix_cause
from tfdbg_cli.analysis.origin.stored import arrival_cause, stored_cause
from tfdbg_cli.trace.model import Execution, Mark, Node, Phase, Tensor
from tfdbg_cli.trace.ops.details import Routine, arrival_of, compiler_of, inner_op, routine_of
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.values import Value, all_finite, dtype_name, largest_finite, widened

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
        return stored_cause(tensor, kind)
    if arrival := arrival_of(execution.node):
        return arrival_cause(arrival, tensor, kind)
    if any(Mark.UNINITIALISED in source.marks for source in tensor.sources()):
        return Cause(
            CauseCode.UNINITIALIZED_MEMORY,
            "it reads memory that was never written by any op that tfdbg saw",
            "start from zeros, or fill every element first",
        )
    if execution.node.kind is OpKind.COLLECTIVE:
        return Cause(
            CauseCode.OTHER_RANK,
            f"another rank sent the {kind}, or the sum over ranks overflowed",
            "see the other ranks' reports; on a recording (tfdbg record), why follows it there",
        )
    cause = routine_cause(execution) or _arithmetic_cause(tensor, execution, kind, index)
    forward = execution.node.forward if execution.node.phase is Phase.BACKWARD else None
    if (forward or cause.code in _AT_ZERO) and (decomposition := decomposition_cause(execution)):
        return decomposition
    if forward is None:
        return cause
    advice = _DERIVATIVE_ADVICE.get(forward.kind, cause.advice) if cause.code in _AT_AN_EDGE else cause.advice
    return Cause(cause.code, f"{cause.text}, in the derivative of {forward.op}", advice)


def routine_cause(execution: Execution) -> Cause | None:
    """What is wrong with the labels of a loss, or with the matrix of a solver. None for any other op."""
    match routine_of(execution.node):
        case Routine.CTC:
            return ctc_cause(execution)
        case Routine.CLASS_LOSS:
            return labels_cause(execution)
        case Routine.EIGH | Routine.SVD:  # only their derivatives suffer from repeated values
            return None
    return matrix_cause(execution)


def decomposition_cause(execution: Execution) -> Cause | None:
    """For an op inside a call such as `logdet`, or inside its derivative: what is wrong with that call's matrix."""
    forward = execution.node.forward
    for earlier in earlier_on_line(execution):
        routine = routine_of(earlier.node)
        if routine in (None, Routine.CTC, Routine.CLASS_LOSS, Routine.DEVIATION) or forward not in (None, earlier.node):
            continue
        if routine in (Routine.EIGH, Routine.SVD) and not _is_derivative_of(earlier.node, execution.node):
            continue
        if cause := matrix_cause(earlier):
            return replace(cause, text=f"in {earlier.node.op}, {cause.text}")
    return None


def _is_derivative_of(forward: Node, node: Node) -> bool:
    """A runtime that does not link a derivative to its forward op puts the two in one scope."""
    scope = forward.name.rpartition("/")[0]
    is_in_scope = bool(scope) and node.name.startswith(f"{scope}/")
    return node.phase is Phase.BACKWARD and (node.forward is forward or is_in_scope)


def _arithmetic_cause(tensor: Tensor, execution: Execution, kind: NonFinite, index: Index) -> Cause:
    operands = operands_at(execution, index)
    op_kind, slots = inner_op(execution.node) or (execution.node.kind, range(len(operands)))
    numbers = [number for number in operands if isinstance(number, float)]
    known = numbers if len(numbers) == len(operands) > max(slots, default=0) else []
    # The inner op needs only its own operands. An op such as `addcdiv_` has written over another, which is lost.
    inner = [number for slot in slots if slot < len(operands) and isinstance(number := operands[slot], float)]
    cause = _from_numbers(op_kind, inner) if inner and len(inner) == len(slots) else None
    if cause is None:
        return _nan_cause(execution, known) if kind is NonFinite.NAN else _inf_cause(tensor, execution, index, known)
    if op_kind is OpKind.DIVIDE and execution.node.phase is Phase.OPTIMIZER and tensor.dtype == "float16":
        return _EPSILON_LOST
    if cause.code is CauseCode.ZERO_OVER_ZERO and _is_count(execution.inputs[slots[1]]):
        return Cause(
            cause.code,
            "0/0: the divisor counts the elements that are not masked or ignored, and there are none",
            "skip such a batch, or divide by a count of at least 1",
        )
    return cause


def _is_count(tensor: Tensor) -> bool:
    """Whether it is the sum of a boolean mask, with only casts and reshapes between."""
    is_summed = False
    while tensor.dtype != "bool":
        maker = tensor.producer
        if not (maker and maker.inputs and maker.node.kind in (OpKind.REDUCE, OpKind.CAST, OpKind.RESHAPE)):
            return False
        is_summed |= maker.node.kind is OpKind.REDUCE
        tensor = maker.inputs[0]
    return is_summed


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
_SCALE_DOWN = "scale the inputs down, or use a wider dtype"
_AT_ZERO = {CauseCode.DIVISION_BY_ZERO, CauseCode.ZERO_OVER_ZERO, CauseCode.NEAR_ZERO_INPUT, CauseCode.LOG_OF_ZERO}
_AT_AN_EDGE = {*_AT_ZERO, CauseCode.OUT_OF_DOMAIN}
_EPSILON_LOST = Cause(
    CauseCode.EPSILON_UNDERFLOW,
    "division by 0 in the update, as when the optimizer's epsilon and a small squared gradient both round to 0 in "
    "float16",
    "keep the weights in float32 and use autocast, or raise epsilon to 1e-4 or more",
)
_UNEXPLAINED_NAN = Cause(
    CauseCode.UNEXPLAINED_NAN,
    "the cause is not known: the op made NaN though all its inputs are finite",
    "check its inputs against what the op is defined for; repro writes it out as a small program",
)
_UNEXPLAINED_INF = Cause(
    CauseCode.UNEXPLAINED_INF,
    "the cause is not known: the op made Inf though all its inputs are finite",
    "look for very large inputs, and for zeros that it may divide by or take the log of",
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
    scores = execution.inputs[:1] if kind is OpKind.SOFTMAX else execution.inputs[3:4]
    infinite = [source for source in execution.inputs if holds(source, NonFinite.INF)]
    is_masked = list(scores) == infinite and (stats := infinite[0].statistics()) is not None and not stats.posinf
    if kind in (OpKind.SOFTMAX, OpKind.ATTENTION) and is_masked:
        return Cause(
            CauseCode.MASKED_ROW,
            "a row that is all -inf: every position in it is masked, so softmax divides 0 by 0",
            _EMPTY_ROW,
        )
    if kind is OpKind.SUBTRACT and list(numbers) == [-math.inf] * 2:
        return Cause(CauseCode.MASKED_ROW, "-inf minus -inf, as when softmax meets a row that is all -inf", _EMPTY_ROW)
    if kind is OpKind.DIVIDE and len(numbers) == 2 and all(map(math.isinf, numbers)):
        return Cause(CauseCode.INF_ARITHMETIC, "inf/inf", _FINITE_MASK)
    words = {
        OpKind.ADD: "inf plus -inf",
        OpKind.SUBTRACT: "inf minus inf",
        OpKind.MULTIPLY: "0 times inf",
        OpKind.MATMUL: "0 times inf, or inf plus -inf, inside the sum of products",
    }
    return Cause(
        CauseCode.INF_ARITHMETIC,
        words.get(kind, "it turns an Inf that the program wrote on purpose into NaN"),
        _FINITE_MASK,
    )


def _nan_from_finite(execution: Execution) -> Cause:
    node, inputs = execution.node, execution.inputs
    if inputs and 0 in inputs[0].shape:
        return Cause(CauseCode.EMPTY_INPUT, "0/0: its input has no elements", "handle the empty case before this op")
    if routine_of(node) is Routine.DEVIATION and math.prod(inputs[0].shape) == math.prod(execution.outputs[0].shape):
        return Cause(
            CauseCode.EMPTY_REDUCTION,
            "0/0: the deviation of a single element",
            "handle a batch of one sample, or pass correction=0",
        )
    if node.kind is OpKind.MOVE:
        return _index_cause(execution) or _UNEXPLAINED_NAN
    if node.kind is OpKind.NORMALIZE:
        return _variance_cause(execution) or _UNEXPLAINED_NAN
    if node.kind in (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ATTENTION, OpKind.REDUCE) and _can_overflow(execution):
        text = f"its inputs are so large that sums inside it overflow {execution.outputs[0].dtype}"
        return Cause(CauseCode.PARTIAL_SUM_OVERFLOW, text, _SCALE_DOWN)
    return _UNEXPLAINED_NAN


def _index_cause(execution: Execution) -> Cause | None:
    """The indices are to blame if the op gives no NaN once they are all 0."""
    values = [value for source in execution.inputs if (value := source.value_or_none()) is not None]
    indices = [value for value in values[1:] if is_integer(dtype_name(value)) and value.size]
    if execution.rerun is None or len(values) < len(execution.inputs) or not indices:
        return None
    zeroed = [np.zeros_like(value) if value is indices[0] else value for value in values]
    try:
        if not all(map(all_finite, execution.rerun(zeroed))):
            return None
    except Exception:  # each runtime has its own exceptions
        return None
    return Cause(
        CauseCode.INDEX_OUT_OF_RANGE,
        f"an index or a label is out of range, so it filled a place with NaN: they run from {indices[0].min()} to "
        f"{indices[0].max()}, and the tensor's shape is {list(values[0].shape)}",
        "check the indices against the size, or the labels against the number of classes",
    )


def _variance_cause(execution: Execution) -> Cause | None:
    data, axes = execution.inputs[0].value_or_none(), execution.node.axes
    stored = execution.inputs[-1].statistics() if len(execution.inputs) > 2 and not axes else None
    if stored and stored.min is not None and stored.min <= 0:
        text = f"the stored variance, {execution.inputs[-1].name}, is as low as {stored.min:.4g}"
    elif data is not None and _can_overflow(execution):
        text = f"the input is so large that its variance overflows {execution.outputs[0].dtype}"
    elif data is not None and axes and not data.astype(np.float64).var(axis=axes).all():
        text = "the variance is 0, and no epsilon keeps the divisor above 0"
    else:
        return None
    return Cause(CauseCode.INVALID_VARIANCE, text, "check epsilon, the stored statistics and the input's scale")


def _can_overflow(execution: Execution) -> bool:
    """Whether the inputs are large enough for a sum of their products, or of their squares, to overflow."""
    dtype = execution.outputs[0].dtype
    is_product = execution.node.kind in (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ATTENTION)
    factors = execution.inputs[:2] if is_product else [*execution.inputs[:1]] * 2
    known = [stats for source in factors if (stats := source.statistics())]
    if len(known) < 2 or not dtype.startswith(("float", "bfloat")):
        return False
    terms = max(stats.size for stats in known) if is_product else known[0].size / math.prod(execution.outputs[0].shape)
    return math.prod(stats.absmax or 0 for stats in known) * terms > largest_finite(dtype)


# From finite inputs, these make an Inf in no other way.
_ONLY_OVERFLOW = {OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY, OpKind.EXP, OpKind.CAST, OpKind.DEQUANTIZE}
_ONLY_OVERFLOW |= {OpKind.MATMUL, OpKind.CONVOLUTION}


def _inf_cause(tensor: Tensor, execution: Execution, index: Index, numbers: Sequence[float]) -> Cause:
    kind = execution.node.kind
    if not tensor.dtype.startswith(("float", "bfloat")):
        return _UNEXPLAINED_INF
    if not numbers and kind in (OpKind.LOG, OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.RSQRT):
        culprit = "a divisor that is 0, or too small for its numerator"
        text = f"{culprit if kind is OpKind.DIVIDE else 'an input of 0, or nearly 0'}; the operands were not kept"
        return Cause(CauseCode.NEAR_ZERO_INPUT, text, "add a small epsilon to it")
    largest, exact = largest_finite(tensor.dtype), _exact_result(tensor, execution, index)
    is_arithmetic = kind in _ONLY_OVERFLOW or (numbers and kind in (OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.POWER))
    is_large = max(map(abs, numbers)) > math.sqrt(largest) if numbers else _can_overflow(execution)
    if not (is_arithmetic or exact is not None or (is_large and kind is not OpKind.OTHER)):
        return _UNEXPLAINED_INF
    subject = "the result"
    if kind is OpKind.EXP and numbers:
        subject = f"exp({numbers[0]:.4g})"
    elif exact is not None and abs(exact) > largest:
        subject = f"{exact:.0f}" if 1e3 < abs(exact) < 1e7 else f"{exact:.4g}"
    elif exact is not None:
        subject = "a number inside the op"
    if largest < 1e6:
        advice = "keep this node in float32, or scale its input down"
    elif kind is OpKind.EXP:
        advice = "subtract the maximum before exp, or work with logarithms"
    else:
        advice = "find where its input grew so large; in training, lower the learning rate or clip gradients"
    return Cause(
        CauseCode.OVERFLOW, f"overflow of {tensor.dtype}: {subject} is beyond {largest:.5g}, its largest number", advice
    )


def _exact_result(tensor: Tensor, execution: Execution, index: Index) -> float | None:
    """The overflowing element, recomputed in float64: by tfdbg if the op is simple, and otherwise by its runtime."""
    if index is None:
        return None
    values = ExactValues()
    exact = values.exact(tensor) if values.recompute(execution) else _rerun_in_float64(tensor, execution)
    return float(exact[index]) if exact is not None and np.isfinite(exact[index]) else None


def _rerun_in_float64(tensor: Tensor, execution: Execution) -> Value | None:
    values = [value for source in execution.inputs if (value := source.value_or_none()) is not None]
    if execution.rerun is None or len(values) < len(execution.inputs):
        return None
    try:
        wide = [value.astype(np.float64) if dtype_name(value) == tensor.dtype else value for value in values]
        result = execution.rerun(wide)[tensor.slot]
    except Exception:  # many kernels are built for one dtype, and each runtime has its own exceptions
        return None
    return result if (result.dtype, result.shape) == (np.dtype(np.float64), tensor.shape) else None
