"""Computes simple ops of any runtime in float64, to show what they would give if no number outgrew its dtype.

A node does not record every setting, such as which bound of a clamp was given. So an op may have several candidate
formulas, and the caller picks the one that gives what the op really gave.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from numpy.typing import ArrayLike

from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.details import plain_name
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value, is_inexact

Formula = Callable[..., ArrayLike]  # takes the op's inputs as float64 arrays


def _by_name(formulas: dict[str, list[Formula]]) -> dict[str, list[Formula]]:
    return {name: candidates for names, candidates in formulas.items() for name in names.split()}


def _median(*operands: Value) -> Value:
    """A clamp with both bounds, in whichever order the runtime lists them."""
    first, second, third = operands
    return np.asarray(np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third)))


def _norm(data: Value, axis: tuple[int, ...]) -> Value:
    return np.asarray(np.sqrt(np.square(data).sum(axis)))


# A ufunc would take a spare input for its output, so each is wrapped in a function that has the right arity.
_ELEMENTWISE = _by_name(
    {
        "add addv2 addany addn sum biasadd": [lambda *terms: reduce(np.add, terms)],
        "sub rsub subtract": [lambda x, y: x - y],
        "mul multiply": [lambda x, y: x * y],
        "div realdiv truedivide divnonan": [lambda x, y: x / y],
        "addcdiv": [lambda base, x, y, factor=1: base + factor * x / y],
        "addcmul": [lambda base, x, y, factor=1: base + factor * x * y],
        "reciprocal inv": [lambda x: 1 / x],
        "pow power integerpow": [lambda x, y: x**y],
        "square": [lambda x, *_: x * x],
        "squareddifference": [lambda x, y: (x - y) ** 2],
        "sqrt": [lambda x: np.sqrt(x)],
        "rsqrt": [lambda x: 1 / np.sqrt(x)],
        "exp": [lambda x: np.exp(x)],
        "expm1": [lambda x: np.expm1(x)],
        "cosh": [lambda x: np.cosh(x)],
        "sinh": [lambda x: np.sinh(x)],
        "log": [lambda x: np.log(x)],
        "log2": [lambda x: np.log2(x)],
        "log10": [lambda x: np.log10(x)],
        "log1p": [lambda x: np.log1p(x)],
        "tanh": [lambda x: np.tanh(x)],
        "sigmoid logistic": [lambda x: 1 / (1 + np.exp(-x))],
        "neg": [lambda x: -x],
        "abs": [lambda x: np.abs(x)],
        "floor": [lambda x: np.floor(x)],
        "round": [lambda x: np.round(x)],
        "relu": [lambda x: np.maximum(x, 0)],
        "max maximum clampmin": [lambda x, y: np.maximum(x, y)],
        "min minimum clampmax": [lambda x, y: np.minimum(x, y)],
        "clamp clip clipbyvalue": [_median, lambda x, y: np.minimum(x, y), lambda x, y: np.maximum(x, y)],
        "where select selectv2 selectn maskedfill": [lambda condition, x, y: np.where(condition, x, y)],
    }
)
_REDUCTIONS = _by_name(
    {
        "sum": [lambda data, axis: data.sum(axis)],
        "mean globalaveragepool": [lambda data, axis: data.mean(axis)],
        "prod": [lambda data, axis: data.prod(axis)],
        "max amax": [lambda data, axis: data.max(axis)],
        "min amin": [lambda data, axis: data.min(axis)],
        "norm linalgvectornorm l2 euclideannorm": [_norm],
        "sumsquare": [lambda data, axis: np.square(data).sum(axis)],
        "var": [lambda data, axis: data.var(axis, ddof=1), lambda data, axis: data.var(axis)],
        "std": [lambda data, axis: data.std(axis, ddof=1), lambda data, axis: data.std(axis)],
    }
)


def formulas_for(execution: Execution) -> list[Formula]:
    """The candidates for an op's first output. One that does not fit the inputs raises TypeError or ValueError."""
    node, shape = execution.node, execution.outputs[0].shape
    name = plain_name(node)
    if node.kind is OpKind.CAST:
        return [lambda x, *_: np.broadcast_to(x, shape)]
    if node.kind is OpKind.MATMUL:
        return [partial(_product, node.transposed)]
    if node.kind in MOVING_KINDS and name not in _ELEMENTWISE:
        return _moves(execution)
    reduction = name.removeprefix("reduce")
    if node.kind in (OpKind.REDUCE, OpKind.OTHER) and reduction in _REDUCTIONS and execution.inputs:
        choices = itertools.product(_REDUCTIONS[reduction], _possible_axes(execution))
        return [partial(_reduced, formula, axes, shape) for formula, axes in choices]
    return _ELEMENTWISE.get(name, [])


def _product(transposed: tuple[bool, bool], left: Value, right: Value, bias: Value | float = 0) -> Value:
    left, right = (
        np.swapaxes(matrix, -1, -2) if swap else matrix for matrix, swap in zip((left, right), transposed, strict=True)
    )
    return np.asarray(left @ right + bias)


def _reduced(formula: Formula, axes: tuple[int, ...], shape: tuple[int, ...], data: Value, *_: Value) -> Value:
    return np.asarray(formula(data, axis=axes)).reshape(shape)


def _possible_axes(execution: Execution) -> list[tuple[int, ...]]:
    """The node's own axes or, if it states none, each choice that leaves as many elements as its output has."""
    if execution.node.axes is not None:
        return [execution.node.axes]
    sizes, left = execution.inputs[0].shape, math.prod(execution.outputs[0].shape)
    backwards = range(len(sizes) - 1, -1, -1)
    choices = (axes for count in range(len(sizes) + 1) for axes in itertools.combinations(backwards, count))
    return [axes for axes in choices if left * math.prod(sizes[axis] for axis in axes) == math.prod(sizes)]


def _moves(execution: Execution) -> list[Formula]:
    shape = execution.outputs[0].shape
    if execution.node.kind is OpKind.RESHAPE:
        return [lambda x, *_: x.reshape(shape)]
    if execution.rerun and is_inexact(execution.outputs[0].dtype):
        return [partial(_moved, execution)]
    return [
        lambda x, *_: x.reshape(shape),
        lambda x, *_: np.broadcast_to(x, shape),
        lambda *parts: np.concatenate([part.ravel() for part in parts]).reshape(shape),
    ]


def _moved(execution: Execution, *operands: Value) -> Value:
    """Has the runtime move the mantissas, and then the exponents. Each fits the op's own dtype."""
    assert execution.rerun
    moved = []
    for half in (0, 1):
        arguments = [
            (np.asarray(np.frexp(operand)[half]) if is_inexact(source.dtype) else operand).astype(source.dtype)
            for source, operand in zip(execution.inputs, operands, strict=True)
        ]
        try:
            moved.append(execution.rerun(arguments)[0].astype(np.float64))
        except Exception as error:  # each runtime has its own exceptions
            raise ValueError(f"{execution.node.name} could not be run again") from error
    return np.asarray(np.ldexp(moved[0], moved[1].astype(int)))
