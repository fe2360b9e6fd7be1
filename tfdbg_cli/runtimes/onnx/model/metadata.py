"""What a node's protobuf says for display: its attributes, and the source lines that its exporter noted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from tfdbg_cli.trace.source import Frame

_STACK_KEY = "pkg.torch.onnx.stack_trace"
_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9}), in (.+)$(?:\n +(?! |File ")(.*))?', re.MULTILINE)
_MOST_SHOWN_ELEMENTS = 8


@dataclass(frozen=True, slots=True)
class _PrintedStack:
    text: str

    def frames(self) -> Sequence[Frame]:
        found = _FRAME.findall(self.text)
        return [Frame(file, int(line), function, code=code or None) for file, line, function, code in found]


def stack_of(node: NodeProto) -> _PrintedStack | None:
    return next((_PrintedStack(text(entry.value)) for entry in node.metadata_props if entry.key == _STACK_KEY), None)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {
        text(attribute.name): _plain(helper.get_attribute_value(attribute))
        for attribute in node.attribute
        if attribute.type
    }


def text(field: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def _plain(value: object) -> object:
    if isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        return text(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, TensorProto):
        return _describe(value)
    if isinstance(value, SparseTensorProto):
        return f"sparse {list(value.dims)}"
    return f"graph of {len(value.node)} nodes" if isinstance(value, GraphProto) else " ".join(str(value).split())


def _describe(tensor: TensorProto) -> str:
    kind = f"{helper.tensor_dtype_to_np_dtype(tensor.data_type).name}{list(tensor.dims)}"
    small = len(tensor.dims) < 2 and sum(tensor.dims) <= _MOST_SHOWN_ELEMENTS
    if not small or tensor.data_location == TensorProto.EXTERNAL:
        return kind
    return f"{kind} {numpy_helper.to_array(tensor).tolist()}"
