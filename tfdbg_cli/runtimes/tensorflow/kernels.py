"""Runs one TensorFlow kernel on numpy values, unseen by tapes and by our own hooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.internals import (
    Attrs,
    EagerTensor,
    Fetched,
    dtype_enum,
)
from tfdbg_cli.trace.values import Value

OPAQUE_TYPES = frozenset({tf.resource.as_datatype_enum, tf.variant.as_datatype_enum})


class Opaque(bytes):
    """A placeholder for a value that numpy cannot hold, such as a tensor list, an iterator or a table.

    The trace shows it as a scalar string tensor.
    """

    native: EagerTensor | None = None  # None if the value lives in a session
    contents: Any = None  # the trace's tensors that are inside it; only `graph.containers` uses this


def opaque(kind: str, native: EagerTensor | None = None) -> Value:
    item = Opaque(f"<{kind}>".encode())
    item.native = native
    return _scalar_of(item)


def opaque_in(value: Value) -> Opaque | None:
    item = value[()] if value.dtype == object and not value.shape else None
    return item if isinstance(item, Opaque) else None


def as_array(fetched: Fetched) -> Value:
    """Make an array of what TensorFlow gave, which for a scalar is a numpy number or bytes."""
    return _scalar_of(fetched) if isinstance(fetched, bytes) else np.asarray(fetched)


def to_value(native: EagerTensor) -> Value:
    """A view of an eager tensor's memory. TensorFlow never writes to that memory while we hold the view."""
    if dtype_enum(native) in OPAQUE_TYPES:
        return opaque(native.dtype.name, native)
    view = internals.numpy_view(native)
    return view if type(view) is np.ndarray else as_array(view)


def to_native(value: Value) -> EagerTensor:
    if (item := opaque_in(value)) is not None:
        return item.native
    eager = internals.eager_context()
    eager.ensure_initialized()
    return EagerTensor(value, eager.device_name, None)


def compute(op: str, attrs: Attrs, outputs: int, values: Sequence[Value]) -> list[Value]:
    return [
        to_value(native) for native in internals.execute_op(op, [to_native(value) for value in values], attrs, outputs)
    ]


def attributes_of(op: tf.Operation) -> dict[str, Any]:
    """A graph op's attributes in the form that eager execution takes."""
    return {name: _eager_form(op.get_attr(name)) for name in op.node_def.attr if not name.startswith("_")}


def flat(attributes: Mapping[str, Any]) -> Attrs:
    return tuple(part for pair in attributes.items() for part in pair)


def _eager_form(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return [_eager_form(item) for item in attribute]
    if isinstance(attribute, tf.compat.v1.NameAttrList):
        return attribute.name
    if hasattr(attribute, "unknown_rank"):
        return None if attribute.unknown_rank else [None if axis.size < 0 else axis.size for axis in attribute.dim]
    return attribute


def _scalar_of(item: bytes) -> Value:
    value = np.empty((), object)
    value[()] = item
    return value
