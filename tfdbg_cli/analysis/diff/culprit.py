"""Picks the node to name, among the few between one pair and the next, and says what is different about it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfdbg_cli.analysis.diff.flow import Roots, Segment, is_given
from tfdbg_cli.analysis.diff.layout import is_numeric, size_of
from tfdbg_cli.analysis.diff.pair import Basis, Pair
from tfdbg_cli.analysis.diff.similarity import best_layout
from tfdbg_cli.analysis.diff.tolerance import is_quantised, quantises, rounding_of_tensors
from tfdbg_cli.core.names import format_index
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import is_inexact

_PLUMBING = {*MOVING_KINDS, OpKind.CAST, OpKind.CONTROL}
_VAGUE = {OpKind.ELEMENTWISE, OpKind.SATURATING, OpKind.OTHER}
_SCALING = {OpKind.MULTIPLY, OpKind.DIVIDE, OpKind.SQRT, OpKind.RSQRT, OpKind.RECIPROCAL}
# What a fused op may be spelt out as on the other side.
_PARTS = {
    OpKind.MATMUL: {OpKind.ADD},
    OpKind.CONVOLUTION: {OpKind.ADD},
    OpKind.ATTENTION: {OpKind.MATMUL, OpKind.SOFTMAX, OpKind.ADD, OpKind.SELECT, *_SCALING},
    OpKind.NORMALIZE: {OpKind.REDUCE, OpKind.SUBTRACT, OpKind.POWER, OpKind.ADD, OpKind.SELECT, *_SCALING},
    OpKind.SOFTMAX: {OpKind.REDUCE, OpKind.SUBTRACT, OpKind.EXP, OpKind.DIVIDE},
}
_OTHER_OP = "{here} has {0} where {there} has {1}."
_FORMAT_SETTINGS = {"dtype", "to", "device", "layout", "memory_format", "pin_memory", "kernel", "onnx_nodes"}


@dataclass(frozen=True)
class Culprit:
    """In `reason`, {here} stands for the blamed side's label and {there} for the other's."""

    execution: Execution | None
    tensor: Tensor
    reason: str
    details: tuple[object, ...] = ()  # fill the reason's numbered fields, so that no name is read as a field
    on_reference: bool = False
    is_certain: bool = True  # that the two sides are written differently here
    advice: str = ""
    operand: Pair | None = None  # the weight or literal that differs
    suspects: Sequence[Execution] = ()  # other nodes that cannot be told apart from it


def find_culprit(pair: Pair, inputs: Sequence[Pair], ours: Segment, theirs: Segment) -> Culprit:
    mine, others = ours.executions, theirs.executions
    if not mine:
        return _without_nodes(pair)
    if random := next((each for each in mine if each.node.kind is OpKind.RANDOM), None):
        return _at(random, "It draws random numbers, and the two sides drew different ones. Seed both, or turn it off.")
    if any(map(quantises, mine)) and not any(map(quantises, others)):
        return _quantiser(mine)
    others = [each for each in others if not _repeats(each, inputs)]
    left, left_there = _unmatched(mine, others)
    if folded := _folded([*left, *left_there], ours, theirs):
        return folded
    return (
        _changed_epsilon(mine, others)
        or _skipped_op(inputs, left, left_there)
        or _changed_op(left, left_there, mine)
        or _changed_setting(mine, others)
        or _changed_operand(ours, theirs)
        or _changed_wiring(pair, inputs, theirs)
        or _changed_shape(pair, inputs)
        or _changed_order(inputs, mine)
        or _shared_overflow(pair, inputs)
        or _narrowing(pair, mine)
        or _unexplained(pair, mine, others)
    )


def odd_one_out(ours: Segment, sound: Segment) -> Culprit | None:
    """The only node that is not written as in a sound segment of the same run."""
    sides = [[each for each in side.executions if computes(each)] for side in (ours, sound)]
    spellings = [[_spelling(each) for each in side] for side in sides]
    odd, usual = (
        [each for each, spelling in zip(side, own, strict=True) if own.count(spelling) > other.count(spelling)]
        for side, own, other in zip(sides, spellings, spellings[::-1], strict=True)
    )
    if len(odd) != 1 or len(sides[0]) != len(sides[1]):
        return None
    reason = "It is {0}, but {1}, in the same place of a layer that agrees with {there}, is {2}."
    return _at(odd[0], reason, _spelling(odd[0]), usual[0].node.name, _spelling(usual[0]))


def _spelling(execution: Execution) -> str:
    """An op with its settings and its scalar operands."""
    values = (each.value_or_none() for each in execution.inputs if is_given(each) and size_of(each) == 1)
    parts = [_setting(each.astype(float).item()) for each in values if each is not None and each.dtype != object]
    parts += [f"{name}={_setting(value)}" for name, value in execution.node.attributes.items()]
    return execution.node.op + (f"({', '.join(parts)})" if parts else "")


def _at(execution: Execution, reason: str, *details: object, **more: Any) -> Culprit:
    return Culprit(execution, execution.outputs[0], reason, details, **more)


def _without_nodes(pair: Pair) -> Culprit:
    tensor = pair.subject
    if not tensor.aliases:
        kind = "feed" if tensor.role is Role.FEED else "stored tensor"
        return Culprit(None, tensor, "The two sides were given different values for this {0}.", (kind,))
    source = tensor.aliases[0].tensor
    reason = "The real run of {here} gave another value than its nodes do one by one."
    return Culprit(tensor.producer or source.producer, tensor, reason, is_certain=False)


def _quantiser(mine: Sequence[Execution]) -> Culprit:
    products = (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.OTHER)
    advice = "leave this node in float32, or quantise its weights by channel"
    if product := next((each for each in mine if each.node.kind in products and quantises(each)), None):
        return _at(product, "It computes on quantised values in {here}.", advice=advice)
    first = next(each for each in mine if quantises(each))
    scale, stats = first.inputs[1].value_or_none() if first.inputs[1:] else None, first.inputs[0].statistics()
    if scale is None or scale.size != 1 or not is_quantised(first.outputs[0]) or stats is None or stats.min is None:
        return _at(first, "It holds quantised values in {here}.", advice="check its scale, zero point and axis")
    maker = first.inputs[0].producer
    source = f"{maker.node.name} and what reads it" if maker else first.inputs[0].name
    reason = "It quantises in {here}, in steps of {0:.3g}, values from {1:.5g} to {2:.5g}."
    advice = f"leave {source} in float32, or calibrate to the range that matters"
    return _at(first, reason, float(scale.reshape(())), stats.min, stats.max, advice=advice)


def _repeats(execution: Execution, inputs: Sequence[Pair]) -> bool:
    """Whether it only computes an input over again, which the other side does once."""
    makers = (each.reference.producer for each in inputs)
    return any(
        maker
        and maker.node.op == execution.node.op
        and Pair(execution.outputs[0], maker.outputs[0], Basis.VALUES).error == 0
        for maker in makers
        if computes(execution)
    )


def _word(execution: Execution) -> str:
    """An op's name without its runtime's habits: `aten.leaky_relu_` and `LeakyRelu` are one."""
    return re.sub(r"^aten\.|\.\w+$|_", "", execution.node.op.lower())


def _unmatched(mine: Sequence[Execution], others: Sequence[Execution]) -> tuple[list[Execution], list[Execution]]:
    """Each side's computing nodes that nothing on the other side accounts for."""
    sides = [[each for each in side if computes(each)] for side in (mine, others)]
    left, there = sides[0].copy(), sides[1].copy()
    for key in (_word, lambda each: each if each.node.kind in _VAGUE else each.node.kind):
        for execution in left[::-1]:
            if twin := next((each for each in reversed(there) if key(each) == key(execution)), None):
                left.remove(execution)
                there.remove(twin)
    for side, fused_side, spare in ((left, sides[1], there), (there, sides[0], left)):
        for fused in fused_side:
            has_parts = fused in spare or len(fused.inputs) > 2
            parts = _PARTS.get(fused.node.kind, set()) if has_parts and _is_foreign(mine, others) else set()
            if covered := [each for each in side if each.node.kind in parts]:
                side[:] = [each for each in side if each not in covered]
                spare[:] = [each for each in spare if each is not fused]
    # A scale worked out from a shape is a literal on the other side.
    return sorted(left, key=lambda each: size_of(each.outputs[0]) == 1), there


