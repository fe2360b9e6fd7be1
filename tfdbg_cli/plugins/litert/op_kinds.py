"""What each of LiteRT's ops does, in the words that analysis goes by."""

from collections.abc import Sequence

from tfdbg_cli.plugin import OpKind
from tfdbg_cli.plugins.op_graph import Value, kinds_by_op

KINDS = kinds_by_op(
    {
        OpKind.ADD: "ADD ADD_N",
        OpKind.SUBTRACT: "SUB",
        OpKind.MULTIPLY: "MUL SQUARE",
        OpKind.DIVIDE: "DIV FLOOR_DIV FLOOR_MOD",
        OpKind.POWER: "POW",
        OpKind.SQRT: "SQRT",
        OpKind.RSQRT: "RSQRT",
        OpKind.LOG: "LOG",
        OpKind.EXP: "EXP",
        OpKind.SATURATING: "LOGISTIC TANH",
        OpKind.CAST: "CAST",
        OpKind.QUANTIZE: "QUANTIZE FAKE_QUANT",
        OpKind.DEQUANTIZE: "DEQUANTIZE",
        OpKind.SELECT: "SELECT SELECT_V2",
        OpKind.ELEMENTWISE: "ABS ATAN2 CEIL COS ELU FLOOR GELU HARD_SWISH LEAKY_RELU MAXIMUM MINIMUM NEG PRELU RELU "
        "RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARED_DIFFERENCE EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS "
        "LESS_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR BITWISE_XOR RIGHT_SHIFT",
        OpKind.REDUCE: "MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD ARG_MAX ARG_MIN",
        OpKind.SOFTMAX: "SOFTMAX LOG_SOFTMAX",
        OpKind.NORMALIZE: "L2_NORMALIZATION",
        OpKind.MATMUL: "FULLY_CONNECTED BATCH_MATMUL",
        OpKind.CONVOLUTION: "CONV_2D CONV_3D DEPTHWISE_CONV_2D",
        OpKind.RESHAPE: "RESHAPE SQUEEZE EXPAND_DIMS",
        OpKind.TRANSPOSE: "TRANSPOSE DEPTH_TO_SPACE SPACE_TO_DEPTH REVERSE_V2",
        OpKind.MOVE: "BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER "
        "GATHER_ND MIRROR_PAD PACK PAD PADV2 RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND SPLIT SPLIT_V "
        "STRIDED_SLICE TILE UNPACK",
        OpKind.RANDOM: "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
    }
)


def axes_of(op: str, rank: int, constants: Sequence[Value | None]) -> tuple[int, ...] | None:
    """The axes that a reduction, a softmax or a normalisation works along. `constants` has its constant inputs."""
    kind = KINDS.get(op)
    if rank and kind in (OpKind.SOFTMAX, OpKind.NORMALIZE):
        return (rank - 1,)
    if rank and kind is OpKind.REDUCE and constants[1] is not None:
        return tuple(sorted({int(axis) % rank for axis in constants[1].flat}))
    return None
