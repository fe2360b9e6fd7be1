"""The causes of a divergence that lie in number formats, and not in how the two sides are written."""

from collections.abc import Sequence

from tfdbg_cli.analysis.diff.culprit import Culprit, blame_node
from tfdbg_cli.analysis.diff.op_matching import (
    computes,
)
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.tolerance import is_quantised, quantises, rounding_of_tensors
from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.kinds import OpKind


def quantisation(mine: Sequence[Execution]) -> Culprit:
    """For a region in which only the subject is quantised."""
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
    reason = "It quantises in {here}, in steps of {0:.3g}, values from {1:.5g} to {2:.5g}."
    advice = f"leave {source} in float32, or calibrate to the range that matters"
    return blame_node(
        first, CauseCode.QUANTIZATION, reason, float(scale.reshape(())), stats.min, stats.max, advice=advice
    )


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
