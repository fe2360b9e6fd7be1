"""Follows tensors into and out of TensorFlow's lists, so that a loop's rows keep their history.

Tensor lists and optionals are values, and TensorFlow's kernels compute them. The older tensor arrays and stacks live
only while a session's run lasts, so they are emulated here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.trace.model import Alias, Compute, Tensor
from tfdbg_cli.trace.values import Value

Rows = dict[int, Alias]
Aliases = list[list[Alias]]  # for each output

_LIST_OPS = (
    "TensorListFromTensor TensorListSetItem TensorListPushBack TensorListPopBack TensorListGetItem TensorListStack "
    "TensorListGather TensorListScatterIntoExistingList OptionalFromValue OptionalGetValue"
)
_ARRAY_OPS = (
    "TensorArrayV3 TensorArrayGradV3 TensorArrayWriteV3 TensorArrayScatterV3 TensorArrayReadV3 TensorArrayGatherV3 "
    "TensorArraySizeV3 TensorArrayCloseV3 StackV2 StackPushV2 StackPopV2 StackCloseV2"
)
OPS = (*_LIST_OPS.split(), *_ARRAY_OPS.split())
_FLOW = np.zeros((), np.float32)


def prepare(
    op: str, attributes: Mapping[str, Any], kernel: Compute, inputs: Sequence[Tensor]
) -> tuple[Compute, Aliases]:
    """A function that computes the op, and a list that the function fills with the aliases of the op's outputs."""
    aliases: Aliases = []

    def compute(values: Sequence[Value]) -> Sequence[Value]:
        if op in _ARRAY_OPS.split():
            outputs, sources = _emulate(op, attributes, inputs, values)
        else:
            outputs = kernel(values)
            sources = _follow(op, inputs, values, outputs)
        aliases.extend([*sources, *[[]] * (len(outputs) - len(sources))])
        return outputs

    return compute, aliases


def _follow(op: str, inputs: Sequence[Tensor], values: Sequence[Value], outputs: Sequence[Value]) -> Aliases:
    held = kernels.opaque_in(values[0]) if values else None
    rows: Rows = dict(held.contents or {}) if held is not None else {}
    sources: Aliases = []
    match op:
        case "TensorListFromTensor":
            rows = _rows_of(inputs[0], range(len(values[0])))
        case "TensorListScatterIntoExistingList":
            rows |= _rows_of(inputs[1], values[2].tolist())
        case "TensorListSetItem":
            rows[int(values[1])] = Alias(inputs[2])
        case "TensorListPushBack":
            rows[len(rows)] = Alias(inputs[1])
        case "OptionalFromValue":
            rows = {slot: Alias(tensor) for slot, tensor in enumerate(inputs)}
        case "TensorListPopBack":
            sources = [[], [rows.pop(max(rows))] if rows else []]
        case "TensorListGetItem":
            return [_row(rows, int(values[1]))]
        case "OptionalGetValue":
            return [_row(rows, slot) for slot in range(len(outputs))]
        case "TensorListStack":
            return [_stacked(rows, range(len(outputs[0])))]
        case "TensorListGather":
            return [_stacked(rows, values[1].tolist())]
    if (made := kernels.opaque_in(outputs[0])) is not None:
        made.contents = rows
    return sources


class _Array:
    """A tensor array or a stack. A gradient's array adds what is written twice, and gives zeros where nothing was."""

    def __init__(self, size: int, empty: Callable[[int], Value] | None = None) -> None:
        self.size = size
        self.values: dict[int, Value] = {}
        self.rows: Rows = {}
        self.gradients: dict[bytes, Value] = {}
        self._empty = empty

    def write(self, index: int, value: Value, source: Alias) -> None:
        self.values[index] = self.values[index] + value if index in self.values else value
        self.rows[index] = source
        self.size = max(self.size, index + 1)

    def read(self, index: int) -> Value:
        if index not in self.values and self._empty:
            return self._empty(index)
        if index not in self.values:
            raise IndexError(f"Nothing was written at index {index} of the tensor array.")
        return np.asarray(self.values[index])

    def handle(self) -> Value:
        handle = kernels.opaque("resource")
        handle.item().contents = self
        return handle


def _emulate(
    op: str, attributes: Mapping[str, Any], inputs: Sequence[Tensor], values: Sequence[Value]
) -> tuple[Sequence[Value], Aliases]:
    if op in ("TensorArrayV3", "StackV2"):
        return ([_Array(0).handle()] if op == "StackV2" else [_Array(int(values[0])).handle(), _FLOW]), []
    array: _Array = values[0].item().contents
    match op:
        case "TensorArrayGradV3":
            gradient = _Array(array.size, lambda index: np.zeros_like(array.read(index)))
            return [array.gradients.setdefault(attributes["source"], gradient.handle()), _FLOW], []
        case "TensorArrayWriteV3":
            array.write(int(values[1]), values[2], Alias(inputs[2]))
            return [_FLOW], []
        case "TensorArrayScatterV3":
            for row, (index, source) in enumerate(_rows_of(inputs[2], values[1].tolist()).items()):
                array.write(index, values[2][row], source)
            return [_FLOW], []
        case "TensorArrayReadV3":
            return [array.read(int(values[1]))], [_row(array.rows, int(values[1]))]
        case "TensorArrayGatherV3":
            indices = values[1].tolist()
            return [np.stack([array.read(index) for index in indices])], [_stacked(array.rows, indices)]
        case "TensorArraySizeV3":
            return [np.array(array.size, np.int32)], []
        case "StackPushV2":
            array.write(len(array.values), values[1], Alias(inputs[1]))
            return [values[1]], [[Alias(inputs[1])]]
        case "StackPopV2":
            top = len(array.values) - 1
            return [array.values.pop(top)], [[array.rows.pop(top)]]
    return [], []


def _rows_of(tensor: Tensor, indices: Sequence[int]) -> Rows:
    return {index: Alias(tensor, take=(row,)) for row, index in enumerate(indices)}


def _row(rows: Rows, index: int) -> list[Alias]:
    return [rows[index]] if index in rows else []


def _stacked(rows: Rows, indices: Sequence[int]) -> list[Alias]:
    found = ((place, rows[index]) for place, index in enumerate(indices) if index in rows)
    return [Alias(row.tensor, row.take, put=(place,)) for place, row in found]
