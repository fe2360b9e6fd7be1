"""Data that no traced op wrote: it came from a checkpoint, a loader's worker, or a kernel outside the dispatcher.

Each gets a made-up execution whose attributes say where it `arrives_from`, so that no bystander op is blamed for it.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType

import numpy as np
import torch

from tfdbg_cli.runtimes.torch.capture.values import bytes_at, to_value
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.values import widened

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FINGERPRINT_BYTES = 1024
_MOST_ROWS = 16


@dataclass(frozen=True, slots=True)
class Arrival:
    """The call that put a storage's elements there, and the key under which it gave them."""

    op: str
    attributes: Mapping[str, object]
    stack: RawStack

    def node(self, name: str, native: torch.Tensor) -> Node:
        attributes = dict(self.attributes)
        if attributes["arrives_from"] == "loader" and native.dim():
            is_finite = np.isfinite(widened(to_value(native))).reshape(len(native), -1).all(axis=1)
            attributes["rows"] = np.flatnonzero(~is_finite)[:_MOST_ROWS].tolist()
        return Node(name, self.op, attributes=attributes, stack=self.stack)


@dataclass(slots=True)
class Allocation:
    """Memory that the program allocated and no op has written. If its bytes change, a foreign kernel wrote them.

    Triton and C++ kernels work so: the function that launches one allocates its output with `empty`.
    """

    node: Node  # of the op that allocated it
    fingerprint: bytes
    size: int  # in bytes
    call: str | None = None  # the function that allocated it
    inputs: Sequence[Tensor] = ()  # that function's arguments, which the kernel is taken to have read


def may_launch_kernel(caller: FrameType) -> bool:
    """torch's own Python code allocates only for its own ops."""
    return not caller.f_code.co_filename.startswith(_TORCH)


def function_of(caller: FrameType) -> str | None:
    name = caller.f_code.co_qualname.rpartition("<locals>.")[2]
    return None if name.startswith("<") else name


def fingerprint(untyped: torch.UntypedStorage) -> bytes:
    """Bytes from all over a storage. The stride is odd, so that it visits every byte of an element in turn."""
    size = untyped.nbytes()
    stride = size // _FINGERPRINT_BYTES | 1
    if not (size and untyped.data_ptr()):
        return b""
    if untyped.device.type == "cpu":
        return bytes(bytes_at(untyped.data_ptr())[0:size:stride])
    with unobserved():
        return to_value(torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)[::stride]).tobytes()
