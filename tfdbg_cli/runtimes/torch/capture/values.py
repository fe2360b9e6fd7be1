"""Reading torch's tensors without changing them, and without being seen by our own dispatch mode."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.runtimes.torch.internals import is_zero_tensor, unobserved, unpatched_numpy
from tfdbg_cli.trace.values import Value, dtype_name, sample_positions, sampled

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
CAN_BE_NAN = frozenset(
    dtype
    for dtype, name in DTYPE_NAMES.items()
    if (dtype.is_floating_point or dtype.is_complex) and "float4" not in name
)

_INTEGERS = {1: torch.int8, 2: torch.int16}
# numpy has these only through ml_dtypes, so they are converted by way of integers of the same size.
_ML_DTYPES = {
    dtype: np.dtype(getattr(ml_dtypes, name))
    for dtype, name in DTYPE_NAMES.items()
    if dtype.is_floating_point and hasattr(ml_dtypes, name)
}
# The declared lengths of these two are not real, so a caller must stay within the tensor.
MEMORY: Any = (ctypes.c_char * (1 << 62)).from_address(0)  # all of it, by address
bytes_at: Any = (ctypes.c_char * (1 << 48)).from_address  # a buffer that begins at an address


def to_value(native: torch.Tensor) -> Value:
    """A copy. Calling numpy() on the program's own tensor would forbid resizing it ever after."""
    if (view := in_place(native)) is not None:
        return np.array(view, order="C")
    with unobserved():
        whole = dense(native.detach())
        if whole.dtype not in _NUMPY_DTYPES and not whole.is_complex():
            raise ValueMissing(f"The elements of a {DTYPE_NAMES[whole.dtype]} tensor are packed, and cannot be read.")
        dtype = torch.complex64 if whole.dtype is torch.complex32 else whole.dtype
        try:
            copy = torch.empty(whole.shape, dtype=dtype, device="cpu").copy_(whole)
        except RuntimeError as error:  # after a device-side assert, nothing on that device can be read
            raise ValueMissing(f"This tensor could not be copied from {whole.device}: {error}") from error
        if copy.dtype in _ML_DTYPES:
            bits = unpatched_numpy(copy.view(_INTEGERS[copy.itemsize]))
            return np.asarray(bits.view(_ML_DTYPES[copy.dtype]))
        return np.asarray(unpatched_numpy(copy))


def to_sample(native: torch.Tensor) -> Value:
    """As `sampled(to_value(native))`, without copying the rest."""
    if (view := in_place(native)) is not None:
        return sampled(view)
    with unobserved():
        whole = dense(native.detach())
        positions = torch.tensor(sample_positions(whole.numel()), device=whole.device)
        return to_value(whole.reshape(-1)[positions])


def to_native(value: Value) -> torch.Tensor:
    """A copy, on the CPU."""
    dtype, copy = getattr(torch, dtype_name(value)), np.array(value, order="C")
    if dtype in _ML_DTYPES:
        return torch.from_numpy(copy.view(f"i{value.itemsize}")).view(dtype)
    return torch.from_numpy(copy)


_NUMPY_DTYPES = {
    **{dtype: np.dtype(name) for dtype, name in DTYPE_NAMES.items() if name in np.sctypeDict and not dtype.is_complex},
    **_ML_DTYPES,
}


def in_place(native: torch.Tensor) -> Value | None:
    """A plain CPU tensor's own memory, valid only while the tensor is held."""
    dtype = _NUMPY_DTYPES.get(native.dtype)
    if dtype is None or not native.is_cpu or native.layout is not torch.strided or native.is_neg() or native.is_nested:
        return None
    address = address_of(native)
    if not address:
        return None
    return np.ndarray(native.shape, dtype, bytes_at(address), 0, [step * dtype.itemsize for step in native.stride()])


def address_of(native: torch.Tensor) -> int:
    """The address of a strided tensor's first element, or 0 if it has no memory."""
    address = native.data_ptr()
    return 0 if address == native.storage_offset() * native.itemsize else address


def lacks_memory(native: torch.Tensor) -> bool:
    """Whether it has elements but no memory, so that reading them would crash the process.

    Forward-mode autograd's zeros are like that, and so is a weight whose storage a sharder has released.
    """
    return native.layout is torch.strided and native.numel() > 0 and not address_of(native)


def dense(native: torch.Tensor) -> torch.Tensor:
    if is_zero_tensor(native):
        return torch.zeros(native.shape, dtype=native.dtype)
    if lacks_memory(native):
        raise ValueMissing("This tensor has no memory: it is on the meta device, or the program has released it.")
    if native.is_nested:
        raise ValueMissing("This is a nested tensor, whose rows differ in length.")
    if native.is_quantized:
        return native.int_repr()
    return native if native.layout is torch.strided else native.to_dense()
