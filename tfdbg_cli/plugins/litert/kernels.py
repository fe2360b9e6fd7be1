"""Runs one op of a model by itself, as a model of its own.

An interpreter that preserves all its tensors would not let a value be replaced, and has none from inside a delegate.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import flatbuffers
import numpy as np

from tfdbg_cli.plugin import Unsupported
from tfdbg_cli.plugins.litert.flatbuffer import PACKED_BITS, FlatBuffer, indices
from tfdbg_cli.plugins.op_graph import Value, own_calls


def new_interpreter(module: ModuleType, content: bytes, delegates: bool) -> Any:
    resolvers = module.OpResolverType
    resolver = resolvers.AUTO if delegates else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with own_calls(), warnings.catch_warnings(action="ignore"):  # TensorFlow's class warns that it is deprecated
        return module.Interpreter(model_content=content, experimental_op_resolver_type=resolver)


def read_tensor(interpreter: Any, index: int, subgraph: int = 0) -> Value:
    """Raises ValueError if the tensors are not allocated."""
    try:
        return np.asarray(interpreter.get_tensor(index, subgraph))
    except ValueError:  # which it also raises for a tensor with no elements, as when a detector finds nothing
        details = next(found for found in interpreter.get_tensor_details(subgraph) if found["index"] == index)
        if 0 not in details["shape"]:
            raise
        return np.empty(details["shape"], details["dtype"])


class Kernel:
    """Takes and gives values in real units. `weights` has the values of the inputs that are stored, by tensor index."""

    def __init__(
        self, file: FlatBuffer, subgraph: Any, operator: Any, weights: Mapping[int, Value], delegates: bool
    ) -> None:
        self._file, self._tensors, self._operator = file, subgraph.tensors, operator
        self._weights, self._delegates = weights, delegates
        self._inputs, self._outputs = indices(operator.inputs), indices(operator.outputs)
        used = dict.fromkeys([*self._inputs, *self._outputs, *indices(operator.intermediates)])
        self._places = {index: place for place, index in enumerate(used)}  # of each tensor in the one-op model
        self._units = {index: file.units_of(self._tensors[index]) for index in used}
        self._content: dict[tuple[tuple[int, ...], ...], bytes] = {}

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        given = dict(zip(self._inputs, values, strict=True))
        interpreter = new_interpreter(self._file.module, self._model_for(given), self._delegates)
        with own_calls():
            interpreter.allocate_tensors()
            for index, value in given.items():
                if index not in self._weights:
                    interpreter.set_tensor(self._places[index], self._units[index].stored(value))
            interpreter.invoke()
        return [self._units[index].real(read_tensor(interpreter, self._places[index])) for index in self._outputs]

    def _model_for(self, given: Mapping[int, Value]) -> bytes:
        """The model is kept for as long as the shapes stay the same. One with an edited weight is not kept."""
        if any(given[index] is not weight for index, weight in self._weights.items()):
            return self._packed(given)
        shapes = tuple(value.shape for value in given.values())
        content = self._content.get(shapes) or self._packed(given)
        self._content = {shapes: content}
        return content

    def _packed(self, given: Mapping[int, Value]) -> bytes:
        schema, original = self._file.schema, self._file.model
        model, subgraph, operator = schema.ModelT(), schema.SubGraphT(), copy.copy(self._operator)
        model.version, model.subgraphs, model.buffers = original.version, [subgraph], [schema.BufferT()]
        if _calls_subgraphs(operator):
            # It knows them by number, so they all keep their places, and so do their weights and their op codes.
            model.subgraphs += original.subgraphs[1:]
            model.operatorCodes = original.operatorCodes
            needed = {tensor.buffer for other in original.subgraphs[1:] for tensor in other.tensors}
            model.buffers = [kept if at in needed else schema.BufferT() for at, kept in enumerate(original.buffers)]
        else:
            model.operatorCodes, operator.opcodeIndex = [original.operatorCodes[operator.opcodeIndex]], 0
        subgraph.tensors = [self._tensor(index, given.get(index), model.buffers) for index in self._places]
        for field in ("inputs", "outputs", "intermediates"):
            if (listed := getattr(operator, field)) is not None:
                setattr(operator, field, [self._places.get(int(index), -1) for index in listed])
        subgraph.operators, subgraph.outputs = [operator], operator.outputs
        fed = (index for index in given if index not in self._weights and not self._tensors[index].isVariable)
        subgraph.inputs = [self._places[index] for index in fed]
        builder = flatbuffers.Builder(1024)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _tensor(self, index: int, value: Value | None, buffers: list[Any]) -> Any:
        """A copy of a tensor for the one-op model. A weight's data is appended to `buffers`."""
        tensor = copy.copy(self._tensors[index])
        tensor.buffer = 0
        if index in self._weights and value is not None:
            tensor.buffer = len(buffers)
            buffers.append(self._buffer(index, value))
        elif value is not None:
            tensor.shape, tensor.shapeSignature = list(value.shape), None
        return tensor

    def _buffer(self, index: int, value: Value) -> Any:
        file, tensor = self._file, self._tensors[index]
        if value is self._weights[index] and file.is_constant(tensor):
            return file.model.buffers[tensor.buffer]
        if tensor.sparsity or file.type_name(tensor) in (*PACKED_BITS, "STRING"):
            raise Unsupported("A weight that is sparse, is text, or has fewer than 8 bits cannot be changed.")
        buffer = file.schema.BufferT()
        buffer.data = np.frombuffer(self._units[index].stored(value).tobytes(), np.uint8)
        return buffer


def _calls_subgraphs(operator: Any) -> bool:
    options = operator.builtinOptions or getattr(operator, "builtinOptions2", None)
    return options is not None and any("subgraph" in name.lower() for name in vars(options))
