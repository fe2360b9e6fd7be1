"""Chooses the tensors that a function's calls give out for the health figures, and finds them in what a call gave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from weakref import ref

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow.graph.program import Block
from tfdbg_cli.runtimes.tensorflow.health.marks import Marks, marks_of
from tfdbg_cli.runtimes.tensorflow.internals import Handle
from tfdbg_cli.trace.values import Value

Place = tuple[tf.Graph, int]  # a graph, and a position among the tensors that it gives out
Given = Mapping[tf.Graph, Sequence[Value]]  # what each graph gave out the first time that it ran in a call

_SUMS = frozenset({"Add", "AddV2", "AddN"})
_PRODUCTS = frozenset({"Mul", "RealDiv", "BatchMatMulV2"})


@dataclass(frozen=True)
class StagedGradient:
    variable: ref[Handle]
    values: Place | None  # None if it is out of reach
    indices: Place | None


class Staged:
    """For one traced function, with the functions that it calls."""

    def __init__(self, main: Block, variables: Mapping[str, Handle]) -> None:
        self.tensors: dict[tf.Graph, list[tf.Tensor]] = {}
        self.gradients: list[StagedGradient] = []
        self.loss: Place | None = None
        self.scaled_loss: Place | None = None  # set if the gradients are those of a scaled loss
        self.rate: Place | ref[Handle] | float | None = None
        self._reachable: set[tf.Operation] = set()
        blocks = [block for block in _blocks(main) if block.graph is not None]
        for block in blocks:
            self._reachable.update(instruction.op for instruction in block.instructions if instruction.tappable)
        for graph in dict.fromkeys(block.graph for block in blocks):
            if marks := marks_of(graph):
                self._add(graph, marks)
        if self.rate is None and self.gradients:
            self.rate = self._rate_by_hand(main, variables)
        if isinstance(self.rate, ref):
            self.rate = self._stage_read(main, variables, self.rate()) or self.rate

    def _stage_read(self, main: Block, variables: Mapping[str, Handle], handle: Handle) -> Place | None:
        """Take the variable's value from the function's own read of it, which spares an eager op in every step."""
        for instruction in main.instructions:
            if instruction.node.op == "ReadVariableOp" and variables.get(instruction.node.inputs[0]) is handle:
                return self._stage(instruction.op.graph, instruction.op.outputs[0].name)
        return None

    def _add(self, graph: tf.Graph, marks: Marks) -> None:
        is_unscalable = False
        if marks.loss and not self.gradients:
            unscaled = marks.unscaled.get(marks.loss) or _unscaled_by_hand(graph, marks)
            self.loss = self._stage(graph, unscaled or marks.loss)
            self.scaled_loss = self._stage(graph, marks.loss) if unscaled else None
            is_unscalable = bool(unscaled) and not (self.loss and self.scaled_loss)
        for mark in marks.gradients:
            if all(known.variable() is not mark.variable() for known in self.gradients):
                indices = self._stage(graph, mark.indices)
                is_lost = is_unscalable or (mark.indices and not indices)
                values = None if is_lost else self._stage(graph, mark.values)
                self.gradients.append(StagedGradient(mark.variable, values, indices))
        for rate in marks.rates:
            self.rate = self.rate or (self._stage(graph, rate) if isinstance(rate, str) else rate)

    def _stage(self, graph: tf.Graph, name: str | None) -> Place | None:
        if name is None:
            return None
        tensor = graph.get_tensor_by_name(name)
        # Nothing reads a scaled loss, so it would not be computed; that costs only one more product.
        needed = [factor.op for factor in tensor.op.inputs] if tensor.op.type == "Mul" else [tensor.op]
        is_computed = all(op.type == "Placeholder" or op in self._reachable for op in needed)
        if not (self._reachable and is_computed) or _may_be_merged(tensor):
            return None
        self.tensors.setdefault(graph, []).append(tensor)
        return graph, len(self.tensors[graph]) - 1

    def _rate_by_hand(self, main: Block, variables: Mapping[str, Handle]) -> ref[Handle] | float | None:
        """The constant or the variable in `weight.assign_sub(rate * direction)`."""
        weights = {id(gradient.variable()) for gradient in self.gradients}
        instructions = {instruction.op: instruction for instruction in main.walk()}
        for op, instruction in instructions.items():
            is_update = instruction.node.op == "AssignSubVariableOp" and op.inputs[1].op.type == "Mul"
            if is_update and id(variables.get(instruction.node.inputs[0])) in weights:
                for factor in op.inputs[1].op.inputs:
                    if factor.shape.rank == 0 and factor.op.type == "Const":
                        return float(tf.get_static_value(factor))
                    if factor.shape.rank == 0 and factor.op.type == "ReadVariableOp":
                        handle = variables.get(instructions[factor.op].node.inputs[0])
                        return None if handle is None or id(handle) in weights else ref(handle)
        return None


def value_at(given: Given, place: Place | None) -> Value | None:
    return given[place[0]][place[1]] if place and place[0] in given else None


def _blocks(block: Block) -> Iterator[Block]:
    yield block
    for instruction in block.walk():
        yield from instruction.bodies


def _may_be_merged(tensor: tf.Tensor) -> bool:
    """Whether Grappler may merge the tensor's op with its only reader. A second reader would change the rounding."""
    readers = tensor.consumers()
    while len(readers) == 1 and readers[0].type == "Identity":
        readers = readers[0].outputs[0].consumers()
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    if len(readers) != 1:
        return False
    has_constant = any(operand.op.type == "Const" for operand in readers[0].inputs)
    kinds = {tensor.op.type, readers[0].type}
    return kinds <= _SUMS or (kinds <= _PRODUCTS and has_constant and _scales_by_constant(tensor.op))


def _scales_by_constant(op: tf.Operation) -> bool:
    return op.type == "BatchMatMulV2" or any(operand.op.type == "Const" for operand in op.inputs)


def _unscaled_by_hand(graph: tf.Graph, marks: Marks) -> str | None:
    """The loss before its scaling, if the program multiplies it by a constant and divides the gradients by the same."""
    product, first = graph.get_tensor_by_name(marks.loss).op, marks.gradients[0].values
    readers = graph.get_tensor_by_name(first).consumers() if first else []
    if product.type != "Mul" or len(readers) != 1 or readers[0].type != "RealDiv":
        return None
    divisor = tf.get_static_value(readers[0].inputs[1])
    if divisor is None or divisor.shape:
        return None
    others = [factor for factor in product.inputs if tf.get_static_value(factor) != divisor]
    return others[0].name if len(others) == 1 else None
