"""JAX arrays as values, and back."""

import math
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from tfdbg_cli.trace.values import Value

# What a computation takes or returns: a JAX or numpy array, a Python number, a mutable reference or a tracer.
Native: TypeAlias = Any


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def without_keys(array: Any) -> Any:
    """A PRNG key as the integers inside it. Works on tracers too."""
    return jax.random.key_data(array) if is_key(getattr(array, "dtype", np.dtype(int))) else array


def to_value(array: Any, aval: Any) -> Value:
    """On a CPU this is a view, and JAX will not donate a buffer while a view of it lasts."""
    if is_key(aval.dtype):
        return np.asarray(jax.random.key_data(array))
    if aval.dtype == jax.dtypes.float0:  # the gradient of an integer, which holds nothing
        return np.zeros(aval.shape, bool)
    return np.asarray(array, aval.dtype)


def to_operand(value: Any, aval: Any) -> Any:
    """The inverse of `to_value`, for a primitive's input."""
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(value, dtype=aval.dtype)
    return np.zeros(aval.shape, aval.dtype) if aval.dtype == jax.dtypes.float0 else value


def to_result(value: Value, aval: Any) -> Any:
    """The inverse of `to_value`, for the program."""
    return to_operand(jax.device_put(value), aval)


def zeros_for(aval: Any) -> Value:
    """A writable value of an array's type."""
    if is_key(aval.dtype):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return np.zeros(aval.shape, bool if aval.dtype == jax.dtypes.float0 else aval.dtype)


def size_of(aval: Any) -> int:
    return int(math.prod(aval.shape) * aval.dtype.itemsize)


def is_sharded(array: Any) -> bool:
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def is_readable(leaf: object) -> TypeGuard[jax.Array | Value]:
    """Whether it is an array of numbers that `to_value` can read now."""
    if isinstance(leaf, jax.Array):
        return not (isinstance(leaf, jax.core.Tracer) or leaf.is_deleted() or is_sharded(leaf))
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OUSMm"


def is_array_type(aval: Any) -> bool:
    """As against a token or a mutable reference."""
    return isinstance(aval, jax.core.ShapedArray)
