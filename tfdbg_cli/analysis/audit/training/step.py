"""Finds the weights that a run's loss depends on, and the ops that update them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import Flow, ancestors, behind, is_uniform, is_view, size_of, through_views
from tfdbg_cli.analysis.audit.training.samples import Fingerprint, Samples, is_stored
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact

SUMS = (OpKind.ADD, OpKind.SUBTRACT)
_MOST_DECAY = 0.1  # a weight that is scaled by more than this share is no longer the weight


@dataclass(frozen=True)
class Memory:
    """What earlier runs tell of a later one, which may apply their gradients. It holds no tensor."""

    variables: frozenset[str] = frozenset()  # the names of the stored weights that a loss has depended on
    arguments: Mapping[Fingerprint, str] = field(default_factory=dict)  # the last loss's weights that were passed in
    gradients: frozenset[Fingerprint] = frozenset()  # those that no update has followed


@dataclass(frozen=True)
class Update:
    """An op that adds a change to a weight, whether or not the program stores the result."""

    execution: Execution
    name: str
    weight: Tensor
    old: Tensor  # the operand that holds the weight, perhaps cast or decayed
    change: Tensor
    new: Tensor


class Step:
    """One finished run, which need not be a whole training step."""

    def __init__(self, run: Run, earlier: Memory) -> None:
        self.run, self.flow, self.samples = run, Flow.of(run), Samples.of(run)
        self.backward = [execution for execution in run.executions if execution.node.phase is Phase.BACKWARD]
        self._earlier = earlier

    @classmethod
    def of(cls, run: Run, earlier: Memory) -> "Step":
        """All the rules share one."""
        if cls not in run.indexes:
            run.indexes[cls] = cls(run, earlier)
        step: Step = run.indexes[cls]
        return step

    @cached_property
    def memory(self) -> Memory:
        """What to pass to the next run's step."""
        earlier, known = self._earlier, self.samples.fingerprint
        variables = earlier.variables | {weight.name for weight in self.weights if weight.role is Role.WEIGHT}
        arguments = {key: weight.name for weight in self.weights if weight.role is Role.FEED and (key := known(weight))}
        gradients: frozenset[Fingerprint] = frozenset()
        if not self.updates:
            gradients = frozenset(filter(None, map(known, self.from_gradients)))
            gradients |= frozenset() if self.backward else earlier.gradients
        return Memory(variables, arguments if self.backward else earlier.arguments, gradients)

    @cached_property
    def loss_ends(self) -> list[Tensor]:
        """The forward tensors that the backward pass reads or differentiates, or else those that it was meant to."""
        if self.differentiates_nothing:
            return [tensor for tensor in self.run.results if size_of(tensor) == 1 and not self.is_gradient(tensor)]
        return self._differentiated

    @cached_property
    def differentiates_nothing(self) -> bool:
        """Whether the backward pass ends where it starts, as it does if the loss was made into a new tensor."""
        is_empty = all(size_of(tensor) == 1 for execution in self.backward for tensor in execution.outputs)
        return bool(self.backward) and is_empty and not any(map(is_stored, ancestors(self._differentiated, is_forward)))

    @cached_property
    def _differentiated(self) -> list[Tensor]:
        nodes = {execution.node.forward for execution in self.backward}
        ends = [tensor for execution in self.flow.forward if execution.node in nodes for tensor in execution.outputs]
        return ends + [tensor for execution in self.backward for tensor in execution.inputs if not _is_backward(tensor)]

    @cached_property
    def feeds_loss(self) -> set[Tensor]:
        return ancestors(self.loss_ends, is_forward)

    @cached_property
    def stored(self) -> list[Tensor]:
        """The stored tensors of floats that ops have read, in the order of their first use."""
        read = (tensor for execution in self.run.executions for tensor in execution.inputs)
        return list(dict.fromkeys(tensor for tensor in read if is_stored(tensor) and is_inexact(tensor.dtype)))

    @cached_property
    def weights(self) -> list[Tensor]:
        """The stored tensors that the loss depends on. Where weights are arguments, the batch is among them."""
        differentiated = {tensor.gradient_of for tensor in self.run.results}
        return [
            tensor
            for tensor in self.stored
            if (tensor in self.feeds_loss or tensor in differentiated)
            and any(map(is_forward, self.flow.readers(tensor)))
        ]

    @cached_property
    def weight_set(self) -> set[Tensor]:
        return set(self.weights)

    @cached_property
    def written(self) -> set[str]:
        """The names of the stored tensors that the run writes to."""
        return {tensor.name for tensor in self.run.tensors if tensor.version}

    def is_gradient(self, tensor: Tensor) -> bool:
        """Whether a backward pass made it, in this run or in the one before."""
        if _is_backward(tensor) or tensor.role is Role.GRADIENT:
            return True
        return is_stored(tensor) and self.samples.fingerprint(tensor) in self._earlier.gradients

    @cached_property
    def from_gradients(self) -> set[Tensor]:
        """The gradients, and all that was computed from them."""
        made = [tensor for execution in self.backward for tensor in execution.outputs]
        given = [tensor for tensor in self.stored if self.is_gradient(tensor) and tensor not in self.feeds_loss]
        return set(self.flow.onward([*made, *given], lambda reader, tensor: True))

    @cached_property
    def updates(self) -> list[Update]:
        names = self._weight_names()
        found = (self._as_update(execution, names) for execution in self.run.executions) if names else ()
        return list(filter(None, found))

    def _weight_names(self) -> dict[Tensor, str]:
        names = {weight: weight.name for weight in self.weights}
        for tensor in self.stored:
            if tensor.role is Role.WEIGHT and tensor.name in self._earlier.variables:
                names[tensor] = tensor.name
            elif tensor not in names and (key := self.samples.fingerprint(tensor)) and key in self._earlier.arguments:
                names[tensor] = self._earlier.arguments[key]
        return names

    def _as_update(self, execution: Execution, names: Mapping[Tensor, str]) -> Update | None:
        node = execution.node
        if node.phase is Phase.BACKWARD or not execution.outputs:
            return None
        new = execution.outputs[0]
        if not (node.kind in SUMS or new.version):
            return None
        operands = [tensor for tensor in execution.inputs if tensor.shape == new.shape]
        for old in operands:
            changes = [
                tensor
                for tensor in operands
                if tensor is not old
                and (tensor in self.from_gradients or (node.phase is Phase.OPTIMIZER and is_stored(tensor)))
            ]
            if not changes or (new.version and new.name != old.name):
                continue
            weight = self._weight_behind(old)
            if weight in names and (new.version or self._is_near(old, weight)):
                return Update(execution, names[weight], weight, old, changes[0], new)
        return None

    def _weight_behind(self, tensor: Tensor) -> Tensor:
        """Go back through casts, copies, weight decay and earlier writes."""
        while not is_stored(tensor):
            sources = [source for source in tensor.sources() if source.shape == tensor.shape]
            producer = tensor.producer
            if tensor.version:
                sources = [source for source in sources if source.name == tensor.name] or sources
            elif producer and producer.node.kind is OpKind.MULTIPLY:
                sources = [source for source in sources if not is_uniform(source) or size_of(tensor) == 1]
            elif producer and not (tensor.aliases or is_view(producer)):
                break
            if len(sources) != 1:
                break
            tensor = sources[0]
        return tensor

    def _is_near(self, tensor: Tensor, weight: Tensor) -> bool:
        if behind(tensor) is weight:
            return True
        one, other = self.samples.floats(tensor), self.samples.floats(weight)
        return one is not None and other is not None and bool(other.any()) and np.allclose(one, other, _MOST_DECAY, 0)

    def layers_of(self, weight: Tensor) -> Iterator[tuple[Execution, Tensor]]:
        """The forward ops that compute with a weight, each with the view of it that they read."""
        return ((reader, view) for reader, view in self.flow.uses([weight], through_views) if not is_view(reader))

    def is_kernel(self, tensor: Tensor) -> bool:
        """Whether it is used as a layer's weights are, and as no batch is."""
        return any(
            reader.node.kind in LINEAR_KINDS and view is reader.inputs[1] for reader, view in self.layers_of(tensor)
        )

    def backward_place(self) -> list[Place]:
        """The line that asked for the gradients, if there is one."""
        for execution in self.backward[:1]:
            if execution.node.stack:
                return [Place.at(execution.node.stack.frames(), "the gradients are computed")]
        return []


def is_forward(execution: Execution) -> bool:
    return execution.node.phase is Phase.FORWARD


def _is_backward(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.node.phase is Phase.BACKWARD
