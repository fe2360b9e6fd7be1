"""Walks a run's data flow by op kind."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import Operation, operation_of
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact

LAYER_KINDS = frozenset({OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ATTENTION, OpKind.NORMALIZE})
_VIEW_KINDS = frozenset({OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.CAST})


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def made_by(tensor: Tensor) -> Operation | None:
    return operation_of(tensor.producer.node) if tensor.producer else None


def kind_of(tensor: Tensor) -> OpKind | None:
    return tensor.producer.node.kind if tensor.producer else None


def is_view(execution: Execution) -> bool:
    """Whether it passes all of its first input on: a reshape, a transpose, an expansion or a cast."""
    node = execution.node
    return bool(execution.inputs) and (node.kind in _VIEW_KINDS or operation_of(node) is Operation.EXPAND)


def is_selection(execution: Execution) -> bool:
    """Whether every element of its outputs is one of its first input's: a view, a slice or a gather."""
    if execution.node.kind is not OpKind.MOVE or not execution.inputs:
        return is_view(execution)
    return not any(is_inexact(other.dtype) for other in execution.inputs[1:])


def behind(tensor: Tensor, passes: Callable[[Execution], bool] = is_view) -> Tensor:
    """The tensor that this one is a view of, through any number of the ops that `passes` accepts."""
    while True:
        if len(tensor.aliases) == 1:
            tensor = tensor.aliases[0].tensor
        elif not tensor.aliases and tensor.producer and passes(tensor.producer):
            tensor = tensor.producer.inputs[0]
        else:
            return tensor


def is_uniform(tensor: Tensor) -> bool:
    """Whether it is one number, perhaps repeated."""
    source = behind(tensor)
    if size_of(source) == 1 or made_by(source) is Operation.FILL:
        return True
    literal = source.cached_value if kind_of(source) is OpKind.CONSTANT else None  # a graph folds a fill into one
    return literal is not None and bool((literal == literal.flat[:1]).all())


def ancestors(tensors: Iterable[Tensor], passes: Callable[[Execution], bool] | None = None) -> set[Tensor]:
    """These tensors, and all that they were made from by ops that `passes` accepts."""
    found = set(tensors)
    pending = list(found)
    while pending:
        tensor = pending.pop()
        if passes and tensor.producer and not tensor.aliases and not passes(tensor.producer):
            continue
        for source in tensor.sources():
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


class Flow:
    """The edges of a finished run that lead forwards, which the trace itself does not hold."""

    def __init__(self, run: Run) -> None:
        self.forward = [execution for execution in run.executions if execution.node.phase is Phase.FORWARD]
        self._backward = [execution for execution in run.executions if execution.node.phase is Phase.BACKWARD]
        self._readers: defaultdict[Tensor, list[Execution]] = defaultdict(list)
        self._holders: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for execution in run.executions:
            for tensor in execution.inputs:
                self._readers[tensor].append(execution)
        for tensor in (*run.tensors, *run.feeds.values()):
            for alias in tensor.aliases:
                self._holders[alias.tensor].append(tensor)

    @classmethod
    def of(cls, run: Run) -> "Flow":
        """All the rules share one."""
        if cls not in run.indexes:
            run.indexes[cls] = cls(run)
        flow: Flow = run.indexes[cls]
        return flow

    def holders(self, tensor: Tensor) -> Sequence[Tensor]:
        """The tensors that took its elements with no op between, such as a loop's state."""
        return self._holders.get(tensor, ())

    def readers(self, tensor: Tensor) -> list[Execution]:
        """The ops that read it, or a tensor that took its elements."""
        found: list[Execution] = []
        pending = [tensor]
        for holder in pending:
            found += self._readers.get(holder, ())
            pending += [other for other in self.holders(holder) if other not in pending]
        return found

    def onward(self, start: Iterable[Tensor], passes: Callable[[Execution, Tensor], bool]) -> Iterator[Tensor]:
        """These tensors, and what is made from them by ops that `passes` accepts, given the input that led there.

        It never enters the backward pass.
        """
        pending = list(start)
        seen = set(pending)
        for tensor in pending:
            yield tensor
            following = list(self.holders(tensor))
            for reader in self._readers.get(tensor, ()):
                if reader.node.phase is not Phase.BACKWARD and passes(reader, tensor):
                    following += reader.outputs
            for made in following:
                if made not in seen:
                    seen.add(made)
                    pending.append(made)

    def uses(
        self, start: Iterable[Tensor], passes: Callable[[Execution, Tensor], bool]
    ) -> Iterator[tuple[Execution, Tensor]]:
        """The forward ops that read any tensor of `onward`, each with that tensor."""
        for tensor in self.onward(start, passes):
            for reader in self._readers.get(tensor, ()):
                if reader.node.phase is Phase.FORWARD and reader.outputs:
                    yield reader, tensor

    def ends_in_number(self, tensor: Tensor) -> bool:
        """Whether it is boiled down to one number with no further layer, as the terms of a loss are."""
        made = self.onward([tensor], lambda reader, _: reader.node.kind not in LAYER_KINDS)
        return any(size_of(later) == 1 and is_inexact(later.dtype) for later in made)

    @cached_property
    def training(self) -> set[Tensor]:
        """The tensors that a gradient depends on."""
        return ancestors(tensor for execution in self._backward for tensor in execution.inputs)

    @cached_property
    def _differentiated(self) -> set[object]:
        return {execution.node.forward for execution in self._backward}

    def is_prediction(self, tensor: Tensor) -> bool:
        """Whether a layer or a weight has a part in it."""
        sources = ancestors([tensor], lambda execution: execution.node.kind not in LAYER_KINDS)
        return any(
            source.role is Role.WEIGHT or kind_of(source) in LAYER_KINDS or self._is_differentiated(source)
            for source in sources
        )

    def is_trained(self, tensor: Tensor) -> bool:
        """Whether the backward pass goes through the last layers that made it."""

        def passes(execution: Execution) -> bool:
            node = execution.node
            return node.kind not in LAYER_KINDS and operation_of(node) is not Operation.STOP_GRADIENT

        sources = ancestors([tensor], passes)
        return any(kind_of(source) in LAYER_KINDS and self._is_differentiated(source) for source in sources)

    def _is_differentiated(self, tensor: Tensor) -> bool:
        return tensor.producer is not None and tensor.producer.node in self._differentiated


def through_views(reader: Execution, tensor: Tensor) -> bool:
    return is_view(reader) and reader.inputs[0] is tensor


def through_selections(reader: Execution, tensor: Tensor) -> bool:
    return is_selection(reader) and reader.inputs[0] is tensor


def through_all(reader: Execution, tensor: Tensor) -> bool:
    return True


def others_are_uniform(reader: Execution, tensor: Tensor) -> bool:
    return all(other is tensor or is_uniform(other) for other in reader.inputs)
