"""Computes many instructions in one compiled call, which is far faster than a call for each instruction."""

from collections.abc import Callable, Mapping, Sequence

import jax

from tfdbg_cli.runtimes.jax import primitives
from tfdbg_cli.runtimes.jax.arrays import Native, size_of, to_value, without_keys
from tfdbg_cli.runtimes.jax.graph.program import Block, Instruction, Slot
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value

_MOST_BYTES = 512 << 20

# Keyed by the slots that a batch fills, so that the Programs of one function's call sites can share them.
Executables = dict[tuple[Slot, ...], Callable[..., list[Native]]]


class Batch:
    def __init__(
        self, instructions: Sequence[Instruction], constants: Mapping[Slot, Tensor], executables: Executables
    ) -> None:
        self.instructions = [instruction for instruction in instructions if instruction.outputs]
        made = {slot for instruction in instructions for slot in instruction.outputs}
        read = dict.fromkeys(
            slot for instruction in self.instructions for slot in instruction.inputs if slot not in made
        )
        self._constants = {slot: constants[slot].value() for slot in read if slot in constants}
        self._inputs = [slot for slot in read if slot not in constants]
        self._compiled = executables.setdefault(tuple(sorted(made)), jax.jit(self._evaluate))

    def run(self, tensors: Mapping[Slot, Tensor]) -> dict[Instruction, Sequence[Value]]:
        """The values of the instructions that are not views."""
        arrays = iter(self._compiled(*(tensors[slot].value() for slot in self._inputs)))
        return {
            instruction: [to_value(next(arrays), aval) for aval in instruction.result_types]
            for instruction in self.instructions
            if not instruction.view
        }

    def _evaluate(self, *inputs: Native) -> list[Native]:
        arrays = {**self._constants, **dict(zip(self._inputs, inputs, strict=True))}
        kept: list[Native] = []
        for instruction in self.instructions:
            operands = [arrays[slot] for slot in instruction.inputs]
            results = primitives.bind(instruction.eqn, operands) if instruction.eqn else operands
            arrays.update(zip(instruction.outputs, map(without_keys, results), strict=True))
            if not instruction.view:
                kept += results
        return kept


class Batches:
    """The batches of one program, made when they are first needed."""

    def __init__(self, constants: Mapping[Slot, Tensor], executables: Executables) -> None:
        self._constants, self._executables = constants, executables
        self._known: dict[Block, dict[Instruction, Batch]] = {}

    def of(self, block: Block) -> dict[Instruction, Batch]:
        """The block's batches, each under its first instruction."""
        if block not in self._known:
            groups = [group for group in _grouped(block) if len(group) > 1]
            self._known[block] = {group[0]: Batch(group, self._constants, self._executables) for group in groups}
        return self._known[block]


def _grouped(block: Block) -> list[list[Instruction]]:
    """A batch ends at a loop or a branch, and before it outgrows memory."""
    groups: list[list[Instruction]] = [[]]
    size = 0
    for instruction in block.instructions:
        if instruction.bodies or size > _MOST_BYTES:
            groups.append([])
            size = 0
        if not instruction.bodies:
            groups[-1].append(instruction)
            size += bytes_of(instruction)
    return groups


def bytes_of(instruction: Instruction) -> int:
    return 0 if instruction.view else sum(map(size_of, instruction.result_types))
