"""Converts JAX arrays to numpy values, and back. An `aval` is JAX's description of an array: its shape and dtype."""

import math
from collections.abc import Sequence
from typing import TypeGuard, cast

import jax
import numpy as np
from jax.core import AbstractValue, Atom, ShapedArray

from tfdbg_cli.runtimes.jax.internals import Native as Native
from tfdbg_cli.runtimes.jax.internals import wrap_key
from tfdbg_cli.trace.values import Value


def aval_of(atom: Atom) -> ShapedArray:
    """For a variable or a literal that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def is_key(dtype: jax.typing.DTypeLike) -> bool:
    return not isinstance(dtype, np.dtype) and bool(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key))


def without_keys(array: Native) -> Native:
    """Turns a PRNG key into the integers inside it, and leaves any other array as it is. Works on tracers too."""
    return jax.random.key_data(array) if is_key(getattr(array, "dtype", np.dtype(int))) else array


def to_value(array: Native, aval: ShapedArray) -> Value:
    """On a CPU the value is a view of the array, and JAX will not donate the array while the view is alive."""
    if is_key(aval.dtype):
        return np.asarray(jax.random.key_data(array))
    if aval.dtype == jax.dtypes.float0:  # the gradient of an integer, which holds nothing
        return np.zeros(aval.shape, bool)
    return np.asarray(array, aval.dtype)


def to_operand(value: Native, aval: ShapedArray) -> Native:
    """The inverse of `to_value`, for a primitive's input."""
    if is_key(aval.dtype):
        return wrap_key(value, aval.dtype)
    return np.zeros(aval.shape, aval.dtype) if aval.dtype == jax.dtypes.float0 else value


def to_result(value: Value, aval: ShapedArray) -> Native:
    """The inverse of `to_value`, for the program."""
    return to_operand(jax.device_put(value), aval)


def zeros_for(aval: ShapedArray) -> Value:
    """A writable value with the shape and dtype that `to_value` would give."""
    if is_key(aval.dtype):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return np.zeros(aval.shape, bool if aval.dtype == jax.dtypes.float0 else aval.dtype)


def size_of(aval: ShapedArray) -> int:
    return int(math.prod(aval.shape) * aval.dtype.itemsize)


def is_sharded(array: object) -> bool:
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def is_deleted(array: object) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()


def delete_all(arrays: Sequence[Native], positions: Sequence[int]) -> None:
    """Delete the arrays at these positions, as donating them would have. A numpy array cannot be donated."""
    for position in positions:
        if isinstance(arrays[position], jax.Array):
            arrays[position].delete()


def is_readable(leaf: object) -> TypeGuard[jax.Array | Value]:
    """Whether it is an array of numbers that `to_value` can read now."""
    if isinstance(leaf, jax.Array):
        return not (isinstance(leaf, jax.core.Tracer) or leaf.is_deleted() or is_sharded(leaf))
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OUSMm"


def is_array_type(aval: AbstractValue) -> TypeGuard[ShapedArray]:
    """False for a token or a mutable reference."""
    return isinstance(aval, ShapedArray)
