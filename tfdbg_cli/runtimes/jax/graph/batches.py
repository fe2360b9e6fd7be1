"""Computes many steps in one compiled call that returns all their values, far faster than one call for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tfdbg_cli.runtimes.jax import primitives
from tfdbg_cli.runtimes.jax.arrays import size_of, to_value, without_keys
from tfdbg_cli.runtimes.jax.graph.program import Block, Slot, Step
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value

_MOST_BYTES = 512 << 20

# By the slots that a batch fills. Each place that calls a function has its own Program, with the same slots.
Executables = dict[tuple[Slot, ...], Callable[..., list[Any]]]


class Batch:
    def __init__(self, steps: Sequence[Step], constants: Mapping[Slot, Tensor], executables: Executables) -> None:
        self.steps = [step for step in steps if step.outputs]
        made = {slot for step in steps for slot in step.outputs}
        read = dict.fromkeys(slot for step in self.steps for slot in step.inputs if slot not in made)
        self._constants = {slot: constants[slot].value() for slot in read if slot in constants}
        self._inputs = [slot for slot in read if slot not in constants]
        self._compiled = executables.setdefault(tuple(sorted(made)), jax.jit(self._evaluate))

    def run(self, tensors: Mapping[Slot, Tensor]) -> dict[Step, Sequence[Value]]:
        """The values of the steps that are not views."""
        arrays = iter(self._compiled(*(tensors[slot].value() for slot in self._inputs)))
        return {
            step: [to_value(next(arrays), var.aval) for var in step.eqn.outvars] for step in self.steps if not step.view
        }

    def _evaluate(self, *inputs: Any) -> list[Any]:
        arrays = {**self._constants, **dict(zip(self._inputs, inputs, strict=True))}
        kept: list[Any] = []
        for step in self.steps:
            operands = [arrays[slot] for slot in step.inputs]
            results = primitives.bind(step.eqn, operands) if step.eqn else operands
            arrays.update(zip(step.outputs, map(without_keys, results), strict=True))
            kept += () if step.view else results
        return kept


class Batches:
    """Of one program."""

    def __init__(self, constants: Mapping[Slot, Tensor], executables: Executables) -> None:
        self._constants, self._executables = constants, executables
        self._known: dict[Block, dict[Step, Batch]] = {}

    def of(self, block: Block) -> dict[Step, Batch]:
        """By first step."""
        if block not in self._known:
            groups = [group for group in _grouped(block) if len(group) > 1]
            self._known[block] = {group[0]: Batch(group, self._constants, self._executables) for group in groups}
        return self._known[block]


def _grouped(block: Block) -> list[list[Step]]:
    """A batch ends at a loop or a branch, and before it outgrows memory."""
    groups: list[list[Step]] = [[]]
    size = 0
    for step in block.steps:
        if step.bodies or size > _MOST_BYTES:
            groups.append([])
            size = 0
        if not step.bodies:
            groups[-1].append(step)
            size += bytes_of(step)
    return groups


def bytes_of(step: Step) -> int:
    return sum(size_of(var.aval) for var in step.eqn.outvars) if step.eqn and not step.view else 0
