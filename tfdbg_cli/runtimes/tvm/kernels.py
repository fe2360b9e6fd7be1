"""What a kernel's name tells: TVM names it after its op, and a fused one after each of its ops."""

import re

from tfdbg_cli.trace.meaning import Meaning, meanings_by_op

RESHAPE = "vm.builtin.reshape"

# By number of tensor inputs, since a constant that was compiled into the kernel leaves their order unknown.
_MEANINGS = {
    1: meanings_by_op(
        {
            Meaning.SQRT: "sqrt",
            Meaning.RSQRT: "rsqrt",
            Meaning.LOG: "log",
            Meaning.EXP: "exp sinh cosh",
            Meaning.UNIT_DOMAIN: "asin acos atanh",
            Meaning.SQUASH: "sigmoid tanh erf",
            Meaning.CAST: "cast",
            Meaning.ELEMENTWISE: "relu leaky_relu gelu gelu_tanh silu negative abs sign clip floor ceil round sin cos "
            "tan square add subtract multiply divide power maximum minimum",
            Meaning.RESHAPE: "reshape squeeze expand_dims flatten",
            Meaning.TRANSPOSE: "transpose flip",
            Meaning.MOVE: "broadcast_to strided_slice split tile repeat pad tril triu",
        }
    ),
    2: meanings_by_op(
        {
            Meaning.ADD: "add",
            Meaning.SUBTRACT: "subtract",
            Meaning.MULTIPLY: "multiply",
            Meaning.DIVIDE: "divide floor_divide mod floor_mod",
            Meaning.POWER: "power",
            Meaning.ELEMENTWISE: "maximum minimum equal not_equal less less_equal greater greater_equal",
            Meaning.MATMUL: "matmul",
            Meaning.CONVOLUTION: "conv1d conv2d conv3d",
            Meaning.MOVE: "take",
        }
    ),
    3: {"where": Meaning.SELECT},
}
_ANY_INPUTS = meanings_by_op({Meaning.MOVE: "concatenate", Meaning.CONSTANT: "full ones zeros arange"})
# These need their axes, which only the graph that the model was imported as can give.
_ALONG_AXES = meanings_by_op(
    {
        Meaning.SOFTMAX: "softmax log_softmax",
        Meaning.REDUCE: "sum mean max min prod variance",
        Meaning.NORMALIZE: "layer_norm rms_norm",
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


def meaning_of(op: str, inputs: int, axes: tuple[int, ...] | None) -> Meaning:
    along = _ALONG_AXES.get(op) if axes is not None else None
    return along or _MEANINGS.get(inputs, {}).get(op) or _ANY_INPUTS.get(op, Meaning.OTHER)
