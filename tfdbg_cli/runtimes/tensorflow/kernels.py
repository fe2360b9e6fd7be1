"""Runs one TensorFlow kernel on numpy values, unseen by tapes and by our own hooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import ops

from tfdbg_cli.trace.values import Value

Attrs = tuple[Any, ...]  # a name, its value, the next name...

OPAQUE_TYPES = frozenset({tf.resource.as_datatype_enum, tf.variant.as_datatype_enum})
execute_unhooked = pywrap_tfe.TFE_Py_Execute


class Opaque(bytes):
    """Stands in a string tensor for a value that numpy cannot hold: a tensor list, an iterator, a table."""

    native: Any = None  # None if it lives in a session
    contents: Any = None  # which of the trace's tensors it holds


def opaque(kind: str, native: Any = None) -> Value:
    item = Opaque(f"<{kind}>".encode())
    item.native = native
    return _scalar_of(item)


def opaque_in(value: Value) -> Opaque | None:
    item = value[()] if value.dtype == object and not value.shape else None
    return item if isinstance(item, Opaque) else None


def as_array(fetched: Any) -> Value:
    """TensorFlow gives a scalar as a numpy number or as bytes."""
    return _scalar_of(fetched) if isinstance(fetched, bytes) else np.asarray(fetched)


def to_value(native: Any) -> Value:
    """An eager tensor's own memory, which TensorFlow never writes to while we hold it."""
    if native._datatype_enum() in OPAQUE_TYPES:
        return opaque(native.dtype.name, native)
    return as_array(native._numpy_internal())


def to_native(value: Value) -> Any:
    if (item := opaque_in(value)) is not None:
        return item.native
    eager = context.context()
    eager.ensure_initialized()
    return ops.EagerTensor(value, eager.device_name, None)


def execute(op: str, inputs: Sequence[Any], attrs: Attrs, outputs: int) -> list[Any]:
    eager = context.context()
    eager.ensure_initialized()
    try:
        return execute_unhooked(eager._handle, eager.device_name, op, inputs, attrs, outputs) or []
    except core._NotOkStatusException as status:
        raise core._status_to_exception(status) from None


def compute(op: str, attrs: Attrs, outputs: int, values: Sequence[Value]) -> list[Value]:
    return [to_value(native) for native in execute(op, [to_native(value) for value in values], attrs, outputs)]


def attributes_of(op: Any) -> dict[str, Any]:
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
