"""Runs a Program step by step on a Tracer, with its variables as plain values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.graph import containers
from tfdbg_cli.runtimes.tensorflow.graph.program import Block, Kind, Step
from tfdbg_cli.trace.model import Alias, Compute, Iteration, Node, Tensor
from tfdbg_cli.trace.values import Value


class Unreachable(Exception):
    """The program's own call failed before it gave out a step's values."""


class Outside(Protocol):
    """What one pass takes from the program's own call."""

    values: Mapping[Step, Sequence[Value]]  # of the steps that need not be computed again

    def effect(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> Compute:
        """May raise Unreachable."""

    def runs_again(self, step: Step) -> bool:
        """Whether the program's own call ran an effect more times than this pass has."""


class Interpreter:
    """A tensor or a gate that is not in `live` is dead, as behind a Switch, and so is every step that needs it."""

    def __init__(
        self, tracer: Tracer, stored: Mapping[str, Tensor], variables: Collection[str], outside: Outside
    ) -> None:
        self.live = dict(stored)
        self._open: set[str] = set()
        self._tracer = tracer
        self._outside = outside
        self._variables = variables
        self._fed = {name: tensor for name, tensor in stored.items() if name not in variables}
        self._runners: dict[Kind, Callable[[Step, list[Tensor], Iteration], Sequence[Tensor]]] = {
            Kind.EFFECT: self._effect,
            Kind.TOKEN: lambda step, inputs, iteration: (),
            Kind.CONTAINER: self._container,
            Kind.CALL: self._branch,
            Kind.BRANCH: self._branch,
            Kind.WHILE: self._while,
            Kind.EACH: self._each,
            Kind.SWITCH: self._switch,
        }

    def run(self, block: Block, iteration: Iteration = ()) -> None:
        live, tracer, known = self.live, self._tracer, self._outside.values
        for step in block.steps:
            kind, node = step.kind, step.node
            if kind is Kind.FRAME:
                self._frame(step, iteration)
            elif kind is Kind.MERGE:
                self._merge(step, iteration)
            else:
                try:
                    inputs = [live[name] for name in node.inputs]
                except KeyError:
                    self._kill(step)
                    continue
                if step.gates and not self._open.issuperset(step.gates):
                    self._kill(step)
                    continue
                self._open.update(step.tokens)
                if kind is Kind.PURE:
                    outputs = tracer.execute(node, inputs, step.compute, iteration, values=known.get(step))
                else:
                    outputs = self._runners[kind](step, inputs, iteration)
                self._store(outputs)
            for name in step.last_reads:
                if name in live:
                    tracer.release(live[name])

    def _store(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if (old := self.live.get(tensor.name)) is not None:
                self._tracer.release(old)
                tensor = self._fed.get(tensor.name, tensor)  # one output of several may be fed
            self.live[tensor.name] = tensor

    def _kill(self, step: Step) -> None:
        self._open.difference_update(step.tokens)
        for name in step.node.outputs:
            if name not in self._variables:
                self.live.pop(name, None)

    def _effect(self, step: Step, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        with suppress(Unreachable):
            return self._tracer.execute(step.node, inputs, self._outside.effect(step, inputs, iteration), iteration)
        self._kill(step)
        return ()

    def _container(self, step: Step, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        assert step.compute
        compute, aliases = containers.prepare(step.node.op, step.attributes, step.compute, inputs)
        return self._tracer.execute(step.node, inputs, compute, iteration, aliases)

    def _branch(self, step: Step, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        body = step.bodies[0]
        if step.kind is Kind.BRANCH:
            choice = inputs[0].value()
            number = int(choice) if step.node.op.endswith("Case") else int(not _is_true(choice))
            body = step.bodies[number if 0 <= number < len(step.bodies) else -1]
        self.run(body, iteration)
        return self._hand_on(step, inputs, [self.live.get(name) for name in body.outputs], iteration)

    def _while(self, step: Step, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        condition, body = step.bodies
        state: Sequence[Tensor | None] = inputs[: len(body.state)]
        count = 0
        while None not in state:
            inner = (*iteration, count)
            values = [(tensor, tensor.value()) for tensor in state if tensor]
            self._enter(condition, values, inner)
            if (going_on := self.live.get(condition.outputs[0])) is None:
                return self._hand_on(step, inputs, [None], iteration)
            if not _is_true(going_on.value()):
                break
            self._enter(body, values, inner)
            state = [self.live.get(name) for name in body.outputs]
            count += 1
        return self._hand_on(step, inputs, state, iteration)

    def _each(self, step: Step, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        (body,) = step.bodies
        element = next(each for each in body.steps if each.node.op == "Placeholder")
        state: Sequence[Tensor | None] = inputs[: len(body.state)]
        count = 0
        while None not in state and self._outside.runs_again(element):
            self._enter(body, [(tensor, tensor.value()) for tensor in state if tensor], (*iteration, count))
            state = [self.live.get(name) for name in body.outputs]
            count += 1
        return self._hand_on(step, inputs, state, iteration)

    def _enter(self, block: Block, state: Sequence[tuple[Tensor, Value]], iteration: Iteration) -> None:
        pairs = zip(block.state, state, strict=True)
        self._store([self._tracer.bind(name, value, [Alias(source)], iteration) for name, (source, value) in pairs])
        self.run(block, iteration)

    def _hand_on(
        self, step: Step, inputs: list[Tensor], results: Sequence[Tensor | None], iteration: Iteration
    ) -> Sequence[Tensor]:
        if None in results:
            self._kill(step)
            return ()
        return self._pass(step.node, inputs, [tensor for tensor in results if tensor], iteration)

    def _pass(
        self, node: Node, inputs: list[Tensor], results: Sequence[Tensor], iteration: Iteration
    ) -> Sequence[Tensor]:
        aliases = [[Alias(tensor)] for tensor in results]
        return self._tracer.execute(node, inputs, None, iteration, aliases, values=[each.value() for each in results])

    def _switch(self, step: Step, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        node, dead = step.node, int(not inputs[-1].value())
        self._open.discard(f"^{node.name}:{dead}")
        if not node.outputs:  # it switches a variable's handle
            return ()
        aliases = [[Alias(inputs[0])], [Alias(inputs[0])]]
        values = [inputs[0].value(), inputs[0].value()]
        aliases[dead], values[dead] = [], kernels.opaque("dead")
        outputs = self._tracer.execute(node, inputs, None, iteration, aliases, values=values)
        outputs[dead].listed = False
        self.live.pop(node.outputs[dead], None)
        return [outputs[1 - dead]]

    def _merge(self, step: Step, iteration: Iteration) -> None:
        slot = next((slot for slot, name in enumerate(step.node.inputs) if name in self.live), None)
        if slot is None:
            self._kill(step)
            return
        source = self.live[step.node.inputs[slot]]
        values = [source.value(), np.array(slot, np.int32)]
        self._open.update(step.tokens)
        self._store(self._tracer.execute(step.node, [source], None, iteration, [[Alias(source)], []], values=values))

    def _frame(self, step: Step, iteration: Iteration) -> None:
        (body,) = step.bodies
        merges = [each for each in body.steps if each.kind is Kind.MERGE]
        entering = [name for each in merges for name in each.node.inputs if name in step.node.inputs]
        carried = body.outputs[len(step.node.outputs) :]
        count = 0
        while count == 0 or any(name in self.live for name in carried):
            self.run(body, (*iteration, count))
            for name in entering:
                self.live.pop(name, None)
            count += 1


def _is_true(condition: Value) -> bool:
    """As If and While judge it: a tensor that is no scalar is true unless empty."""
    return bool(condition.size) if condition.shape else bool(condition)
