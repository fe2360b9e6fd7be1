"""What each ONNX op does, in the words that analysis reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfdbg_cli.trace.meaning import Meaning, meanings_by_op
from tfdbg_cli.trace.values import Value

Axes = tuple[int, ...] | None
Attributes = Mapping[str, Any]
AxesRule = Callable[[Sequence[Value]], Axes]

# An op is listed only if its inputs come in the order, and with the layout, that the meaning promises.
_STANDARD = meanings_by_op(
    {
        Meaning.ADD: "Add Sum",
        Meaning.SUBTRACT: "Sub",
        Meaning.MULTIPLY: "Mul",
        Meaning.DIVIDE: "Div Mod",
        Meaning.RECIPROCAL: "Reciprocal",
        Meaning.POWER: "Pow",
        Meaning.SQRT: "Sqrt",
        Meaning.LOG: "Log",
        Meaning.EXP: "Exp Sinh Cosh",
        Meaning.UNIT_DOMAIN: "Asin Acos Atanh",
        Meaning.SQUASH: "Sigmoid Tanh Erf HardSigmoid Softsign",
        Meaning.CAST: "Cast CastLike",
        Meaning.QUANTIZE: "QuantizeLinear DynamicQuantizeLinear",
        Meaning.DEQUANTIZE: "DequantizeLinear",
        Meaning.SELECT: "Where",
        Meaning.ELEMENTWISE: (
            "Abs Acosh And Asinh Atan BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Clip Cos Elu "
            "Equal Floor Gelu Greater GreaterOrEqual HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Max Mean Min "
            "Mish Neg Not Or PRelu Relu Round Selu Shrink Sign Sin Softplus Swish Tan ThresholdedRelu Xor"
        ),
        Meaning.REDUCE: (
            "ArgMax ArgMin GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum "
            "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
        ),
        Meaning.SOFTMAX: "Softmax LogSoftmax",
        Meaning.NORMALIZE: (
            "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LpNormalization "
            "MeanVarianceNormalization RMSNormalization SimplifiedLayerNormalization"
        ),
        Meaning.MATMUL: "MatMul Gemm MatMulInteger",
        Meaning.CONVOLUTION: "Conv ConvInteger ConvTranspose",
        Meaning.ATTENTION: "Attention",
        Meaning.RESHAPE: "Flatten Identity Optional OptionalGetElement Reshape Squeeze Unsqueeze",
        Meaning.TRANSPOSE: "DepthToSpace ReverseSequence SpaceToDepth Transpose",
        Meaning.MOVE: (
            "CenterCropPad Compress Concat ConcatFromSequence Expand Gather GatherElements GatherND Pad Scatter "
            "ScatterElements ScatterND SequenceAt SequenceConstruct SequenceErase SequenceInsert Slice Split "
            "SplitToSequence TensorScatter Tile Trilu"
        ),
        Meaning.CONSTANT: "Constant ConstantOfShape EyeLike",
        Meaning.RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        Meaning.CONTROL: "If Loop Scan SequenceMap",
    }
)
_MICROSOFT = meanings_by_op(
    {
        Meaning.QUANTIZE: "QuantizeLinear",
        Meaning.DEQUANTIZE: "DequantizeLinear",
        Meaning.ELEMENTWISE: "BiasAdd BiasGelu FastGelu Gelu QuickGelu",
        Meaning.MATMUL: "FusedGemm FusedMatMul DynamicQuantizeMatMul MatMulIntegerToFloat",
        Meaning.CONVOLUTION: "FusedConv",
        Meaning.RESHAPE: "ExpandDims",
        Meaning.MOVE: "GatherND Pad Trilu",
        Meaning.RANDOM: "BiasDropout BitmaskBiasDropout BitmaskDropout Sampling",
    }
)
_BY_DOMAIN = {"": _STANDARD, "com.microsoft": _MICROSOFT}


def meaning_of(domain: str, op: str, attributes: Attributes, may_train: bool) -> Meaning:
    if (domain, op) == ("", "Dropout"):
        return Meaning.RANDOM if may_train else Meaning.ELEMENTWISE
    if op.startswith("Scatter") and attributes.get("reduction", "none") != "none":
        return Meaning.OTHER
    if attributes.get("transBatchA") or attributes.get("transBatchB"):
        return Meaning.OTHER
    return _BY_DOMAIN.get(domain, {}).get(op, Meaning.OTHER)


def is_random(op: str) -> bool:
    return _STANDARD.get(op) is Meaning.RANDOM


def axes_rule(op: str, meaning: Meaning, attributes: Attributes, opset: int) -> AxesRule | None:
    """Finds a node's axes from its inputs, since they may depend on a rank or be an input themselves."""
    if meaning not in (Meaning.REDUCE, Meaning.SOFTMAX, Meaning.NORMALIZE):
        return None

    def rule(inputs: Sequence[Value]) -> Axes:
        rank = inputs[0].ndim
        axes = _axes(op, meaning, attributes, opset, inputs)
        return None if axes is None or not rank else tuple(sorted({int(axis) % rank for axis in axes}))

    return rule


def _axes(op: str, meaning: Meaning, attributes: Attributes, opset: int, inputs: Sequence[Value]) -> Any:
    rank = inputs[0].ndim

    def from_axis(axis: int) -> range:
        return range(axis + rank if axis < 0 else axis, rank)

    if op.startswith("Reduce"):
        given = inputs[1].reshape(-1).tolist() if len(inputs) > 1 else attributes.get("axes")
        return given or (() if attributes.get("noop_with_empty_axes") else None)
    if meaning is Meaning.SOFTMAX:
        return [attributes.get("axis", -1)] if opset >= 13 else from_axis(attributes.get("axis", 1))
    match op:
        case "ArgMax" | "ArgMin":
            return [attributes.get("axis", 0)]
        case "LpNormalization":
            return [attributes.get("axis", -1)]
        case "MeanVarianceNormalization":
            return attributes.get("axes", [0, 2, 3])
        case "BatchNormalization":
            return [0, *from_axis(2)] if attributes.get("training_mode") else ()
        case "GroupNormalization":
            return from_axis(1)
        case "InstanceNormalization" | "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool":
            return from_axis(2)
    return from_axis(attributes.get("axis", -1))


def count_flops(op: str, attributes: Attributes, inputs: Sequence[Value], output: Value) -> int:
    """For the ops in COUNTED_OPS, whose cost cannot be told from their meaning and shapes."""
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
