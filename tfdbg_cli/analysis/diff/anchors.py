"""Finds the same layer on both sides by its weights, which holds however wrong its inputs have become."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from tfdbg_cli.analysis.diff.flow import is_given
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.op_kind import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.run import Run

_LAYERS = (OpKind.MATMUL, OpKind.CONVOLUTION)
_REARRANGING = (OpKind.RESHAPE, OpKind.TRANSPOSE)


class Anchors:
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
    """The product without a bias that this tensor's node combines with a stored operand."""
    maker = tensor.producer
    if maker is None or maker.node.kind not in ELEMENTWISE_KINDS or len(maker.inputs) != 2:
        return None
    made = [each.producer for each in maker.inputs if not is_given(each)]
    layer = made[0] if len(made) == 1 else None
    return layer if layer and layer.node.kind in _LAYERS and len(layer.inputs) == 2 else None


def _weight_key(execution: Execution) -> Hashable:
    """The same in any layout."""
    if execution.node.kind not in _LAYERS or len(execution.inputs) < 2:
        return None
    weight = execution.inputs[1]
    while weight.producer and weight.producer.node.kind in _REARRANGING:
        weight = weight.producer.inputs[0]
    stats = weight.statistics() if is_given(weight) else None
    return (size_of(weight), stats.min, stats.max) if stats and stats.min != stats.max else None
