"""Which elements of a tensor are NaN or Inf, as far as its value or its statistics tell."""

import numpy as np

from tfdbg_cli.analysis.findings import NonFinite
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Mask, is_inexact, position_of, widened


def holds(tensor: Tensor, kind: NonFinite) -> bool:
    """Whether a tensor may hold this kind. A non-finite tensor that has no counts is taken to hold both kinds."""
    return tensor.is_nonfinite() and count_of(tensor, kind) != 0


def count_of(tensor: Tensor, kind: NonFinite) -> int | None:
    stats = tensor.statistics()
    if stats is None:
        return None
    return stats.nan if kind is NonFinite.NAN else stats.inf


def mask_of(tensor: Tensor, kind: NonFinite) -> Mask | None:
    """True at each element of this kind. None if their positions are unknown."""
    if not is_inexact(tensor.dtype):
        return None
    stats = tensor.statistics()
    # Once a NaN has spread, most tensors hold nothing else, and their values need not be fetched.
    if stats and count_of(tensor, kind) == stats.size:
        return np.ones(tensor.shape, bool)
    value = tensor.value_or_none()
    if value is None:
        return None
    numbers = widened(value)
    return np.asarray(np.isnan(numbers) if kind is NonFinite.NAN else np.isinf(numbers) & ~np.isnan(numbers))


def first_index(tensor: Tensor, mask: Mask | None) -> tuple[int, ...] | None:
    if mask is not None:
        flat: int | None = int(mask.argmax())
    else:
        flat = tensor.stats.first_nonfinite if tensor.stats and is_inexact(tensor.dtype) else None
    return None if flat is None else position_of(flat, tensor.shape)
