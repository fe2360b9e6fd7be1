"""An ONNX model as read from its source: the graph in protobuf, and the weights in numpy."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from google.protobuf.message import DecodeError
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.model.wire import parse_without_weights
from tfdbg_cli.trace.tensor_files import refuse_placeholder
from tfdbg_cli.trace.values import Value

MOST_NODES = 2_000_000
MOST_DEPTH = 32
_MOST_SPARSE_ELEMENTS = 1 << 31


class Model:
    """`proto` lacks the data of large weights, which `read` fetches from the source.

    Raises BadInput if the source is not a whole ONNX model, or is past the limits.
    """

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        data = source.view()
        refuse_placeholder(source.name, data[:64].tobytes())
        if data[4:8].tobytes() == b"ORTM":
            raise BadInput(f"{source.name} is in ONNX Runtime's .ort format. Use the .onnx file that it was made from.")
        try:
            self.proto, self._spans = parse_without_weights(data)
        except DecodeError:
            raise BadInput(
                f"{source.name} is not an ONNX model, or is cut short or nested too deeply. Export or fetch it again."
            ) from None
        if not self.proto.graph.output:
            raise BadInput(f"{source.name} is not an ONNX model: it has no graph with outputs. Export it again.")
        self.opsets = opsets_of(self.proto.opset_import)
        if not self.opsets:
            raise BadInput(f"{source.name} names no operator set, so it may be cut short. Export or fetch it again.")
        self.functions = {
            (domain_of(function), function.name, function.overload): function for function in self.proto.functions
        }
        self._sizes: dict[tuple[str, str, str], int] = {}
        if self._size(self.proto.graph.node, 0) > MOST_NODES:
            raise BadInput(f"{source.name} has more than {MOST_NODES:,} nodes, which is the limit.")

    def read(self, tensor: TensorProto | SparseTensorProto) -> Value:
        """A tensor of this model, wherever its data is."""
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        try:
            value = self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
            raise BadInput(f'The tensor "{name}" in {self.source.name} is damaged: {error}') from None
        value.flags.writeable = False
        return value

    def check_external_data(self) -> None:
        for graph in graphs_in(self.proto.graph):
            for tensor in graph.initializer:
                if tensor.data_location == TensorProto.EXTERNAL:
                    self._external_span(tensor)

    def whole(self) -> ModelProto:
        """A copy of the protobuf with its weights put back. External data stays in its own files."""
        whole = ModelProto()
        whole.CopyFrom(self.proto)
        for tensor in whole.graph.initializer:
            if tensor.name in self._spans:
                tensor.raw_data = self.source.read(*self._spans[tensor.name]).tobytes()
        return whole

    def self_contained(self, node: NodeProto) -> NodeProto:
        """A copy of a node that needs no external data."""
        copy = NodeProto()
        copy.CopyFrom(node)
        graphs = [graph for _, body in bodies_of(copy) for graph in graphs_in(body)]
        nodes = [copy, *(inner for graph in graphs for inner in graph.node)]
        tensors = [attribute.t for holder in nodes for attribute in holder.attribute if attribute.HasField("t")]
        self.embed_external([*tensors, *(tensor for graph in graphs for tensor in graph.initializer)])
        return copy

    def embed_external(self, tensors: Iterable[TensorProto]) -> None:
        for tensor in tensors:
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self.read(tensor), tensor.name))

    def _size(self, nodes: Sequence[NodeProto], depth: int) -> int:
        """How many instructions these nodes make, found without expanding their calls."""
        if depth > MOST_DEPTH:
            raise BadInput(f"{self.source.name} nests bodies or functions past the limit of {MOST_DEPTH} deep.")
        size = len(nodes)
        for node in nodes:
            size += sum(self._size(body.node, depth + 1) for _, body in bodies_of(node))
            if self.functions and (key := function_key(node)) in self.functions:
                if key not in self._sizes:
                    self._sizes[key] = self._size(self.functions[key].node, depth + 1)
                size += self._sizes[key]
        return size

    def _dense(self, tensor: TensorProto) -> Value:
        if tensor.data_location == TensorProto.EXTERNAL:
            location, offset, length = self._external_span(tensor)
            raw = self.source.data_file(location).read(offset, length)
        elif tensor.name in self._spans and has_no_data(tensor):
            raw = self.source.read(*self._spans[tensor.name])
        else:
            return numpy_helper.to_array(tensor)
        return from_raw(raw, tensor.data_type, tuple(tensor.dims))

    def _sparse(self, tensor: SparseTensorProto) -> Value:
        if math.prod(tensor.dims) > _MOST_SPARSE_ELEMENTS:
            raise ValueError(f"a sparse tensor may have at most {_MOST_SPARSE_ELEMENTS:,} elements")
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def _external_span(self, tensor: TensorProto) -> tuple[str, int, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        file = self.source.data_file(location)
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or _raw_length(tensor)
        except (ValueError, KeyError):
            offset = length = -1
        if offset < 0 or length < 0 or offset + length > file.size:
            raise BadInput(
                f'"{location}" is too short to hold the weight "{tensor.name}" of {self.source.name}. '
                "It may be cut short or a Git LFS pointer: fetch it again."
            )
        return location, offset, length


def from_raw(raw: Value, element_type: int, shape: tuple[int, ...]) -> Value:
    """ONNX's bytes as an array, which shares them unless several elements are packed in a byte."""
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    if _bits(element_type) >= 8:
        return raw.view(dtype).reshape(shape)
    return numpy_helper.to_array(TensorProto(data_type=element_type, dims=shape, raw_data=raw.tobytes()))


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def domain_of(message: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if message.domain == "ai.onnx" else str(message.domain)


def function_key(node: NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def bodies_of(node: NodeProto) -> list[tuple[str, GraphProto]]:
    return [(attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g")]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph and every body inside it."""
    yield graph
    for node in graph.node:
        for _, body in bodies_of(node):
            yield from graphs_in(body)


def has_no_data(tensor: TensorProto) -> bool:
    """Whether its data was left in the file. Its name cannot tell, since a body's tensor may have the same one."""
    return all(not field.name.endswith("_data") for field, _ in tensor.ListFields()) and 0 not in tensor.dims


def _raw_length(tensor: TensorProto) -> int:
    return -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)


def _bits(element_type: int) -> int:
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    narrow = dtype.name.removeprefix("u").removeprefix("int").removeprefix("float").split("_")[0]
    return int(narrow) if narrow in ("2", "4", "6") else dtype.itemsize * 8
