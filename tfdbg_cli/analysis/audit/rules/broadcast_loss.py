"""`broadcast-loss`: broadcasting sets every prediction against every target, and the pairs are simply averaged."""

from collections.abc import Collection
from dataclasses import dataclass

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import Flow, ancestors, behind, is_uniform, is_view, made_by, size_of
from tfdbg_cli.analysis.audit.flow.rule import FlowRule
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import Operation, operation_of
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.run import Run

_EVEN = (Operation.ABSOLUTE, Operation.SQUARE)


@dataclass(frozen=True)
class Pairing:
    """An op that expands both of its operands, which have the same elements but for axes of size 1."""

    execution: Execution
    left: Tensor  # as the program gave it
    right: Tensor


class BroadcastLoss(FlowRule):
    name = "broadcast-loss"
    manual = Manual(
        summary="Broadcasting makes the loss compare every prediction with every target.",
        explanation="Predictions of shape (N, 1) and targets of shape (N,) broadcast to (N, N). The best that the "
        "model can then do is to predict the batch's mean. The rule finds an op that expands both a prediction and a "
        "target, and whose result is averaged with no weight or mask to tell the pairs apart. Pairwise, contrastive "
        "and quantile losses do tell them apart, and are correct.",
        before="""
            import torch
            model, x, y = torch.nn.Linear(4, 1), torch.randn(8, 4), torch.randn(8)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """,
        wrong="loss = ((model(x) - y) ** 2).mean()  # (8, 1) against (8,)",
        right="loss = ((model(x).squeeze(1) - y) ** 2).mean()",
        after="loss.backward()\noptimizer.step()",
    )

    def study(self, run: Run, flow: Flow) -> None:
        pairings = [found for execution in flow.forward if (found := _pairing_of(execution))]
        # An energy distance or a CRPS sets samples against targets, and also against each other.
        self_paired = {behind(pair.left) for pair in pairings if behind(pair.left) is behind(pair.right)}
        for pair in pairings:
            operands = pair.left, pair.right
            is_suspect = self_paired.isdisjoint(map(behind, operands)) and any(map(flow.is_prediction, operands))
            if is_suspect and _is_simply_averaged(flow, pair.execution, [other.execution for other in pairings]):
                self._report(flow, pair)
        for execution in flow.forward:
            if (expanded := _expanded_targets(flow, execution)) and _is_simply_averaged(flow, execution, [execution]):
                self._report_targets(expanded, execution)

    def _report_targets(self, pair: Pairing, distance: Execution) -> None:
        self.report(
            "The targets are broadcast to a table, so the loss compares each prediction with many of them.",
            f"Terms of shapes {pair.left.shape} and {pair.right.shape} are both expanded to "
            f"{pair.execution.outputs[0].shape}. The loss has one prediction a row, and averages the table.",
            f"Give both terms the same shape, such as {pair.left.shape}.",
            [Place.of(pair.execution, "both are expanded"), Place.of(distance, "the loss reads the targets")],
        )

    def _report(self, flow: Flow, pair: Pairing) -> None:
        prediction, target = sorted(
            (pair.left, pair.right), key=lambda operand: (not flow.is_trained(operand), not flow.is_prediction(operand))
        )
        # With equal ranks, the program may have added both axes on purpose.
        is_proved = len(prediction.shape) != len(target.shape) and not (
            flow.is_trained(target) or (flow.is_prediction(target) and not flow.is_trained(prediction))
        )
        shape = _broadcast(prediction.shape, target.shape)
        (self.report if is_proved else self.note)(
            "The loss compares every prediction with every target, not each with its own.",
            f"Predictions of shape {prediction.shape} and targets of shape {target.shape} are both expanded to "
            f"{shape}, and all the pairs are averaged alike. The order of the targets makes no difference to the loss.",
            f"Give both the same shape: reshape the predictions to {target.shape}, or the targets to "
            f"{prediction.shape}.",
            [Place.of(pair.execution, "both are expanded")],
        )


