"""Recognises the usual mistakes of a port or an export: training mode, a transposed weight and the tanh GELU."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tfdbg_cli.analysis.diff.culprits.culprit import Culprit, blame_node
from tfdbg_cli.analysis.diff.culprits.op_matching import computes, is_same_op
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.analysis.origin.lineage import ancestors
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.ops.details import gelu_form, is_dropout, uses_batch_statistics
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, LINEAR_KINDS, OpKind
from tfdbg_cli.trace.values import Value, is_inexact, widened

_EVAL_ADVICE = "put the model in evaluation mode before it is run or exported"
_GELU_CUBE_FACTOR = 0.044715
_MOST_GELU_TENSORS = 24
_MOST_GELU_ERROR = 0.01  # between the two forms
_MOST_AXES = 5


def training_mode(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    """One side of a region has a dropout that is on, or a batch normalisation that uses the batch's statistics."""
    for here, there in ((mine, others), (others, mine)):
        on_reference = here is others
        dropout = next(filter(_drops, here), None)
        if dropout and not any(execution.node.kind is OpKind.RANDOM for execution in there):
            reason = "This dropout is in training mode in {here}, and {there} drops nothing."
            return blame_node(dropout, CauseCode.TRAINING_MODE, reason, on_reference=on_reference, advice=_EVAL_ADVICE)
        norm = next((execution for execution in here if uses_batch_statistics(execution.node)), None)
        measures = (
            execution.node.kind in (OpKind.REDUCE, OpKind.NORMALIZE)
            and uses_batch_statistics(execution.node) is not False
            for execution in there
        )
        if norm and not any(measures):
            reason = "It is in training mode in {here}, so it uses the batch's statistics, which {there} does not."
            return blame_node(norm, CauseCode.TRAINING_MODE, reason, on_reference=on_reference, advice=_EVAL_ADVICE)
    return None


def lone_dropout(pairing: Pairing) -> Culprit | None:
    """A dropout that is on in one run only. The results may not show it, since an optimiser can leave it out."""
    sides = [pair.subject for pair in pairing.results], [pair.reference for pair in pairing.results]
    runs = pairing.subject, pairing.reference
    if not any(is_dropout(execution.node) for run in runs for execution in run.executions):
        return None
    behind = [{tensor.producer for tensor in ancestors(results)} for results in sides]
    mine, others = (
        [execution for execution in run.executions if execution.node.kind is OpKind.RANDOM and execution in makers]
        for run, makers in zip(runs, behind, strict=True)
    )
    return training_mode(mine, others)


def _drops(execution: Execution) -> bool:
    """A dropout whose rate is 0 drops nothing, in any mode."""
    if not (is_dropout(execution.node) and execution.outputs):
        return False
    rates = [source for source in execution.inputs[1:2] if size_of(source) == 1]
    return not any((value := rate.value_or_none()) is not None and not value.any() for rate in rates)


