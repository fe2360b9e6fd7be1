"""Ops on variables as pure functions, so that a replay never touches the program's state."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import resource_variable_ops

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.values import Value

OVERWRITERS = frozenset({"AssignVariableOp", "Assign"})  # they do not read the old value
_READERS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp", "DisableCopyOnRead"}
)
_WRITER_PREFIXES = (
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "RngReadAndSkip", "RngSkip"),
    *("ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign", "ResourceCountUpTo"),
    *("StatefulUniform", "StatefulStandardNormal", "StatefulTruncatedNormal", "StatefulRandomBinomial"),
)
_ARITHMETIC = {"AssignAddVariableOp": np.add, "AssignSubVariableOp": np.subtract}


def writes_variable(op: str) -> bool:
    return op.startswith(_WRITER_PREFIXES)


def uses_variable(op: str) -> bool:
    """Whether every resource that the op takes is a variable."""
    return op in _READERS or op.startswith(_WRITER_PREFIXES)


def resource_twin(op: str) -> str:
    """The op that does to a resource variable what this one does to a reference variable."""
    twin = f"{op}VariableOp" if op.startswith("Assign") else f"Resource{op}"
    if op_def_registry.get(twin) is None:
        raise Unsupported(f"{op} works on a reference variable and cannot be replayed; use a resource variable.")
    return twin


def dtype_of(handle: Any) -> int:
    return int(resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type[0].dtype)


def read(handle: Any, dtype: int) -> Any:
    """Shares the variable's memory: TensorFlow copies it if the variable is written while we hold this."""
    return kernels.execute("ReadVariableOp", [handle], ("dtype", dtype), 1)[0]


class BatchReader:
    """Reads variables of given dtypes in one call: an optimizer has hundreds, and an eager op costs 25 microseconds."""

    def __init__(self, dtypes: Sequence[int]) -> None:
        def read_all(*handles: Any) -> list[Any]:
            pairs = zip(handles, dtypes, strict=True)
            return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in pairs]

        handles = [tf.TensorSpec((), tf.resource)] * len(dtypes)
        self._function = tf.function(read_all, autograph=False).get_concrete_function(*handles)
        self._name = self._function.name.decode()

    def __call__(self, handles: Sequence[Any]) -> list[Any]:
        return kernels.execute(self._name, handles, (), len(handles))


def assign(handle: Any, value: Value) -> None:
    native = kernels.to_native(value.copy())
    kernels.execute("AssignVariableOp", [handle, native], ("dtype", native._datatype_enum()), 0)


def unshare(handle: Any) -> None:
    """Give the variable memory of its own, so that its next update need not copy it first."""
    attrs = ("dtype", dtype_of(handle))
    copy = kernels.execute("DeepCopy", [read(handle, attrs[1])], ("T", attrs[1]), 1)
    kernels.execute("AssignVariableOp", [handle, *copy], attrs, 0)


def as_function(op: str, attributes: Mapping[str, Any], slots: Sequence[int], outputs: int) -> Compute:
    """Takes each variable's value in its handle's slot, and returns the op's outputs, then any new values."""
    if op in ("ReadVariableOp", "AssignVariableOp"):
        return list
    if op in _ARITHMETIC:
        return partial(_update, _ARITHMETIC[op])
    known = {attribute.name for attribute in op_def_registry.get(op).attr}
    given = {"dtype": attributes.get("T"), **attributes}
    attrs = kernels.flat({name: value for name, value in given.items() if name in known})
    return partial(_on_copies, op, attrs, slots, outputs)


def _update(arithmetic: np.ufunc, values: Sequence[Value]) -> list[Value]:
    old, change = values
    if old.shape != change.shape:
        message = f"Cannot update a variable of shape {list(old.shape)} with a tensor of shape {list(change.shape)}."
        raise tf.errors.InvalidArgumentError(None, None, message)
    with np.errstate(all="ignore"):
        return [np.asarray(arithmetic(old, change))]


def _on_copies(
    op: str, attrs: kernels.Attrs, slots: Sequence[int], outputs: int, values: Sequence[Value]
) -> list[Value]:
    natives = [kernels.to_native(value) for value in values]
    dtypes = {slot: natives[slot]._datatype_enum() for slot in slots}
    for slot, dtype in dtypes.items():
        made = ("dtype", dtype, "shape", None, "shared_name", context.anonymous_name())
        (handle,) = kernels.execute("VarHandleOp", [], made, 1)
        kernels.execute("AssignVariableOp", [handle, natives[slot]], ("dtype", dtype), 0)
        natives[slot] = handle
    results = kernels.execute(op, natives, attrs, outputs)
    if writes_variable(op):
        results += [read(natives[slot], dtype) for slot, dtype in dtypes.items()]
    return [kernels.to_value(native) for native in results]