def _broadcast(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(left), len(right))
    return tuple(map(max, (1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right))


def _expanded_targets(flow: Flow, distance: Execution) -> Pairing | None:
    """Where the targets became a table, as a reward of shape (N,) does when it is added to values of shape (N, 1)."""
    is_distance = distance.node.kind is OpKind.SUBTRACT or operation_of(distance.node) is Operation.DISTANCE_LOSS
    if not (is_distance and len(distance.inputs) == 2 and distance.outputs):
        return None
    prediction, target = sorted((_as_given(operand, distance) for operand in distance.inputs), key=size_of)
    if not 1 < size_of(prediction) ** 2 == size_of(target) or not flow.is_trained(prediction):
        return None

    def keeps_shape(maker: Execution) -> bool:
        return maker.outputs[0].shape == target.shape and (is_view(maker) or maker.node.kind in ELEMENTWISE_KINDS)

    makers = {tensor.producer for tensor in ancestors([target], keeps_shape) if tensor.producer}
    for maker in sorted(filter(keeps_shape, makers), key=lambda maker: maker.position):
        if pair := _pairing_of(maker, (OpKind.ADD, OpKind.MULTIPLY)):
            is_slip = len(pair.left.shape) != len(pair.right.shape) and behind(pair.left) is not behind(pair.right)
            return pair if is_slip and behind(prediction) not in map(behind, (pair.left, pair.right)) else None
    return None


def _pairing_of(execution: Execution, kinds: Collection[OpKind] = (OpKind.SUBTRACT, OpKind.MULTIPLY)) -> Pairing | None:
    node = execution.node
    is_pairwise = node.kind in kinds or operation_of(node) is Operation.DISTANCE_LOSS
    if not (is_pairwise and len(execution.inputs) == 2 and execution.outputs):
        return None
    size = size_of(execution.inputs[0]), size_of(execution.inputs[1])
    if size[0] != size[1] or size[0] == 1:
        return None
    left, right = (_as_given(operand, execution) for operand in execution.inputs)
    if [length for length in left.shape if length != 1] != [length for length in right.shape if length != 1]:
        return None
    is_expanded = sum(map(_is_long, _broadcast(left.shape, right.shape))) > sum(map(_is_long, left.shape))
    return Pairing(execution, left, right) if is_expanded and not (is_uniform(left) or is_uniform(right)) else None


def _is_long(length: int) -> bool:
    return length > 1


def _as_given(operand: Tensor, execution: Execution) -> Tensor:
    """The operand before the call itself expanded it, or raised its rank."""
    while made_by(operand) is Operation.EXPAND and (expansion := operand.producer):
        if call_site(expansion) != call_site(execution) and size_of(expansion.inputs[0]) == size_of(operand):
            break
        operand = expansion.inputs[0]
    return operand


def _is_simply_averaged(flow: Flow, execution: Execution, pairings: list[Execution]) -> bool:
    """Whether the pairs become one number by way of a distance, or of a product, and nothing tells them apart."""
    terms = list(execution.outputs[:1])
    if execution.node.kind is OpKind.SUBTRACT:
        terms = [reader.outputs[0] for reader, tensor in flow.uses(terms, _scales) if _is_even(reader, tensor)]
    alike = [other for other in pairings if other.outputs[0].shape == execution.outputs[0].shape]

    def is_built_of_pairs(tensor: Tensor) -> bool:
        producer = tensor.producer
        if producer in alike or is_uniform(tensor):
            return True
        if producer is None or not (is_view(producer) or producer.node.kind in ELEMENTWISE_KINDS):
            return False
        return all(map(is_built_of_pairs, producer.inputs[:1] if is_view(producer) else producer.inputs))

    def treats_all_alike(reader: Execution, tensor: Tensor) -> bool:
        kind = reader.node.kind
        if operation_of(reader.node) is Operation.SUM or is_view(reader):
            return reader.inputs[0] is tensor
        if kind is OpKind.EXP or kind not in ELEMENTWISE_KINDS:  # an exponential makes a kernel of a distance
            return False
        others = [other for other in reader.inputs if other is not tensor]
        if kind in (OpKind.ADD, OpKind.SUBTRACT):  # a term for each sample does not depend on the pair either
            others = [other for other in others if size_of(behind(other)) >= size_of(tensor)]
        return all(map(is_built_of_pairs, others))

    return any(size_of(tensor) == 1 for tensor in flow.onward(terms, treats_all_alike))


def _scales(reader: Execution, tensor: Tensor) -> bool:
    scales = reader.node.kind in (OpKind.MULTIPLY, OpKind.DIVIDE) or operation_of(reader.node) is Operation.NEGATE
    is_alone = sum(not is_uniform(operand) for operand in reader.inputs) == 1
    return (is_view(reader) and reader.inputs[0] is tensor) or (scales and is_alone)


def _is_even(reader: Execution, difference: Tensor) -> bool:
    """Whether it makes a distance of a difference."""
    if reader.node.kind is OpKind.MULTIPLY:
        return behind(reader.inputs[0]) is behind(reader.inputs[-1])
    is_power = reader.node.kind is OpKind.POWER and reader.inputs[0] is difference
    return is_power or operation_of(reader.node) in _EVEN


RULE = BroadcastLoss
