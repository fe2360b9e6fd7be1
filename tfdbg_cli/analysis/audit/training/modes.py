"""Recognises what a model does only in training mode: dropout, and updating the statistics of a batch norm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import (
    LAYER_KINDS,
    ancestors,
    behind,
    is_uniform,
    kind_of,
    size_of,
    through_all,
    through_views,
)
from tfdbg_cli.analysis.audit.training.samples import Fingerprint, fingerprint, is_stored
from tfdbg_cli.analysis.audit.training.step import Step
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import Operation, operation_of
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value, is_inexact

_SCALING = (OpKind.MULTIPLY, OpKind.DIVIDE)
_MASKING = (OpKind.MULTIPLY, OpKind.SELECT, OpKind.ELEMENTWISE)
_LARGEST_SHAPE = 8  # a tensor of at most this many integers is a shape or a setting
_LARGEST_COMPARED_BATCH = 1 << 18  # elements


@dataclass(frozen=True)
class TrainingOp:
    execution: Execution
    is_dropout: bool  # otherwise it updates a norm's statistics
    activation: Tensor  # what the model goes on with
    shares_input: bool = False  # one input meets several masks, as when a function is mapped over keys


@dataclass(frozen=True)
class Entry:
    """What a model's first layer reads."""

    tensor: Tensor
    sample: Value
    repeats_rows: bool

    @property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.tensor.shape, self.sample)


class ModeWatcher:
    """Follows one run's ops, since a mask is known by its values."""

    def __init__(self) -> None:
        self.entries: dict[Tensor, Entry] = {}
        self._activations: set[Tensor] = set()  # what a layer has a part in
        self._noise: set[Tensor] = set()  # what is made from random draws alone
        self._masks: dict[Tensor, float] = {}  # the noise that holds zeros and one other number, with that number
        self._masking: list[tuple[Execution, Tensor, Tensor]] = []  # each op with its mask and its activation

    def op_finished(self, execution: Execution) -> None:
        node = execution.node
        if node.phase is Phase.BACKWARD or not execution.outputs:
            return
        inputs = [behind(tensor, _never) for tensor in execution.inputs]
        if node.kind is OpKind.RANDOM or operation_of(node) is Operation.KEYED_DRAW:
            self._add_noise(execution)
        elif activation := next((tensor for tensor in inputs if self._is_activation(tensor)), None):
            self._activations.update(tensor for tensor in execution.outputs)
            mask = next((tensor for tensor in inputs if tensor in self._masks), None)
            if mask and node.kind in _MASKING:
                self._masking.append((execution, mask, activation))
        elif (data := _data_of_layer(execution)) is not None:
            self._activations.update(execution.outputs)
            self._add_entry(data)
        elif not self._noise.isdisjoint(inputs) and all(one in self._noise or _is_setting(one) for one in inputs):
            self._add_noise(execution)

    def _is_activation(self, tensor: Tensor) -> bool:
        if tensor not in self._activations and len(tensor.aliases) > 1:  # it was written through a view
            return any(alias.tensor in self._activations for alias in tensor.aliases)
        return tensor in self._activations and not (_is_setting(tensor) and kind_of(tensor) is OpKind.OTHER)

    def _add_noise(self, execution: Execution) -> None:
        self._noise.update(execution.outputs)
        tensor = execution.outputs[0]
        if (tensor.dtype == "bool" or is_inexact(tensor.dtype)) and (sample := tensor.sample()) is not None:
            numbers = set(sample.tolist())
            if len(numbers) == 2 and 0 in numbers:
                self._masks[tensor] = abs(sum(numbers))

    def _add_entry(self, data: Tensor) -> None:
        if data not in self.entries and (sample := data.sample()) is not None:
            value = data.value_or_none() if data.shape and size_of(data) <= _LARGEST_COMPARED_BATCH else None
            rows = [] if value is None else [row.tobytes() for row in value]
            repeats = len(data.shape) > 1 and 0 < len(set(rows)) <= len(rows) / 2
            self.entries[data] = Entry(data, sample, repeats)

    def training_ops(self, step: Step) -> Iterator[TrainingOp]:
        """Call when the run has ended."""
        # An evaluation that follows an update in the same run reads updated weights, so its phase says nothing.
        layers = filter(is_layer, filter(_is_not_backward, step.run.executions))
        before_layers = ancestors((tensor for layer in layers for tensor in layer.inputs), _is_not_backward)
        for execution, mask, activation in self._masking:
            output = execution.outputs[0]
            if output in before_layers and self._is_dropout(step, execution, mask, activation):
                yield TrainingOp(execution, True, output, size_of(behind(activation)) < size_of(output))
        for execution in step.run.executions:
            if execution.outputs and (normalised := self._normalised_by(step, execution, before_layers)):
                yield TrainingOp(execution, False, normalised)

    def _is_dropout(self, step: Step, execution: Execution, mask: Tensor, activation: Tensor) -> bool:
        """Dropout scales up what it keeps. A mask that hides tokens or patches from the model does not."""
        after = [reader for reader, _ in step.flow.uses(execution.outputs, through_views)]
        # A flag that is traced cannot skip the dropout, and picks between its result and its input instead.
        if any(reader.node.kind is OpKind.SELECT and is_uniform(reader.inputs[0]) for reader in after):
            return False
        neighbours = filter(None, (behind(activation).producer, *after))
        is_scaled = any(near.node.kind in _SCALING and any(map(is_uniform, near.inputs)) for near in neighbours)
        return is_scaled or self._masks[mask] > 1 or execution.node.kind is OpKind.ELEMENTWISE

    def _normalised_by(self, step: Step, execution: Execution, before_layers: set[Tensor]) -> Tensor | None:
        """If the op blends a batch's statistics into stored ones: what the model computes from that batch."""
        blend = execution.outputs[0]
        if len(blend.shape) != 1 or blend in before_layers or blend not in self._activations:
            return None
        if blend.version and execution.inputs and len(execution.inputs[0].shape) > 1:  # a fused norm
            norms = (one for one in step.flow.readers(execution.inputs[0]) if one.node.kind is OpKind.NORMALIZE)
            return next((norm.outputs[0] for norm in norms if norm.outputs), None)
        if execution.node.kind not in (OpKind.ADD, OpKind.SUBTRACT, OpKind.ELEMENTWISE):
            return None

        def keeps_size(maker: Execution) -> bool:
            return maker.node.kind is not OpKind.REDUCE and size_of(maker.outputs[0]) == size_of(blend)

        terms = [term for term in ancestors([blend], keeps_size) if size_of(term) == size_of(blend)]
        if not any((is_stored(term) or term.version) and term not in before_layers for term in terms):
            return None
        means = (term for term in terms if kind_of(term) is OpKind.REDUCE and term in self._activations)
        # The stored statistics may hold the means of an earlier batch of this run too.
        in_model = {mean.producer.position: mean for mean in means if mean.producer and mean in before_layers}
        return in_model[max(in_model)] if in_model else None

    def is_scored(self, step: Step, activation: Tensor) -> bool:
        """Whether the model's output is set against targets, and nothing but single numbers comes of it."""
        onward = [tensor for tensor in step.flow.onward([activation], through_all) if tensor.producer]
        makers = {tensor.producer for tensor in onward if tensor.producer}
        ends = [maker for maker in makers if not any(map(step.flow.readers, maker.outputs))]
        products = [end.outputs[0] for end in ends if not (_is_state(end.outputs[0]) or _is_by_product(step, end))]
        if not all(map(_is_setting, products)):
            return False
        last_layer = max((maker.position for maker in makers if is_layer(maker)), default=0)
        gives_only_figures = all(size_of(product) == 1 for product in products)
        return any(self._reads_targets(maker, gives_only_figures) for maker in makers if maker.position > last_layer)

    def _reads_targets(self, execution: Execution, gives_only_figures: bool) -> bool:
        """Targets may be random, as a diffusion model's are. But a policy adds noise too, to choose its actions."""
        predictions = [tensor for tensor in execution.inputs if self._is_activation(tensor) and tensor.shape]
        for tensor in execution.inputs:
            source = behind(tensor)
            is_data = tensor not in self._activations and not is_uniform(tensor)
            if tensor in self._noise:
                is_sampling = execution.node.kind in (OpKind.ADD, OpKind.DIVIDE) or source.shape[:1] == (1,)
                is_data &= gives_only_figures and not is_sampling
            is_data &= source.role in (Role.FEED, Role.COMPUTED) and kind_of(source) is not OpKind.CONSTANT
            rows = source.shape[:1], tensor.shape[:1]  # a language model flattens its targets
            if is_data and any(prediction.shape[:1] in rows for prediction in predictions):
                return True
        return False


