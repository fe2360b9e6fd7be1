"""How one side's elements are arranged and coded, compared with the other's."""

import math
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value, widened


@dataclass(frozen=True)
class Layout:
    """The subject's elements, in flat order, are the reference's after `transpose(axes)`.

    Quantised integers stand for `(integer - zero) * scale`.
    """

    axes: tuple[int, ...] | None = None
    scale: float | None = None
    zero: float = 0.0

    def arranged(self, reference: Value, shape: tuple[int, ...]) -> Value:
        """The reference's numbers in the subject's order and shape."""
        return (reference if self.axes is None else reference.transpose(self.axes)).reshape(shape)

    def restored(self, subject: Value, shape: tuple[int, ...]) -> Value:
        """The inverse of `arranged`."""
        if self.axes is None:
            return subject.reshape(shape)
        return subject.reshape([shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))

    def decoded(self, subject: Value) -> Value:
        """The numbers that the subject's elements stand for."""
        return subject if self.scale is None else (subject.astype(np.float32) - self.zero) * self.scale

    def encoded(self, numbers: Value, dtype: np.dtype[np.generic]) -> Value:
        if self.scale is not None:
            limits = np.iinfo(dtype.name)
            numbers = np.clip(np.rint(widened(numbers) / self.scale + self.zero), limits.min, limits.max)
        with np.errstate(all="ignore"):
            return np.asarray(numbers, order="C").astype(dtype, copy=False)


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def is_numeric(tensor: Tensor) -> bool:
    return tensor.dtype not in ("string", "sequence", "none")
