"""Samples of a run's weights, gradients and optimizer state, taken while they can still be read."""

from tfdbg_cli.trace.model import Execution, Mark, Role, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, is_inexact

Fingerprint = tuple[tuple[int, ...], int]  # equal for tensors with equal values, whichever runs they are in


def is_stored(tensor: Tensor) -> bool:
    """Whether it comes from outside its run, and is no literal."""
    return tensor.role is not Role.CONSTANT and tensor.producer is None and (not tensor.aliases or _is_given(tensor))


def _is_given(tensor: Tensor) -> bool:
    return tensor.role in (Role.WEIGHT, Role.FEED) and not tensor.version


def fingerprint(shape: tuple[int, ...], sample: Value) -> Fingerprint:
    return shape, hash(sample.tobytes())


class Samples:
    """Has a sample of each stored tensor of floats, and of each computed one that has the shape of one of those."""

    def __init__(self) -> None:
        self._samples: dict[Tensor, Value | None] = {}
        self._shapes: set[tuple[int, ...]] = set()
        self._last: Execution | None = None

    @classmethod
    def of(cls, run: Run) -> "Samples":
        """All the rules share one."""
        if cls not in run.indexes:
            run.indexes[cls] = cls()
        samples: Samples = run.indexes[cls]
        return samples

    def take(self, execution: Execution) -> None:
        if execution is self._last:
            return
        self._last = execution
        for tensor in execution.inputs:
            if tensor.producer is None and tensor not in self._samples and tensor.role is not Role.CONSTANT:
                self._shapes.add(tensor.shape)
                self._take(tensor)
        for tensor in execution.outputs:
            if tensor.shape in self._shapes:
                self._take(tensor)

    def _take(self, tensor: Tensor) -> None:
        is_readable = is_inexact(tensor.dtype) and "complex" not in tensor.dtype and all(tensor.shape)
        self._samples[tensor] = tensor.sample() if is_readable and Mark.UNINITIALISED not in tensor.marks else None

    def get(self, tensor: Tensor) -> Value | None:
        return self._samples.get(tensor)

    def floats(self, tensor: Tensor) -> Value | None:
        sample = self._samples.get(tensor)
        return None if sample is None else sample.astype(float)

    def fingerprint(self, tensor: Tensor) -> Fingerprint | None:
        sample = self._samples.get(tensor)
        return None if sample is None else fingerprint(tensor.shape, sample)
