"""Recomputes a stretch of a run in float64, to learn what it would have given had no number outgrown its dtype."""

import numpy as np

from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.arithmetic import Formula, formulas_for
from tfdbg_cli.trace.values import Mask, Value, is_inexact

_FIT = 0.03  # how far a formula may be from the op's real output, since float16 and bfloat16 round coarsely


class ExactValues:
    """Give it executions in the order in which they ran. Each reads the exact values of those before it."""

    def __init__(self) -> None:
        self._exact: dict[Tensor, Value] = {}  # only where it differs from the real value
        self._derived: dict[Tensor, Value] = {}  # stands in for a real value that was not kept

    def real(self, tensor: Tensor) -> Value | None:
        """What the program had, in float64."""
        for holder in (tensor, behind_aliases(tensor)):
            if holder in self._derived:
                return self._derived[holder]
            if (value := holder.value_or_none()) is not None:
                return None if value.dtype.kind in "OUSTc" else value.astype(np.float64)
        return None

    def exact(self, tensor: Tensor) -> Value | None:
        """None if it is no different from the real value, as far as is known."""
        return self._exact.get(behind_aliases(tensor))

    def forget(self, tensor: Tensor) -> None:
        self._exact.pop(tensor, None)

    def recompute(self, execution: Execution) -> bool:
        """Work out the op's first output. False if no formula fits the op, or a value that it needs was not kept."""
        formulas = formulas_for(execution) if len(execution.outputs) == 1 else []
        operands = [self.real(source) for source in execution.inputs] if formulas else []
        known = [operand for operand in operands if operand is not None]
        if not known or len(known) < len(operands):
            return False
        output = execution.outputs[0]
        real = self.real(output)
        for formula in formulas:
            plain = _evaluate(formula, known, output)
            if plain is None or not (real is None or _fits(plain, real, output.dtype)):
                continue
            if real is None:
                real = self._derived[output] = plain
            changed = [self.exact(source) for source in execution.inputs]
            inputs = [old if new is None else new for old, new in zip(known, changed, strict=True)]
            exact = _evaluate(formula, inputs, output)
            if exact is None:  # an exact index may be out of range
                return False
            affected = ((exact != plain) & ~np.isnan(exact)) | beyond_range(plain, real, output.dtype)
            if (affected & (exact != real)).any():
                self._exact[output] = np.where(affected, exact, real)
            return True
        return False


def behind_aliases(tensor: Tensor) -> Tensor:
    """The tensor whose elements this one holds whole and unchanged, or else itself."""
    while len(tensor.aliases) == 1 and tensor.aliases[0].exact and tensor.aliases[0].tensor.shape == tensor.shape:
        tensor = tensor.aliases[0].tensor
    return tensor


def is_integer(dtype: str) -> bool:
    return dtype in {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def beyond_range(plain: Value, real: Value, dtype: str) -> Mask:
    """Where the result in float64 did not fit the dtype: a float became Inf, or an integer wrapped round."""
    if is_integer(dtype):
        limits = np.iinfo(dtype)
        return np.asarray(np.isfinite(plain) & ((plain > limits.max) | (plain < limits.min)))
    return np.asarray(np.isinf(real) & np.isfinite(plain))


def _evaluate(formula: Formula, operands: list[Value], output: Tensor) -> Value | None:
    try:
        with np.errstate(all="ignore"):
            result = np.broadcast_to(formula(*operands), output.shape)
    except (TypeError, ValueError):
        return None
    return np.asarray(result if is_inexact(output.dtype) else np.trunc(result), np.float64)


def _fits(plain: Value, real: Value, dtype: str) -> bool:
    """Whether a formula gave what the op gave, wherever the dtype could hold the result."""
    compared = np.isfinite(plain) & np.isfinite(real) & ~beyond_range(plain, real, dtype)
    if is_inexact(dtype) and (np.isinf(plain) & np.isfinite(real)).any():
        return False
    scale = np.abs(real[compared]).max(initial=0)
    return bool(np.allclose(plain[compared], real[compared], _FIT, _FIT * scale + 1e-7))
