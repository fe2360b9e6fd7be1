"""Pairs a layer into which a converter has fused the bias, a batch normalisation and the activation.

The output of such a layer equals the last of several tensors on the other side, and resembles the rest. If quantising
has ruined the layer, it resembles none of them. So the partner is found from the layer's place, not from its values.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from tfdbg_cli.analysis.diff.flow import copied_from, is_weight_or_literal
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.trace.model import Execution, Phase, Tensor
from tfdbg_cli.trace.ops.details import fused_activation_of
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS, MOVING_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact

_AFFINE = (OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY, OpKind.DIVIDE)
_MOST_FUSED_OPS = 12
_ALIKE = 0.05  # two weights whose extremes and spread differ by less are taken for the same


class FusedLayers:
    """The reference's layers, by the sizes of their weight and their output."""

    def __init__(self, reference: Run) -> None:
        self._fed = set(reference.feeds.values())  # the tensors whose values depend on a feed
        self._readers: dict[Tensor, list[Execution]] = defaultdict(list)
        self._layers: dict[tuple[int, int], list[Execution]] = defaultdict(list)
        for execution in reference.executions:
            read = [source for source in dict.fromkeys(execution.inputs) if source in self._fed]
            # An op that makes integers from floats, as one that reads a shape does, is not on the data's path.
            data = [
                output
                for output in execution.outputs
                if is_inexact(output.dtype) or not all(is_inexact(source.dtype) for source in read)
            ]
            if read and data and execution.node.phase is Phase.FORWARD:
                self._fed.update(data)
                for source in read:
                    self._readers[source].append(execution)
                if (
                    execution.node.kind in LINEAR_KINDS
                    and execution.inputs[1:]
                    and execution.inputs[1] not in self._fed
                ):
                    self._layers[_sizes(execution)].append(execution)
        self._used: set[Execution] = set()

    def twin_of(self, layer: Execution, partner_of_input: Tensor | None) -> Execution | None:
        """The same layer in the reference: by what it reads, its scope, and its weight. None with no such evidence."""
        if layer.node.kind not in LINEAR_KINDS or not is_weight_or_literal(layer.inputs[1]):
            return None
        origins = set(_moved_from(partner_of_input)) if partner_of_input else set()

        def evidence(twin: Execution) -> tuple[int, float]:
            gap = _gap(layer.inputs[1], twin.inputs[1])
            reads_it = not origins.isdisjoint(_moved_from(twin.inputs[0]))
            return reads_it + _same_scope(layer, twin) + (gap < _ALIKE), -gap

        free = [twin for twin in self._layers.get(_sizes(layer), ()) if twin not in self._used]
        twin = max(free, key=evidence, default=None)
        if twin is None or not evidence(twin)[0]:
            return None
        self._used.add(twin)
        return twin

    def last_fused(self, fused: Execution, first: Tensor, distance: Callable[[Tensor], float]) -> Tensor:
        """The tensor that the fused op's output stands for. `first` is the output of the op's main part."""
        chain = [first]
        while len(chain) < _MOST_FUSED_OPS and len(readers := self._readers.get(chain[-1], [])) == 1:
            reader, output = readers[0], readers[0].outputs[0]
            if size_of(output) != size_of(first) or sum(source in self._fed for source in reader.inputs) > 1:
                break
            if reader.node.kind is OpKind.ELEMENTWISE and fused_activation_of(fused.node):
                return output
            if not (copied_from(output) or reader.node.kind in (*_AFFINE, OpKind.NORMALIZE)):
                break
            chain.append(output)
        # Converters differ in how many of these they fold in, so the values choose. A tie goes to the earliest.
        return min(chain, key=distance)


def _sizes(layer: Execution) -> tuple[int, int]:
    return size_of(layer.inputs[1]), size_of(layer.outputs[0])


def _moved_from(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and those that it was reshaped, transposed, padded or cast from."""
    yield tensor
    while tensor.producer and tensor.producer.inputs and tensor.producer.node.kind in (*MOVING_KINDS, OpKind.CAST):
        tensor = tensor.producer.inputs[0]
        yield tensor


def _same_scope(layer: Execution, twin: Execution) -> bool:
    """Whether the layer's name has the twin's innermost scope, which for Keras is the name of the layer."""
    scopes = twin.node.name.split("/")[:-1]
    return bool(scopes) and scopes[-1] in layer.node.name.split("/")[:-1]


def _gap(weight: Tensor, other: Tensor) -> float:
    """How much two weights differ, in figures that no transpose changes and that quantising changes little."""
    ours, theirs = weight.statistics(), other.statistics()
    if not (ours and theirs) or ours.std is None or theirs.std is None:
        return np.inf
    figures = np.array([[stats.min, stats.max, stats.mean, stats.std] for stats in (ours, theirs)], float)
    return float(np.abs(figures[0] - figures[1]).max() / (np.abs(figures).max() or 1))
