"""Checks what crosses a step's edges. Each tensor becomes one number, and a device's numbers are read together."""

import math
from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property
from struct import unpack
from typing import Any
from zlib import crc32

import torch

from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.capture.values import MEMORY
from tfdbg_cli.runtimes.torch.health import small_norms
from tfdbg_cli.runtimes.torch.internals import sparse_values, unpatched_tolist
from tfdbg_cli.runtimes.torch.light.internals import foreach_norm, local_part, without_grad
from tfdbg_cli.runtimes.torch.light.tape.tape import Entry, Made

Number = float | torch.Tensor  # a tensor until its device has been waited for
_WIDE = {torch.float32: 4, torch.float64: 8}  # with their widths in bytes
_NARROW = frozenset({torch.float16, torch.bfloat16})
_SCANNED_BYTES = 8192
_STRIDED = torch.strided
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Checksum(float):
    """Stands for the sum of a small tensor whose elements are all finite."""

    __slots__ = ()


class Edge(StrEnum):
    BATCH = "batch"  # an argument of a model
    OUTPUT = "output"  # of a model
    LOSS = "loss"
    READ_OUT = "value that the program read"
    KEPT = "tensor that outlives the step"
    BUFFER = "buffer"


LOCAL_EDGES = (Edge.OUTPUT, Edge.LOSS, Edge.BUFFER)  # results that cannot hold other ranks' gradients


class Probe:
    """The sum of one tensor's elements, which is finite only if they all are. It also tells a replay that differs."""

    __slots__ = ("edge", "entry", "shape", "source", "total")

    def __init__(
        self, edge: Edge, entry: Entry | None, source: Made | torch.Tensor, shape: torch.Size, total: Number
    ) -> None:
        self.edge, self.entry, self.source, self.total = edge, entry, source, total
        self.shape = shape

    def native(self) -> torch.Tensor | None:
        return self.source() if isinstance(self.source, Made) else self.source

    def short_name(self) -> str:
        if self.edge is Edge.OUTPUT and self.entry:
            return f"{self.entry.callee.name}/output"
        return "tensor" if self.edge in (Edge.READ_OUT, Edge.KEPT) else self.edge.value

    def describe(self) -> str:
        return f"an output of {self.entry.callee.name}" if self.edge is Edge.OUTPUT and self.entry else f"a {self.edge}"

    @property
    def may_be_meant(self) -> bool:
        """Whether healthy programs have such values at every step: a mask's -inf, or a NaN for missing data."""
        if self.edge is Edge.OUTPUT:
            return float(self.total) == -math.inf
        if self.edge is Edge.KEPT:
            return self.shape.numel() > 1 or math.isinf(self.total)
        return self.edge is Edge.BATCH or (self.edge is Edge.READ_OUT and math.isinf(self.total))


def finite_bytes(native: torch.Tensor) -> bytes | None:
    """The bytes of a small, plain tensor on the CPU, if they show at a glance that it is finite.

    With so few elements, this is several times cheaper than any op. The top byte of a NaN or an Inf is all ones but
    for the sign.
    """
    width = _WIDE.get(native.dtype)
    if width and type(native) in _PLAIN and native.is_cpu and native.layout is _STRIDED and native.is_contiguous():
        size, address = native.nbytes, native.data_ptr()
        if size <= _SCANNED_BYTES and address != native.storage_offset() * width:  # or it has no memory
            content: bytes = MEMORY[address : address + size]
            tops = content[width - 1 :: width]
            if 0x7F not in tops and 0xFF not in tops:
                return content
    return None


def total_of_bytes(content: bytes, dtype: torch.dtype) -> float:
    """What `total_of` gave, or would have given, when a tensor held these `finite_bytes`."""
    if len(content) != _WIDE[dtype]:
        return Checksum(crc32(content))
    number: float = unpack("f" if dtype is torch.float32 else "d", content)[0]
    return number


