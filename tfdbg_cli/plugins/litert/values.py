"""Converts between the integers of a quantised tensor and the real numbers that they stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfdbg_cli.plugins.op_graph import Value


@dataclass(frozen=True)
class Units:
    """How a tensor is stored. With scales, an element stands for `(integer - zero point) * scale`."""

    dtype: np.dtype[Any]
    scales: Value | None = None  # one, or one for each position along `axis`
    zero_points: Value | None = None
    axis: int = 0

    @classmethod
    def of(cls, dtype: Any, scales: Any, zero_points: Any, axis: int) -> "Units":
        dtype = np.dtype(object if np.dtype(dtype).kind in "SU" else dtype)
        if dtype.kind not in "iu" or scales is None or not np.any(scales):
            return cls(dtype)
        has_zero_points = zero_points is not None and len(zero_points)
        return cls(dtype, np.asarray(scales, np.float32), np.asarray(zero_points if has_zero_points else [0]), axis)

    @property
    def is_quantised(self) -> bool:
        return self.scales is not None

    def real(self, stored: Value) -> Value:
        if self.scales is None:
            return stored
        scales, zero_points = self._along(stored)
        return np.asarray((stored.astype(np.float32) - zero_points) * scales)

    def stored(self, real: Value) -> Value:
        """The inverse of `real`. Any other number is rounded and clipped, as LiteRT's QUANTIZE does."""
        if self.scales is None:
            return real.astype(self.dtype, copy=False) if self.dtype.kind != "O" else real.astype(bytes)
        scales, zero_points = self._along(real)
        limits = np.iinfo(self.dtype)
        with np.errstate(all="ignore"):
            codes = np.rint(real.astype(np.float64) / scales) + zero_points
        return np.asarray(np.clip(np.nan_to_num(codes), limits.min, limits.max)).astype(self.dtype)

    def _along(self, value: Value) -> list[Value]:
        """The scales and the zero points, shaped to broadcast against the value."""
        axis = min(self.axis, value.ndim - 1)  # a bias keeps the axis of its layer's weight
        shape = [-1 if position == axis else 1 for position in range(value.ndim)]
        return [np.asarray(numbers, np.float32).reshape(shape) for numbers in (self.scales, self.zero_points)]
