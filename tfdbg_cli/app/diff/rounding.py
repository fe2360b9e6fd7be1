"""Decides whether rounding explains a difference between compiled and eager code, by running the graph in float64.

A compiler fuses and reorders, so it rounds differently, and often less. It is wrong only if it is much further from the
float64 result than eager code is.
"""

import math
from collections.abc import Sequence

import numpy as np

from tfdbg_cli.analysis.diff.metrics import ErrorMetrics, mismatch
from tfdbg_cli.analysis.diff.tolerance import FLOAT32, Tolerance, rounding_of_tensors
from tfdbg_cli.runtimes.compiled.graph import CapturedGraph, Outcome
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value, dtype_name, is_inexact

_SLACK = 5  # how many times eager's own error the compiled code may have
_FEW_ELEMENTS = 32  # with fewer, eager's error may be far below its usual size by luck


def error_between(ours: Value, theirs: Value, atol: float = 0.0) -> ErrorMetrics:
    return ErrorMetrics(ours, theirs, atol=atol) if ours.shape == theirs.shape else mismatch()


class RoundingJudge:
    """Judges the outcomes of one graph. A relative error of up to `known_error` has been judged to be rounding."""

    def __init__(self, graph: CapturedGraph, tolerance: Tolerance, known_error: float = 0.0) -> None:
        self.tolerance = tolerance
        self.rounding = rounding_of_tensors(Tensor("", dtype, ()) for dtype in graph.dtypes)
        self._graph, self._known_error = graph, known_error

    def differing(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """The outcomes whose difference is more than rounding, or than the user's tolerance; the worst first."""
        atol = self.tolerance.atol or 0.0
        errors = {outcome: error_between(outcome.compiled, outcome.eager, atol) for outcome in outcomes}
        largest_gradient = max((_rms(outcome.eager) for outcome in outcomes if outcome.is_gradient), default=0.0)
        wrong = [outcome for outcome, error in errors.items() if self._differs(outcome, error, largest_gradient)]
        return sorted(wrong, key=lambda outcome: -errors[outcome].relative)

    def _differs(self, outcome: Outcome, error: ErrorMetrics, largest_gradient: float) -> bool:
        rounding = self.rounding
        if error.nonfinite or outcome.eager.shape != outcome.compiled.shape:
            return True
        if self.tolerance.rtol is not None:
            return error.relative > self.tolerance.rtol
        is_float, is_few = is_inexact(dtype_name(outcome.eager)), outcome.eager.size < _FEW_ELEMENTS
        always_rounding = max(_SLACK * rounding.typical, min(rounding.node, FLOAT32.node)) if is_float else 0.0
        if is_few and is_float:
            always_rounding = max(always_rounding, min(rounding.run, 10 * rounding.node))
        # A gradient that should be zero, as of a bias before a normalisation, holds only the others' rounding.
        noise = _SLACK * rounding.typical * largest_gradient
        if error.relative <= max(always_rounding, self._known_error) or error.rms <= noise:
            return False
        if is_few and is_float and error.rms <= self._noise_of_a_sum(outcome):
            return False
        exact = outcome.exact()
        if exact is None or (eager := error_between(outcome.eager, exact)).nonfinite:
            return error.relative > rounding.run
        return error_between(outcome.compiled, exact).rms > _SLACK * eager.rms

    def _noise_of_a_sum(self, outcome: Outcome) -> float:
        """Terms that cancel leave a small sum with the rounding error of a large one."""
        operands = self._graph.operands(outcome.maker) if outcome.maker else ()
        values = [operand.value() for operand in operands if is_inexact(operand.dtype)]
        norm = max((_rms(value) * math.sqrt(value.size) for value in values), default=0.0)
        return 4 * _SLACK * min(self.rounding.typical, FLOAT32.typical) * norm


def _rms(value: Value) -> float:
    """Of the finite elements."""
    return ErrorMetrics(value, np.zeros_like(value)).rms
