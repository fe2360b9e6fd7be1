"""The kind and the cost of each JAX primitive, and how to apply one to values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from tfdbg_cli.runtimes.jax.arrays import Native, aval_of, is_key, to_operand, to_value
from tfdbg_cli.runtimes.jax.internals import bind_equation, intercepting
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.ops.kinds import OpKind, kinds_by_op
from tfdbg_cli.trace.values import Value

# Random numbers are a function of their key, so no primitive is OpKind.RANDOM.
_KINDS = kinds_by_op(
    {
        OpKind.ADD: "add add_any",
        OpKind.SUBTRACT: "sub",
        OpKind.MULTIPLY: "mul",
        OpKind.DIVIDE: "div rem",
        OpKind.POWER: "pow integer_pow square",
        OpKind.SQRT: "sqrt",
        OpKind.RSQRT: "rsqrt",
        OpKind.LOG: "log",
        OpKind.LOG1P: "log1p",
        OpKind.EXP: "exp exp2 expm1 sinh cosh",
        OpKind.UNIT_DOMAIN: "asin acos atanh erf_inv",
        OpKind.SATURATING: "logistic tanh erf erfc",
        OpKind.CAST: "convert_element_type reduce_precision",
        OpKind.SELECT: "select_n",
        OpKind.ELEMENTWISE: "neg abs sign max min clamp floor ceil round sin cos tan atan atan2 asinh acosh cbrt "
        "lgamma digamma polygamma igamma igammac zeta regularized_incomplete_beta bessel_i0e bessel_i1e nextafter "
        "eq ne lt le gt ge and or xor not is_finite real imag conj complex "
        "shift_left shift_right_logical shift_right_arithmetic",
        OpKind.REDUCE: "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin",
        OpKind.MATMUL: "dot_general",
        OpKind.CONVOLUTION: "conv_general_dilated",
        OpKind.RESHAPE: "reshape squeeze copy stop_gradient name stage device_put sharding_constraint",
        OpKind.TRANSPOSE: "transpose rev",
        OpKind.MOVE: "broadcast_in_dim slice dynamic_slice dynamic_update_slice gather scatter concatenate pad "
        "split stack unstack tile",
        OpKind.CONSTANT: "iota",
        OpKind.UNINITIALISED: "empty empty2",
        OpKind.CONTROL: "scan while cond",
    }
)
_LONGEST_ATTRIBUTE = 200

Item = TypeVar("Item")


def op_kind_of(eqn: JaxprEqn) -> OpKind:
    op = eqn.primitive.name
    if op == "dot_general" and transposed_of(eqn) is None:
        return OpKind.OTHER
    if op == "select_n" and len(eqn.invars) != 3:
        return OpKind.ELEMENTWISE
    if op == "reshape" and eqn.params["dimensions"] is not None:
        return OpKind.TRANSPOSE
    if op == "broadcast_in_dim" and aval_of(eqn.invars[0]).size == aval_of(eqn.outvars[0]).size:
        return OpKind.RESHAPE
    if op == "device_put" and len(eqn.invars) > 1:
        return OpKind.MOVE
    return _KINDS.get(op, OpKind.OTHER)


def transposed_of(eqn: JaxprEqn) -> tuple[bool, bool] | None:
    """Which operands' last two axes to swap for a dot_general to be numpy's matmul; None if that is not enough."""
    if eqn.primitive.name != "dot_general":
        return None
    (left_sums, right_sums), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left, right = (aval_of(var).ndim for var in eqn.invars[:2])
    batch = tuple(range(right - 2))
    if len(left_sums) != 1 or not tuple(left_batch) == tuple(right_batch) == batch or (batch and left != right):
        return None
    swapped = left_sums[0] != left - 1, right_sums[0] != max(right - 2, 0)
    return swapped if not swapped[0] or left == len(batch) + 2 else None


def axes_of(eqn: JaxprEqn) -> tuple[int, ...] | None:
    return tuple(map(int, eqn.params["axes"])) if _KINDS.get(eqn.primitive.name) is OpKind.REDUCE else None


def exponent_of(eqn: JaxprEqn) -> Value | None:
    """The exponent of a power that has it as a parameter. The trace shows it as one more input."""
    exponent = {"square": 2, "integer_pow": eqn.params.get("y")}.get(eqn.primitive.name)
    return None if exponent is None else np.asarray(exponent, np.int32)


def reorder(eqn: JaxprEqn, inputs: Sequence[Item]) -> Sequence[Item]:
    """Converts between the primitive's order of inputs and its OpKind's. Only select_n differs: false comes first."""
    if eqn.primitive.name == "select_n" and len(inputs) == 3:
        return inputs[0], inputs[2], inputs[1]
    return inputs


def attributes_of(eqn: JaxprEqn) -> Mapping[str, object]:
    return {
        name: value if isinstance(value, bool | int | float | str) else str(value)[:_LONGEST_ATTRIBUTE]
        for name, value in eqn.params.items()
        if not (value is None or name == "branches" or callable(value) or isinstance(value, Jaxpr | ClosedJaxpr))
    }


def flops_of(eqn: JaxprEqn) -> int | None:
    """For the primitives whose cost does not follow from their kind and shapes alone."""
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return int(2 * aval_of(eqn.outvars[0]).size * math.prod(aval_of(eqn.invars[0]).shape[axis] for axis in summed))
    if eqn.primitive.name == "conv_general_dilated":
        kernel = aval_of(eqn.invars[1])
        channels = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return int(2 * aval_of(eqn.outvars[0]).size * kernel.size // max(channels, 1))
    return None


def bind(eqn: JaxprEqn, inputs: Sequence[Native]) -> Sequence[Native]:
    """Apply an equation to values, or to tracers of them, listed in the order of its OpKind."""
    operands = [to_operand(value, aval_of(var)) for value, var in zip(reorder(eqn, inputs), eqn.invars, strict=False)]
    return bind_equation(eqn, operands)


@dataclass(frozen=True, slots=True)
class Application:
    """A Compute that applies one equation."""

    eqn: JaxprEqn

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        with intercepting(False):
            results = zip(bind(self.eqn, inputs), self.eqn.outvars, strict=True)
            return [to_value(array, aval_of(var)) for array, var in results]


def view_of(eqn: JaxprEqn) -> Compute | None:
    """A Compute that returns a numpy view, if the primitive can be one. That needs neither compiling nor memory."""
    op, params = eqn.primitive.name, eqn.params
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1 or is_key(aval_of(eqn.invars[0]).dtype):
        return None
    shape = aval_of(eqn.outvars[0]).shape
    if op == "transpose":
        return lambda inputs: [inputs[0].transpose(params["permutation"])]
    if op_kind_of(eqn) is OpKind.RESHAPE:
        return lambda inputs: [inputs[0].reshape(shape)]
    if op == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], aval_of(eqn.invars[0]).shape, strict=True))
        aligned = [sizes.get(axis, 1) for axis in range(len(shape))]
        return lambda inputs: [np.broadcast_to(inputs[0].reshape(aligned), shape)]
    return None
