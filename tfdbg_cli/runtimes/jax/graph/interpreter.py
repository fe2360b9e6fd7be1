"""Runs a program's instructions for a tracer, going inside loops and branches."""

from collections.abc import Callable, Container, Sequence

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.jax.arrays import Native, to_operand, to_value, zeros_for
from tfdbg_cli.runtimes.jax.graph.batches import Batches
from tfdbg_cli.runtimes.jax.graph.program import Block, Instruction, Program, Slot
from tfdbg_cli.trace.model import Alias, Iteration, Mark, Phase, Tensor
from tfdbg_cli.trace.values import Value, all_finite, widened

# Past this many executions a loop's iteration counts as one node, unless a NaN or an Inf appears in it.
MOST_EXECUTIONS = 40_000


class Interpreter:
    """Makes one pass over a program. With `batches`, instructions are computed many at a time."""

    def __init__(
        self, program: Program, tracer: Tracer, batches: Batches | None = None, wanted: Container[Slot] = ()
    ) -> None:
        """`value_of` can read the `wanted` slots after the pass, whatever the run's store has dropped."""
        self._wanted = wanted
        self._kept: dict[Slot, Value] = {}
        self._program = program
        self._tracer = tracer
        self._batches = batches
        self._tensors: dict[Slot, Tensor] = dict(program.constants)
        self._first_execution = len(tracer.run.executions)
        self._compiled: dict[Block, Callable[..., Sequence[Native]]] = {}

    def run(self, inputs: Sequence[Tensor], captured: dict[Slot, Tensor]) -> list[Tensor]:
        self._tensors.update(captured)
        self._tensors.update(zip(self._program.main.inputs, inputs, strict=True))
        return self._block(self._program.main, ())

    def value_of(self, slot: Slot) -> Value:
        return self._kept[slot] if slot in self._kept else self._tensors[slot].value()

    def _block(self, block: Block, iteration: Iteration) -> list[Tensor]:
        tracer, tensors = self._tracer, self._tensors
        batches = self._batches.of(block) if self._batches else {}
        ready: dict[Instruction, Sequence[Value]] = {}
        for instruction in block.instructions:
            if instruction in batches:
                ready = batches[instruction].run(tensors)
            inputs = [tensors[slot] for slot in instruction.inputs]
            if instruction.bodies:
                control = {"scan": self._scan, "while": self._while, "cond": self._cond}[instruction.node.op]
                outputs = control(instruction, inputs, iteration)
            else:
                values = ready.pop(instruction, None)
                outputs = tracer.execute(
                    instruction.node, inputs, instruction.compute, iteration, values=values, flops=instruction.flops
                )
            for slot, tensor in zip(instruction.outputs, outputs, strict=True):
                tensors[slot] = tensor
                if tensor.marks and Mark.INJECTED in tensor.marks:
                    ready = {}
            for slot in instruction.last_uses:
                if slot in self._wanted:
                    self._kept[slot] = tensors[slot].value()
                tracer.release(tensors.pop(slot))
        return [tensors[slot] for slot in block.outputs]

    def _cond(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        branch = instruction.bodies[int(np.clip(inputs[0].value(), 0, len(instruction.bodies) - 1))]
        results = self._block(branch, iteration)
        return self._leave(
            instruction,
            inputs,
            iteration,
            [tensor.value() for tensor in results],
            [[Alias(tensor)] for tensor in results],
        )

    def _scan(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        assert instruction.eqn is not None
        params, body = instruction.eqn.params, instruction.bodies[0]
        first, carried, length = params["num_consts"], params["num_carry"], params["length"]
        state = [(tensor, tensor.value()) for tensor in inputs[first : first + carried]]
        sequences = inputs[first + carried :]
        stacked = [zeros_for(aval) for aval in instruction.result_types[carried:]]
        rows: list[list[Alias]] = [[] for _ in stacked]
        for count in range(length):
            row = length - 1 - count if params["reverse"] else count
            # A backward iteration takes the number of the forward one that it differentiates.
            inner = (*iteration, row if instruction.node.phase is Phase.BACKWARD else count)
            given = [(Alias(tensor), value) for tensor, value in state]
            given += [(Alias(tensor, take=(row,)), tensor.value()[row, ...]) for tensor in sequences]
            results = self._iterate(body, given, inner)
            state = results[:carried]
            for array, aliases, (tensor, value) in zip(stacked, rows, results[carried:], strict=True):
                array[row] = value
                aliases.append(Alias(tensor, put=(row,)))
        values = [value for _, value in state] + stacked
        return self._leave(instruction, inputs, iteration, values, [[Alias(tensor)] for tensor, _ in state] + rows)

    def _while(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        condition, body = instruction.bodies
        state = [(tensor, tensor.value()) for tensor in inputs[len(inputs) - len(instruction.outputs) :]]
        count = 0
        while True:
            inner = (*iteration, count)
            given = [(Alias(tensor), value) for tensor, value in state]
            ((_, continues),) = self._iterate(condition, given, inner)
            if not continues.any():
                break
            results = self._iterate(body, given, inner)
            state = results if continues.all() else self._hold_finished(instruction, continues, results, state, inner)
            count += 1
        return self._leave(
            instruction, inputs, iteration, [value for _, value in state], [[Alias(tensor)] for tensor, _ in state]
        )

    def _hold_finished(
        self,
        instruction: Instruction,
        continues: Value,
        results: Sequence[tuple[Tensor, Value]],
        state: Sequence[tuple[Tensor, Value]],
        iteration: Iteration,
    ) -> list[tuple[Tensor, Value]]:
        """Under vmap, the members of a batch leave a loop at different times. One that has left keeps its state."""
        merged = []
        for slot, ((new, new_value), (old, old_value)) in enumerate(zip(results, state, strict=True)):
            value = np.where(
                continues.reshape(continues.shape + (1,) * (old_value.ndim - continues.ndim)), new_value, old_value
            )
            aliases = [Alias(new if continues[place] else old, place, place) for place in np.ndindex(continues.shape)]
            tensor = self._tracer.bind(f"{instruction.node.name}/body/kept_{slot}", value, aliases, iteration)
            merged.append((tensor, tensor.value()))
            self._tracer.release(tensor)
        return merged

    def _iterate(
        self, body: Block, given: Sequence[tuple[Alias, Value]], iteration: Iteration
    ) -> list[tuple[Tensor, Value]]:
        """Run a body once. Each result comes with its value, since the store may drop that before the loop reads it."""
        tracer = self._tracer
        own = body.inputs[len(body.inputs) - len(given) :]
        for slot, (alias, value) in zip(own, given, strict=True):
            self._tensors[slot] = tracer.bind(self._program.names[slot], value, [alias], iteration)
        collapsed = self._as_one_node(body, iteration)
        results = [(tensor, tensor.value()) for tensor in collapsed or self._block(body, iteration)]
        made = [tensor for tensor, _ in results if tensor.iteration == iteration]
        for tensor in (*(self._tensors[slot] for slot in own), *made):
            tracer.release(tensor)
        return results

    def _as_one_node(self, body: Block, iteration: Iteration) -> Sequence[Tensor] | None:
        run = self._tracer.run
        if (
            body.collapsed is None
            or body.jaxpr.effects
            or len(run.executions) - self._first_execution < MOST_EXECUTIONS
        ):
            return None
        if body not in self._compiled:
            self._compiled[body] = jax.jit(jaxpr_as_fun(body.jaxpr))

        def compute(values: Sequence[Value]) -> Sequence[Value]:
            results = self._compiled[body](*map(to_operand, values, body.jaxpr.in_avals))
            return list(map(to_value, results, body.jaxpr.out_avals))

        inputs = [self._tensors[slot] for slot in body.inputs]
        before = [tensor.value() for tensor in inputs]
        after = compute(before)
        if _kinds_of_nonfinite(after) - _kinds_of_nonfinite(before):
            return None
        run.notice(
            f"After {MOST_EXECUTIONS:,} executions, each iteration of a loop is shown as one node, "
            "unless it is the one that makes a NaN or an Inf."
        )
        return self._tracer.execute(body.collapsed, inputs, compute, iteration, values=after)

    def _leave(
        self,
        instruction: Instruction,
        inputs: Sequence[Tensor],
        iteration: Iteration,
        values: Sequence[Value],
        aliases: Sequence[Sequence[Alias]],
    ) -> Sequence[Tensor]:
        return self._tracer.execute(instruction.node, inputs, lambda _: values, iteration, aliases)


def _kinds_of_nonfinite(values: Sequence[Value]) -> set[str]:
    nonfinite = [widened(value) for value in values if not all_finite(value)]
    return {
        kind for kind, test in (("nan", np.isnan), ("inf", np.isinf)) if any(test(value).any() for value in nonfinite)
    }
