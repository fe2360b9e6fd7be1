"""Finds the same layer on both sides by its weights. This works however different the layer's inputs have become."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from tfdbg_cli.analysis.diff.flow import is_weight_or_literal
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, LINEAR_KINDS, OpKind
from tfdbg_cli.trace.run import Run

_REARRANGING = (OpKind.RESHAPE, OpKind.TRANSPOSE)


class WeightIndex:
    """The reference's matrix products and convolutions, indexed by their weights."""

    def __init__(self, reference: Run) -> None:
        self._reference = reference

    @cached_property
    def _layers(self) -> dict[Hashable, list[Execution]]:
        layers = defaultdict(list)
        for execution in self._reference.executions:
            if (key := _weight_key(execution)) and execution.outputs:
                layers[key].append(execution)
        return layers

    def twins(self, layer: Execution) -> Sequence[Execution]:
        key = _weight_key(layer)
        return self._layers.get(key, ()) if key else ()


def biased_layer(tensor: Tensor) -> Execution | None:
    """If this tensor comes from adding a bias to a layer's output in a separate node, that layer."""
    maker = tensor.producer
    if maker is None or maker.node.kind not in ELEMENTWISE_KINDS or len(maker.inputs) != 2:
        return None
    made = [source.producer for source in maker.inputs if not is_weight_or_literal(source)]
    layer = made[0] if len(made) == 1 else None
    return layer if layer and layer.node.kind in LINEAR_KINDS and len(layer.inputs) == 2 else None


def _weight_key(execution: Execution) -> Hashable:
    """A fingerprint of a layer's weight that transposing or reshaping does not change. None if there is no weight."""
    if execution.node.kind not in LINEAR_KINDS or len(execution.inputs) < 2:
        return None
    weight = execution.inputs[1]
    while weight.producer and weight.producer.node.kind in _REARRANGING:
        weight = weight.producer.inputs[0]
    stats = weight.statistics() if is_weight_or_literal(weight) else None
    return (size_of(weight), stats.min, stats.max) if stats and stats.min != stats.max else None
