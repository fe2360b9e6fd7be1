"""Picks the node to blame among the few in a region, and says how it differs from the other side."""

import math
from collections.abc import Iterator, Sequence

from tfdbg_cli.analysis.diff.culprits.culprit import Culprit, blame_node
from tfdbg_cli.analysis.diff.culprits.dtype_causes import narrower_dtype, quantisation, widened_overflow
from tfdbg_cli.analysis.diff.culprits.known_mistakes import tanh_gelu, training_mode, transposed_weight
from tfdbg_cli.analysis.diff.culprits.op_matching import (
    computes,
    equivalent_nodes,
    is_equivalent_op,
    is_same_op,
    unmatched_nodes,
)
from tfdbg_cli.analysis.diff.flow import Originals, Subgraph, is_weight_or_literal
from tfdbg_cli.analysis.diff.layout import is_numeric, size_of
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.similarity import best_layout
from tfdbg_cli.analysis.diff.tolerance import is_in_real_units, quantises, rounding_of_tensors
from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.core.names import format_index
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.ops.details import epsilons_of, settings_of
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS, OpKind
from tfdbg_cli.trace.values import is_inexact

_OTHER_OP = "{here} has {0} where {there} has {1}."
_EXTRA_OP = "Only {here} runs this node."


def find_culprit(pair: Pair, inputs: Sequence[Pair], ours: Subgraph, theirs: Subgraph) -> Culprit:
    """Try each explanation of a region's error in turn, the most specific first. The last one always answers."""
    mine, others = ours.executions, theirs.executions
    if not mine:
        return _without_nodes(pair)
    if in_training := training_mode(mine, others):
        return in_training
    if random := next((execution for execution in mine if execution.node.kind is OpKind.RANDOM), None):
        reason = "It draws random numbers, and the two sides drew different ones. Seed both, or turn it off."
        return blame_node(random, CauseCode.RANDOMNESS, reason)
    if any(map(quantises, mine)) and not any(map(quantises, others)):
        return quantisation(pair, mine)
    others = [execution for execution in others if not _recomputes_an_input(execution, inputs)]
    only_ours, only_theirs = unmatched_nodes(mine, others)
    if folded := _folded([*only_ours, *only_theirs], ours, theirs):
        return folded
    return (
        _changed_epsilon(mine, others)
        or tanh_gelu(mine, others)
        or _skipped_op(inputs, only_ours, only_theirs)
        or _changed_op(only_ours, only_theirs, mine)
        or _changed_setting(mine, others)
        or transposed_weight(mine, others)
        or _changed_operand(ours, theirs)
        or _changed_wiring(pair, inputs, theirs)
        or _changed_shape(pair, inputs)
        or _changed_order(inputs, mine)
        or widened_overflow(pair, inputs)
        or narrower_dtype(pair, mine)
        or _unexplained(pair, mine, others)
    )


def odd_one_out(ours: Subgraph, sound: Subgraph) -> Culprit | None:
    """Blame the one node that differs from `sound`, a like subgraph of the same run that agrees with the reference."""
    sides = [[execution for execution in side.executions if computes(execution)] for side in (ours, sound)]
    spellings = [[_op_as_text(execution) for execution in side] for side in sides]
    odd, usual = (
        [
            execution
            for execution, spelling in zip(side, own, strict=True)
            if own.count(spelling) > other.count(spelling)
        ]
        for side, own, other in zip(sides, spellings, spellings[::-1], strict=True)
    )
    if len(odd) != 1 or len(sides[0]) != len(sides[1]):
        return None
    reason = "It is {0}, but {1}, in the same place of a layer that agrees with {there}, is {2}."
    return blame_node(
        odd[0],
        CauseCode.DIFFERENT_FROM_OTHER_LAYER,
        reason,
        _op_as_text(odd[0]),
        usual[0].node.name,
        _op_as_text(usual[0]),
    )


