"""Reads a kernel's op and kind from its name. TVM names a kernel after its op, or after all that are fused in it."""

import re

from tfdbg_cli.trace.ops.kinds import OpKind, kinds_by_op

RESHAPE = "vm.builtin.reshape"

# Keyed by the number of tensor inputs. A `divide` with one input has a constant compiled in, on an unknown side.
_KINDS = {
    1: kinds_by_op(
        {
            OpKind.SQRT: "sqrt",
            OpKind.RSQRT: "rsqrt",
            OpKind.LOG: "log",
            OpKind.EXP: "exp sinh cosh",
            OpKind.UNIT_DOMAIN: "asin acos atanh",
            OpKind.SATURATING: "sigmoid tanh erf",
            OpKind.CAST: "cast",
            OpKind.ELEMENTWISE: "relu leaky_relu gelu gelu_tanh silu negative abs sign clip floor ceil round sin cos "
            "tan square add subtract multiply divide power maximum minimum",
            OpKind.RESHAPE: "reshape squeeze expand_dims flatten",
            OpKind.TRANSPOSE: "transpose flip",
            OpKind.MOVE: "broadcast_to strided_slice split tile repeat pad tril triu",
        }
    ),
    2: kinds_by_op(
        {
            OpKind.ADD: "add",
            OpKind.SUBTRACT: "subtract",
            OpKind.MULTIPLY: "multiply",
            OpKind.DIVIDE: "divide floor_divide mod floor_mod",
            OpKind.POWER: "power",
            OpKind.ELEMENTWISE: "maximum minimum equal not_equal less less_equal greater greater_equal",
            OpKind.MATMUL: "matmul",
            OpKind.CONVOLUTION: "conv1d conv2d conv3d",
            OpKind.MOVE: "take",
        }
    ),
    3: {"where": OpKind.SELECT},
}
_ANY_INPUTS = kinds_by_op({OpKind.MOVE: "concatenate", OpKind.CONSTANT: "full ones zeros arange"})
# These kinds need the op's axes, which are known only if the kernel was matched with an imported ONNX graph.
_ALONG_AXES = kinds_by_op(
    {
        OpKind.SOFTMAX: "softmax log_softmax",
        OpKind.REDUCE: "sum mean max min prod variance",
        OpKind.NORMALIZE: "layer_norm rms_norm",
    }
)
_KERNELS_OF_RELAX_OPS = {
    "permute_dims": "transpose",
    "astype": "cast",
    "concat": "concatenate",
    "leakyrelu": "leaky_relu",
}
_VARIANT = re.compile(r"(?<=[a-z])\d+(?=_|$)")


def op_of(symbol: str) -> str:
    """`tir_sqrt2` is `sqrt`: the number tells kernels for different shapes apart."""
    return _VARIANT.sub("", symbol.removeprefix("vm.builtin.")).replace("tir_", "")


def kernel_op_of(relax_op: str) -> str:
    name = relax_op.rpartition(".")[2]
    return _KERNELS_OF_RELAX_OPS.get(name, name)


def op_kind_of(op: str, inputs: int, axes: tuple[int, ...] | None) -> OpKind:
    along = _ALONG_AXES.get(op) if axes is not None else None
    return along or _KINDS.get(inputs, {}).get(op) or _ANY_INPUTS.get(op, OpKind.OTHER)
