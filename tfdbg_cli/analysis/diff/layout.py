"""Converts between the two sides of a pair, when their axes are in different orders or one side is quantised."""

import math
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value, widened


@dataclass(frozen=True)
class Layout:
    """The subject's elements, in flat order, are the reference's after `transpose(axes)`.

    With `block`, the reference's second axis is first split into groups of that many, as vectorised kernels do.
    Quantised integers stand for `(integer - zero) * scale`.
    """

    axes: tuple[int, ...] | None = None
    scale: float | None = None
    zero: float = 0.0
    block: int | None = None

    def arranged(self, reference: Value, shape: tuple[int, ...]) -> Value:
        """The reference's numbers in the subject's order and shape."""
        return (reference if self.axes is None else self.transposed(reference)).reshape(shape)

    def restored(self, subject: Value, shape: tuple[int, ...]) -> Value:
        """The inverse of `arranged`."""
        if self.axes is None:
            return subject.reshape(shape)
        split = self._split(shape)
        return subject.reshape([split[axis] for axis in self.axes]).transpose(np.argsort(self.axes)).reshape(shape)

    def transposed(self, reference: Value) -> Value:
        """The reference with its axes in the subject's order, not yet reshaped."""
        return reference.reshape(self._split(reference.shape)).transpose(self.axes)

    def _split(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], shape[1] // self.block, self.block, *shape[2:]) if self.block else shape

    def decoded(self, subject: Value) -> Value:
        """The numbers that the subject's elements stand for."""
        return subject if self.scale is None else (subject.astype(np.float32) - self.zero) * self.scale

    def encoded(self, numbers: Value, dtype: np.dtype[np.generic]) -> Value:
        """The inverse of `decoded`."""
        if self.scale is not None:
            limits = np.iinfo(dtype.name)
            numbers = np.clip(np.rint(widened(numbers) / self.scale + self.zero), limits.min, limits.max)
        with np.errstate(all="ignore"):
            return np.asarray(numbers, order="C").astype(dtype, copy=False)


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def is_numeric(tensor: Tensor) -> bool:
    return tensor.dtype not in ("string", "sequence", "none")
