"""Recognises softmax and sigmoid, and the losses that apply them, whether fused or spelled out in primitives."""

from collections.abc import Iterator
from dataclasses import dataclass

from tfdbg_cli.analysis.audit.flow.graph import (
    Flow,
    ancestors,
    behind,
    is_selection,
    is_uniform,
    is_view,
    kind_of,
    made_by,
    others_are_uniform,
    size_of,
    through_selections,
    through_views,
)
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import Operation, inner_op, operation_of
from tfdbg_cli.trace.ops.kinds import OpKind

_SIGN_CHANGES = (Operation.NEGATE, Operation.ABSOLUTE)
_SUMS = (OpKind.ADD, OpKind.SUBTRACT)


@dataclass(frozen=True)
class Activation:
    """A softmax or a sigmoid. `execution` is its last op, whose output holds the probabilities."""

    name: str
    execution: Execution
    logits: Tensor


def activation_of(execution: Execution) -> Activation | None:
    """The activation that this op completes, if any."""
    operation, kind, inputs = operation_of(execution.node), execution.node.kind, execution.inputs
    if not (inputs and execution.outputs):
        return None
    if operation in (Operation.SOFTMAX, Operation.SIGMOID):
        return Activation("softmax" if operation is Operation.SOFTMAX else "sigmoid", execution, inputs[0])
    if kind is OpKind.EXP and made_by(source := behind(inputs[0])) is Operation.LOG_SOFTMAX:
        return Activation("softmax", execution, source.sources()[0])
    if kind is OpKind.DIVIDE and len(inputs) == 2:
        powers, total = behind(inputs[0]), behind(inputs[1])
        if kind_of(powers) is OpKind.EXP and made_by(total) is Operation.SUM and behind(total.sources()[0]) is powers:
            return Activation("softmax", execution, _unshifted(powers.sources()[0]))
    if kind is OpKind.RECIPROCAL or (kind is OpKind.DIVIDE and len(inputs) == 2 and _is_one(inputs[0])):
        total = behind(inputs[-1])
        terms = [behind(term) for term in total.sources()] if kind_of(total) is OpKind.ADD else []
        powers_among = [term for term in terms if kind_of(term) is OpKind.EXP]
        if len(powers_among) == 1 and any(map(_is_one, terms)):
            negated = behind(powers_among[0].sources()[0])
            if made_by(negated) is Operation.NEGATE:
                return Activation("sigmoid", execution, negated.sources()[0])
    return None


def _is_one(tensor: Tensor) -> bool:
    source = behind(tensor)
    value = source.value_or_none() if size_of(source) == 1 else None
    return value is not None and bool(value == 1)


def _is_shift(execution: Execution) -> bool:
    """Whether it takes one number from each row, as a stable softmax does with the row's largest."""
    if execution.node.kind is not OpKind.SUBTRACT or len(execution.inputs) != 2:
        return False
    return size_of(behind(execution.inputs[1])) < size_of(execution.inputs[0])


def _unshifted(tensor: Tensor) -> Tensor:
    source = behind(tensor)
    return source.producer.inputs[0] if source.producer and _is_shift(source.producer) else tensor


def unchanged(reader: Execution, tensor: Tensor) -> bool:
    """A view or a slice, or a product with 1, which is how PyTorch ends `1 / x`."""
    if reader.node.kind is OpKind.MULTIPLY:
        return any(other is not tensor and _is_one(other) for other in reader.inputs)
    return through_selections(reader, tensor)


def losses_of_logits(flow: Flow, logits: Tensor) -> Iterator[tuple[str, Execution]]:
    """The losses that take this tensor for logits: the activation that each applies, and the op where it begins."""
    for reader, tensor in flow.uses([logits], unchanged):
        operation, is_first = operation_of(reader.node), reader.inputs[0] is tensor
        if is_first and operation in (Operation.LOG_SOFTMAX, Operation.SOFTMAX_LOSS):
            yield "softmax", reader
        elif is_first and operation is Operation.SIGMOID_LOSS:
            yield "sigmoid", reader
    yield from (("softmax", start) for start in _spelled_log_softmaxes(flow, logits))
    yield from (("sigmoid", start) for start in _spelled_sigmoid_losses(flow, logits))


