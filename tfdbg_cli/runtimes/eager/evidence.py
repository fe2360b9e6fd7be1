"""What is kept of a run that cannot be replayed, so that a NaN can be explained later."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfdbg_cli.runtimes.links import holds_nan, nonfinite_ancestry
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value, widened

EVIDENCE_BUDGET = 128 << 20  # bytes a run, for values that spread; births have as much again
_FIRST_BIRTHS = 4  # kept whatever their size
_WRITES_ON_PURPOSE = {OpKind.CONSTANT, OpKind.SELECT, *MOVING_KINDS}


class Evidence:
    """The operands and outputs of the ops of one run that read or made a non-finite value, or raised."""

    def __init__(self, nbytes: Callable[[Any], int], copy: Callable[[Any], Value]) -> None:
        self._nbytes, self._copy = nbytes, copy
        self._kept: dict[Tensor, Value] = {}
        self._room = {"spread": EVIDENCE_BUDGET, "birth": EVIDENCE_BUDGET, "result": EVIDENCE_BUDGET}
        self._births = 0
        self._nan: set[Tensor] = set()

    def keep(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        pairs = list(zip((*execution.inputs, *execution.outputs), (*operands, *outputs), strict=True))
        if execution.error:
            self._hold(pairs, None)
        elif self._is_birth(execution, outputs):
            self._births += 1
            self._hold(pairs, None if self._births <= _FIRST_BIRTHS else "birth")
        elif not self._hold(pairs, "spread"):
            # A large weight beside a small bad activation should not cost us the activation.
            self._hold([pair for pair in pairs if pair[0].finite is False], "spread")

    def keep_operands(self, execution: Execution, operands: Sequence[Any]) -> None:
        self._hold(list(zip(execution.inputs, operands, strict=True)), "birth")

    def keep_result(self, tensor: Tensor, native: Any) -> None:
        self._hold([(tensor, native)], "result")

    def drop_all_but(self, roots: Iterable[Tensor]) -> None:
        """Masks leave evidence in every healthy run, which would otherwise wait for the garbage collector."""
        if not self._kept:
            return
        needed: set[Tensor] = set()
        for tensor in nonfinite_ancestry(roots):
            needed.update((tensor, *tensor.sources()))
        for tensor in self._kept.keys() - needed:
            tensor.held = None

    def _is_birth(self, execution: Execution, outputs: Sequence[Any]) -> bool:
        """Whether the op made an Inf or a NaN from finite inputs, or a NaN from infinite ones."""
        bad = [pair for pair in zip(execution.outputs, outputs, strict=True) if pair[0].finite is False]
        sources = [tensor for tensor in execution.inputs if tensor.finite is False]
        if any(tensor in self._nan or (tensor.producer is None and holds_nan(tensor)) for tensor in sources):
            self._nan.update(tensor for tensor, _ in bad)
            return False
        if not bad or execution.node.kind in _WRITES_ON_PURPOSE:
            return False
        with_nan = [tensor for tensor, native in bad if native is not None and _has_nan(self._copy(native))]
        self._nan.update(with_nan)
        return bool(with_nan) or not sources

    def _hold(self, pairs: Sequence[tuple[Tensor, Any]], purse: str | None) -> bool:
        wanted = {
            tensor: native
            for tensor, native in pairs
            if tensor not in self._kept and (native is not None or tensor.held is not None)
        }
        if purse:
            size = sum(self._nbytes(native) for native in wanted.values() if native is not None)
            if size > self._room[purse]:
                return False
            self._room[purse] -= size
        for tensor, native in wanted.items():
            if tensor.held is None:
                tensor.held = self._copy(native)
            self._kept[tensor] = tensor.held
        return True

    def restore(self) -> None:
        """Put back the values that the run's store has since dropped."""
        for tensor, value in self._kept.items():
            if tensor.held is None:
                tensor.held = value


def _has_nan(value: Value) -> bool:
    return bool(np.isnan(widened(value)).any())
