"""What analysis needs to know about an op beyond its kind: the one place that knows how runtimes spell such things.

These are worked out from a node's op name and attributes, which every recording holds, so a recording gives the same
answers as a live run, with no adapter loaded.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import numpy as np

from tfdbg_cli.trace.model import MAIN_NODE, STANDS_FOR, Execution, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.source import Frame, ResolvedStack, is_user_file

COMPILED_BY = "compiled_by"  # the attribute of a node that stands for compiled code; it names the compiler
DETACHED_AT = "detached_at"  # the attribute that gives the FILE:LINE where the program detached the node's output

_EPSILON_ATTRIBUTES = ("eps", "epsilon")
# These say where a result is stored, in which dtype, or which kernel made it. They do not say what is computed.
_STORAGE_ATTRIBUTES = {"dtype", "to", "device", "layout", "memory_format", "pin_memory", "kernel", "onnx_nodes"}
_STORAGE_ATTRIBUTES |= {DETACHED_AT}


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


class Operation(Enum):
    """Tells apart the ops of one kind, where the audit's rules need to."""

    SIGMOID = auto()
    LOG_SIGMOID = auto()  # also softplus, which is the same but for signs
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    LOG_SUM_EXP = auto()
    # Fused losses. The first input is the prediction, and the second the target.
    SOFTMAX_LOSS = auto()  # it takes logits
    SIGMOID_LOSS = auto()  # it takes logits
    LOG_PROBABILITY_LOSS = auto()  # the negative log likelihood
    PROBABILITY_LOSS = auto()
    DISTANCE_LOSS = auto()  # a squared or absolute difference, or a blend of the two
    NEGATE = auto()
    ABSOLUTE = auto()
    SQUARE = auto()  # where it is not a POWER
    CLIP = auto()  # also the larger or the smaller of two, and relu
    EQUAL = auto()
    COMPARE = auto()  # any other comparison
    BITWISE = auto()
    REMAINDER = auto()
    SUM = auto()  # also a mean
    EXPAND = auto()  # repeats elements along axes of size 1, and along new axes
    RANGE = auto()
    FILL = auto()  # one number, repeated
    ONE_HOT = auto()  # indexes, depth
    GATHER = auto()  # data, indexes
    WINDOW = auto()  # data, then where the window starts along each axis
    SCATTER = auto()  # data, indexes, updates
    WRITE_WINDOW = auto()  # data, updates, then where they start along each axis
    ASSIGN = auto()  # casts its input into a tensor that exists already
    KEYED_DRAW = auto()  # random numbers that are a function of a key; see `key_of`
    STOP_GRADIENT = auto()


