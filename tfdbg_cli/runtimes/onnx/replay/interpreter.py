"""Runs a program's instructions under a tracer, going into branches, loops and functions."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.onnx.model.op_kinds import COUNTED_OPS, count_flops
from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel
from tfdbg_cli.runtimes.onnx.replay.program import CALL, Body, Instruction
from tfdbg_cli.runtimes.onnx.replay.widening import WideValues
from tfdbg_cli.trace.model import Alias, Iteration, Tensor
from tfdbg_cli.trace.values import Value, as_value

BodyOutput = tuple[Tensor, Value]  # the value is kept too, since the tensor may release it
Binding = tuple[Value, Sequence[Alias]]  # a body's input, and the tensors that it comes from
# One output of a node that has a body. The value is computed while the node runs, so that an error is blamed on it.
Output = tuple[Callable[[], Value], Sequence[Alias]]


class Interpreter:
    """One pass over a program. Like both runtimes, it runs every node, whether the fetches need it or not."""

    def __init__(self, replay: ReplayModel, tracer: Tracer, call_number: int, fetches: Sequence[str]) -> None:
        self._fetches = dict.fromkeys(fetches)
        self._replay = replay
        self._tracer = tracer
        self._call_number = call_number
        self._wide = WideValues(tracer)
        self._tensors: dict[str, Tensor] = {}

    def run(self) -> Mapping[str, Tensor]:
        main = self._replay.program.main
        for name in main.inputs:
            if name not in self._tracer.run.feeds:
                self._tensors[name] = self._tracer.bind(name, as_value(None))
        self._instructions(main, ())
        return {name: self._tensor(name) for name in self._fetches}

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.get(name) or self._tracer.stored(name)

    def _instructions(self, body: Body, iteration: Iteration) -> None:
        for instruction in body.instructions:
            inputs = [self._tensor(name) for name in instruction.node.inputs]
            outputs = (
                self._control(instruction, inputs, iteration)
                if instruction.bodies
                else self._node(instruction, inputs, iteration)
            )
            self._tensors.update(zip(instruction.node.outputs, outputs, strict=True))
            self._release(instruction.last_reads)

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._fetches and (tensor := self._tensors.pop(name, None)):
                self._tracer.release(tensor)
                self._wide.forget(tensor)

    def _node(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        node = instruction.node
        if instruction.axes_rule:
            with suppress(TypeError, ValueError, IndexError):  # the node itself reports malformed axes
                node.axes = instruction.axes_rule([tensor.value() for tensor in inputs])
        kernel = self._replay.kernels.compute(instruction, self._call_number)
        if widening := self._replay.widened.get(instruction):
            outputs = self._wide.execute(instruction, widening, inputs, kernel, iteration)
        else:
            outputs = self._tracer.execute(node, inputs, kernel, iteration)
        if node.op in COUNTED_OPS and outputs and outputs[0].producer:
            values = [tensor.value() for tensor in inputs]
            outputs[0].producer.flops = count_flops(node.op, node.attributes, values, outputs[0].value())
        return outputs

    def _control(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        outputs: list[Output] | None
        if CALL in instruction.bodies:
            outputs = _passed_on(self._body(instruction.bodies[CALL], [], iteration))
        else:
            walk = {"If": self._if, "Loop": self._loop, "Scan": self._scan, "SequenceMap": self._map}[
                instruction.node.op
            ]
            outputs = walk(instruction, inputs, iteration)
        if outputs is None:
            # No body ran, or the inputs are malformed: the runtime knows what to return or to raise.
            captured = [self._tensor(name).value() for name in instruction.captured.values()]
            whole = self._replay.kernels.compute(instruction, self._call_number)
            return self._tracer.execute(instruction.node, inputs, lambda values: whole([*values, *captured]), iteration)
        wanted = [True] * len(outputs) if CALL in instruction.bodies else instruction.proto.output
        kept = list(itertools.compress(outputs, wanted))
        aliases = [sources for _, sources in kept]
        return self._tracer.execute(
            instruction.node, inputs, lambda _: [make() for make, _ in kept], iteration, aliases
        )

    def _body(self, body: Body, bindings: Sequence[Binding], iteration: Iteration) -> list[BodyOutput]:
        for name, (value, aliases) in zip(body.inputs, bindings, strict=True):
            self._tensors[name] = self._tracer.bind(name, value, aliases, iteration)
        self._instructions(body, iteration)
        results = [(tensor, tensor.value()) for tensor in map(self._tensor, body.outputs)]
        self._release((*body.inputs, *(name for instruction in body.instructions for name in instruction.node.outputs)))
        return results

    def _if(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        condition = inputs[0].value()
        if condition.size != 1:
            return None
        return _passed_on(
            self._body(instruction.bodies["then_branch" if condition.item() else "else_branch"], [], iteration)
        )

    def _loop(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        given = iter(inputs)
        limit, condition, *initial = [next(given) if name else None for name in (*instruction.proto.input, "", "")]
        if any(tensor and tensor.value().size != 1 for tensor in (limit, condition)):
            return None
        state = [(tensor, tensor.value()) for tensor in initial if tensor]
        counter_shape, condition_shape = (_single_shape(instruction, position) for position in (0, 1))
        going: Binding = (np.ones(condition_shape, bool), ())
        if condition:
            going = (condition.value().reshape(condition_shape), [Alias(condition, exact=False)])
        rows = []
        for count in range(limit.value().item()) if limit else itertools.count():
            if not going[0].all():
                break
            bindings = [(np.full(counter_shape, count, np.int64), ()), going, *map(_bound, state)]
            decision, *results = self._body(instruction.bodies["body"], bindings, (*iteration, count))
            going, state = _bound(decision), results[: len(state)]
            rows.append(results[len(state) :])
        if not rows and len(instruction.proto.output) > len(state):
            return None
        return [*_passed_on(state), *(_stacked(column, 0) for column in zip(*rows, strict=True))]

    def _scan(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        def setting(name: str, position: int) -> int:
            return int(instruction.node.attributes[name][position]) if name in instruction.node.attributes else 0

        split = len(inputs) - instruction.node.attributes["num_scan_inputs"]
        state = [(tensor, tensor.value()) for tensor in inputs[:split]]
        scanned = [(tensor, setting("scan_input_axes", position)) for position, tensor in enumerate(inputs[split:])]
        lengths = {
            tensor.shape[axis] if -len(tensor.shape) <= axis < len(tensor.shape) else 0 for tensor, axis in scanned
        }
        length = lengths.pop()
        if lengths or not length:
            return None
        rows = []
        for count in range(length):
            slices = [
                _slice(tensor, axis, length - 1 - count if setting("scan_input_directions", position) else count)
                for position, (tensor, axis) in enumerate(scanned)
            ]
            results = self._body(instruction.bodies["body"], [*map(_bound, state), *slices], (*iteration, count))
            state = results[:split]
            rows.append(results[split:])
        return _passed_on(state) + [
            _stacked(
                column[::-1] if setting("scan_output_directions", position) else column,
                setting("scan_output_axes", position),
            )
            for position, column in enumerate(zip(*rows, strict=True))
        ]

    def _map(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        lengths = {tensor.shape[0] for tensor in inputs if tensor.dtype == "sequence"}
        if len(lengths) != 1:
            return None
        body = instruction.bodies["body"]
        columns: list[list[BodyOutput]] = [[] for _ in body.outputs]
        for count in range(lengths.pop()):
            bindings = [
                (tensor.value()[count], [Alias(tensor, exact=False)])
                if tensor.dtype == "sequence"
                else _bound((tensor, tensor.value()))
                for tensor in inputs
            ]
            for column, result in zip(columns, self._body(body, bindings, (*iteration, count)), strict=True):
                column.append(result)
        return [_listed(column) for column in columns]


def _bound(result: BodyOutput) -> Binding:
    return result[1], [Alias(result[0])]


def _slice(tensor: Tensor, axis: int, index: int) -> Binding:
    take = (None,) * (axis % len(tensor.shape)) + (index,)
    return np.asarray(tensor.value().take(index, axis)), [Alias(tensor, take=take)]


def _passed_on(results: Sequence[BodyOutput]) -> list[Output]:
    return list(map(_as_output, results))


def _as_output(result: BodyOutput) -> Output:
    return lambda: result[1], [Alias(result[0])]


def _stacked(results: Sequence[BodyOutput], axis: int) -> Output:
    before = (None,) * (axis % (results[0][1].ndim + 1))
    aliases = [Alias(tensor, put=(*before, index)) for index, (tensor, _) in enumerate(results)]
    return lambda: np.stack([value for _, value in results], axis), aliases


def _listed(results: Sequence[BodyOutput]) -> Output:
    return lambda: as_value([value for _, value in results]), [Alias(tensor, exact=False) for tensor, _ in results]


def _single_shape(instruction: Instruction, position: int) -> tuple[int, ...]:
    """A loop's body says whether it takes its counter and its condition as scalars or as vectors of one."""
    body = next(attribute.g for attribute in instruction.proto.attribute if attribute.name == "body")
    return (1,) * len(body.input[position].type.tensor_type.shape.dim)
