"""Tests on values for what a cast or an integer op has lost."""

from dataclasses import dataclass

import numpy as np

from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value, widened

# The largest count up to which each narrow floating-point dtype holds every integer.
EXACT_UP_TO = {"bfloat16": 256, "float16": 2048}
_ARITHMETIC: dict[OpKind, np.ufunc] = {OpKind.ADD: np.add, OpKind.SUBTRACT: np.subtract, OpKind.MULTIPLY: np.multiply}
_FEWEST_POSITIONS = 8


@dataclass(frozen=True)
class Loss:
    """The largest of the elements that were changed, and how many there were."""

    before: float
    after: float
    count: int
    total: int

    @classmethod
    def among(cls, before: Value, after: Value, is_changed: Value) -> "Loss | None":
        if not is_changed.any():
            return None
        at = int(np.where(is_changed, np.abs(before), -1).argmax())
        return cls(float(before.flat[at]), float(after.flat[at]), int(is_changed.sum()), is_changed.size)


def first_row(value: Value) -> Value:
    """The elements along the last axis that is longer than 1."""
    squeezed = value.squeeze()
    return widened(squeezed[(0,) * (squeezed.ndim - 1)] if squeezed.ndim > 1 else squeezed.reshape(-1)).astype(float)


def rounded_count(stored: Value) -> Loss | None:
    """Whether a tensor is 0, 1, 2 ..., or the same from another start, rounded until neighbours have merged."""
    row = first_row(stored)
    if row.size < _FEWEST_POSITIONS or row[1] != row[0] + 1:
        return None
    return merged_positions(row[0] + np.arange(row.size), stored.dtype, row)


def merged_positions(positions: Value, dtype: np.dtype[np.generic], stored: Value | None = None) -> Loss | None:
    """Whether these are consecutive integers, of which the dtype merges some."""
    if positions.size < _FEWEST_POSITIONS or positions[0] % 1 or not (np.diff(positions) == 1).all():
        return None
    rounded = positions.astype(dtype).astype(float)
    # A kernel may round at each of several additions, and so be off by a step or two of the dtype.
    if stored is not None and not (np.allclose(stored, rounded, rtol=2**-6) and (np.diff(stored) == 0).any()):
        return None
    return Loss.among(positions, rounded, rounded != positions)


def wrapped(kind: OpKind, operands: list[Value], result: Value) -> Loss | None:
    """For a cast to an integer dtype, or arithmetic in one: the elements whose exact result does not fit."""
    exact = [widened(operand).astype(float) for operand in operands]
    before = np.broadcast_to(exact[0] if kind is OpKind.CAST else _ARITHMETIC[kind](*exact), result.shape)
    limits = np.iinfo(result.dtype)
    return Loss.among(before, result, np.isfinite(before) & ((before <= limits.min - 1) | (before >= limits.max + 1)))


def truncated(before: Value) -> Loss | None:
    exact = widened(before).astype(float)
    return Loss.among(exact, np.trunc(exact), np.isfinite(exact) & (exact != np.trunc(exact)))
