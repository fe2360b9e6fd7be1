"""What an op does, in words common to all runtimes. Analysis goes by these and by `op_details`, not by names."""

from enum import StrEnum


class OpKind(StrEnum):
    """Each comment gives the order in which an adapter lists the execution's inputs.

    A number that the program passed in place of a tensor (`x / 0`) is listed as a constant tensor, at least
    whenever the op reads or writes a non-finite value.
    """

    # Elementwise, with numpy broadcasting.
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"  # numerator, denominator; also remainders
    RECIPROCAL = "reciprocal"
    POWER = "power"  # base, exponent
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    LOG = "log"  # to any base
    LOG1P = "log1p"
    EXP = "exp"  # also expm1, sinh, cosh
    UNIT_DOMAIN = "unit_domain"  # defined on [-1, 1] only: asin, acos, atanh, erfinv
    SATURATING = "squash"  # saturates, so may round to exactly 0 or 1: sigmoid, tanh, erf
    SQUASH = SATURATING  # the name that released plug-ins use
    CAST = "cast"
    QUANTIZE = "quantize"
    DEQUANTIZE = "dequantize"
    SELECT = "select"  # condition, value if true, value if false (masked_fill is mask, fill, tensor)
    ELEMENTWISE = "elementwise"  # any other

    # Along `Node.axes` of the first input; None there means all of them.
    REDUCE = "reduce"
    SOFTMAX = "softmax"  # also log-softmax
    NORMALIZE = "normalize"  # data, then scale, bias and stored statistics

    MATMUL = "matmul"  # left, right, as numpy's matmul; a bias may follow
    CONVOLUTION = "convolution"  # data, kernel, bias
    ATTENTION = "attention"  # fused: query, key, value, mask

    RESHAPE = "reshape"  # the first input's elements in the same order, identity and copies included
    TRANSPOSE = "transpose"  # the first input's elements in another order
    MOVE = "move"  # every output element is a copy of some input element: slice, gather, concat, pad, expand

    CONSTANT = "constant"  # the program wrote these values: literals, full, fill
    UNINITIALISED = "uninitialised"  # empty
    RANDOM = "random"  # a replay reuses its first result
    STATEFUL = "stateful"  # has side effects, so a replay reuses its result: variable updates, queue reads
    CONTROL = "control"  # a loop, branch or call, reported after its body
    COLLECTIVE = "collective"  # the k-th one of a run pairs with the k-th on every other rank
    OTHER = "other"


ELEMENTWISE_KINDS = frozenset(list(OpKind)[: list(OpKind).index(OpKind.ELEMENTWISE) + 1])
LINEAR_KINDS = (OpKind.MATMUL, OpKind.CONVOLUTION)  # the ops of dense and convolutional layers
MOVING_KINDS = frozenset({OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.MOVE})


def kinds_by_op(ops_by_kind: dict[OpKind, str]) -> dict[str, OpKind]:
    """Invert an adapter's table, whose op names are separated by spaces."""
    return {op: kind for kind, ops in ops_by_kind.items() for op in ops.split()}