def _is_by_product(step: Step, unread: Execution) -> bool:
    """Whether a library made it on the way to something else, as JAX's logsumexp makes a sign that it then drops."""
    following = step.run.executions[unread.position + 1 : unread.position + 2]
    is_in_call = any(call_site(later, of_user=True) == call_site(unread, of_user=True) for later in following)
    return is_in_call and not any(tensor in step.run.results for tensor in unread.outputs)


def is_layer(execution: Execution) -> bool:
    return execution.node.kind in LAYER_KINDS


def _data_of_layer(execution: Execution) -> Tensor | None:
    """The data that a layer reads, or the ids that an embedding looks up. None for any other op."""
    if is_layer(execution) and execution.inputs:
        first = execution.inputs[0]
        return execution.inputs[1] if behind(first).role is Role.WEIGHT and execution.inputs[1:] else first
    looks_up = operation_of(execution.node) is Operation.GATHER and len(execution.inputs) > 1
    if not looks_up:
        return None
    # Where weights are arguments, a table is known by giving a vector for each token of each row.
    table, ids = behind(execution.inputs[0]), execution.inputs[1]
    is_embedding = table.role is Role.FEED and len(table.shape) == 2 and len(execution.outputs[0].shape) == 3
    return ids if table.role is Role.WEIGHT or (is_embedding and is_inexact(table.dtype)) else None


def _is_setting(tensor: Tensor) -> bool:
    """A single number, a shape or a key."""
    is_small = math.prod(tensor.shape) <= _LARGEST_SHAPE and len(tensor.shape) <= 1
    return (is_small and "int" in tensor.dtype) or is_uniform(tensor)


def _is_state(tensor: Tensor) -> bool:
    return tensor.version > 0 and len(tensor.shape) <= 1


def _is_not_backward(execution: Execution) -> bool:
    return execution.node.phase is not Phase.BACKWARD


def _never(execution: Execution) -> bool:
    return False
