"""Follows a run's data flow backwards: to the original of a copy, and to the subgraph that computes a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.trace.model import Execution, Mark, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, is_inexact


def copied_from(tensor: Tensor) -> Tensor | None:
    """The tensor whose numbers this one repeats in the same order, perhaps in another floating-point format."""
    source = None
    if len(tensor.aliases) == 1:
        source = tensor.aliases[0].tensor if tensor.aliases[0].exact else None
    elif tensor.producer and tensor.producer.inputs and not (tensor.slot or tensor.aliases):
        first, kind = tensor.producer.inputs[0], tensor.producer.node.kind
        recast = kind is OpKind.CAST and (first.dtype == tensor.dtype or is_inexact(tensor.dtype))
        is_decoded = kind is OpKind.DEQUANTIZE and Mark.DEQUANTIZED in first.marks
        source = first if kind is OpKind.RESHAPE or is_decoded or (recast and is_inexact(first.dtype)) else None
    return source if source and size_of(source) == size_of(tensor) else None


class Originals(dict[Tensor, Tensor]):
    """Maps a tensor to the one that it is a copy of, through any number of copies, or else to itself."""

    def __missing__(self, tensor: Tensor) -> Tensor:
        chain = [tensor]
        while chain[-1] not in self and (source := copied_from(chain[-1])):
            chain.append(source)
        original = self.get(chain[-1], chain[-1])
        self.update(dict.fromkeys(chain, original))
        return original


def is_weight_or_literal(tensor: Tensor) -> bool:
    """Such a tensor is not paired. It counts as a part of the node that reads it."""
    if tensor.producer:
        return tensor.producer.node.kind in (OpKind.CONSTANT, OpKind.UNINITIALISED)
    return tensor.role in (Role.WEIGHT, Role.CONSTANT) and not tensor.aliases


@dataclass(frozen=True)
class Subgraph:
    """The part of one run that computes `target` from the nearest tensors that the caller already knows."""

    target: Tensor
    made: Sequence[Tensor]  # sources first, ending in the target
    boundary: Sequence[Tensor]  # the known tensors that it reads
    stored: Sequence[Tensor]  # the weights, literals and unknown feeds that it reads

    @property
    def executions(self) -> list[Execution]:
        makers = (tensor.producer for tensor in self.made if tensor.producer and not tensor.aliases)
        return sorted(dict.fromkeys(makers), key=lambda execution: execution.position)

    def evaluate(self, value_at_boundary: Callable[[Tensor], Value]) -> Value | None:
        """Recompute the target from other values at the boundary. None if the runtime cannot rerun these nodes."""
        # What does not follow from the boundary keeps its value, so the read of a variable need not be repeated.
        changed = set(self.boundary)
        for tensor in self.made:
            if not changed.isdisjoint(tensor.sources()):
                changed.add(tensor)
        repeated = [tensor for tensor in self.made if tensor in changed or _can_repeat(tensor)]
        if not all(map(_can_repeat, repeated)):
            return None
        try:
            values = {tensor: value_at_boundary(tensor) for tensor in self.boundary}
            for tensor in repeated:
                if tensor in values:
                    continue
                inputs = [values[source] if source in values else source.value() for source in tensor.sources()]
                if tensor.aliases:
                    values[tensor] = inputs[0].reshape(tensor.shape)
                elif tensor.producer and tensor.producer.rerun:
                    values.update(zip(tensor.producer.outputs, tensor.producer.rerun(inputs), strict=False))
            result = values[self.target] if self.target in values else self.target.value()
        except Exception:  # an op may refuse the other side's values in any way
            return None
        return result if result.shape == self.target.shape else None


def rerun_from(run: Run, tensor: Tensor, value: Value) -> dict[Tensor, Value] | None:
    """The results that change if a tensor has another value, in a run that cannot be replayed as a whole.

    None if some op that follows from the tensor cannot be rerun.
    """
    values = {tensor: value}
    try:
        for execution in run.executions:
            if any(source in values for source in execution.inputs):
                if execution.rerun is None:
                    return None
                inputs = [values[source] if source in values else source.value() for source in execution.inputs]
                values.update(zip(execution.outputs, execution.rerun(inputs), strict=False))
    except Exception:  # an op may refuse the values in any way
        return None
    return {result: values[result] for result in run.results if result in values}


def _can_repeat(tensor: Tensor) -> bool:
    return bool(copied_from(tensor) if tensor.aliases else tensor.producer and tensor.producer.rerun)


def subgraph_of(target: Tensor, is_known: Callable[[Tensor], bool]) -> Subgraph:
    made: dict[Tensor, None] = {}
    boundary, stored, seen = [], [], set()
    pending = [(target, False)]
    while pending:
        tensor, ready = pending.pop()
        if ready:
            made[tensor] = None
        elif tensor not in seen:
            seen.add(tensor)
            if is_known(tensor):
                boundary.append(tensor)
            elif is_weight_or_literal(tensor) or not (tensor.producer or tensor.aliases):
                stored.append(tensor)
            else:
                pending += [(tensor, True), *((source, False) for source in reversed(tensor.sources()))]
    return Subgraph(target, list(made), boundary, stored)
