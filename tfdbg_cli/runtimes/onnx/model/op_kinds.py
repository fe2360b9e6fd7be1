"""The kind, axes and arithmetic cost of each ONNX op."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tfdbg_cli.trace.ops.kinds import OpKind, kinds_by_op
from tfdbg_cli.trace.values import Value

Axes = tuple[int, ...] | None
Attributes = Mapping[str, Any]
AxesRule = Callable[[Sequence[Value]], Axes]

# An op is listed only if its inputs come in the order, and with the layout, that its kind promises.
_STANDARD = kinds_by_op(
    {
        OpKind.ADD: "Add Sum",
        OpKind.SUBTRACT: "Sub",
        OpKind.MULTIPLY: "Mul",
        OpKind.DIVIDE: "Div Mod",
        OpKind.RECIPROCAL: "Reciprocal",
        OpKind.POWER: "Pow",
        OpKind.SQRT: "Sqrt",
        OpKind.LOG: "Log",
        OpKind.EXP: "Exp Sinh Cosh",
        OpKind.UNIT_DOMAIN: "Asin Acos Atanh",
        OpKind.SATURATING: "Sigmoid Tanh Erf HardSigmoid Softsign",
        OpKind.CAST: "Cast CastLike",
        OpKind.QUANTIZE: "QuantizeLinear DynamicQuantizeLinear",
        OpKind.DEQUANTIZE: "DequantizeLinear",
        OpKind.SELECT: "Where",
        OpKind.ELEMENTWISE: (
            "Abs Acosh And Asinh Atan BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Clip Cos Elu "
            "Equal Floor Gelu Greater GreaterOrEqual HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Max Mean Min "
            "Mish Neg Not Or PRelu Relu Round Selu Shrink Sign Sin Softplus Swish Tan ThresholdedRelu Xor"
        ),
        OpKind.REDUCE: (
            "ArgMax ArgMin GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum "
            "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
        ),
        OpKind.SOFTMAX: "Softmax LogSoftmax",
        OpKind.NORMALIZE: (
            "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LpNormalization "
            "MeanVarianceNormalization RMSNormalization SimplifiedLayerNormalization"
        ),
        OpKind.MATMUL: "MatMul Gemm MatMulInteger",
        OpKind.CONVOLUTION: "Conv ConvInteger ConvTranspose",
        OpKind.ATTENTION: "Attention",
        OpKind.RESHAPE: "Flatten Identity Optional OptionalGetElement Reshape Squeeze Unsqueeze",
        OpKind.TRANSPOSE: "DepthToSpace ReverseSequence SpaceToDepth Transpose",
        OpKind.MOVE: (
            "CenterCropPad Compress Concat ConcatFromSequence Expand Gather GatherElements GatherND Pad Scatter "
            "ScatterElements ScatterND SequenceAt SequenceConstruct SequenceErase SequenceInsert Slice Split "
            "SplitToSequence TensorScatter Tile Trilu"
        ),
        OpKind.CONSTANT: "Constant ConstantOfShape EyeLike",
        OpKind.RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        OpKind.CONTROL: "If Loop Scan SequenceMap",
    }
)
_MICROSOFT = kinds_by_op(
    {
        OpKind.QUANTIZE: "QuantizeLinear",
        OpKind.DEQUANTIZE: "DequantizeLinear",
        OpKind.ELEMENTWISE: "BiasAdd BiasGelu FastGelu Gelu QuickGelu",
        OpKind.MATMUL: "FusedGemm FusedMatMul DynamicQuantizeMatMul MatMulIntegerToFloat",
        OpKind.CONVOLUTION: "FusedConv",
        OpKind.RESHAPE: "ExpandDims",
        OpKind.MOVE: "GatherND Pad Trilu",
        OpKind.RANDOM: "BiasDropout BitmaskBiasDropout BitmaskDropout Sampling",
    }
)
_BY_DOMAIN = {"": _STANDARD, "com.microsoft": _MICROSOFT}


def op_kind_of(domain: str, op: str, attributes: Attributes, may_train: bool) -> OpKind:
    if (domain, op) == ("", "Dropout"):
        return OpKind.RANDOM if may_train else OpKind.ELEMENTWISE
    if op.startswith("Scatter") and attributes.get("reduction", "none") != "none":
        return OpKind.OTHER
    if attributes.get("transBatchA") or attributes.get("transBatchB"):
        return OpKind.OTHER
    return _BY_DOMAIN.get(domain, {}).get(op, OpKind.OTHER)


def is_random(op: str) -> bool:
    return _STANDARD.get(op) is OpKind.RANDOM


def axes_rule(op: str, kind: OpKind, attributes: Attributes, opset: int) -> AxesRule | None:
    """Finds a node's axes from its inputs, since they may depend on a rank or be an input themselves."""
    if kind not in (OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE):
        return None

    def rule(inputs: Sequence[Value]) -> Axes:
        rank = inputs[0].ndim
        axes = _axes(op, kind, attributes, opset, inputs)
        return None if axes is None or not rank else tuple(sorted({int(axis) % rank for axis in axes}))

    return rule


def _axes(op: str, kind: OpKind, attributes: Attributes, opset: int, inputs: Sequence[Value]) -> Iterable[int] | None:
    rank = inputs[0].ndim

    def from_axis(axis: int) -> range:
        return range(axis + rank if axis < 0 else axis, rank)

    if op.startswith("Reduce"):
        given = inputs[1].reshape(-1).tolist() if len(inputs) > 1 else attributes.get("axes")
        return given or (() if attributes.get("noop_with_empty_axes") else None)
    if kind is OpKind.SOFTMAX:
        return [attributes.get("axis", -1)] if opset >= 13 else from_axis(attributes.get("axis", 1))
    match op:
        case "ArgMax" | "ArgMin":
            return [attributes.get("axis", 0)]
        case "LpNormalization":
            return [attributes.get("axis", -1)]
        case "MeanVarianceNormalization":
            return list(attributes.get("axes", [0, 2, 3]))
        case "BatchNormalization":
            return [0, *from_axis(2)] if attributes.get("training_mode") else ()
        case "GroupNormalization":
            return from_axis(1)
        case "InstanceNormalization" | "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool":
            return from_axis(2)
    return from_axis(attributes.get("axis", -1))


def count_flops(op: str, attributes: Attributes, inputs: Sequence[Value], output: Value) -> int:
    """For the ops in COUNTED_OPS, whose cost cannot be told from their kind and shapes."""
    data = inputs[0]
    match op:
        case "ConvTranspose":
            return 2 * data.size * math.prod(inputs[1].shape[1:])
        case "QLinearConv":
            return 2 * output.size * math.prod(inputs[3].shape[1:])
        case "LSTM" | "GRU" | "RNN":
            return 2 * math.prod(data.shape[:2]) * (inputs[1].size + inputs[2].size)
    return 2 * output.size * int(data.shape[-2 if attributes.get("transA") else -1])


COUNTED_OPS = frozenset(
    {"ConvTranspose", "FusedGemm", "FusedMatMul", "Gemm", "GRU", "LSTM", "MatMulNBits", "QLinearConv"}
    | {"QLinearMatMul", "RNN"}
)
