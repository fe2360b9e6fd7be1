"""The causes of a divergence that lie in number formats, and not in how the two sides are written."""

from collections.abc import Sequence

import numpy as np

from tfdbg_cli.analysis.diff.culprits.culprit import Culprit, blame_node
from tfdbg_cli.analysis.diff.culprits.op_matching import (
    computes,
)
from tfdbg_cli.analysis.diff.flow import Originals, is_weight_or_literal
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.tolerance import is_quantised, quantises, rounding_of_tensors
from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.details import code_range_of
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS, OpKind

_FEW_STEPS = 2


def quantisation(pair: Pair, mine: Sequence[Execution]) -> Culprit:
    """For a region in which only the subject is quantised."""
    if stated := [execution for execution in mine if code_range_of(execution.node)]:
        return _with_its_range(pair, stated)
    products = (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.OTHER)
    advice = "leave this node in float32, or quantise its weights by channel"
    if product := next(
        (execution for execution in mine if execution.node.kind in products and quantises(execution)), None
    ):
        return blame_node(product, CauseCode.QUANTIZATION, "It computes on quantised values in {here}.", advice=advice)
    first = next(execution for execution in mine if quantises(execution))
    scale, stats = first.inputs[1].value_or_none() if first.inputs[1:] else None, first.inputs[0].statistics()
    if scale is None or scale.size != 1 or not is_quantised(first.outputs[0]) or stats is None or stats.min is None:
        reason = "It holds quantised values in {here}."
        return blame_node(first, CauseCode.QUANTIZATION, reason, advice="check its scale, zero point and axis")
    maker = first.inputs[0].producer
    source = f"{maker.node.name} and what reads it" if maker else first.inputs[0].name
    reason = "In {here} it quantises values from {1:.5g} to {2:.5g}, in steps of {0:.3g}."
    advice = f"leave {source} in float32, or calibrate to the range that matters"
    return blame_node(
        first, CauseCode.QUANTIZATION, reason, float(scale.reshape(())), stats.min, stats.max, advice=advice
    )


def _with_its_range(pair: Pair, quantised: Sequence[Execution]) -> Culprit:
    """For ops that say what their output can hold. The figures show a wrong range, coarse steps and lost weights."""
    layers = [execution for execution in quantised if execution.node.kind in LINEAR_KINDS]
    node = (layers or list(filter(computes, quantised)) or quantised)[-1]
    reason = "Its output is quantised in {here}, and holds {0:.4g} to {1:.4g} in steps of {2:.3g}."
    details: list[float] = list(code_range_of(node.node) or ())
    advice = "leave this node in float32, or calibrate on inputs like this one"
    low, high, step = details
    wanted = pair.reference.value_or_none() if Originals()[pair.subject] is node.outputs[0] else None
    if wanted is not None and wanted.size:
        sizes = np.abs(wanted[wanted != 0])
        if wanted.min() < low - step or wanted.max() > high + step:
            reason += " That clips the values of {there}, which run from {3:.4g} to {4:.4g}."
            details += [float(wanted.min()), float(wanted.max())]
        elif sizes.size and np.median(sizes) < _FEW_STEPS * step:
            reason += " That is coarse: in {there}, half of its nonzero values are smaller than {3:.3g}."
            details.append(float(np.median(sizes)))
            advice = "leave this node in float32, use 16-bit activations, or remove the outliers that widen its range"
    weight = node.inputs[1].value_or_none() if node in layers and is_weight_or_literal(node.inputs[1]) else None
    if weight is not None and (zeros := float(np.mean(weight == 0))) > 0.5:
        reason += f" {zeros:.0%} of its quantised weights are 0."
        advice = "leave this node in float32, quantise its weights by channel, or remove their outliers"
    return blame_node(node, CauseCode.QUANTIZATION, reason, *details, advice=advice)


def widened_overflow(pair: Pair, inputs: Sequence[Pair]) -> Culprit | None:
    """Both traces show a float16 overflow, but one side's kernels really go on in a wider dtype and are unharmed."""
    if not pair.is_total_mismatch:
        return None
    for source in inputs:
        maker = source.subject.producer
        overflowed = (
            source.subject.is_nonfinite() and source.reference.is_nonfinite() and source.subject.dtype == "float16"
        )
        if maker and overflowed and not any(tensor.is_nonfinite() for tensor in maker.inputs):
            reason = "It overflows float16, and only one side goes on in a wider dtype."
            return blame_node(maker, CauseCode.WIDENED_OVERFLOW, reason)
    return None


def narrower_dtype(pair: Pair, mine: Sequence[Execution]) -> Culprit | None:
    """The subject computes or stores something here in a narrower dtype than the reference."""
    wide = rounding_of_tensors([pair.reference])
    narrow = [execution for execution in mine if execution.outputs and rounding_of_tensors(execution.outputs) > wide]
    if not narrow:
        return None
    node = next((execution for execution in reversed(narrow) if computes(execution)), narrow[0])
    verb = "overflows" if pair.is_total_mismatch else "computes in" if computes(node) else "rounds to"
    advice = f"keep it in {pair.reference.dtype}"
    reason = "It {0} {1} in {here}; {there} keeps {2}."
    return blame_node(
        node,
        CauseCode.NARROWER_DTYPE,
        reason,
        verb,
        node.outputs[0].dtype,
        pair.reference.dtype,
        is_certain=False,
        advice=advice,
    )
