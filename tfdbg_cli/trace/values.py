"""Values are numpy arrays, whatever runtime made them. A sequence is a 1-D object array of values."""

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Value = NDArray[Any]
Mask = NDArray[np.bool_]

_CACHE_LINE_BYTES = 64
_SAMPLE_SIZE = 256


def as_value(data: object) -> Value:
    """What a runtime returned, as a value. Arrays are not copied."""
    if not isinstance(data, list):
        return np.asarray(data)
    sequence = np.empty(len(data), object)
    for position, item in enumerate(data):
        sequence[position] = item
    return sequence


@lru_cache(maxsize=1024)
def sample_positions(size: int) -> NDArray[np.int64]:
    """Where a sample of this many elements is taken from, counting them in row-major order."""
    return np.linspace(0, size - 1, min(size, _SAMPLE_SIZE)).round().astype(np.int64)


def sampled(value: Value) -> Value:
    """A copy of a few evenly spaced elements."""
    return np.asarray(value.flat[sample_positions(value.size)])


def is_sequence(value: Value) -> bool:
    return value.dtype == object and value.ndim == 1 and (not value.size or isinstance(value[0], np.ndarray | dict))


def dtype_name(value: Value) -> str:
    """numpy's name, or `string`, `sequence` or `none` (an optional that holds nothing)."""
    dtype = value.dtype
    if dtype.kind not in "OUST":
        return name_of_dtype(dtype)
    if is_sequence(value):
        return "sequence"
    return "none" if value.shape == () and value.item() is None else "string"


@cache
def name_of_dtype(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, cached: numpy builds the name at each request, which takes longer than a small op."""
    return dtype.name


@cache
def is_inexact(dtype: str) -> bool:
    """Whether values of this dtype can hold a NaN."""
    return dtype.startswith(("float", "bfloat", "complex"))


def largest_finite(dtype: str) -> float:
    """The largest finite number of a real floating-point dtype."""
    import ml_dtypes  # slow to load, and seldom needed

    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def widened(value: Value) -> Value:
    """The same numbers in a dtype that numpy computes with at full speed."""
    name = dtype_name(value)
    if is_inexact(name):
        return value.astype(np.float32) if value.itemsize < 4 else value
    return value.astype(np.int8) if name.startswith(("int", "uint")) and value.dtype.kind not in "iu" else value


def in_numpy_dtype(value: Value) -> Value:
    """The same numbers in a dtype that a .npy file can hold. It cannot hold bfloat16 or float8."""
    return value if value.dtype.type.__module__ == "numpy" else widened(value)


def comparable(value: Value) -> Value:
    """The same numbers in a dtype that can be ordered. A complex number is replaced by its magnitude."""
    if value.dtype.kind == "c":
        return np.where(np.isnan(value), np.nan, np.abs(value.astype(np.complex128)))
    return value.astype(np.uint8) if value.dtype == bool else widened(value)


def nonfinite_mask(value: Value) -> Mask:
    if not is_inexact(dtype_name(value)):
        return np.zeros(value.shape, bool)
    return np.asarray(~np.isfinite(widened(value)))


def all_finite(value: Value) -> bool:
    if not value.ndim and value.dtype.char in "fd":  # a loss, for which numpy would take ten times as long
        return math.isfinite(value)
    if value.dtype == object:
        return all(all_finite(item) for item in value.flat if isinstance(item, np.ndarray))
    return not is_inexact(dtype_name(value)) or bool(np.isfinite(widened(value)).all())


@lru_cache(maxsize=4096)
def dense_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    """The bytes that such a tensor takes in a runtime's memory. Strings and sequences count as 0."""
    if dtype == "bool":
        return math.prod(shape)
    bits = re.search(r"\d+", dtype)
    return math.ceil(math.prod(shape) * int(bits[0]) / 8) if bits else 0


def size_in_bytes(value: Value) -> int:
    if value.dtype == object:
        return value.nbytes + sum(item.nbytes for item in value.flat if isinstance(item, np.ndarray))
    return value.nbytes


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Value:
    """An empty array that starts on a cache line, which vector instructions read a fifth faster."""
    block = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _CACHE_LINE_BYTES)


def row_dots(rows: Value, others: Value) -> Value:
    """The dot product of each row with its counterpart, or with one shared row. numpy 1.26 has no `vecdot`."""
    products: Value = np.matmul(rows[..., None, :], others[..., None])
    return products[..., 0, 0]


def position_of(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The index along each axis of the element at a flat index."""
    return tuple(map(int, np.unravel_index(flat, shape))) if shape else ()


def read_only(value: Value) -> Value:
    if is_sequence(value):
        return as_value([read_only(item) if isinstance(item, np.ndarray) else dict(item) for item in value])
    view = value.view()
    view.flags.writeable = False
    return view
