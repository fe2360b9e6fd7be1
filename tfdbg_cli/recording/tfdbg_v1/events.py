"""Tensors and graphs in the files that TensorFlow's tfdbg v1 writes."""

import math
from collections.abc import Sequence

import numpy as np

from tfdbg_cli.core.protos import tensorflow_dump_pb2 as pb
from tfdbg_cli.recording.debug_ops import TENSORFLOW_DTYPES
from tfdbg_cli.recording.format.arrays import numeric_dtype
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.recording.format.layout import Damaged, parse
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import Value

# A few bytes of a graph can ask for a constant of any size.
_MOST_LISTED_ELEMENTS = 1 << 24


def read_event(folder: Folder, name: str) -> pb.Event:
    return parse(pb.Event, folder.read(name), folder, name)


def read_dumped_value(folder: Folder, name: str) -> Value | None:
    """None for a handle, or for a variable that was not initialised."""
    try:
        return value_of(read_event(folder, name).summary.value[0].tensor)
    except (IndexError, ValueError, OverflowError):
        raise Damaged(folder, name, "holds no whole tensor") from None


def value_of(tensor: pb.Tensor) -> Value | None:
    shape = tuple(dimension.size for dimension in tensor.shape.dimensions)
    name = TENSORFLOW_DTYPES.get(tensor.dtype, "")
    dtype = np.dtype(object) if name == "string" else numeric_dtype(name)
    if dtype is None:
        return None
    if tensor.content and name != "string":
        return np.frombuffer(tensor.content, dtype).reshape(shape)
    size = math.prod(shape)
    if tensor.half_bits and dtype.itemsize == 2:
        listed: Value = np.array(tensor.half_bits, np.uint16).view(dtype)
    else:
        lists: tuple[Sequence[object], ...] = (
            tensor.floats,
            tensor.doubles,
            tensor.ints,
            tensor.longs,
            tensor.bools,
            tensor.strings,
        )
        longest = max(lists, key=len)  # only the list for this dtype is filled
        listed = np.array(list(longest), dtype)
    if size == len(listed):
        return listed.reshape(shape)
    if not len(listed) or size > _MOST_LISTED_ELEMENTS:
        return None
    # TensorFlow leaves out the repeats of the last element.
    return np.pad(listed, (0, size - len(listed)), mode="edge").reshape(shape)


def describe_from_summary(tensor: Tensor, summary: Value) -> None:
    """Set a tensor's dtype, shape and statistics from the output of DebugNumericSummary."""
    figures = summary.reshape(-1).tolist()
    initialised, size, nan, neginf, _, _, _, posinf, low, high, mean, variance, dtype, _, *shape = figures
    if initialised:
        tensor.dtype, tensor.shape = TENSORFLOW_DTYPES.get(int(dtype), "unknown"), tuple(map(int, shape))
        moments = (low, high, mean, math.sqrt(abs(variance))) if low <= high else (None,) * 4
        tensor.stats = Statistics(int(size), int(nan), int(posinf), int(neginf), *moments)


def attributes_of(node: pb.Node) -> dict[str, object]:
    """A node's attributes that are text, dtypes, numbers or flags. The others are too long to show."""
    found: dict[str, object] = {}
    for name in sorted(node.attributes):
        match (attribute := node.attributes[name]).WhichOneof("kind"):
            case "text":
                found[name] = attribute.text.decode(errors="backslashreplace")
            case "dtype":
                found[name] = TENSORFLOW_DTYPES.get(attribute.dtype, attribute.dtype)
            case "integer" | "real" | "flag" as kind:
                found[name] = getattr(attribute, kind)
    return found
