"""Runs a program step by step under a tracer, going into branches, loops and functions."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.onnx.model.op_kinds import COUNTED_OPS, count_flops
from tfdbg_cli.runtimes.onnx.replay.engine import Engine
from tfdbg_cli.runtimes.onnx.replay.program import CALL, Body, Step
from tfdbg_cli.runtimes.onnx.replay.widening import WideValues
from tfdbg_cli.trace.model import Alias, Iteration, Tensor
from tfdbg_cli.trace.values import Value, as_value

Piece = tuple[Tensor, Value]  # a body's output, with its value, which the tensor may let go of
Binding = tuple[Value, Sequence[Alias]]
# How to make one output of a node that has a body. It is made as the node runs, so that the node is what fails.
Output = tuple[Callable[[], Value], Sequence[Alias]]


class Interpreter:
    """One pass over a program. Like both runtimes, it runs every node, whether the fetches need it or not."""

    def __init__(self, engine: Engine, tracer: Tracer, call_number: int, fetches: Sequence[str]) -> None:
        self._fetches = dict.fromkeys(fetches)
        self._engine = engine
        self._tracer = tracer
        self._call_number = call_number
        self._wide = WideValues(tracer)
        self._tensors: dict[str, Tensor] = {}

    def run(self) -> Mapping[str, Tensor]:
        main = self._engine.program.main
        for name in main.inputs:
            if name not in self._tracer.run.feeds:
                self._tensors[name] = self._tracer.bind(name, as_value(None))
        self._steps(main, ())
        return {name: self._tensor(name) for name in self._fetches}

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.get(name) or self._tracer.stored(name)

    def _steps(self, body: Body, iteration: Iteration) -> None:
        for step in body.steps:
            inputs = [self._tensor(name) for name in step.node.inputs]
            outputs = self._control(step, inputs, iteration) if step.bodies else self._node(step, inputs, iteration)
            self._tensors.update(zip(step.node.outputs, outputs, strict=True))
            self._release(step.last_reads)

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._fetches and (tensor := self._tensors.pop(name, None)):
                self._tracer.release(tensor)
                self._wide.forget(tensor)

    def _node(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        node = step.node
        if step.axes_rule:
            with suppress(TypeError, ValueError, IndexError):  # the node itself reports malformed axes
                node.axes = step.axes_rule([tensor.value() for tensor in inputs])
        kernel = self._engine.kernels.compute(step, self._call_number)
        if widening := self._engine.widened.get(step):
            outputs = self._wide.execute(step, widening, inputs, kernel, iteration)
        else:
            outputs = self._tracer.execute(node, inputs, kernel, iteration)
        if node.op in COUNTED_OPS and outputs and outputs[0].producer:
            values = [tensor.value() for tensor in inputs]
            outputs[0].producer.flops = count_flops(node.op, node.attributes, values, outputs[0].value())
        return outputs

    def _control(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> Sequence[Tensor]:
        finish: list[Output] | None
        if CALL in step.bodies:
            finish = _handing_on(self._body(step.bodies[CALL], [], iteration))
        else:
            walk = {"If": self._if, "Loop": self._loop, "Scan": self._scan, "SequenceMap": self._map}[step.node.op]
            finish = walk(step, inputs, iteration)
        if finish is None:
            # No body ran, or the inputs are malformed: the runtime knows what to return or to raise.
            captured = [self._tensor(name).value() for name in step.captured.values()]
            whole = self._engine.kernels.compute(step, self._call_number)
            return self._tracer.execute(step.node, inputs, lambda values: whole([*values, *captured]), iteration)
        wanted = [True] * len(finish) if CALL in step.bodies else step.proto.output
        kept = list(itertools.compress(finish, wanted))
        aliases = [each for _, each in kept]
        return self._tracer.execute(step.node, inputs, lambda _: [make() for make, _ in kept], iteration, aliases)

    def _body(self, body: Body, bindings: Sequence[Binding], iteration: Iteration) -> list[Piece]:
        for name, (value, aliases) in zip(body.inputs, bindings, strict=True):
            self._tensors[name] = self._tracer.bind(name, value, aliases, iteration)
        self._steps(body, iteration)
        pieces = [(tensor, tensor.value()) for tensor in map(self._tensor, body.outputs)]
        self._release((*body.inputs, *(name for step in body.steps for name in step.node.outputs)))
        return pieces

    def _if(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        condition = inputs[0].value()
        if condition.size != 1:
            return None
        return _handing_on(self._body(step.bodies["then_branch" if condition.item() else "else_branch"], [], iteration))

    def _loop(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        given = iter(inputs)
        limit, condition, *initial = [next(given) if name else None for name in (*step.proto.input, "", "")]
        if any(each and each.value().size != 1 for each in (limit, condition)):
            return None
        state = [(tensor, tensor.value()) for tensor in initial if tensor]
        counter_shape, condition_shape = (_single_shape(step, position) for position in (0, 1))
        going: Binding = (np.ones(condition_shape, bool), ())
        if condition:
            going = (condition.value().reshape(condition_shape), [Alias(condition, exact=False)])
        rows = []
        for count in range(limit.value().item()) if limit else itertools.count():
            if not going[0].all():
                break
            bindings = [(np.full(counter_shape, count, np.int64), ()), going, *map(_whole, state)]
            decision, *pieces = self._body(step.bodies["body"], bindings, (*iteration, count))
            going, state = _whole(decision), pieces[: len(state)]
            rows.append(pieces[len(state) :])
        if not rows and len(step.proto.output) > len(state):
            return None
        return [*_handing_on(state), *(_stacked(column, 0) for column in zip(*rows, strict=True))]

    def _scan(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        def setting(name: str, position: int) -> int:
            return int(step.node.attributes[name][position]) if name in step.node.attributes else 0

        split = len(inputs) - step.node.attributes["num_scan_inputs"]
        state = [(tensor, tensor.value()) for tensor in inputs[:split]]
        scanned = [(each, setting("scan_input_axes", position)) for position, each in enumerate(inputs[split:])]
        lengths = {each.shape[axis] if -len(each.shape) <= axis < len(each.shape) else 0 for each, axis in scanned}
        length = lengths.pop()
        if lengths or not length:
            return None
        rows = []
        for count in range(length):
            slices = [
                _slice(tensor, axis, length - 1 - count if setting("scan_input_directions", position) else count)
                for position, (tensor, axis) in enumerate(scanned)
            ]
            pieces = self._body(step.bodies["body"], [*map(_whole, state), *slices], (*iteration, count))
            state = pieces[:split]
            rows.append(pieces[split:])
        return _handing_on(state) + [
            _stacked(
                column[::-1] if setting("scan_output_directions", position) else column,
                setting("scan_output_axes", position),
            )
            for position, column in enumerate(zip(*rows, strict=True))
        ]

    def _map(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> list[Output] | None:
        lengths = {tensor.shape[0] for tensor in inputs if tensor.dtype == "sequence"}
        if len(lengths) != 1:
            return None
        body = step.bodies["body"]
        columns: list[list[Piece]] = [[] for _ in body.outputs]
        for count in range(lengths.pop()):
            bindings = [
                (each.value()[count], [Alias(each, exact=False)])
                if each.dtype == "sequence"
                else _whole((each, each.value()))
                for each in inputs
            ]
            for column, piece in zip(columns, self._body(body, bindings, (*iteration, count)), strict=True):
                column.append(piece)
        return [_listed(column) for column in columns]


def _whole(piece: Piece) -> Binding:
    return piece[1], [Alias(piece[0])]


def _slice(tensor: Tensor, axis: int, index: int) -> Binding:
    take = (None,) * (axis % len(tensor.shape)) + (index,)
    return np.asarray(tensor.value().take(index, axis)), [Alias(tensor, take=take)]


def _handing_on(pieces: Sequence[Piece]) -> list[Output]:
    return list(map(_same, pieces))


def _same(piece: Piece) -> Output:
    return lambda: piece[1], [Alias(piece[0])]


def _stacked(pieces: Sequence[Piece], axis: int) -> Output:
    before = (None,) * (axis % (pieces[0][1].ndim + 1))
    aliases = [Alias(tensor, put=(*before, index)) for index, (tensor, _) in enumerate(pieces)]
    return lambda: np.stack([value for _, value in pieces], axis), aliases


def _listed(pieces: Sequence[Piece]) -> Output:
    return lambda: as_value([value for _, value in pieces]), [Alias(tensor, exact=False) for tensor, _ in pieces]


def _single_shape(step: Step, position: int) -> tuple[int, ...]:
    """A loop's body says whether it takes its counter and its condition as scalars or as vectors of one."""
    body = next(attribute.g for attribute in step.proto.attribute if attribute.name == "body")
    return (1,) * len(body.input[position].type.tensor_type.shape.dim)