def _spelled_log_softmaxes(flow: Flow, logits: Tensor) -> Iterator[Execution]:
    """A log of a sum of exponentials that is set against the logits. Alone, it would only be a smooth maximum."""

    def shifts(reader: Execution, tensor: Tensor) -> bool:
        return unchanged(reader, tensor) or (_is_shift(reader) and reader.inputs[0] is tensor)

    def keeps_sum(reader: Execution, tensor: Tensor) -> bool:
        return through_views(reader, tensor) or operation_of(reader.node) is Operation.ABSOLUTE

    for reader, _ in flow.uses([logits], shifts):
        totals = [reader] if operation_of(reader.node) is Operation.LOG_SUM_EXP else []
        if reader.node.kind is OpKind.EXP:
            for adder, _ in flow.uses(reader.outputs, through_views):
                if operation_of(adder.node) is Operation.SUM:
                    totals += [log for log, _ in flow.uses(adder.outputs, keeps_sum) if log.node.kind is OpKind.LOG]
        if any(_is_set_against(flow, total, logits) for total in totals):
            yield reader


def _is_set_against(flow: Flow, total: Execution, logits: Tensor) -> bool:
    def keeps_total(reader: Execution, tensor: Tensor) -> bool:
        return through_views(reader, tensor) or reader.node.kind is OpKind.ADD

    def picks(execution: Execution) -> bool:
        picks_by_product = execution.node.kind is OpKind.MULTIPLY or operation_of(execution.node) is Operation.SUM
        return is_selection(execution) or _is_shift(execution) or picks_by_product

    return any(
        reader.node.kind is OpKind.SUBTRACT
        and logits in ancestors([other for other in reader.inputs if other is not tensor], picks)
        for reader, tensor in flow.uses(total.outputs, keeps_total)
    )


def _spelled_sigmoid_losses(flow: Flow, logits: Tensor) -> Iterator[Execution]:
    """A softplus of the logits, in any of its stable forms, that is weighed by targets or set against their product."""

    def keeps_size(reader: Execution, tensor: Tensor) -> bool:
        kind = reader.node.kind
        if kind is OpKind.SELECT:  # where(x >= 0, -x, x)
            return reader.inputs[0] is not tensor
        is_plain = operation_of(reader.node) in _SIGN_CHANGES or unchanged(reader, tensor)
        return is_plain or (kind is OpKind.SUBTRACT and others_are_uniform(reader, tensor))

    def adds_one(reader: Execution, tensor: Tensor) -> bool:
        return reader.node.kind is OpKind.ADD and others_are_uniform(reader, tensor)

    def keeps_terms(reader: Execution, tensor: Tensor) -> bool:
        kind = reader.node.kind
        return is_view(reader) or kind in (*_SUMS, OpKind.SELECT) or operation_of(reader.node) is Operation.NEGATE

    signed = set(flow.onward([logits], keeps_size))
    products = [reader for reader, tensor in flow.uses([logits], keeps_size) if _weighs(reader, tensor)]
    weighed = set(flow.onward([product.outputs[0] for product in products], keeps_terms))
    for reader, tensor in flow.uses([logits], keeps_size):
        softpluses = [reader] if operation_of(reader.node) is Operation.LOG_SIGMOID else []
        if reader.node.kind is OpKind.EXP and tensor in signed:
            logs = (OpKind.LOG, OpKind.LOG1P)
            softpluses += [log for log, _ in flow.uses(reader.outputs, adds_one) if log.node.kind in logs]
        for user, term in flow.uses([softplus.outputs[0] for softplus in softpluses], keeps_terms):
            if term in weighed or (_weighs(user, term) and not any(map(flow.is_prediction, _others(user, term)))):
                yield reader
                break


def _others(reader: Execution, tensor: Tensor) -> list[Tensor]:
    return [other for other in reader.inputs if other is not tensor]


def _weighs(reader: Execution, tensor: Tensor) -> bool:
    return reader.node.kind is OpKind.MULTIPLY and not all(map(is_uniform, _others(reader, tensor)))


def log_of(flow: Flow, probabilities: Tensor) -> Execution | None:
    """The op that takes their log, as a loss does, perhaps after picking, clipping or taking them from 1."""

    def keeps(reader: Execution, tensor: Tensor) -> bool:
        is_bound = reader.node.kind in _SUMS or operation_of(reader.node) in (Operation.CLIP, Operation.NEGATE)
        renormalises = reader.node.kind is OpKind.DIVIDE and made_by(behind(reader.inputs[-1])) is Operation.SUM
        return unchanged(reader, tensor) or renormalises or (is_bound and others_are_uniform(reader, tensor))

    for reader, tensor in flow.uses([probabilities], keeps):
        is_loss = operation_of(reader.node) is Operation.PROBABILITY_LOSS and reader.inputs[0] is tensor
        is_inner = inner_op(reader.node) == (OpKind.LOG, (1,)) and reader.inputs[0] is not tensor
        if is_loss or is_inner or reader.node.kind in (OpKind.LOG, OpKind.LOG1P):
            return reader
    return None
