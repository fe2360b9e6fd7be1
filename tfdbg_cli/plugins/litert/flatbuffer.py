"""A .tflite file, unpacked. The weights stay where they are in the file's bytes."""

import itertools
import math
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from tfdbg_cli.plugins.litert.internals import schema_for
from tfdbg_cli.plugins.litert.values import Units
from tfdbg_cli.plugins.op_graph import Value

_DTYPES = {
    "BFLOAT16": ml_dtypes.bfloat16,
    "FLOAT8_E4M3FN": ml_dtypes.float8_e4m3fn,
    "FLOAT8_E5M2": ml_dtypes.float8_e5m2,
    **dict.fromkeys(("STRING", "RESOURCE", "VARIANT"), object),
    **dict.fromkeys(("INT4", "INT2"), np.int8),
    "UINT4": np.uint8,
}
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}


class FlatBuffer:
    """`model` is the schema's `ModelT`, and the methods take its `TensorT` and `OperatorT`."""

    def __init__(self, content: Any, module: ModuleType) -> None:
        self.module, self.schema = module, schema_for(module)
        self.model = self.schema.ModelT.InitFromPackedBuf(content, 0)
        for buffer in self.model.buffers:
            if buffer.offset > 1:  # a large model keeps its weights after the part that the schema describes
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        self._op_names = names_by_number(self.schema.BuiltinOperator)
        self._type_names = names_by_number(self.schema.TensorType)

    def op_name(self, operator: Any) -> str:
        code = self.model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return text_of(code.customCode) or self._op_names.get(number, f"OP_{number}")

    def type_name(self, tensor: Any) -> str:
        return self._type_names[tensor.type]

    def units_of(self, tensor: Any) -> Units:
        name, scaling = self.type_name(tensor), tensor.quantization
        dtype = np.dtype(_DTYPES.get(name) or name.lower())
        return (
            Units.of(dtype, scaling.scale, scaling.zeroPoint, scaling.quantizedDimension) if scaling else Units(dtype)
        )

    def is_constant(self, tensor: Any) -> bool:
        data = self.model.buffers[tensor.buffer].data
        return (data is not None and len(data) > 0) or 0 in shape_of(tensor)

    def stored_value(self, tensor: Any) -> Value:
        """A constant's elements, not yet in real units. Of a sparse one, those that are stored, in a row."""
        data, shape = self.model.buffers[tensor.buffer].data, shape_of(tensor)
        name, dtype = self.type_name(tensor), self.units_of(tensor).dtype
        if data is None or not len(data):
            return np.empty(shape, dtype)
        if name == "STRING":
            ends = np.frombuffer(data, np.int32, math.prod(shape) + 1, 4)
            items = [data[start:end].tobytes() for start, end in itertools.pairwise(ends)]
            return np.array(items, object).reshape(shape)
        if bits := PACKED_BITS.get(name):
            # Each element is moved to the top of its byte and back, which extends its sign.
            lifted = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
            return np.asarray(lifted.view(dtype) >> (8 - bits)).reshape(-1)[: math.prod(shape)].reshape(shape)
        elements = np.frombuffer(data, dtype)
        return elements if tensor.sparsity else elements.reshape(shape)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def indices(numbers: Any) -> list[int]:
    """The tensors that an op lists, without the optional ones that it leaves out."""
    return [] if numbers is None else [int(number) for number in numbers if number >= 0]


def text_of(name: bytes | str | None) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else name or ""


def names_by_number(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}
