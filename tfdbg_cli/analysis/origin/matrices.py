"""Explains a decomposition, a solver or a determinant that gave NaN or Inf, by measuring its matrix in float64."""

from collections.abc import Callable

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.details import Routine, matrix_of, routine_of
from tfdbg_cli.trace.values import Value, dtype_name, is_inexact

_LARGEST_SIDE = 4096  # measuring a larger matrix would take minutes
_ANY_SHAPE = (Routine.FACTORIZATION, Routine.SVD)
_ADD_JITTER = "add a small multiple of the identity (jitter) to the matrix, or work in float64"


def matrix_cause(execution: Execution) -> Cause | None:
    """What is wrong with the op's matrix, or the first such matrix of a batch. None if nothing is found."""
    routine, matrix = routine_of(execution.node), matrix_of(execution)
    value = matrix.value_or_none() if matrix else None
    if routine not in _TESTS or value is None or not value.size or max(value.shape[-2:]) > _LARGEST_SIDE:
        return None
    is_square = value.shape[-1] == value.shape[-2]
    if not (is_inexact(dtype_name(value)) and (is_square or routine in _ANY_SHAPE)):
        return None  # the op raised for that reason, and said so
    matrices = value.astype(np.complex128 if value.dtype.kind == "c" else np.float64)
    if not np.isfinite(matrices).all():
        return None
    epsilon = float(np.finfo(value.dtype if value.itemsize >= 4 else np.float16).eps)
    for position in np.ndindex(value.shape[:-2]):
        subject = f"matrix {list(position)} of the batch" if position else "the matrix"
        for test in _TESTS[routine]:
            if cause := test(matrices[position], epsilon * max(value.shape[-2:]), subject):
                return cause
    return None


def _not_definite(matrix: Value, rounding: float, subject: str) -> Cause | None:
    eigenvalues = np.linalg.eigvalsh(matrix)
    least, greatest = eigenvalues[0], eigenvalues[-1]
    if least > rounding * greatest:
        return None
    precision = " at this precision" if least > 0 else ""
    return Cause(
        CauseCode.NOT_POSITIVE_DEFINITE,
        f"{subject} is not positive definite{precision}: its eigenvalues run from {least:.3g} to {greatest:.3g}",
        _ADD_JITTER,
    )


def _singular(matrix: Value, rounding: float, subject: str) -> Cause | None:
    values = np.linalg.svd(matrix, compute_uv=False)
    rank = int(np.count_nonzero(values > rounding * values[0]))
    if rank == len(values):
        return None
    text = f"{subject} is singular at this precision: its rank is {rank}, not {len(values)}"
    return Cause(CauseCode.SINGULAR_MATRIX, text, _ADD_JITTER)


def _zero_on_diagonal(matrix: Value, rounding: float, subject: str) -> Cause | None:
    zeros = np.flatnonzero(np.diagonal(matrix) == 0)
    if not zeros.size:
        return None
    text = f"{subject} is singular: it is triangular, and element {zeros[0]} of its diagonal is 0"
    return Cause(CauseCode.SINGULAR_MATRIX, text, _ADD_JITTER)


def _negative_determinant(matrix: Value, rounding: float, subject: str) -> Cause | None:
    if np.linalg.slogdet(matrix)[0].real >= 0:
        return None
    text = f"{subject} has a negative determinant, which has no log"
    return Cause(CauseCode.OUT_OF_DOMAIN, text, "use slogdet, which returns the sign separately")


def _repeated_eigenvalues(matrix: Value, rounding: float, subject: str) -> Cause | None:
    return _repeated(np.linalg.eigvalsh(matrix), rounding, f"{subject} has a repeated eigenvalue")


def _repeated_singular_values(matrix: Value, rounding: float, subject: str) -> Cause | None:
    return _repeated(
        np.linalg.svd(matrix, compute_uv=False)[::-1], rounding, f"{subject} has a repeated singular value"
    )


def _repeated(ascending: Value, rounding: float, finding: str) -> Cause | None:
    repeats = np.flatnonzero(np.diff(ascending) <= rounding * np.abs(ascending).max())
    if not repeats.size:
        return None
    return Cause(
        CauseCode.REPEATED_EIGENVALUES,
        f"{finding}, {ascending[repeats[0]]:.4g}, and the derivative of the vectors divides by the gap between two",
        "add a little noise to the diagonal, or keep the vectors out of the loss",
    )


_TESTS: dict[Routine | None, list[Callable[[Value, float, str], Cause | None]]] = {
    Routine.CHOLESKY: [_not_definite],
    Routine.SOLVE: [_singular],
    Routine.TRIANGULAR_SOLVE: [_zero_on_diagonal],
    Routine.DETERMINANT: [_singular, _negative_determinant],
    Routine.FACTORIZATION: [_singular],
    Routine.EIGH: [_repeated_eigenvalues],
    Routine.SVD: [_repeated_singular_values, _singular],
}
