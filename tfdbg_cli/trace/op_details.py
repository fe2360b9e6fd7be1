"""What analysis needs to know about an op beyond its kind: the one place that knows how runtimes spell such things.

These are worked out from a node's op name and attributes, which every recording holds, so a recording gives the same
answers as a live run, with no adapter loaded.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import numpy as np

from tfdbg_cli.trace.model import Execution, Node, Role, Tensor
from tfdbg_cli.trace.op_kind import OpKind

COMPILED_BY = "compiled_by"  # the attribute of a node that stands for compiled code; it names the compiler

_EPSILON_ATTRIBUTES = ("eps", "epsilon")
# These say where a result is stored, in which dtype, or which kernel made it. They do not say what is computed.
_STORAGE_ATTRIBUTES = {"dtype", "to", "device", "layout", "memory_format", "pin_memory", "kernel", "onnx_nodes"}


class Routine(Enum):
    """A whole algorithm that a runtime runs as one op, and that can fail for reasons of its own."""

    CTC = auto()
    CLASS_LOSS = auto()  # its inputs are scores, integer labels, and perhaps a weight for each class
    DEVIATION = auto()  # a variance or a standard deviation
    CHOLESKY = auto()
    SOLVE = auto()  # also an inverse
    TRIANGULAR_SOLVE = auto()
    DETERMINANT = auto()
    FACTORIZATION = auto()  # LU and QR
    EIGH = auto()
    SVD = auto()


_ROUTINES = {
    name: routine
    for routine, names in {
        Routine.CTC: "ctcloss ctclossv2 cudnnctcloss",
        Routine.CLASS_LOSS: "nlllossforward nllloss2dforward negativeloglikelihoodloss softmaxcrossentropyloss "
        "sparsesoftmaxcrossentropywithlogits",
        Routine.DEVIATION: "std var stdmean varmean",
        Routine.CHOLESKY: "cholesky linalgcholeskyex",
        Routine.SOLVE: "linalgsolveex linalginvex customlinearsolve matrixsolve matrixinverse matrixsolvels inverse "
        "linalglstsq",
        Routine.TRIANGULAR_SOLVE: "triangularsolve linalgsolvetriangular matrixtriangularsolve choleskysolve "
        "choleskyinverse linalglusolve",
        Routine.DETERMINANT: "linalgslogdet linalgdet logmatrixdeterminant matrixdeterminant det",
        Routine.FACTORIZATION: "lu linalglu linalglufactorex qr linalgqr geqrf",
        Routine.EIGH: "eigh linalgeigh selfadjointeigv2",
        Routine.SVD: "svd linalgsvd",
    }.items()
    for name in names.split()
}
# Elementwise ops that hold a simpler one: its kind, and which of their inputs it reads.
_INNER_OPS = {
    "addcdiv": (OpKind.DIVIDE, (1, 2)),
    "sqrtgrad": (OpKind.DIVIDE, (1, 0)),
    "xlogy": (OpKind.LOG, (1,)),
    "xlog1py": (OpKind.LOG1P, (1,)),
    "specialxlog1py": (OpKind.LOG1P, (1,)),
}


@dataclass(frozen=True)
class Arrival:
    """Where data came from, for a node that stands for its arrival from code that tfdbg does not see."""

    source: str  # "checkpoint", "loader" or "kernel"
    key: str | None  # within the checkpoint or the batch
    file: str | None
    rows: list[int]  # of the batch
    call: str | None  # in which a kernel wrote it


def canonical_op(node: Node) -> str:
    """A name that is equal for the same op on any runtime: `aten.leaky_relu_` and `LeakyRelu` both give `leakyrelu`."""
    return _canonical(node.op)


@cache
def _canonical(op: str) -> str:
    return re.sub(r"^aten\.|\.\w+$|_", "", op.lower())


def epsilons_of(node: Node) -> list[float]:
    """The epsilon of a fused normalisation. The list is empty if the node does not state one."""
    return [float(node.attributes[name]) for name in _EPSILON_ATTRIBUTES if name in node.attributes]


def settings_of(node: Node) -> dict[str, object]:
    """The attributes that change what the node computes, such as an axis or a stride."""
    return {name: value for name, value in node.attributes.items() if name not in _STORAGE_ATTRIBUTES}


def kernel_of(node: Node) -> str:
    """The op that really ran. A backward node is named for its derivative, which may run several ops."""
    return str(node.attributes.get("kernel", node.op))


def is_view(node: Node) -> bool:
    """Whether the runtime says that the node's output shares memory with its input."""
    return bool(node.attributes.get("is_view"))


