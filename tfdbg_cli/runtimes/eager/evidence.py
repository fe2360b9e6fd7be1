"""What is kept of a run that cannot be replayed, so that a NaN can be explained later."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

import numpy as np

from tfdbg_cli.runtimes.links import holds_nan, nonfinite_ancestry
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value, widened

EVIDENCE_BUDGET = 128 << 20  # bytes a run, for each of the three budgets below
_FIRST_ORIGINS = 4  # the values of this many origins are kept whatever their size
_WRITES_ON_PURPOSE = {OpKind.CONSTANT, OpKind.SELECT, *MOVING_KINDS}

# For ops that make a non-finite value, for ops that pass one on, and for the run's results.
BudgetName = Literal["origin", "spread", "result"]
_BUDGET_NAMES = get_args(BudgetName)


class Evidence:
    """The operands and outputs of the ops of one run that read or made a non-finite value, or raised."""

    def __init__(self, nbytes: Callable[[Any], int], copy: Callable[[Any], Value]) -> None:
        self._nbytes, self._copy = nbytes, copy
        self._kept: dict[Tensor, Value] = {}
        self._bytes_left = dict.fromkeys(_BUDGET_NAMES, EVIDENCE_BUDGET)
        self._origins = 0
        self._nan: set[Tensor] = set()

    def keep(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        pairs = list(zip((*execution.inputs, *execution.outputs), (*operands, *outputs), strict=True))
        if execution.error:
            self._hold(pairs, None)
        elif self._is_origin(execution, outputs):
            self._origins += 1
            self._hold(pairs, None if self._origins <= _FIRST_ORIGINS else "origin")
        elif not self._hold(pairs, "spread"):
            # They did not all fit. Keep the non-finite ones, which may be small beside a large weight.
            self._hold([pair for pair in pairs if pair[0].finite is False], "spread")

    def keep_operands(self, execution: Execution, operands: Sequence[Any]) -> None:
        self._hold(list(zip(execution.inputs, operands, strict=True)), "origin")

    def keep_result(self, tensor: Tensor, native: Any) -> None:
        self._hold([(tensor, native)], "result")

    def drop_all_but(self, roots: Iterable[Tensor]) -> None:
        """Free the values that do not explain these tensors. A mask of -inf leaves some in every healthy run."""
        if not self._kept:
            return
        needed: set[Tensor] = set()
        for tensor in nonfinite_ancestry(roots):
            needed.update((tensor, *tensor.sources()))
        for tensor in self._kept.keys() - needed:
            tensor.cached_value = None

    def _is_origin(self, execution: Execution, outputs: Sequence[Any]) -> bool:
        """Whether the op made an Inf or a NaN from finite inputs, or a NaN from infinite ones."""
        nonfinite = [pair for pair in zip(execution.outputs, outputs, strict=True) if pair[0].finite is False]
        sources = [tensor for tensor in execution.inputs if tensor.finite is False]
        if any(tensor in self._nan or (tensor.producer is None and holds_nan(tensor)) for tensor in sources):
            self._nan.update(tensor for tensor, _ in nonfinite)
            return False
        if not nonfinite or execution.node.kind in _WRITES_ON_PURPOSE:
            return False
        with_nan = [tensor for tensor, native in nonfinite if native is not None and _has_nan(self._copy(native))]
        self._nan.update(with_nan)
        return bool(with_nan) or not sources

    def _hold(self, pairs: Sequence[tuple[Tensor, Any]], budget_name: BudgetName | None) -> bool:
        """Keep all of these values, or none if they do not fit the budget. Returns whether they were kept."""
        wanted = {
            tensor: native
            for tensor, native in pairs
            if tensor not in self._kept and (native is not None or tensor.cached_value is not None)
        }
        if budget_name:
            size = sum(self._nbytes(native) for native in wanted.values() if native is not None)
            if size > self._bytes_left[budget_name]:
                return False
            self._bytes_left[budget_name] -= size
        for tensor, native in wanted.items():
            if tensor.cached_value is None:
                tensor.cached_value = self._copy(native)
            self._kept[tensor] = tensor.cached_value
        return True

    def restore(self) -> None:
        """Put back the values that the run's store has since dropped."""
        for tensor, value in self._kept.items():
            if tensor.cached_value is None:
                tensor.cached_value = value


def _has_nan(value: Value) -> bool:
    return bool(np.isnan(widened(value)).any())