def total_of(native: torch.Tensor) -> Number | None:
    """None for a tensor that cannot hold a NaN, or cannot be read."""
    dtype = native.dtype
    if not (dtype in _WIDE and type(native) in _PLAIN and native.layout is _STRIDED and not native.is_nested):
        if not (dtype.is_floating_point or dtype.is_complex) or (numbers := _as_real(native)) is None:
            return None
        native = numbers if numbers.dtype in _WIDE else numbers.sum(dtype=torch.float32)
    if not native.is_cpu:
        return None if native.is_meta else native.detach().sum()
    if (content := finite_bytes(native)) is not None:
        return total_of_bytes(content, native.dtype)
    return (native.detach() if native.requires_grad else native).sum().item()


def _as_real(native: torch.Tensor) -> torch.Tensor | None:
    """The elements as a dense, real tensor that the usual reductions accept."""
    native = local_part(native)
    if not is_readable(native):
        return None
    native = native.detach()
    if native.layout is not torch.strided:
        native = sparse_values(native) if native.is_sparse else native.to_dense()
    if native.is_complex():
        return torch.view_as_real(native.resolve_conj())
    return native if native.dtype in _WIDE or native.dtype in _NARROW else native.float()


def norms_of(natives: list[torch.Tensor]) -> torch.Tensor:
    """The L2 norm of each tensor, or of this rank's part of it, as one vector on the first one's device."""
    return without_grad(_norms_of, natives)


def _norms_of(natives: list[torch.Tensor]) -> torch.Tensor:
    if not natives:
        return torch.zeros(0)
    first = natives[0]
    dtype, index = first.dtype, first.get_device()
    for native in natives:
        if type(native) not in _PLAIN or native.dtype is not dtype or native.is_sparse or native.get_device() != index:
            return torch.stack([_norm_of(other).to(first.device, non_blocking=not first.is_cpu) for other in natives])
    if dtype in _WIDE:
        return torch.stack(foreach_norm(natives))
    return torch.stack(foreach_norm(natives, 2, torch.float32) if dtype in _NARROW else list(map(_norm_of, natives)))


def _norm_of(native: torch.Tensor) -> torch.Tensor:
    numbers = _as_real(native.coalesce() if native.is_sparse else native)
    if numbers is None:
        return torch.zeros(())
    norm: torch.Tensor = torch.linalg.vector_norm(numbers, dtype=None if numbers.dtype in _WIDE else torch.float32)
    return norm.float()


def read_together(natives: Sequence[torch.Tensor]) -> list[list[float]]:
    """Each tensor's elements as Python numbers, for one wait on each device."""
    if len(natives) == 1 or all(native.is_cpu for native in natives):
        return [unpatched_tolist(native if native.ndim else native.reshape(1)) for native in natives]
    values: list[Any] = [None] * len(natives)
    for device in {native.device for native in natives}:
        indices = [index for index, native in enumerate(natives) if native.device == device]
        numbers = iter(unpatched_tolist(torch.cat([natives[index].reshape(-1) for index in indices])))
        for index in indices:
            values[index] = [next(numbers) for _ in range(natives[index].numel())]
    return values


class Gradients:
    """The norms of the gradients that a step's weights hold at one moment."""

    def __init__(self, weights: list[torch.Tensor], names: tuple[str, ...], position: int) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        for gradient in gradients:
            if gradient is None:
                present = [index for index, gradient in enumerate(gradients) if gradient is not None]
                weights, gradients = [weights[index] for index in present], [gradients[index] for index in present]
                names = tuple(names[index] for index in present)
                break
        self.weights, self.names = weights, names
        self.position = position  # how many calls were on the tape
        self._numbers = small_norms(gradients)
        if self._numbers is None:
            self.vector = norms_of(gradients)
        self.norms: list[float] | None = None  # once read
        self.scale: Number = 1.0  # the loss scale that they are still multiplied by

    @cached_property
    def vector(self) -> torch.Tensor:
        return torch.tensor(self._numbers, dtype=torch.float64, device="cpu")

    def read_without_waiting(self) -> list[float] | None:
        """None if they are on a device."""
        if self._numbers is not None:
            return self._numbers
        return unpatched_tolist(self.vector) if self.vector.is_cpu else None

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.norms or ()))
