"""Separates a serialised model from its weights, so that protobuf never holds a copy of them."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

Span = tuple[int, int]  # offset, length

# Smaller tensors stay in the model, where shape inference can read them.
_LARGE_BYTES = 1024
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse_without_weights(data: memoryview) -> tuple[ModelProto, dict[str, Span]]:
    """The model, and where in `data` the raw bytes of its main graph's large initializers are. Raises DecodeError."""
    model = ModelProto()
    spans = {}
    for graph in _merge_except(model, data, (0, len(data)), ModelProto.GRAPH_FIELD_NUMBER, 0):
        model.graph.SetInParent()
        for initializer in _merge_except(model.graph, data, graph, GraphProto.INITIALIZER_FIELD_NUMBER, 0):
            tensor = model.graph.initializer.add()
            raw = list(_merge_except(tensor, data, initializer, TensorProto.RAW_DATA_FIELD_NUMBER, _LARGE_BYTES))
            if raw:
                spans[tensor.name] = raw[-1]
    return model, spans


def _merge_except(
    message: ModelProto | GraphProto | TensorProto, data: memoryview, span: Span, field: int, from_length: int
) -> Iterator[Span]:
    """Parse a span into a message. Where `field` has at least `from_length` bytes, skip it and yield its span."""
    position = unmerged = span[0]
    end = position + span[1]
    while position < end:
        start = position
        tag, position = _varint(data, position, end)
        if tag < 8:
            raise DecodeError("field number 0")
        if tag & 7 == _VARINT:
            _, position = _varint(data, position, end)
        elif tag & 7 == _DELIMITED:
            length, position = _varint(data, position, end)
            position += length
            if tag >> 3 == field and length >= from_length and position <= end:
                message.MergeFromString(data[unmerged:start].tobytes())
                unmerged = position
                yield position - length, length
        elif tag & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[tag & 7]
        else:
            raise DecodeError("unknown wire type")
    if position > end:
        raise DecodeError("a field runs past the end")
    message.MergeFromString(data[unmerged:end].tobytes())


def _varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[position : min(position + 10, end)]):
        number |= (byte & 127) << (7 * count)
        if byte < 128:
            return number, position + count + 1
    raise DecodeError("a number runs past the end")
