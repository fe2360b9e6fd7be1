"""Finds a model's inputs, predictions and targets in a forward pass, by its data flow alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdbg_cli.analysis.audit.flow.graph import kind_of, made_by, size_of
from tfdbg_cli.analysis.audit.probes.tape import ForwardPass
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import Operation, Routine, routine_of
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact


def long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(("int", "uint"))


@dataclass(frozen=True)
class Comparison:
    """An op after the last layer at which a prediction meets data, as in a loss."""

    execution: Execution
    prediction: Tensor
    target: Tensor
    class_axis: int | None  # of the prediction, if the target may hold a class for each of its other elements


class Anatomy:
    """Sorts a pass's tensors into weights, activations and data.

    What is computed from weights alone counts as a weight, and what no weight has a part in is data.
    """

    def __init__(self, run: Run, forward: ForwardPass) -> None:
        self.forward = forward
        self.weights = _stored_weights(run, forward)
        self.activations: set[Tensor] = set()
        self.entries: list[Tensor] = []  # the data that a first layer reads
        for tensor, sources in forward.sources.items():
            if not is_inexact(tensor.dtype) and tensor.dtype != "string":  # a list of tensors is shown as a string
                continue
            if not self.activations.isdisjoint(sources):
                self.activations.add(tensor)
            elif not self.weights.isdisjoint(sources):
                data = [source for source in sources if source not in self.weights and size_of(source) > 1]
                is_layer = data and not _only_takes_settings(tensor, data)
                (self.activations if is_layer else self.weights).add(tensor)
                self.entries += data if is_layer else []
        self.losses = self._losses(run)
        self.comparisons = self._comparisons()

    def is_data(self, tensor: Tensor) -> bool:
        return tensor not in self.weights and tensor not in self.activations

    def data_behind(self, tensor: Tensor) -> list[Tensor]:
        """The data from which the first layers' inputs were made, on the way to a tensor. The oldest comes first."""
        upstream = self.forward.upstream([tensor])
        found = {entry for entry in self.entries if entry in upstream}
        for later, sources in reversed(self.forward.sources.items()):
            if later in found:
                found.update(filter(self.is_data, sources))
        return sorted(found, key=self.forward.order.__getitem__)

    def _losses(self, run: Run) -> list[Tensor]:
        """The single numbers that the pass ends in."""
        numbers = [tensor for tensor in self.forward.sources if tensor in self.activations and size_of(tensor) == 1]
        if not run.finished and (given := [tensor for tensor in run.results if tensor in numbers]):
            return given  # the backward pass has just begun, from one of these
        used = self.forward.upstream([source for number in numbers for source in self.forward.sources[number]])
        return [number for number in numbers if number not in used]

    def _comparisons(self) -> list[Comparison]:
        sources_of = self.forward.sources
        layers_read = [
            source
            for tensor, sources in sources_of.items()
            if tensor in self.activations and any(source in self.weights and size_of(source) > 1 for source in sources)
            for source in sources
            if not (tensor.producer and routine_of(tensor.producer.node))
        ]
        after_layers = self.forward.upstream(self.losses) - self.forward.upstream(layers_read)
        found: dict[Execution, Comparison] = {}
        for tensor, sources in sources_of.items():
            if tensor in after_layers and tensor.producer and not tensor.aliases:
                predictions = [source for source in sources if source in self.activations and size_of(source) > 1]
                targets = [source for source in sources if self.is_data(source) and size_of(source) > 1]
                if len(predictions) == 1 and targets and not _only_takes_settings(tensor, targets):
                    found[tensor.producer] = _comparison(tensor.producer, predictions[0], targets)
        return list(found.values())


def _only_takes_settings(made: Tensor, data: Sequence[Tensor]) -> bool:
    """Whether these inputs only give an op its shape, axes or bounds, as they do in TensorFlow."""
    if not all(is_integer(source) and len(source.shape) == 1 for source in data):
        return False
    if made_by(made) is Operation.GATHER:
        return False
    kind = kind_of(made)
    are_literals = all(size_of(source) <= 6 and source.role is not Role.FEED for source in data)
    return kind in (OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.REDUCE) or (kind is OpKind.MOVE and are_literals)


def _stored_weights(run: Run, forward: ForwardPass) -> set[Tensor]:
    """A JAX program passes its weights as arguments. They are known by the gradients that have their shapes."""
    stored = [tensor for tensor, sources in forward.sources.items() if not sources and is_inexact(tensor.dtype)]
    declared = {tensor for tensor in stored if tensor.role is Role.WEIGHT}
    if not run.finished:
        return declared
    read = {tensor for execution in run.executions for tensor in execution.inputs}
    later = [execution for execution in run.executions if execution.node.phase is not Phase.FORWARD]
    shapes = {tensor.shape for execution in later for tensor in execution.outputs if tensor not in read}
    passed = {tensor for tensor in stored if tensor.shape in shapes and tensor.role is not Role.CONSTANT}
    has_variables = any(tensor.version for execution in later for tensor in execution.outputs)
    return declared if has_variables or not passed - declared else passed


def _comparison(execution: Execution, prediction: Tensor, targets: Sequence[Tensor]) -> Comparison:
    shape = prediction.shape
    axes = [1] if routine_of(execution.node) is Routine.CLASS_LOSS else [len(shape) - 1, 1]
    for target in reversed(targets):  # the classes come last, after any row numbers
        for axis in axes:
            if axis < len(shape) and shape[axis] > 1 and _may_hold_classes(target, shape, axis):
                return Comparison(execution, _before_softmax(prediction, axis), target, axis)
    return Comparison(execution, prediction, targets[0], None)


def _may_hold_classes(target: Tensor, shape: tuple[int, ...], axis: int) -> bool:
    """Classes are given as one-hot rows, as numbers, or as the last column of a table of coordinates."""
    others = long_axes((*shape[:axis], *shape[axis + 1 :]))
    forms = (long_axes(target.shape), long_axes(target.shape[:-1]))
    return bool(others) and (target.shape == shape or (is_integer(target) and others in forms))


def _before_softmax(scores: Tensor, axis: int) -> Tensor:
    """The logits, which spares a replay the largest of its tensors."""
    producer = scores.producer
    is_softmax = producer and producer.node.kind is OpKind.SOFTMAX and producer.node.axes == (axis,)
    return producer.inputs[0] if producer and is_softmax else scores
