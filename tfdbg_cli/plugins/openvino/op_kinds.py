"""What each of OpenVINO's ops does, in the words that analysis goes by."""

from collections.abc import Mapping, Sequence
from typing import Any

from tfdbg_cli.plugin import OpKind
from tfdbg_cli.plugins.op_graph import Value, kinds_by_op

KINDS = kinds_by_op(
    {
        OpKind.ADD: "Add",
        OpKind.SUBTRACT: "Subtract",
        OpKind.MULTIPLY: "Multiply",
        OpKind.DIVIDE: "Divide FloorMod Mod",
        OpKind.POWER: "Power",
        OpKind.SQRT: "Sqrt",
        OpKind.LOG: "Log",
        OpKind.EXP: "Exp Sinh Cosh",
        OpKind.UNIT_DOMAIN: "Asin Acos Atanh ErfInv",
        OpKind.SATURATING: "Sigmoid Tanh Erf",
        OpKind.CAST: "Convert ConvertLike",
        OpKind.QUANTIZE: "FakeQuantize FakeConvert",
        OpKind.SELECT: "Select",
        OpKind.ELEMENTWISE: "Abs Acosh Asinh Atan Ceiling Clamp Cos Elu Floor Gelu HardSigmoid HSigmoid HSwish Maximum "
        "Minimum Mish Negative PRelu Relu Round Selu Sign Sin SoftPlus SoftSign SquaredDifference Swish Tan Equal "
        "NotEqual Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot LogicalOr LogicalXor IsFinite IsInf IsNaN "
        "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BitwiseLeftShift BitwiseRightShift",
        OpKind.REDUCE: "ReduceL1 ReduceL2 ReduceLogicalAnd ReduceLogicalOr ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum",
        OpKind.SOFTMAX: "Softmax LogSoftmax",
        OpKind.NORMALIZE: "BatchNormInference GroupNormalization MVN NormalizeL2",
        OpKind.MATMUL: "MatMul",
        OpKind.CONVOLUTION: "Convolution GroupConvolution ConvolutionBackpropData GroupConvolutionBackpropData",
        OpKind.ATTENTION: "ScaledDotProductAttention",
        OpKind.RESHAPE: "Reshape Squeeze Unsqueeze Identity Assign",
        OpKind.TRANSPOSE: "Transpose DepthToSpace SpaceToDepth ShuffleChannels Reverse Roll",
        OpKind.MOVE: "Broadcast Concat Gather GatherElements GatherND Pad Slice StridedSlice Split VariadicSplit Tile "
        "ScatterUpdate SliceScatter BatchToSpace SpaceToBatch ReverseSequence",
        OpKind.RANDOM: "RandomUniform Multinomial",
    }
)


def axes_of(
    op: str, attributes: Mapping[str, Any], rank: int, constants: Sequence[Value | None]
) -> tuple[int, ...] | None:
    """The axes that a reduction, a softmax or a normalisation works along. `constants` has its constant inputs."""
    kind = KINDS.get(op)
    if op == "BatchNormInference":  # it uses stored statistics
        return ()
    if op == "GroupNormalization":
        return tuple(range(1, rank))
    if kind is OpKind.SOFTMAX:
        axes = [attributes["axis"]]
    elif kind in (OpKind.REDUCE, OpKind.NORMALIZE) and len(constants) > 1 and constants[1] is not None:
        axes = constants[1].reshape(-1).tolist()
    else:
        return None
    return tuple(sorted({int(axis) % rank for axis in axes})) if rank else None