_OPERATIONS = {
    name: operation
    for operation, names in {
        Operation.SIGMOID: "sigmoid logistic",
        Operation.LOG_SIGMOID: "logsigmoidforward softplus",
        Operation.SOFTMAX: "softmax safesoftmax",
        Operation.LOG_SOFTMAX: "logsoftmax",
        Operation.LOG_SUM_EXP: "logsumexp",
        Operation.SOFTMAX_LOSS: "softmaxcrossentropywithlogits sparsesoftmaxcrossentropywithlogits "
        "softmaxcrossentropyloss",
        Operation.SIGMOID_LOSS: "binarycrossentropywithlogits",
        Operation.LOG_PROBABILITY_LOSS: "nlllossforward nllloss2dforward negativeloglikelihoodloss",
        Operation.PROBABILITY_LOSS: "binarycrossentropy",
        Operation.DISTANCE_LOSS: "mseloss l1loss smoothl1loss huberloss squareddifference",
        Operation.NEGATE: "neg",
        Operation.ABSOLUTE: "abs",
        Operation.SQUARE: "square",
        Operation.CLIP: "clamp clampmin clampmax clip clipbyvalue maximum minimum relu hardtanh",
        Operation.EQUAL: "eq equal",
        Operation.COMPARE: "ne lt le gt ge notequal less lessequal greater greaterequal",
        Operation.BITWISE: "and or xor not bitwiseand bitwiseor bitwisexor bitwisenot invert shiftleft leftshift "
        "rightshift shiftrightlogical shiftrightarithmetic lshift rshift ilshift irshift bitwiseleftshift "
        "bitwiserightshift bitcast bitcastconverttype",
        Operation.REMAINDER: "rem remainder fmod mod floormod truncatemod",
        Operation.SUM: "sum mean reducesum reducemean",
        Operation.EXPAND: "expand broadcastindim broadcastto",
        Operation.RANGE: "arange iota range",
        Operation.FILL: "zero zeros zeroslike newzeros ones oneslike newones full fulllike newfull fill",
        Operation.ONE_HOT: "onehot",
        Operation.GATHER: "gather gatherv2 gathernd resourcegather index indexselect embedding take",
        Operation.WINDOW: "dynamicslice",
        Operation.SCATTER: "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max scatteradd "
        "scatterreduce indexput indexadd indexcopy indexfill maskedscatter tensorscatterupdate tensorscatteradd "
        "tensorscattersub tensorscattermin tensorscattermax",
        Operation.WRITE_WINDOW: "dynamicupdateslice",
        Operation.ASSIGN: "copy",
        Operation.STOP_GRADIENT: "stopgradient",
    }.items()
    for name in names.split()
}
# These are matched against a frame's file, a colon, and its function.
_PURE_FUNCTIONS = re.compile(
    r"/torch/(_tensor|functional|_jit_internal|nn/functional|nn/modules/(activation|dropout))\.py:"
    r"|/torch/nn/modules/module\.py:.*call_impl"
    r"|/tensorflow/python/(ops|util|framework|eager|autograph)/"
    r"|/keras/src/(ops/|backend/\w+/(ops/)?(numpy|nn|math)\.py:)"
    r"|/optax/"
)
# The ops that draw from a key, and which of their inputs make up the key.
_KEYED_DRAWS = {
    **dict.fromkeys(("randombits", "randomgamma"), (0,)),
    **dict.fromkeys(("statelessrandomuniform", "statelessrandomnormal", "statelesstruncatednormal"), (1,)),
    **dict.fromkeys(("statelessrandomuniformv2", "statelessrandomnormalv2", "statelesstruncatednormalv2"), (1, 2)),
    "statelessrandomuniformintv2": (1, 2),
    "statelessmultinomial": (2,),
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


def detached_at(node: Node) -> Frame | None:
    file, _, line = str(node.attributes.get(DETACHED_AT, "")).rpartition(":")
    return Frame(file, int(line)) if line.isdecimal() else None


def detach_node(frame: Frame) -> Node:
    """A node for the `detach` at a line, which makes no op of its own in the trace."""
    return Node("detach", "aten.detach", OpKind.RESHAPE, stack=ResolvedStack((frame,)))


def is_dropout(node: Node) -> bool:
    """Whether it is a dropout that is on, or the random draw inside a library's dropout function."""
    return node.kind is OpKind.RANDOM and _is_part_of(node, "dropout")


def uses_batch_statistics(node: Node) -> bool | None:
    """Whether a batch normalisation is in training mode. None for any other node."""
    # PyTorch runs an instance normalisation as a batch normalisation in training mode.
    if node.kind is not OpKind.NORMALIZE or "batchnorm" not in plain_name(node) or _is_part_of(node, "instance"):
        return None
    return any(node.attributes.get(name) for name in ("training", "training_mode", "is_training"))


def _is_part_of(node: Node, word: str) -> bool:
    functions = (frame.function for frame in node.frames() if not is_user_file(frame.file))
    return word in plain_name(node) or any(word in function.lower() for function in functions)


def gelu_form(node: Node) -> str | None:
    """Which GELU this op is, or may be the heart of: "tanh" or "exact"."""
    name = plain_name(node)
    if name == "gelu":
        return "tanh" if node.attributes.get("approximate") in ("tanh", True) else "exact"
    return {"fastgelu": "tanh", "tanh": "tanh", "biasgelu": "exact", "erf": "exact", "erfc": "exact"}.get(name)


def kernel_of(node: Node) -> str:
    """The op that really ran. A backward node is named for its derivative, which may run several ops."""
    return str(node.attributes.get("kernel", node.op))


def is_view(node: Node) -> bool:
    """Whether the runtime says that the node's output shares memory with its input."""
    return bool(node.attributes.get("is_view"))


def fused_nodes(node: Node) -> Sequence[str] | None:
    """For a kernel of the optimised graph: the names of the model's nodes that it stands for."""
    return node.attributes.get(STANDS_FOR)


def main_node_of(kernel: Node) -> str:
    """The one of its fused nodes that findings give as the place."""
    return str(kernel.attributes[MAIN_NODE])


def scales_operand(node: Node) -> bool:
    """Whether an addition or a subtraction first multiplies its second operand by a factor."""
    return "alpha" in node.attributes


def compiler_of(node: Node) -> str | None:
    """For a node that stands for compiled code whose result differs from that of its ops: the compiler."""
    return str(node.attributes[COMPILED_BY]) if COMPILED_BY in node.attributes else None


def plain_name(node: Node) -> str:
    """As `canonical_op`, but of the op that really ran, and the same for its form that takes lists of tensors."""
    return _canonical(kernel_of(node)).removeprefix("foreach")


def routine_of(node: Node) -> Routine | None:
    return _ROUTINES.get(plain_name(node))


def operation_of(node: Node) -> Operation | None:
    return _operation(node.op, node.kind)


@cache
def _operation(op: str, kind: OpKind) -> Operation | None:
    name = _canonical(op).removeprefix("foreach")
    if name in _KEYED_DRAWS:
        return Operation.KEYED_DRAW
    if name in ("max", "min"):
        return Operation.CLIP if kind is OpKind.ELEMENTWISE else None
    return None if name == "copy" and kind is not OpKind.CAST else _OPERATIONS.get(name)


def is_pure_function(frame: Frame) -> bool:
    """Whether a frame is in one of a framework's functions that only compute what they return."""
    return _PURE_FUNCTIONS.search(f"{frame.file}:{frame.function}".replace("\\", "/")) is not None


def is_in_place(node: Node) -> bool:
    """Whether the op changes the tensor that it is called on, if only in shape."""
    return node.op.endswith("_")


def key_of(draw: Execution) -> list[Tensor]:
    """The inputs that decide the bits of a KEYED_DRAW."""
    return [draw.inputs[slot] for slot in _KEYED_DRAWS[canonical_op(draw.node)]]


def fill_value_of(node: Node) -> float | None:
    """The number that a CONSTANT node was asked to fill a tensor with, before any cast."""
    given = node.attributes.get("fill_value", node.attributes.get("value"))
    return given if isinstance(given, float) else None


@dataclass(frozen=True)
class UncheckedIndex:
    """An index of an op that does not raise when the index is out of range."""

    slot: int  # among the op's inputs
    column: int | None  # along the input's last axis, if it holds one index for each of several axes
    size: int  # of the indexed axis
    largest: int  # the largest index at which the op's window still fits
    outcome: str  # what the runtime does with a larger one, such as "clamps it"
    may_be_chosen: bool = False  # the op's mode is a default, and also one that a program can ask for


def unchecked_indexes(execution: Execution) -> list[UncheckedIndex]:
    """Empty for an op that checks its indexes, and for one that the program has asked to clamp or to give zeros."""
    node, inputs = execution.node, execution.inputs
    operation = operation_of(node)
    if operation is None or node.op.startswith("aten.") or not (inputs and execution.outputs):
        return []
    shape = inputs[0].shape
    if operation is Operation.ONE_HOT and (depth := inputs[1].value_or_none()) is not None:
        return [UncheckedIndex(0, None, int(depth), int(depth) - 1, "gives a row of zeros")]
    if operation in (Operation.WINDOW, Operation.WRITE_WINDOW):
        first = len(inputs) - len(shape)
        window = execution.outputs[0].shape if operation is Operation.WINDOW else inputs[1].shape
        if first < 1 or len(window) != len(shape):
            return []
        return [
            UncheckedIndex(first + axis, None, size, size - window[axis], "clamps it")
            for axis, size in enumerate(shape)
        ]
    if operation not in (Operation.GATHER, Operation.SCATTER):
        return []
    mode, numbers = str(node.attributes.get("mode")), str(node.attributes.get("dimension_numbers"))
    axes = re.search(r"(?:start_index_map|scatter_dims_to_operand_dims)=\((.*?)\)", numbers)
    if not axes or node.attributes.get("fill_value") == 0:
        return []
    window = _integers_in(str(node.attributes.get("slice_sizes", ""))) or (1,) * len(shape)
    # Under vmap, JAX turns `table[index]` into a gather that clamps, with a start for every axis of its window.
    is_mapped_window = len(_integers_in(axes[1])) == len(shape) and max(window) > 1
    if "CLIP" in mode and not is_mapped_window:
        return []
    outcome = "drops the write" if operation is Operation.SCATTER else "fills it in" if "FILL" in mode else "clamps it"
    return [
        UncheckedIndex(1, column, shape[axis], shape[axis] - window[axis], outcome, "PROMISE" not in mode)
        for column, axis in enumerate(_integers_in(axes[1]))
    ]


def _integers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\b\d+\b", text)))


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


def fused_activation_of(node: Node) -> bool | None:
    """Whether the op ends in an activation that was fused into it. None for an op that cannot hold one."""
    name = node.attributes.get("fused_activation_function")
    return None if name is None else name != "NONE"


def code_range_of(node: Node) -> tuple[float, float, float] | None:
    """For an op whose quantised output is given in real units: the least and the most that it holds, and its step."""
    given = node.attributes
    if "output_scale" not in given:
        return None
    limits, step, zero = np.iinfo(given["output_dtype"]), given["output_scale"], given["output_zero_point"]
    return (limits.min - zero) * step, (limits.max - zero) * step, step
