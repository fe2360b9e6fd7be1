"""Tells whether two compiled programs compute a result with the same kernels, by reading their optimised HLO.

XLA rounds differently when it fuses or rewrites ops differently. If the same kernels run on the same operands, the
results have the same bits, whatever the data is.
"""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?(%\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)((?:, .*)?)$")
_NAME = re.compile(r"%[\w.-]+")
# These say where an op came from and when it runs, which does not change what it computes.
_REMARKS = re.compile(r', (metadata|control-predecessors)=\{("(\\.|[^"\\])*"|[^"}])*\}|/\*.*?\*/')
# The order in which these add can depend on the rest of their kernel.
_SUMS = frozenset({"reduce", "reduce-window", "dot", "convolution"})
_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or"})

# The number of a value. Two values have one number if the same op computes them from the same values.
Number = int


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: str  # or a constant's elements, or a parameter's position
    attributes: str
    is_root: bool


def has_same_kernels(own: str, copy: str, count: int) -> bool:
    """Whether the first results of the module `copy` are computed just as the `count` results of `own` are."""
    numbering = _Numbering()
    expected = numbering.results(own)
    return len(expected) == count and numbering.results(copy)[:count] == expected


class _Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, Number] = {}
        self._tuples: dict[Number, Sequence[Number]] = {}
        self._constants: set[Number] = set()
        self._made: dict[Number, _Instruction] = {}
        self._computations: dict[str, list[_Instruction]] = {}

    def results(self, module: str) -> list[Number]:
        self._computations, entry = _parse(module)
        root = self._evaluate(entry, None)
        return list(self._tuples.get(root, [root]))

    def _evaluate(self, computation: str, arguments: Sequence[Number] | None) -> Number:
        """`arguments` are given for a fusion, whose parameters may be in any order."""
        instructions = self._computations[computation]
        kernel = () if arguments is None else tuple(sorted(instruction.opcode for instruction in instructions))
        known: dict[str, Number] = {}
        for instruction in instructions:
            if instruction.opcode == "parameter" and arguments is not None:
                known[instruction.name] = arguments[int(instruction.operands)]
            else:
                operands = [known[name] for name in _NAME.findall(instruction.operands)]
                known[instruction.name] = self._apply(instruction, operands, kernel)
        return next(known[instruction.name] for instruction in instructions if instruction.is_root)

    def _apply(self, instruction: _Instruction, operands: Sequence[Number], kernel: Hashable) -> Number:
        _, shape, opcode, text, attributes, _ = instruction
        if opcode == "opt-barrier" or (opcode == "copy" and self._made[operands[0]].shape == shape):
            return operands[0]
        if opcode == "get-tuple-element" and operands[0] in self._tuples:
            return self._tuples[operands[0]][int(attributes.partition("index=")[2].partition(",")[0])]
        if opcode in _COMMUTATIVE and operands[0] in self._constants:  # XLA swaps these only if it sees the constant
            operands = operands[::-1]
        is_fusion = opcode == "fusion"
        bodies = [self._evaluate(name, operands if is_fusion else None) for name in _NAME.findall(attributes)]
        # Nothing is contracted across a cast, so it makes no difference whether a kernel ends at one.
        if is_fusion and (bodies[0] in operands or self._made[bodies[0]].opcode == "convert"):
            return bodies[0]
        inputs = () if is_fusion else tuple(operands) or text
        key = shape, opcode, inputs, _NAME.sub("", attributes), *bodies, opcode in _SUMS and kernel
        number = self._numbers.setdefault(key, len(self._numbers))
        self._made[number] = instruction
        if opcode == "tuple":
            self._tuples[number] = operands
        elif opcode == "constant" or (opcode == "broadcast" and operands[0] in self._constants):
            self._constants.add(number)
        return number


def _parse(module: str) -> tuple[dict[str, list[_Instruction]], str]:
    """Each computation's instructions, and the name of the entry computation."""
    computations: dict[str, list[_Instruction]] = {}
    entry, instructions = "", []
    for line in module.splitlines():
        if match := _INSTRUCTION.match(_REMARKS.sub("", line)):
            is_root, name, shape, opcode, operands, attributes = match.groups()
            instructions.append(_Instruction(name, shape, opcode, operands, attributes, bool(is_root)))
        elif match := _COMPUTATION.match(line):
            instructions = computations[match[2]] = []
            entry = match[2] if match[1] else entry
    return computations, entry