def tanh_gelu(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    """One side has the GELU's approximation by tanh, fused or spelt out, and the other has the exact GELU."""
    ours, theirs = _gelus(mine), _gelus(others)
    if len(ours) != 1 or len(theirs) != 1 or ours.keys() == theirs.keys():
        return None
    forms = ("the tanh GELU", "the exact GELU") if "tanh" in ours else ("the exact GELU", "the tanh GELU")
    reason = "{here} computes {0}, and {there} computes {1}."
    return blame_node(
        next(iter(ours.values())), CauseCode.TANH_GELU, reason, *forms, advice="use one form on both sides"
    )


def unpair_inside_gelus(pairing: Pairing) -> None:
    """When the runs spell out different GELUs, the parts of one may be paired with parts of the other that differ."""
    ours, theirs = _gelus(pairing.subject.executions), _gelus(pairing.reference.executions)
    if not (ours and theirs) or ours.keys() == theirs.keys():
        return
    executions = pairing.subject.executions
    for heart in (execution for execution in executions if _gelus([execution])):
        nearby = executions[max(heart.position - _MOST_GELU_TENSORS, 0) : heart.position + _MOST_GELU_TENSORS]
        parts = set(itertools.islice(ancestors(heart.outputs, _is_elementwise), _MOST_GELU_TENSORS))
        for execution in nearby:
            if execution.node.kind in ELEMENTWISE_KINDS and not parts.isdisjoint(execution.inputs):
                parts.update(execution.outputs)
        for part in parts:
            pair = pairing.pairs.get(part)
            if pair and part.producer and not pair.is_result and pair.error > _MOST_GELU_ERROR:
                pairing.taken.discard(pairing.pairs.pop(part).reference)


def _is_elementwise(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.node.kind in ELEMENTWISE_KINDS


def _gelus(executions: Sequence[Execution]) -> dict[str, Execution]:
    forms = ((gelu_form(execution.node), execution) for execution in executions if computes(execution))
    return {
        form: execution
        for form, execution in forms
        if form and (execution.node.kind is not OpKind.SATURATING or form == "exact" or _reads_the_cube(execution))
    }


def _reads_the_cube(tanh: Execution) -> bool:
    def is_near(tensor: Tensor) -> bool:
        return size_of(tensor) == 1 or _is_elementwise(tensor)

    near = itertools.islice(ancestors(tanh.inputs, is_near), _MOST_GELU_TENSORS)
    scalars = (tensor.value_or_none() for tensor in near if size_of(tensor) == 1 and is_inexact(tensor.dtype))
    return any(
        value is not None and math.isclose(abs(widened(value).item()), _GELU_CUBE_FACTOR, rel_tol=0.01)
        for value in scalars
    )


def transposed_weight(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    """Both sides apply a weight of the same shape and numbers, but with its axes in another order."""
    layers = [[execution for execution in side if execution.node.kind in LINEAR_KINDS] for side in (mine, others)]
    for layer, twin in zip(*layers, strict=False):
        # Runtimes lay out a convolution's kernel in different ways, but a matrix product means the same in all.
        if layer.node.kind is not twin.node.kind or (
            layer.node.kind is OpKind.CONVOLUTION and not is_same_op(layer, twin)
        ):
            continue
        ours, theirs = _applied_weight(layer), _applied_weight(twin)
        if ours and theirs and _is_transposed(ours[1], theirs[1], Pair(ours[0], theirs[0], PairedBy.STRUCTURE)):
            reason = "{here}'s weight is {there}'s, transposed: {0} against {1}."
            details = ours[0].name, theirs[0].name
            return Culprit(layer, ours[0], CauseCode.TRANSPOSED_WEIGHT, reason, details)
    return None


def _applied_weight(layer: Execution) -> tuple[Tensor, Value] | None:
    """The stored tensor behind a layer's second input, and its numbers as the layer applies them."""
    operand = weight = layer.inputs[1] if len(layer.inputs) > 1 else None
    while weight and weight.producer and weight.producer.node.kind in (OpKind.TRANSPOSE, OpKind.RESHAPE, OpKind.CAST):
        weight = weight.producer.inputs[0]
    if not (operand and weight) or weight.role is Role.FEED or (weight.producer and weight.producer.inputs):
        return None
    value = operand.value_or_none()
    if value is None or value.ndim < 2:
        return None
    return weight, value.swapaxes(-1, -2) if layer.node.transposed[1] else value


def _is_transposed(ours: Value, theirs: Value, pair: Pair) -> bool:
    def is_equal(candidate: Value) -> bool:
        return pair.between(ours, np.ascontiguousarray(candidate).reshape(ours.shape)).relative < 0.01

    if ours.shape != theirs.shape or ours.ndim > _MOST_AXES or is_equal(theirs):
        return False
    orders = list(itertools.permutations(range(ours.ndim)))[1:]
    candidates = [moved for order in orders if (moved := theirs.transpose(order)).shape == ours.shape]
    if ours.ndim == 2:  # a weight that was reshaped where it should have been transposed
        candidates += [theirs.T, theirs.reshape(theirs.shape[::-1]).T]
    return any(map(is_equal, candidates))
