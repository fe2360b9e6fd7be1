"""What is kept of a run that cannot be replayed, so that a NaN can be explained later."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol, get_args

import numpy as np

from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.runtimes.links import holds_nan, nonfinite_ancestry
from tfdbg_cli.trace.faults import SWALLOWING_KINDS
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value, widened

EVIDENCE_BUDGET = 128 << 20  # bytes a run, for each of the three budgets below
_DEVICE_BUDGET = 32 << 20  # bytes a run that may wait on an accelerator, to be copied to the host only if needed
_FIRST_ORIGINS = 4  # the values of this many origins are kept whatever their size
_HOPS_PAST_OVERFLOW, _MOST_OPS_PAST_OVERFLOW = 6, 64
_INTEGER_BUDGET, _LARGEST_INT64 = 16 << 20, 4096  # bytes a run, and bytes a tensor
_WRITES_ON_PURPOSE = {OpKind.CONSTANT, OpKind.SELECT, *MOVING_KINDS}
CAN_WRAP_ROUND = frozenset(
    {OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY, OpKind.POWER}
    | {OpKind.REDUCE, OpKind.MATMUL, OpKind.ELEMENTWISE, OpKind.CAST}
)
INTEGER_DTYPES = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

# For ops that make a non-finite value, for ops that pass one on, and for the run's results.
BudgetName = Literal["origin", "spread", "result"]
_BUDGET_NAMES = get_args(BudgetName)


class DeviceReader(Protocol):
    """How to look at natives that may be on an accelerator, where a copy to the host is slow."""

    def holds_nan(self, native: Any) -> bool: ...

    def copy_on_device(self, native: Any) -> Callable[[], Value] | None:
        """Copies the native where it is, and returns a function that fetches the copy. None if it is on the host."""


class Evidence:
    """The operands and outputs of the ops of one run that read or made a non-finite value, or raised.

    It also keeps those of ops that may have made a wrong finite number: from an Inf, or by wrapping round.
    """

    def __init__(self, nbytes: Callable[[Any], int], copy: Callable[[Any], Value], device: DeviceReader | None) -> None:
        self._nbytes, self._copy, self._device = nbytes, copy, device
        self._kept: dict[Tensor, Value] = {}
        self._on_device: dict[Tensor, Callable[[Tensor], Value] | None] = {}  # each with the `load` that it had
        self._bytes_left = dict.fromkeys(_BUDGET_NAMES, EVIDENCE_BUDGET)
        self._device_bytes = self._integer_bytes = self._origins = self._ops_followed = 0
        self._nan: set[Tensor] = set()
        self._pinned: list[Execution] = []  # whose values stay, though no non-finite result leads to them
        self.following: dict[Tensor, int] = {}  # finite tensors made from an overflow, with the hops still to follow

    def keep(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        pairs = _pairs(execution, operands, outputs)
        if execution.error:
            self._hold(pairs, None)
        elif self._is_origin(execution, outputs):
            self._origins += 1
            self._hold(pairs, None if self._origins <= _FIRST_ORIGINS else "origin")
        elif not self._hold(pairs, "spread"):
            # They did not all fit. Keep the non-finite ones, which may be small beside a large weight.
            self._hold([pair for pair in pairs if pair[0].finite is False], "spread")
        if self._origins and execution.node.kind in SWALLOWING_KINDS:
            made = execution.outputs
            if made and all(tensor.finite and tensor.dtype != "bool" for tensor in made):
                self._pinned.append(execution)
                self.following |= dict.fromkeys(made, _HOPS_PAST_OVERFLOW)

    def note_inline(self, execution: Execution) -> None:
        """Count an op of an inlined graph that made a non-finite value. That graph's tracer keeps its values."""
        if execution.node.kind not in _WRITES_ON_PURPOSE and not any(map(Tensor.is_nonfinite, execution.inputs)):
            self._origins = self._origins or 1

    def follow(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Keep the first few ops after one that swallowed an Inf. They show whether that changed a result."""
        read = [*execution.inputs, *(alias.tensor for tensor in execution.inputs for alias in tensor.aliases)]
        hops = max((self.following.get(tensor, 0) for tensor in read), default=0)
        if hops and self._ops_followed < _MOST_OPS_PAST_OVERFLOW:
            self._ops_followed += 1
            self._hold(_pairs(execution, operands, outputs), "spread")
            self._pinned.append(execution)
            for tensor in execution.outputs:
                self.following.setdefault(tensor, hops - 1)

    def keep_integers(self, execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Keep integer arithmetic, which wraps round with no sign that it did."""
        pairs = _pairs(execution, operands, outputs)
        sizes = [self._nbytes(native) for _, native in pairs if native is not None]
        is_wide = execution.outputs[0].dtype.endswith("64")
        if not sizes or self._integer_bytes + sum(sizes) > _INTEGER_BUDGET or (is_wide and max(sizes) > _LARGEST_INT64):
            return
        if any(tensor.dtype in INTEGER_DTYPES for tensor in execution.inputs):
            self._integer_bytes += sum(sizes)
            self._hold(pairs, None)
            self._pinned.append(execution)

    def keep_operands(self, execution: Execution, operands: Sequence[Any]) -> None:
        self._hold(list(zip(execution.inputs, operands, strict=True)), "origin")

    def keep_result(self, tensor: Tensor, native: Any) -> None:
        self._hold([(tensor, native)], "result")

    def drop_all_but(self, roots: Iterable[Tensor]) -> None:
        """Free the values that do not explain these tensors. A mask of -inf leaves some in every healthy run."""
        if not (self._kept or self._on_device):
            return
        needed = {tensor for execution in self._pinned for tensor in (*execution.inputs, *execution.outputs)}
        for tensor in nonfinite_ancestry([*roots, *needed]):
            needed.update((tensor, *tensor.sources()))
        for tensor in self._kept.keys() - needed:
            if tensor.role is not Role.CONSTANT:  # later runs share the tensor of a Python number
                tensor.cached_value = None
        for tensor in self._on_device.keys() - needed:
            tensor.load = self._on_device.pop(tensor)

    def _is_origin(self, execution: Execution, outputs: Sequence[Any]) -> bool:
        """Whether the op made an Inf or a NaN from finite inputs, or a NaN from infinite ones."""
        nonfinite = [pair for pair in zip(execution.outputs, outputs, strict=True) if pair[0].finite is False]
        sources = [tensor for tensor in execution.inputs if tensor.finite is False]
        if any(tensor in self._nan or (tensor.producer is None and holds_nan(tensor)) for tensor in sources):
            self._nan.update(tensor for tensor, _ in nonfinite)
            return False
        if not nonfinite or execution.node.kind in _WRITES_ON_PURPOSE:
            return False
        with_nan = [tensor for tensor, native in nonfinite if native is not None and self._holds_nan(native)]
        self._nan.update(with_nan)
        return bool(with_nan) or not sources

    def _holds_nan(self, native: Any) -> bool:
        return self._device.holds_nan(native) if self._device else bool(np.isnan(widened(self._copy(native))).any())

    def _hold(self, pairs: Sequence[tuple[Tensor, Any]], budget_name: BudgetName | None) -> bool:
        """Keep all of these values, or none if they do not fit the budget. Returns whether they were kept."""
        wanted = {
            tensor: native
            for tensor, native in pairs
            if not (tensor in self._kept or tensor in self._on_device or tensor.read_in_part)
            and (native is not None or tensor.cached_value is not None)
        }
        if budget_name:
            size = sum(self._nbytes(native) for native in wanted.values() if native is not None)
            if size > self._bytes_left[budget_name]:
                return False
            self._bytes_left[budget_name] -= size
        for tensor, native in wanted.items():
            if tensor.cached_value is None and not self._hold_on_device(tensor, native):
                with suppress(ValueMissing):  # it has no elements, or its device has failed
                    tensor.cached_value = self._copy(native)
            if tensor.cached_value is not None:
                self._kept[tensor] = tensor.cached_value
        return True

    def _hold_on_device(self, tensor: Tensor, native: Any) -> bool:
        size = self._nbytes(native)
        fits = self._device_bytes + size <= _DEVICE_BUDGET
        fetch = self._device.copy_on_device(native) if self._device and fits else None
        if fetch is None:
            return False
        self._device_bytes += size
        self._on_device[tensor], tensor.load = tensor.load, lambda _: fetch()
        return True

    def fetch(self) -> None:
        """Bring the values that wait on an accelerator to the host, for a run that will be explained."""
        for tensor, load in self._on_device.items():
            tensor.cached_value, tensor.load = tensor.value_or_none(), load

    def restore(self) -> None:
        """Put back the values that the run's store has since dropped."""
        for tensor, value in self._kept.items():
            if tensor.cached_value is None:
                tensor.cached_value = value


def _pairs(execution: Execution, operands: Sequence[Any], outputs: Sequence[Any]) -> list[tuple[Tensor, Any]]:
    return list(zip((*execution.inputs, *execution.outputs), (*operands, *outputs), strict=True))