def _op_as_text(execution: Execution) -> str:
    """An op as text, with its attributes and scalar operands: `Mul(0.125)`."""
    values = (
        source.value_or_none() for source in execution.inputs if is_weight_or_literal(source) and size_of(source) == 1
    )
    parts = [
        _value_as_text(value.astype(float).item()) for value in values if value is not None and value.dtype != object
    ]
    parts += [f"{name}={_value_as_text(value)}" for name, value in execution.node.attributes.items()]
    return execution.node.op + (f"({', '.join(parts)})" if parts else "")


def _without_nodes(pair: Pair) -> Culprit:
    """No node made the tensor: it is a feed or a weight, or a result of the real run that the replay did not match."""
    tensor = pair.subject
    if is_in_real_units(tensor) and not (tensor.aliases or is_in_real_units(pair.reference)):
        reason = "{here} takes this input quantised, which rounds it and clips it to the calibrated range."
        return Culprit(None, tensor, CauseCode.QUANTIZATION, reason, advice="calibrate on inputs like this one")
    if not tensor.aliases:
        kind = "feed" if tensor.role is Role.FEED else "stored tensor"
        return Culprit(
            None, tensor, CauseCode.DIFFERENT_INPUT, "The two sides were given different values for this {0}.", (kind,)
        )
    source = tensor.aliases[0].tensor
    reason = "The real run of {here} gave another value than its nodes do one by one."
    return Culprit(tensor.producer or source.producer, tensor, CauseCode.REPLAY_MISMATCH, reason, is_certain=False)


def _recomputes_an_input(execution: Execution, inputs: Sequence[Pair]) -> bool:
    """Whether a reference node recomputes one of the region's inputs, which the subject computes only once."""
    makers = (pair.reference.producer for pair in inputs)
    return any(
        maker
        and is_same_op(maker, execution)
        and Pair(execution.outputs[0], maker.outputs[0], PairedBy.VALUES).error == 0
        for maker in makers
        if computes(execution)
    )


def _folded(unmatched: Sequence[Execution], ours: Subgraph, theirs: Subgraph) -> Culprit | None:
    """One side lacks a normalisation and has different weights, so an exporter has folded it into them."""
    if not unmatched or any(execution.node.kind is not OpKind.NORMALIZE for execution in unmatched):
        return None
    found = _changed_operand(ours, theirs)
    if not (found and found.execution and found.execution.node.kind in LINEAR_KINDS):
        return None
    reason = "One side has {0} folded into this node's weights, and the results differ."
    return blame_node(found.execution, CauseCode.FOLDED_NORMALIZATION, reason, unmatched[0].node.op, is_certain=False)


