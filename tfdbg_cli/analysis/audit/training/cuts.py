"""How a weight stands to the loss: whether its gradient is cut off, and whether it is in the trained model."""

from collections.abc import Collection, Mapping
from functools import cached_property

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import ancestors, behind, made_by, size_of
from tfdbg_cli.analysis.audit.training.rule import places_at
from tfdbg_cli.analysis.audit.training.step import Step, is_forward
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.ops.details import Operation
from tfdbg_cli.trace.source import Stack
from tfdbg_cli.trace.values import is_inexact

_LABEL = "the gradient stops"
_MOST_LAYERS_OF_HEAD = 2


class Paths:
    """The paths from one step's weights to its loss."""

    def __init__(self, step: Step, trained: Collection[str], detached: Mapping[str, Stack]) -> None:
        """`detached` has the tensors that the program cut off with no op, and where it did."""
        self._step, self._detached = step, detached
        self._trained = [weight for weight in step.weights if weight.name in trained]

    def _stops_gradient(self, tensor: Tensor) -> bool:
        is_stopped = tensor.name in self._detached or made_by(tensor) is Operation.STOP_GRADIENT
        return is_stopped or not is_inexact(tensor.dtype)

    @cached_property
    def _differentiable(self) -> set[Tensor]:
        def passes(execution: Execution) -> bool:
            return is_forward(execution) and not all(map(self._stops_gradient, execution.outputs))

        return ancestors(self._step.loss_ends, passes)

    def is_cut_off(self, weight: Tensor) -> bool:
        """Whether every path from it to the loss has a cut."""
        return weight not in self._differentiable

    def first_cut(self, weight: Tensor) -> Tensor | None:
        feeds_loss = self._step.feeds_loss
        onward = self._step.flow.onward([weight], lambda reader, _: not feeds_loss.isdisjoint(reader.outputs))
        cuts = [tensor for tensor in onward if tensor in feeds_loss and self._stops_gradient(tensor)]
        # A softmax may stop the gradient of its own shift, and the path then goes on beside that cut.
        return next((cut for cut in cuts if not self._is_bypassed(weight, cut)), next(iter(cuts), None))

    def _is_bypassed(self, weight: Tensor, cut: Tensor) -> bool:
        feeds_loss, ends = self._step.feeds_loss, set(self._step.loss_ends)
        onward = self._step.flow.onward(
            [weight], lambda reader, tensor: tensor is not cut and not feeds_loss.isdisjoint(reader.outputs)
        )
        return any(tensor in ends and tensor is not cut for tensor in onward)

    def place_of(self, cut: Tensor) -> list[Place]:
        if cut.name in self._detached:
            return places_at(self._detached[cut.name], _LABEL)
        return [Place.of(cut.producer, _LABEL)] if cut.producer else []

    @staticmethod
    def freezes(cut: Tensor, weight: Tensor) -> bool:
        """Whether the cut is made at the weight itself, which is how a program says that it is frozen."""
        return behind(cut) is weight

    @cached_property
    def _before_trained(self) -> set[Tensor]:
        layers = (reader for weight in self._trained for reader, _ in self._step.layers_of(weight))
        return ancestors((tensor for layer in layers for tensor in layer.inputs), is_forward)

    @cached_property
    def _after_trained(self) -> set[Tensor]:
        return set(self._step.flow.onward(self._trained, lambda reader, _: is_forward(reader)))

    def is_in_trained_model(self, weight: Tensor) -> bool:
        """Whether its layer feeds a trained layer or is fed by one. A teacher meets its student only in the loss."""
        return weight in self._before_trained or self.follows_trained(weight)

    def is_body(self, weight: Tensor) -> bool:
        """Whether it comes before all that is trained, and that is no more than a probe or a head."""
        is_first = weight in self._before_trained and not self.follows_trained(weight)
        return is_first and sum(len(trained.shape) > 1 for trained in self._trained) <= _MOST_LAYERS_OF_HEAD

    def is_teacher(self, weight: Tensor) -> bool:
        """Whether it is in a second model that reads the trained one's data, or has a layer of the same shape."""
        if self.is_in_trained_model(weight):
            return False
        read = ancestors((tensor for layer, _ in self._step.layers_of(weight) for tensor in layer.inputs), is_forward)
        shares_data = any(size_of(tensor) > 1 for tensor in read & self._before_trained)
        shapes = {trained.shape for trained in self._trained}
        return shares_data or all(tensor.shape in shapes for tensor in read if tensor.role is Role.WEIGHT)

    def follows_trained(self, weight: Tensor) -> bool:
        inputs = (tensor for reader, _ in self._step.layers_of(weight) for tensor in reader.inputs)
        return not self._after_trained.isdisjoint(inputs)

    def has_unused_gradient(self, weight: Tensor) -> bool:
        """Whether the backward pass makes a tensor of its shape that nothing reads."""
        step, results = self._step, set(self._step.run.results)
        made = (tensor for execution in step.backward for tensor in execution.outputs if tensor.shape == weight.shape)
        return any(
            not (step.flow.readers(tensor) or step.flow.holders(tensor))
            and (tensor not in results or tensor.gradient_of is weight)
            for tensor in made
        )
