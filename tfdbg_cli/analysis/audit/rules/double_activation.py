"""`double-activation`: a loss applies softmax or sigmoid to what is already a probability."""

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.activations import Activation, activation_of, log_of, losses_of_logits, unchanged
from tfdbg_cli.analysis.audit.flow.graph import Flow, behind, is_view, made_by, others_are_uniform, size_of
from tfdbg_cli.analysis.audit.flow.rule import FlowRule
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.ops.details import Operation, inner_op, operation_of
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run


class DoubleActivation(FlowRule):
    name = "double-activation"
    manual = Manual(
        summary="The loss applies softmax or sigmoid to values that are already probabilities.",
        explanation="A loss that takes logits applies the activation itself. Given probabilities, it sees logits "
        "between 0 and 1, so the loss has a high floor and the gradients are weak. The rule follows each softmax and "
        "sigmoid, through views and casts alone, into a loss that applies another or that expects log-probabilities. "
        "log_softmax twice, mixture weights, and a Keras loss that recovers the logits are all correct.",
        before="""
            import torch
            import torch.nn.functional as F
            model, x, y = torch.nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """,
        wrong="loss = F.cross_entropy(model(x).softmax(dim=1), y)",
        right="loss = F.cross_entropy(model(x), y)",
        after="loss.backward()\noptimizer.step()",
    )

    def __init__(self) -> None:
        super().__init__()
        self._reported_layers: set[frozenset[str]] = set()

    def study(self, run: Run, flow: Flow) -> None:
        activations = [found for execution in flow.forward if (found := activation_of(execution))]
        for first in activations:
            probabilities = first.execution.outputs[0]
            for second, start in losses_of_logits(flow, probabilities):
                if flow.ends_in_number(start.outputs[0]):
                    self._report_twice(first, second, start)
            same = set(flow.onward([probabilities], unchanged))
            for again in activations:
                log = log_of(flow, again.execution.outputs[0]) if again.logits in same else None
                if log and flow.ends_in_number(log.outputs[0]):
                    self._report_twice(first, again.name, again.execution)
            for reader, tensor in flow.uses([probabilities], unchanged):
                if _takes_for_logs(flow, reader, tensor):
                    self._report_no_log(first, reader, is_proved=True)
                elif first.name == "softmax" and _is_negated_mean_of_picks(flow, reader, tensor):
                    self._report_no_log(first, reader, is_proved=False)  # an expected reward has this form too

    def _report_twice(self, first: Activation, second: str, loss: Execution) -> None:
        # A model that ends in the activation is one mistake, from however many lines it is called, as in a GAN.
        layer = behind(first.logits).producer
        weights = frozenset(one.name for one in map(behind, layer.inputs if layer else ()) if one.role is Role.WEIGHT)
        if weights and weights in self._reported_layers:
            return
        self._reported_layers.add(weights)
        self.report(
            f"The loss applies {second} to values that {first.name} has already turned into probabilities.",
            f"The {first.name}'s output, of shape {first.execution.outputs[0].shape}, reaches the loss's own {second} "
            "unchanged. With logits that all lie between 0 and 1, the loss can never get near 0.",
            f"Give the loss the logits, and apply {first.name} only where probabilities are wanted.",
            [Place.of(first.execution, f"the first {first.name}"), Place.of(loss, f"the loss's {second}")],
        )

    def _report_no_log(self, first: Activation, loss: Execution, is_proved: bool) -> None:
        (self.report if is_proved else self.note)(
            "The loss expects log-probabilities, and is given probabilities.",
            f"The {first.name}'s output, of shape {first.execution.outputs[0].shape}, reaches the loss with no log "
            "taken, so confident mistakes get almost no gradient.",
            f"Use log_{first.name} in place of {first.name}.",
            [Place.of(first.execution, f"the {first.name}"), Place.of(loss, "the loss")],
        )


def _takes_for_logs(flow: Flow, reader: Execution, probabilities: Tensor) -> bool:
    """Whether a negative log likelihood or a KL divergence reads them where it expects their logs."""
    if reader.node.kind is OpKind.MULTIPLY:  # xlogy(target, target) - target * input
        targets = [other for other in reader.inputs if other is not probabilities]
        return any(
            later.node.kind is OpKind.SUBTRACT
            and (entropy := later.inputs[0].producer) is not None
            and inner_op(entropy.node) == (OpKind.LOG, (1,))
            and list(entropy.inputs) == targets * 2
            for later in flow.readers(reader.outputs[0])
        )
    if operation_of(reader.node) is not Operation.LOG_PROBABILITY_LOSS or reader.inputs[0] is not probabilities:
        return False
    # A focal loss uses the op only to pick each target's probability, and takes the log afterwards.
    picked = reader.outputs[0]
    return any(size_of(term) == 1 for term in flow.onward([picked], _averages)) and not log_of(flow, picked)


def _averages(reader: Execution, tensor: Tensor) -> bool:
    scales = reader.node.kind in (OpKind.MULTIPLY, OpKind.DIVIDE) and others_are_uniform(reader, tensor)
    return scales or is_view(reader) or operation_of(reader.node) in (Operation.SUM, Operation.NEGATE)


def _is_negated_mean_of_picks(flow: Flow, reader: Execution, probabilities: Tensor) -> bool:
    """Whether this is a hand-written negative log likelihood that lacks its log."""
    if operation_of(reader.node) is not Operation.GATHER or reader.inputs[0] is not probabilities:
        return False
    terms = list(flow.onward(reader.outputs, _averages))
    is_negated = any(made_by(term) is Operation.NEGATE for term in terms)
    return is_negated and any(size_of(term) == 1 for term in terms) and probabilities in flow.training


RULE = DoubleActivation