def _changed_epsilon(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    """Frameworks have different default epsilons. One side may have a fused normalisation, and the other its parts."""
    ours, theirs = (list(epsilons_in(side)) for side in (mine, others))
    if len(ours) != 1 or len(theirs) != 1 or is_same_op(ours[0][0], theirs[0][0]):
        return None
    (execution, epsilon), (_, wanted) = ours[0], theirs[0]
    if math.isclose(epsilon, wanted, rel_tol=0.02):  # half precision may round the literal by this much
        return None
    reason = "Its epsilon is {0:.3g} in {here}, and {1:.3g} in {there}."
    return blame_node(execution, CauseCode.DIFFERENT_EPSILON, reason, epsilon, wanted)


def epsilons_in(executions: Sequence[Execution]) -> Iterator[tuple[Execution, float]]:
    """Each epsilon among these nodes: a fused normalisation's attribute, or a literal added under a square root."""
    for execution in executions:
        node = execution.node
        if node.kind is OpKind.NORMALIZE:
            yield from ((execution, epsilon) for epsilon in epsilons_of(node))
        elif node.kind in (OpKind.SQRT, OpKind.RSQRT) and execution.inputs:
            total = execution.inputs[0].producer
            if total and total.node.kind is OpKind.ADD:
                values = (
                    source.value_or_none()
                    for source in total.inputs
                    if size_of(source) == 1 and is_weight_or_literal(source)
                )
                yield from ((total, value.astype(float).item()) for value in values if value is not None)


def _skipped_op(
    inputs: Sequence[Pair], only_ours: Sequence[Execution], only_theirs: Sequence[Execution]
) -> Culprit | None:
    """The subject has an identity node in the place where the reference has a real op."""
    if only_ours or not only_theirs:
        return None
    for pair in inputs:
        maker, twin = pair.subject.producer, pair.reference.producer
        idle = maker and maker.node.kind is OpKind.RESHAPE and maker.inputs[0].shape == pair.subject.shape
        if maker and idle and pair.reference in only_theirs[0].inputs and not (twin and is_same_op(twin, maker)):
            return blame_node(maker, CauseCode.DIFFERENT_OP, _OTHER_OP, maker.node.op, only_theirs[0].node.op)
    return None


def _changed_op(
    only_ours: Sequence[Execution], only_theirs: Sequence[Execution], mine: Sequence[Execution]
) -> Culprit | None:
    if only_ours and only_theirs:
        ops = ", ".join(execution.node.op for execution in only_theirs[:3])
        return blame_node(
            only_ours[0], CauseCode.DIFFERENT_OP, _OTHER_OP, only_ours[0].node.op, ops, suspects=only_ours[1:]
        )
    if only_ours:
        return blame_node(only_ours[0], CauseCode.EXTRA_OP, _EXTRA_OP, suspects=only_ours[1:])
    if only_theirs and len(mine) == 1 and not computes(mine[0]):
        return blame_node(mine[0], CauseCode.DIFFERENT_OP, _OTHER_OP, mine[0].node.op, only_theirs[0].node.op)
    if only_theirs:
        return blame_node(only_theirs[0], CauseCode.EXTRA_OP, _EXTRA_OP, on_reference=True, suspects=only_theirs[1:])
    return None


def _changed_setting(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    for execution, twin in equivalent_nodes(mine, others):
        if not is_same_op(execution, twin):
            continue
        ours, theirs = settings_of(execution.node), settings_of(twin.node)
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                values = (_value_as_text(settings.get(name, "its default")) for settings in (ours, theirs))
                reason = "Its {0} is {1} in {here}, and {2} in {there}."
                return blame_node(execution, CauseCode.DIFFERENT_ATTRIBUTE, reason, name, *values)
    return None


def _value_as_text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:60]


def _changed_operand(ours: Subgraph, theirs: Subgraph) -> Culprit | None:
    """The other side has a weight or literal of the same size as this one, but none with the same values."""
    readers = {
        tensor: execution
        for side in (ours, theirs)
        for execution in reversed(side.executions)
        for tensor in execution.inputs
    }
    mine, others = (
        [tensor for tensor in side.stored if is_numeric(tensor) and tensor in readers] for side in (ours, theirs)
    )
    pairs = [
        Pair(tensor, other, PairedBy.STRUCTURE, best_layout(tensor, other)[1])
        for tensor in mine[:16]
        for other in others[:16]
        if size_of(tensor) == size_of(other) and _may_match(tensor, other, readers[tensor], readers[other])
    ]
    equal = [pair for pair in pairs if pair.error <= rounding_of_tensors([pair.subject, pair.reference]).typical * 20]
    settled = {tensor for pair in equal for tensor in (pair.subject, pair.reference)}
    unequal = [pair for pair in pairs if pair.subject not in settled and pair.reference not in settled]
    if not unequal:
        return None
    pair = min(unequal, key=lambda pair: pair.error)
    tensor, values = pair.subject, pair.values()
    if values and size_of(tensor) <= 4:
        shown = (
            ", ".join(_value_as_text(item) for item in value.reshape(-1).astype(float).tolist()) for value in values
        )
        subject = "Its operand" if tensor.role is Role.CONSTANT else f"It reads {tensor.name}, which"
        reason, details = "{0} is {1} in {here}, and {2} in {there}.", (subject, *shown)
    else:
        twin = "its twin" if tensor.name == pair.reference.name else pair.reference.name
        reason, details = "It reads {0}, which differs from {1} in {there}.", (tensor.name, twin)
    return Culprit(readers[tensor], tensor, CauseCode.DIFFERENT_OPERAND, reason, details, operand=pair)


def _may_match(tensor: Tensor, other: Tensor, reader: Execution, other_reader: Execution) -> bool:
    """Scalars and integers are comparable only if the same op reads them: dividing by 8 is multiplying by 0.125."""
    if is_inexact(tensor.dtype) and is_inexact(other.dtype) and size_of(tensor) > 1:
        return True
    return is_equivalent_op(reader, other_reader)


def _changed_wiring(pair: Pair, inputs: Sequence[Pair], theirs: Subgraph) -> Culprit | None:
    """Both sides have the same op, but it reads different tensors."""
    ours, other = pair.subject.producer, pair.reference.producer
    if not (ours and other and is_same_op(ours, other) and len(theirs.executions) == 1):
        return None
    partners = {source.subject: source.reference for source in inputs}
    originals = Originals()
    for tensor, wanted in zip(ours.inputs, other.inputs, strict=False):
        if (
            tensor in partners
            and not is_weight_or_literal(wanted)
            and originals[partners[tensor]] is not originals[wanted]
        ):
            reason = "It reads {0} in {here}, where {there} reads {1}."
            return blame_node(ours, CauseCode.DIFFERENT_WIRING, reason, tensor.name, wanted.name)
    return None


def _changed_shape(pair: Pair, inputs: Sequence[Pair]) -> Culprit | None:
    """A wrong reshape keeps the elements in order, so its error shows only at the next op. Check the inputs too."""
    for candidate in (*inputs, pair):
        ours, theirs = candidate.subject.producer, candidate.reference.producer
        like = ours and theirs and is_same_op(ours, theirs) and not candidate.layout.axes
        if ours and (not candidate.fits or (like and candidate.subject.shape != candidate.reference.shape)):
            shapes = (format_index(tensor.shape) for tensor in (candidate.subject, candidate.reference))
            reason = "It gives the shape {0} in {here}, and {1} in {there}."
            return blame_node(ours, CauseCode.DIFFERENT_SHAPE, reason, *shapes)
    return None


def _changed_order(inputs: Sequence[Pair], mine: Sequence[Execution]) -> Culprit | None:
    """A wrong transpose is taken for another layout when pairing, so its error shows only at the next reshape."""
    if any(execution.node.kind is not OpKind.RESHAPE for execution in mine):
        return None
    for source in inputs:
        maker = source.subject.producer
        if maker and source.layout.axes and maker.node.kind is OpKind.TRANSPOSE:
            shapes = (format_index(tensor.shape) for tensor in (source.subject, source.reference))
            reason = "It orders the axes as {0} in {here}, and as {1} in {there}."
            return blame_node(maker, CauseCode.DIFFERENT_AXIS_ORDER, reason, *shapes)
    return None


def _unexplained(pair: Pair, mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit:
    """No difference in how the sides are written was found, so name the likeliest node and list the others."""
    twins = dict(equivalent_nodes(mine, others))
    twinned = twins.keys()
    extra, missing = (
        [
            execution
            for execution in side
            if execution not in matched and execution.node.kind not in (OpKind.RESHAPE, OpKind.CAST)
        ]
        for side, matched in ((mine, twinned), (others, twins.values()))
    )
    if len(extra) + len(missing) == 1:
        return blame_node(
            [*extra, *missing][0], CauseCode.EXTRA_OP, _EXTRA_OP, on_reference=not extra, is_certain=False
        )
    computing = [execution for execution in mine if computes(execution)]
    moving = [execution for execution in mine if execution.node.kind is not OpKind.RESHAPE and not computes(execution)]
    data = [execution for execution in moving if any(is_inexact(tensor.dtype) for tensor in execution.outputs)]
    suspects = computing or data or moving or list(mine)
    node = next((execution for execution in suspects if execution not in twinned), suspects[0])
    rest = [execution for execution in suspects if execution is not node]
    if others and not twinned and len(mine) == 1 and not is_same_op(node, others[-1]):
        return blame_node(node, CauseCode.DIFFERENT_OP, _OTHER_OP, node.node.op, others[-1].node.op, is_certain=False)
    reason = "From the same inputs, the two sides compute different values."
    return blame_node(node, CauseCode.UNEXPLAINED_DIFFERENCE, reason, is_certain=False, suspects=rest)
