"""How much difference counts as ordinary rounding."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.trace.model import Execution, Mark, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind


class Rounding(NamedTuple):
    """Relative errors that a number format explains. Coarser formats sort later."""

    typical: float  # of storing a tensor once
    node: float  # the most that one node may add
    run: float  # the most that may accumulate over a whole run
    name: str


FLOAT64 = Rounding(1e-16, 1e-11, 1e-8, "float64")
FLOAT32 = Rounding(5e-8, 2e-5, 1e-3, "float32")
FLOAT16 = Rounding(3e-4, 5e-3, 2e-2, "float16")
BFLOAT16 = Rounding(2e-3, 3e-2, 6e-2, "bfloat16")
EIGHT_BITS = Rounding(1e-2, 8e-2, 8e-2, "8-bit")

_BY_DTYPE = {rounding.name: rounding for rounding in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}
_BY_DTYPE |= {"complex64": FLOAT32, "complex128": FLOAT64}
_QUANTISED = ("int8", "uint8", "int4", "uint4", "qint", "quint", "float8", "float4")


def is_quantised(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(_QUANTISED) or Mark.DEQUANTIZED in tensor.marks


def is_in_real_units(tensor: Tensor) -> bool:
    """Whether it holds the real numbers that a runtime's integers stand for, or a floating-point copy of those."""
    maker = tensor.producer
    source = maker.inputs[0] if maker and maker.node.kind is OpKind.DEQUANTIZE and maker.inputs else tensor
    return Mark.DEQUANTIZED in source.marks


def quantises(execution: Execution) -> bool:
    """Whether a node quantises, dequantises or computes with quantised weights. An 8-bit image or mask is neither."""
    kind = execution.node.kind
    if kind in (OpKind.QUANTIZE, OpKind.DEQUANTIZE) or any(map(is_in_real_units, execution.outputs)):
        return True
    computes = kind in (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.OTHER)
    return computes and any(is_quantised(source) and len(source.shape) > 1 for source in execution.inputs[1:])


def rounding_of_tensors(tensors: Iterable[Tensor]) -> Rounding:
    """The rounding of the coarsest floating-point dtype among them."""
    tensors = list(tensors)
    dtypes = {tensor.dtype for tensor in tensors}
    if any(dtype.startswith(("float8", "float4")) for dtype in dtypes) or any(map(is_in_real_units, tensors)):
        return EIGHT_BITS
    return max((_BY_DTYPE[dtype] for dtype in dtypes if dtype in _BY_DTYPE), default=FLOAT32)


def rounding_of(executions: Iterable[Execution], tensors: Iterable[Tensor] = ()) -> Rounding:
    executions = list(executions)
    if any(map(quantises, executions)):
        return EIGHT_BITS
    return rounding_of_tensors(
        [*tensors, *(tensor for execution in executions for tensor in (*execution.inputs, *execution.outputs))]
    )


@dataclass(frozen=True)
class Tolerance:
    """The user's limits. `atol` is taken off each difference, and `rtol` bounds the relative error of the rest."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and (math.isnan(value) or value < 0):
                raise BadArguments(f"{name} must be 0 or more, not {value}.")
