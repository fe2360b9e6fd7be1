"""Replays a Program on a Tracer, one instruction at a time, with its variables as plain values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.graph import containers
from tfdbg_cli.runtimes.tensorflow.graph.program import Block, Instruction, InstructionKind
from tfdbg_cli.trace.model import Alias, Compute, Iteration, Node, Tensor
from tfdbg_cli.trace.values import Value


class Unreachable(Exception):
    """The real call failed before it gave an instruction's outputs."""


class EffectSource(Protocol):
    """What one replay takes from the real call."""

    values: Mapping[Instruction, Sequence[Value]]  # outputs that it fetched, which need not be computed

    def effect(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Compute:
        """A function that gives the outputs of this run of an effect. May raise Unreachable."""

    def runs_again(self, instruction: Instruction) -> bool:
        """Whether the real call ran an effect more times than this replay has so far."""


class Interpreter:
    """Makes one replay. `live` holds the tensors computed so far, by name.

    As in TensorFlow, what comes from the branch that a Switch did not take is dead, and so is every instruction that
    needs a dead tensor or control input. Dead tensors are left out of `live`.
    """

    def __init__(
        self, tracer: Tracer, stored: Mapping[str, Tensor], variables: Collection[str], effects: EffectSource
    ) -> None:
        self.live = dict(stored)
        self._live_controls: set[str] = set()
        self._tracer = tracer
        self._effects = effects
        self._variables = variables
        self._fed = {name: tensor for name, tensor in stored.items() if name not in variables}
        self._runners: dict[InstructionKind, Callable[[Instruction, list[Tensor], Iteration], Sequence[Tensor]]] = {
            InstructionKind.EFFECT: self._effect,
            InstructionKind.NO_OP: lambda instruction, inputs, iteration: (),
            InstructionKind.CONTAINER: self._container,
            InstructionKind.CALL: self._branch,
            InstructionKind.BRANCH: self._branch,
            InstructionKind.WHILE: self._while,
            InstructionKind.DATASET_LOOP: self._dataset_loop,
            InstructionKind.SWITCH: self._switch,
        }

    def run(self, block: Block, iteration: Iteration = ()) -> None:
        live, tracer, known = self.live, self._tracer, self._effects.values
        for instruction in block.instructions:
            kind, node = instruction.kind, instruction.node
            if kind is InstructionKind.FRAME:
                self._frame(instruction, iteration)
            elif kind is InstructionKind.MERGE:
                self._merge(instruction, iteration)
            else:
                try:
                    inputs = [live[name] for name in node.inputs]
                except KeyError:
                    self._mark_dead(instruction)
                    continue
                if instruction.control_inputs and not self._live_controls.issuperset(instruction.control_inputs):
                    self._mark_dead(instruction)
                    continue
                self._live_controls.update(instruction.control_outputs)
                if kind is InstructionKind.PURE:
                    outputs = tracer.execute(
                        node, inputs, instruction.compute, iteration, values=known.get(instruction)
                    )
                else:
                    outputs = self._runners[kind](instruction, inputs, iteration)
                self._store(outputs)
            for name in instruction.last_reads:
                if name in live:
                    tracer.release(live[name])

    def _store(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if (old := self.live.get(tensor.name)) is not None:
                self._tracer.release(old)
                tensor = self._fed.get(tensor.name, tensor)  # the program may feed one of an op's several outputs
            self.live[tensor.name] = tensor

    def _mark_dead(self, instruction: Instruction) -> None:
        self._live_controls.difference_update(instruction.control_outputs)
        for name in instruction.node.outputs:
            if name not in self._variables:
                self.live.pop(name, None)

    def _effect(self, instruction: Instruction, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        with suppress(Unreachable):
            return self._tracer.execute(
                instruction.node, inputs, self._effects.effect(instruction, inputs, iteration), iteration
            )
        self._mark_dead(instruction)
        return ()

    def _container(self, instruction: Instruction, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        assert instruction.compute
        compute, aliases = containers.prepare(instruction.node.op, instruction.attributes, instruction.compute, inputs)
        return self._tracer.execute(instruction.node, inputs, compute, iteration, aliases)

    def _branch(self, instruction: Instruction, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        body = instruction.bodies[0]
        if instruction.kind is InstructionKind.BRANCH:
            choice = inputs[0].value()
            number = int(choice) if instruction.node.op.endswith("Case") else int(not _is_true(choice))
            body = instruction.bodies[number if 0 <= number < len(instruction.bodies) else -1]
        self.run(body, iteration)
        return self._return_results(instruction, inputs, [self.live.get(name) for name in body.outputs], iteration)

    def _while(self, instruction: Instruction, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        condition, body = instruction.bodies
        state: Sequence[Tensor | None] = inputs[: len(body.state)]
        count = 0
        while None not in state:
            inner = (*iteration, count)
            values = [(tensor, tensor.value()) for tensor in state if tensor]
            self._enter(condition, values, inner)
            if (keep_going := self.live.get(condition.outputs[0])) is None:
                return self._return_results(instruction, inputs, [None], iteration)
            if not _is_true(keep_going.value()):
                break
            self._enter(body, values, inner)
            state = [self.live.get(name) for name in body.outputs]
            count += 1
        return self._return_results(instruction, inputs, state, iteration)

    def _dataset_loop(self, instruction: Instruction, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        (body,) = instruction.bodies
        element = next(inner for inner in body.instructions if inner.node.op == "Placeholder")
        state: Sequence[Tensor | None] = inputs[: len(body.state)]
        count = 0
        while None not in state and self._effects.runs_again(element):
            self._enter(body, [(tensor, tensor.value()) for tensor in state if tensor], (*iteration, count))
            state = [self.live.get(name) for name in body.outputs]
            count += 1
        return self._return_results(instruction, inputs, state, iteration)

    def _enter(self, block: Block, state: Sequence[tuple[Tensor, Value]], iteration: Iteration) -> None:
        """Run a loop's condition or body, with these tensors and values as the loop's variables."""
        pairs = zip(block.state, state, strict=True)
        self._store([self._tracer.bind(name, value, [Alias(source)], iteration) for name, (source, value) in pairs])
        self.run(block, iteration)

    def _return_results(
        self, instruction: Instruction, inputs: list[Tensor], results: Sequence[Tensor | None], iteration: Iteration
    ) -> Sequence[Tensor]:
        """Give a body's results as the outputs of the instruction that owns it, which is dead if any of them is."""
        if None in results:
            self._mark_dead(instruction)
            return ()
        return self._pass_through(instruction.node, inputs, [tensor for tensor in results if tensor], iteration)

    def _pass_through(
        self, node: Node, inputs: list[Tensor], results: Sequence[Tensor], iteration: Iteration
    ) -> Sequence[Tensor]:
        aliases = [[Alias(tensor)] for tensor in results]
        return self._tracer.execute(
            node, inputs, None, iteration, aliases, values=[tensor.value() for tensor in results]
        )

    def _switch(self, instruction: Instruction, inputs: list[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        node, dead = instruction.node, int(not inputs[-1].value())
        self._live_controls.discard(f"^{node.name}:{dead}")
        if not node.outputs:  # it routes a variable's handle, which is not a tensor of the replay
            return ()
        aliases = [[Alias(inputs[0])], [Alias(inputs[0])]]
        values = [inputs[0].value(), inputs[0].value()]
        aliases[dead], values[dead] = [], kernels.opaque("dead")
        outputs = self._tracer.execute(node, inputs, None, iteration, aliases, values=values)
        outputs[dead].listed = False
        self.live.pop(node.outputs[dead], None)
        return [outputs[1 - dead]]

    def _merge(self, instruction: Instruction, iteration: Iteration) -> None:
        slot = next((slot for slot, name in enumerate(instruction.node.inputs) if name in self.live), None)
        if slot is None:
            self._mark_dead(instruction)
            return
        source = self.live[instruction.node.inputs[slot]]
        values = [source.value(), np.array(slot, np.int32)]
        self._live_controls.update(instruction.control_outputs)
        self._store(
            self._tracer.execute(instruction.node, [source], None, iteration, [[Alias(source)], []], values=values)
        )

    def _frame(self, instruction: Instruction, iteration: Iteration) -> None:
        """Run a loop made of Switch and Merge until no NextIteration op gives a live tensor."""
        (body,) = instruction.bodies
        merges = [inner for inner in body.instructions if inner.kind is InstructionKind.MERGE]
        entering = [name for merge in merges for name in merge.node.inputs if name in instruction.node.inputs]
        carried = body.outputs[len(instruction.node.outputs) :]
        count = 0
        while count == 0 or any(name in self.live for name in carried):
            self.run(body, (*iteration, count))
            for name in entering:
                self.live.pop(name, None)
            count += 1


def _is_true(condition: Value) -> bool:
    """Truth as If and While define it: a tensor that is not a scalar is true unless it is empty."""
    return bool(condition.size) if condition.shape else bool(condition)
