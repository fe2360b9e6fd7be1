"""Checks and statistics of tensors on an accelerator. Only a few numbers of each are copied to the host.

Capture has one path on every device: it waits for each op, and checks its outputs on the op's own stream before the
program goes on. So no check reads memory that is still being written, or that has since been freed or overwritten.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from tfdbg_cli.runtimes.torch.capture.values import to_value
from tfdbg_cli.runtimes.torch.internals import unobserved, unpatched_tolist
from tfdbg_cli.trace.statistics import Statistics, sample_places

_BLOCK = 1 << 22  # elements; this bounds the scratch memory that we take on the device

Summary = TypeVar("Summary")


def is_on_accelerator(native: torch.Tensor) -> bool:
    return not (native.is_cpu or native.is_meta)


def wait_for(natives: Iterable[torch.Tensor]) -> None:
    """Wait for the op that was just launched on these tensors. If it failed on the device, this raises its error."""
    for device in {native.device for native in natives if is_on_accelerator(native)}:
        if device.type == "mps":
            torch.mps.synchronize()
        elif device.type in ("cuda", "xpu"):
            # Waiting for the whole device could hang on a receive whose matching send the program has yet to make.
            getattr(torch, device.type).current_stream(device).synchronize()


def summaries(native: torch.Tensor, summarise: Callable[[torch.Tensor], Summary]) -> list[Summary]:
    """A summary of each block of a strided tensor. A block that the device has no room for is done on the host."""
    found = []
    with unobserved():
        for block in _blocks(native.detach()):
            try:
                found.append(summarise(block))
            except torch.OutOfMemoryError:
                found.append(summarise(block.cpu()))
    return found


def _blocks(native: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover the elements in order."""
    if native.numel() <= _BLOCK:
        yield native
    elif len(native) == 1:
        yield from _blocks(native[0])
    else:
        for rows in native.split(max(1, _BLOCK * len(native) // native.numel())):
            yield from _blocks(rows)


def extremes(block: torch.Tensor) -> list[float]:
    """The least and the greatest element. Both are NaN if any element is."""
    return unpatched_tolist(torch.stack(torch.aminmax(block.float() if block.itemsize == 1 else block)))


def measure_on_device(native: torch.Tensor) -> Statistics:
    """For a strided tensor of real numbers that has elements."""
    total, *others = summaries(native, _measure_block)
    for other in others:
        total = _merged(total, other)
    with unobserved():
        places = np.unravel_index(sample_places(total.size), native.shape or (1,))
        sample = to_value(torch.atleast_1d(native.detach())[tuple(map(torch.tensor, places))])
    return replace(total, sample=sample.astype(np.float32) if sample.dtype.kind not in "iuf" else sample)


def _measure_block(block: torch.Tensor) -> Statistics:
    size, is_float = block.numel(), block.is_floating_point()
    # Apple's devices have no float64.
    numbers = block.to(torch.float32 if block.is_mps else torch.float64).reshape(-1)
    low, high, std, mean = _moments(numbers)
    if math.isfinite(low) and math.isfinite(high):
        if not is_float:  # float64 would round a large integer
            low, high = map(int, extremes(block))
        return Statistics(size, 0, 0, 0, low, high, mean, std)
    is_finite = numbers.isfinite()
    counts = [numbers.isnan().sum(), numbers.isposinf().sum(), numbers.isneginf().sum(), is_finite.byte().argmin()]
    nan, posinf, neginf, first = unpatched_tolist(torch.stack(counts))
    if nan + posinf + neginf == size:
        return Statistics(size, nan, posinf, neginf, first_nonfinite=first)
    low, high, std, mean = _moments(numbers[is_finite])
    return Statistics(size, nan, posinf, neginf, low, high, mean, std, first)


def _moments(numbers: torch.Tensor) -> list[float]:
    return unpatched_tolist(torch.stack([*torch.aminmax(numbers), *torch.std_mean(numbers, correction=0)]))


def _merged(first: Statistics, second: Statistics) -> Statistics:
    """The statistics of two blocks, one after the other."""
    first_nonfinite = first.first_nonfinite
    if first_nonfinite is None and second.first_nonfinite is not None:
        first_nonfinite = first.size + second.first_nonfinite
    counts = first.size + second.size, first.nan + second.nan, first.posinf + second.posinf
    merged = Statistics(*counts, first.neginf + second.neginf, first_nonfinite=first_nonfinite)
    parts = [
        (part.size - part.nan - part.inf, part.min, part.max, part.mean, part.std)
        for part in (first, second)
        if part.mean is not None
    ]
    if not parts:
        return merged
    sizes, lows, highs, means, stds = np.array(parts, np.float64).T
    mean = float(np.average(means, weights=sizes))
    std = math.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=sizes))
    return replace(merged, min=float(lows.min()), max=float(highs.max()), mean=mean, std=std)