def compiler_of(node: Node) -> str | None:
    """For a node that stands for compiled code whose result differs from that of its ops: the compiler."""
    return str(node.attributes[COMPILED_BY]) if COMPILED_BY in node.attributes else None


def plain_name(node: Node) -> str:
    """As `canonical_op`, but of the op that really ran, and the same for its form that takes lists of tensors."""
    return _canonical(kernel_of(node)).removeprefix("foreach")


def routine_of(node: Node) -> Routine | None:
    return _ROUTINES.get(plain_name(node))


def inner_op(node: Node) -> tuple[OpKind, tuple[int, ...]] | None:
    """The division or the log inside an elementwise op, and the slots of the inputs that it reads."""
    return _INNER_OPS.get(plain_name(node))


def tests_for_inf(execution: Execution) -> bool:
    """Whether the op asks which elements are infinite. PyTorch's `isfinite` does so by comparing with Inf."""
    name = plain_name(execution.node)
    if name in ("eq", "ne", "equal", "notequal"):
        return any(source.role is Role.CONSTANT and source.is_nonfinite() for source in execution.inputs)
    return name in ("isinf", "isposinf", "isneginf", "isfinite")


def arrival_of(node: Node) -> Arrival | None:
    if "arrives_from" not in node.attributes:
        return None
    given = node.attributes
    return Arrival(given["arrives_from"], given.get("key"), given.get("file"), given.get("rows", []), given.get("call"))


def nonfinite_settings(node: Node) -> Mapping[str, str]:
    """For an optimizer's op, the optimizer's settings that were not finite, such as `{"lr": "nan"}`."""
    return dict(node.attributes.get("nonfinite_settings", {}))


def ignored_label(node: Node) -> int | None:
    """The label that a loss leaves out, if it has one."""
    return int(node.attributes["ignore_index"]) if "ignore_index" in node.attributes else None


def matrix_of(execution: Execution) -> Tensor | None:
    """The matrix that a routine of linear algebra works on. A few take the right-hand side first."""
    name = plain_name(execution.node)
    is_second = name == "choleskysolve" or (name == "triangularsolve" and execution.node.op.startswith("aten."))
    matrices = execution.inputs[int(is_second) :]
    return matrices[0] if matrices and len(matrices[0].shape) >= 2 else None


def ctc_samples(execution: Execution) -> list[tuple[list[int], int]]:
    """The labels and the number of frames of each sample of a CTC loss. Empty if the values were not kept."""
    values = [value for source in execution.inputs[1:] if (value := source.value_or_none()) is not None]
    given = execution.node.attributes
    if len(values) == 1 and "input_lengths" in given:
        values += [np.asarray(given["input_lengths"]), np.asarray(given["target_lengths"])]
    if len(values) != 3 or not values[0].ndim or any(value.dtype.kind not in "iu" for value in values):
        return []
    if not execution.node.op.startswith("aten."):  # TensorFlow's labels are sparse
        places, labels, frames = values
        return [(labels[places[:, 0] == row].tolist(), count) for row, count in enumerate(frames.tolist())]
    labels, frames, lengths = values[0], values[1].ravel(), values[2].ravel()
    rows = list(labels) if labels.ndim == 2 else np.split(labels, np.cumsum(lengths)[:-1])
    return [(row[:length].tolist(), int(count)) for row, length, count in zip(rows, lengths, frames, strict=False)]
