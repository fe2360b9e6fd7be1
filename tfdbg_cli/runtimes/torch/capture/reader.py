"""Checks and measures torch's tensors without copying them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch

from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.runtimes.torch.capture import devices
from tfdbg_cli.runtimes.torch.capture.storage import Layout, StandIn, extent
from tfdbg_cli.runtimes.torch.capture.values import (
    CAN_BE_NAN,
    bytes_at,
    dense,
    in_place,
    lacks_memory,
    to_value,
)
from tfdbg_cli.runtimes.torch.internals import sparse_values, unobserved
from tfdbg_cli.trace.statistics import Statistics, measure, sample_places
from tfdbg_cli.trace.values import Value, row_dots

_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16)
_REDUCIBLE = {*_SUMMABLE, torch.float16, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_SCANNED_BYTES = 16384
_ROW, _BLOCK = 1 << 10, 1 << 17  # elements; a block stays in the cache
# Smaller numbers, such as an optimizer's state, are scaled up: subnormal squares take 25 times as long.
_SMALL = 1e-3
_ONES = np.ones(_ROW, np.float32)


def may_be_nonfinite(address: int, size: int, width: int) -> bool:
    """Scan the floats' top bytes, which is faster than any op when there are few.

    In a NaN or an Inf, that byte is all ones but for the sign. So it is in the largest finite numbers.
    """
    tops = bytes_at(address)[width - 1 : size : width]
    return 0x7F in tops or 0xFF in tops


@lru_cache(maxsize=4096)
def scan_of(layout: Layout) -> tuple[int, slice] | None:
    """Its offset in bytes, and the top bytes from its first element to its last. None if a scan will not do."""
    _, strides, _, dtype = layout
    start, end = extent(layout)
    if strides is None or dtype not in _SUMMABLE or end - start > _SCANNED_BYTES:
        return None
    return start, slice(dtype.itemsize - 1, end - start, dtype.itemsize)


def is_plainly_finite(native: torch.Tensor, layout: Layout) -> bool:
    """The quickest check, for a small tensor on the CPU. False means only that a full check is needed."""
    if isinstance(native, StandIn):
        return True
    scan = scan_of(layout)
    if scan is None or (address := native.data_ptr()) == scan[0]:  # the second means that it has no memory
        return False
    tops = bytes_at(address)[scan[1]]
    return 0x7F not in tops and 0xFF not in tops


def _measure_in_float32(flat: Value) -> Statistics | None:
    """Twice as fast as `measure`, and good to six digits. None if it would not be, or for a non-finite array.

    Only short rows are summed in float32, and their sums in float64. A long row would also wake BLAS's threads.
    """
    lows, highs, total, squares = [], [], 0.0, 0.0
    scaled = np.empty(_BLOCK, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            lows.append(block.min())
            highs.append(block.max())
            largest, scale = float(max(-lows[-1], highs[-1])), 1.0
            if not (largest == 0 or 1e-30 < largest < 1e14):  # squares must neither overflow nor vanish
                return None
            if 0 < largest < _SMALL:
                scale = 2.0 ** min(50 - math.frexp(largest)[1], 126)
                block = np.multiply(block, scale, out=scaled[: block.size])
            whole = block.size - block.size % _ROW
            for rows in (block[:whole].reshape(-1, _ROW), block[None, whole:])[: 1 + (whole < block.size)]:
                total += float(row_dots(rows, _ONES[: rows.shape[1]]).sum(dtype=np.float64)) / scale
                squares += float(row_dots(rows, rows).sum(dtype=np.float64)) / scale**2
            if total**2 > 0.9 * squares * (start + block.size):  # a mean that dwarfs the spread would cancel
                return None
    mean = total / flat.size
    std = math.sqrt(squares / flat.size - mean * mean)
    return Statistics(
        flat.size, 0, 0, 0, float(min(lows)), float(max(highs)), mean, std, None, flat[sample_places(flat.size)]
    )


def _distinct(native: torch.Tensor) -> torch.Tensor:
    """Each element of an expanded view once. All of them may be too many to read."""
    with unobserved():
        return native.detach()[tuple(slice(None if stride else 1) for stride in native.stride())]


def _expanded(stats: Statistics, distinct: torch.Tensor, view: torch.Tensor) -> Statistics:
    """The statistics of an expanded view, from those of its distinct elements."""
    times = view.numel() // distinct.numel()
    first = stats.first_nonfinite
    if first is not None:
        first = int(np.ravel_multi_index(np.unravel_index(first, distinct.shape), view.shape))
    nan, posinf, neginf = stats.nan * times, stats.posinf * times, stats.neginf * times
    return replace(stats, size=view.numel(), nan=nan, posinf=posinf, neginf=neginf, first_nonfinite=first)


def _has_plain_elements(native: torch.Tensor) -> bool:
    """Whether it has elements, and they are real numbers in strided memory."""
    is_strided = native.layout is torch.strided and not native.is_nested
    return is_strided and native.dtype in _REDUCIBLE and native.numel() > 0 and not lacks_memory(native)


class TorchReader:
    """The builder's Reader for torch, and its evidence's DeviceReader."""

    def finite(self, native: torch.Tensor) -> bool:
        if isinstance(native, StandIn):
            return True
        dtype = native.dtype
        if dtype in _SUMMABLE and native.is_cpu and native.layout is torch.strided:
            size = native.nbytes
            if size <= _SCANNED_BYTES and native.is_contiguous():
                address, width = native.data_ptr(), dtype.itemsize
                has_memory = address != native.storage_offset() * width
                if has_memory and not may_be_nonfinite(address, size, width):
                    return True
        if dtype not in CAN_BE_NAN or lacks_memory(native):
            return True
        with unobserved():
            numbers = native.detach()
            if numbers.is_nested:
                return all(map(self.finite, numbers.unbind()))
            numbers = sparse_values(numbers) if numbers.is_sparse else dense(numbers)
            if 0 in numbers.stride():
                numbers = _distinct(numbers)
            # A sum keeps NaN and Inf, but finite values can overflow it: confirm every hit.
            if dtype in _SUMMABLE and numbers.is_cpu and math.isfinite(numbers.sum().item()):
                return True
            if not numbers.numel() or numbers.is_complex():
                return bool(numbers.isfinite().all())
        extremes = devices.summaries(numbers, devices.extremes)
        return all(math.isfinite(low) and math.isfinite(high) for low, high in extremes)

    def holds_nan(self, native: torch.Tensor) -> bool:
        if _has_plain_elements(native):
            return any(math.isnan(low) for low, _ in devices.summaries(_distinct(native), devices.extremes))
        return self.measure(native).nan > 0

    def copy_on_device(self, native: torch.Tensor) -> Callable[[], Value] | None:
        if not (devices.is_on_accelerator(native) and _has_plain_elements(native)):
            return None
        try:
            with unobserved():
                return partial(to_value, native.detach().clone())
        except RuntimeError:  # the device is full, or has failed
            return None

    def measure(self, native: torch.Tensor) -> Statistics:
        if native.layout is torch.strided and not native.is_nested and native.numel() > _BLOCK:
            distinct = _distinct(native) if 0 in native.stride() else native
            if distinct.numel() < native.numel():
                return _expanded(self.measure(distinct), distinct, native)
        if devices.is_on_accelerator(native) and _has_plain_elements(native):
            return devices.measure_on_device(native)
        view = in_place(native)
        if view is None:
            return measure(to_value(native))
        # Read in memory order, which needs no copy. Only the index of a non-finite element depends on the order.
        flat = (view if view.flags.c_contiguous else view.transpose(np.argsort(view.strides)[::-1])).reshape(-1)
        if flat.size >= _BLOCK and flat.dtype == np.float32 and (stats := _measure_in_float32(flat)):
            return stats
        return measure(view)

    def nbytes(self, native: torch.Tensor) -> int:
        return int(native.numel() * native.itemsize)

    def copy(self, native: torch.Tensor) -> Value:
        if isinstance(native, StandIn):
            raise ValueMissing("This value was not kept.")
        return to_value(native)
