"""Reads and writes variables. For a replay, turns ops on variables into pure functions that change no state."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import internals, kernels
from tfdbg_cli.runtimes.tensorflow.internals import (
    Attrs,
    EagerTensor,
    Handle,
    dtype_enum,
)
from tfdbg_cli.runtimes.tensorflow.snapshots import variables_may_have_changed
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


def resource_equivalent(op: str) -> str:
    """The op that does to a resource variable what this one does to a reference variable."""
    equivalent = f"{op}VariableOp" if op.startswith("Assign") else f"Resource{op}"
    if internals.op_definition(equivalent) is None:
        raise Unsupported(f"{op} works on a reference variable and cannot be replayed; use a resource variable.")
    return equivalent


def read(handle: Handle, dtype: int) -> EagerTensor:
    """The variable's value, without a copy. TensorFlow makes the copy if the variable is written while we hold it."""
    return internals.execute_op("ReadVariableOp", [handle], ("dtype", dtype), 1)[0]


def assign(handle: Handle, value: Value) -> None:
    native = kernels.to_native(value.copy())
    internals.execute_op("AssignVariableOp", [handle, native], ("dtype", dtype_enum(native)), 0)
    variables_may_have_changed()


def unshare(handle: Handle) -> None:
    """Give the variable memory of its own, so that its next update need not copy it first."""
    attrs = ("dtype", internals.variable_dtype(handle))
    copy = internals.execute_op("DeepCopy", [read(handle, attrs[1])], ("T", attrs[1]), 1)
    internals.execute_op("AssignVariableOp", [handle, *copy], attrs, 0)


def as_function(op: str, attributes: Mapping[str, Any], slots: Sequence[int], outputs: int) -> Compute:
    """An op on variables as a pure function.

    The function takes each variable's value in place of its handle, at `slots`. It returns the op's outputs, followed
    by the variables' new values if the op writes them.
    """
    if op in ("ReadVariableOp", "AssignVariableOp"):
        return list
    if op in _ARITHMETIC:
        return partial(_update, _ARITHMETIC[op])
    known = {attribute.name for attribute in internals.op_definition(op).attr}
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


def _on_copies(op: str, attrs: Attrs, slots: Sequence[int], outputs: int, values: Sequence[Value]) -> list[Value]:
    natives = [kernels.to_native(value) for value in values]
    dtypes = {slot: dtype_enum(natives[slot]) for slot in slots}
    for slot, dtype in dtypes.items():
        made = ("dtype", dtype, "shape", None, "shared_name", internals.anonymous_name())
        (handle,) = internals.execute_op("VarHandleOp", [], made, 1)
        internals.execute_op("AssignVariableOp", [handle, natives[slot]], ("dtype", dtype), 0)
        natives[slot] = handle
    results = internals.execute_op(op, natives, attrs, outputs)
    if writes_variable(op):
        results += [read(natives[slot], dtype) for slot, dtype in dtypes.items()]
    return [kernels.to_value(native) for native in results]