def _is_foreign(mine: Sequence[Execution], others: Sequence[Execution]) -> bool:
    """Whether the sides spell their ops differently. If not, an op that one lacks is a real difference."""
    ops = [{each.node.op for each in side if each.node.kind in _PARTS} for side in (mine, others)]
    return ops[0] != ops[1]


def computes(execution: Execution) -> bool:
    """As against moving data, or working out a shape."""
    return execution.node.kind not in _PLUMBING and any(is_inexact(each.dtype) for each in execution.outputs)


def _folded(unmatched: Sequence[Execution], ours: Segment, theirs: Segment) -> Culprit | None:
    """A normalisation that one side lacks is not missing, if that side has other weights to make up for it."""
    if not unmatched or any(each.node.kind is not OpKind.NORMALIZE for each in unmatched):
        return None
    found = _changed_operand(ours, theirs)
    if not (found and found.execution and found.execution.node.kind in (OpKind.MATMUL, OpKind.CONVOLUTION)):
        return None
    reason = "One side has {0} folded into this node's weights, and the two do not come to the same."
    return _at(found.execution, reason, unmatched[0].node.op, is_certain=False)


def _changed_epsilon(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    """Frameworks differ in their defaults, and one may spell out a normalisation that the other has as one op."""
    ours, theirs = (list(_epsilons(side)) for side in (mine, others))
    if len(ours) != 1 or len(theirs) != 1 or ours[0][0].node.op == theirs[0][0].node.op:
        return None
    (execution, epsilon), (_, wanted) = ours[0], theirs[0]
    if math.isclose(epsilon, wanted, rel_tol=0.02):  # as a half-precision literal rounds it
        return None
    return _at(execution, "Its epsilon is {0:.3g} in {here}, and {1:.3g} in {there}.", epsilon, wanted)


def _epsilons(executions: Sequence[Execution]) -> Iterator[tuple[Execution, float]]:
    """A fused normalisation's setting, or the number that is added under a root."""
    for execution in executions:
        node = execution.node
        if node.kind is OpKind.NORMALIZE:
            yield from (
                (execution, float(node.attributes[key])) for key in ("eps", "epsilon") if key in node.attributes
            )
        elif node.kind in (OpKind.SQRT, OpKind.RSQRT) and execution.inputs:
            total = execution.inputs[0].producer
            if total and total.node.kind is OpKind.ADD:
                values = (each.value_or_none() for each in total.inputs if size_of(each) == 1 and is_given(each))
                yield from ((total, value.astype(float).item()) for value in values if value is not None)


def _skipped_op(inputs: Sequence[Pair], left: Sequence[Execution], there: Sequence[Execution]) -> Culprit | None:
    """A node that does nothing, in the very place where the other side does something."""
    for each in inputs if there and not left else ():
        maker, twin = each.subject.producer, each.reference.producer
        idle = maker and maker.node.kind is OpKind.RESHAPE and maker.inputs[0].shape == each.subject.shape
        if maker and idle and each.reference in there[0].inputs and not (twin and twin.node.op == maker.node.op):
            return _at(maker, _OTHER_OP, maker.node.op, there[0].node.op)
    return None


def _changed_op(left: Sequence[Execution], there: Sequence[Execution], mine: Sequence[Execution]) -> Culprit | None:
    if left and there:
        ops = ", ".join(each.node.op for each in there[:3])
        return _at(left[0], _OTHER_OP, left[0].node.op, ops, suspects=left[1:])
    if left:
        return _at(left[0], "Only {here} has this node.", suspects=left[1:])
    if there and len(mine) == 1 and not computes(mine[0]):
        return _at(mine[0], _OTHER_OP, mine[0].node.op, there[0].node.op)
    return _at(there[0], "Only {here} has this node.", on_reference=True, suspects=there[1:]) if there else None


def _twins(mine: Sequence[Execution], others: Sequence[Execution]) -> Iterator[tuple[Execution, Execution]]:
    free = list(others)
    for execution in mine:
        if twin := next((each for each in free if _word(each) == _word(execution)), None):
            free.remove(twin)
            yield execution, twin


def _changed_setting(mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit | None:
    for execution, twin in _twins(mine, others):
        if execution.node.op != twin.node.op:
            continue
        ours, theirs = dict(execution.node.attributes), dict(twin.node.attributes)
        for name in {**ours, **theirs}:
            if name not in _FORMAT_SETTINGS and ours.get(name) != theirs.get(name):
                values = (_setting(each.get(name, "its default")) for each in (ours, theirs))
                return _at(execution, "Its {0} is {1} in {here}, and {2} in {there}.", name, *values)
    return None


def _setting(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:60]


def _changed_operand(ours: Segment, theirs: Segment) -> Culprit | None:
    """A weight or literal that has a like one on the other side, but no equal."""
    readers = {tensor: each for side in (ours, theirs) for each in reversed(side.executions) for tensor in each.inputs}
    mine, others = ([each for each in side.givens if is_numeric(each) and each in readers] for side in (ours, theirs))
    pairs = [
        Pair(tensor, other, Basis.STRUCTURE, best_layout(tensor, other)[1])
        for tensor in mine[:16]
        for other in others[:16]
        if size_of(tensor) == size_of(other) and _may_match(tensor, other, readers[tensor], readers[other])
    ]
    equal = [each for each in pairs if each.error <= rounding_of_tensors([each.subject, each.reference]).typical * 20]
    settled = {tensor for each in equal for tensor in (each.subject, each.reference)}
    unequal = [each for each in pairs if each.subject not in settled and each.reference not in settled]
    if not unequal:
        return None
    pair = min(unequal, key=lambda each: each.error)
    tensor, values = pair.subject, pair.values()
    if values and size_of(tensor) <= 4:
        shown = (", ".join(_setting(item) for item in each.reshape(-1).astype(float).tolist()) for each in values)
        subject = "Its operand" if tensor.role is Role.CONSTANT else f"It reads {tensor.name}, which"
        reason, details = "{0} is {1} in {here}, and {2} in {there}.", (subject, *shown)
    else:
        twin = "its twin" if tensor.name == pair.reference.name else pair.reference.name
        reason, details = "It reads {0}, which differs from {1} in {there}.", (tensor.name, twin)
    return Culprit(readers[tensor], tensor, reason, details, operand=pair)


def _may_match(tensor: Tensor, other: Tensor, reader: Execution, other_reader: Execution) -> bool:
    """Small operands mean different things to different ops: dividing by 8 is multiplying by 0.125."""
    if is_inexact(tensor.dtype) and is_inexact(other.dtype) and size_of(tensor) > 1:
        return True
    return _word(reader) == _word(other_reader)


def _changed_wiring(pair: Pair, inputs: Sequence[Pair], theirs: Segment) -> Culprit | None:
    ours, other = pair.subject.producer, pair.reference.producer
    if not (ours and other and ours.node.op == other.node.op and len(theirs.executions) == 1):
        return None
    partners = {each.subject: each.reference for each in inputs}
    roots = Roots()
    for tensor, wanted in zip(ours.inputs, other.inputs, strict=False):
        if tensor in partners and not is_given(wanted) and roots[partners[tensor]] is not roots[wanted]:
            return _at(ours, "It reads {0} in {here}, where {there} reads {1}.", tensor.name, wanted.name)
    return None


def _changed_shape(pair: Pair, inputs: Sequence[Pair]) -> Culprit | None:
    """Elements in the right order and the wrong shape do no harm until the next op reads them."""
    for each in (*inputs, pair):
        ours, theirs = each.subject.producer, each.reference.producer
        like = ours and theirs and ours.node.op == theirs.node.op and not each.layout.axes
        if ours and (not each.fits or (like and each.subject.shape != each.reference.shape)):
            shapes = (format_index(tensor.shape) for tensor in (each.subject, each.reference))
            return _at(ours, "It gives the shape {0} in {here}, and {1} in {there}.", *shapes)
    return None


def _changed_order(inputs: Sequence[Pair], mine: Sequence[Execution]) -> Culprit | None:
    """A transposed layout is harmless until a reshape reads it as if it were not."""
    for each in inputs if all(execution.node.kind is OpKind.RESHAPE for execution in mine) else ():
        maker = each.subject.producer
        if maker and each.layout.axes and maker.node.kind is OpKind.TRANSPOSE:
            shapes = (format_index(tensor.shape) for tensor in (each.subject, each.reference))
            return _at(maker, "It orders the axes as {0} in {here}, and as {1} in {there}.", *shapes)
    return None


def _shared_overflow(pair: Pair, inputs: Sequence[Pair]) -> Culprit | None:
    """Both sides show an Inf, and only one is harmed: the other's kernels pass on more than the dtype holds."""
    for each in inputs if pair.is_broken else ():
        maker = each.subject.producer
        overflowed = each.subject.is_nonfinite() and each.reference.is_nonfinite() and each.subject.dtype == "float16"
        if maker and overflowed and not any(tensor.is_nonfinite() for tensor in maker.inputs):
            return _at(maker, "It overflows float16, and only one side goes on in a wider dtype.")
    return None


def _narrowing(pair: Pair, mine: Sequence[Execution]) -> Culprit | None:
    wide = rounding_of_tensors([pair.reference])
    narrow = [each for each in mine if each.outputs and rounding_of_tensors(each.outputs) > wide]
    if not narrow:
        return None
    node = next((each for each in reversed(narrow) if computes(each)), narrow[0])
    verb = "overflows" if pair.is_broken else "computes in" if computes(node) else "rounds to"
    advice = f"keep it in {pair.reference.dtype}"
    reason = "It {0} {1} in {here}; {there} keeps {2}."
    return _at(node, reason, verb, node.outputs[0].dtype, pair.reference.dtype, is_certain=False, advice=advice)


def _unexplained(pair: Pair, mine: Sequence[Execution], others: Sequence[Execution]) -> Culprit:
    twins = dict(_twins(mine, others))
    twinned = twins.keys()
    extra, missing = (
        [each for each in side if each not in matched and each.node.kind not in (OpKind.RESHAPE, OpKind.CAST)]
        for side, matched in ((mine, twinned), (others, twins.values()))
    )
    if len(extra) + len(missing) == 1:
        return _at([*extra, *missing][0], "Only {here} has this node.", on_reference=not extra, is_certain=False)
    computing = [each for each in mine if computes(each)]
    moving = [each for each in mine if each.node.kind is not OpKind.RESHAPE and not computes(each)]
    data = [each for each in moving if any(is_inexact(tensor.dtype) for tensor in each.outputs)]
    suspects = computing or data or moving or list(mine)
    node = next((each for each in suspects if each not in twinned), suspects[0])
    rest = [each for each in suspects if each is not node]
    if others and not twinned and len(mine) == 1 and node.node.op != others[-1].node.op:
        return _at(node, _OTHER_OP, node.node.op, others[-1].node.op, is_certain=False)
    reason = "From the same inputs, the two sides compute different values."
    return _at(node, reason, is_certain=False, suspects=rest)
