"""Turns a model into instructions in running order, with a unique name for every node and tensor, bodies included."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.onnx.model.loading import Model, bodies_of, domain_of, function_key, graphs_in, opsets_of
from tfdbg_cli.runtimes.onnx.model.metadata import attributes_of, stack_of, text
from tfdbg_cli.runtimes.onnx.model.op_kinds import AxesRule, axes_rule, op_kind_of
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value

CALL = "call"  # the key of a local function's body among an instruction's bodies

# Maps a name in the protobuf to our unique name, or to "" for an optional input that a function call left out.
Scope = ChainMap[str, str]


@dataclass(slots=True, eq=False)
class Instruction:
    """One node to run. `node.inputs` and `node.outputs` leave out the optional ones that `proto` leaves empty."""

    node: Node
    proto: NodeProto
    opsets: Mapping[str, int]
    bodies: Mapping[str, Body]
    captured: Mapping[str, str]  # what the bodies read from outside, by its name in the protobuf
    axes_rule: AxesRule | None
    position: int = 0  # in its graph's file order, as ONNX Runtime counts it: without the Constant nodes
    last_reads: list[str] = field(default_factory=list)  # tensors that no later instruction of its body needs

    def reads(self) -> list[str]:
        return [*self.node.inputs, *self.captured.values()]


@dataclass(slots=True, eq=False)
class Body:
    """The main graph, a branch, the body of a loop, or one call of a local function."""

    inputs: Sequence[str]
    instructions: Sequence[Instruction]
    outputs: Sequence[str]


class Program:
    """A model's instructions and weights. Raises BadInput for a graph that cannot be run in any order."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.instructions: dict[str, Instruction] = {}  # by node name; a body comes before its owner
        self.weights: dict[str, Value] = {}
        self._literals: dict[str, TensorProto] = {}
        self._node_names, self._tensor_names = _Names(), _Names()
        try:
            self.main = self._graph(model.proto.graph, "", ChainMap(), model.opsets)
        except (ValueError, TypeError, KeyError) as error:
            raise BadInput(f"{model.source.name} has a damaged node: {error}. Export it again.") from None
        self.nodes = [instruction.node for instruction in self.instructions.values()]

    def _graph(self, graph: GraphProto, prefix: str, outer: Scope, opsets: Mapping[str, int]) -> Body:
        scope = outer.new_child()
        stored = {tensor.name: self.model.read(tensor) for tensor in graph.initializer}
        stored |= {tensor.values.name: self.model.read(tensor) for tensor in graph.sparse_initializer}
        self._declare({**dict.fromkeys(info.name for info in graph.input), **stored}, prefix, scope)
        self.weights |= {scope[name]: value for name, value in stored.items()}
        inputs = [scope[info.name] for info in graph.input if info.name not in stored]
        return self._body(inputs, graph.node, [info.name for info in graph.output], prefix, scope, opsets)

    def _call(self, call: NodeProto, function: FunctionProto, prefix: str, outer: Scope) -> Body:
        scope: Scope = ChainMap(dict.fromkeys(function.input, ""))
        scope.update((formal, outer[given]) for formal, given in zip(function.input, call.input, strict=False) if given)
        given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        nodes = GraphProto(node=function.node)
        for graph in graphs_in(nodes):
            for node in graph.node:
                _substitute(node, given)
        outputs = [formal for formal, wanted in zip(function.output, call.output, strict=False) if wanted]
        opsets = self.model.opsets | opsets_of(function.opset_import)
        return self._body([], nodes.node, outputs, prefix, scope, opsets)

    def _body(
        self,
        inputs: Sequence[str],
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        prefix: str,
        scope: Scope,
        opsets: Mapping[str, int],
    ) -> Body:
        self._declare([name for node in nodes for name in node.output if name], prefix, scope)
        self._require(outputs, scope, "The graph returns")
        spelt = [_join(prefix, text(node.name)) for node in nodes if node.name]
        made_up = [_join(prefix, f"{text(node.op_type)}_{index}") for index, node in enumerate(nodes) if not node.name]
        given, invented = iter(self._node_names.reserve(spelt)), iter(self._node_names.reserve(made_up))
        names = [next(given if node.name else invented) for node in nodes]
        positions = list(accumulate((node.op_type != "Constant" for node in nodes), initial=0))
        instructions = []
        for index in self._running_order(nodes):
            instructions.append(self._instruction(nodes[index], names[index], scope, opsets))
            instructions[-1].position = positions[index]
        body = Body(inputs, instructions, [scope[name] for name in outputs])
        returned = set(body.outputs)
        last_reader = {
            name: instruction
            for instruction in instructions
            for name in (*instruction.reads(), *instruction.node.outputs)
        }
        for name in dict.fromkeys(
            [*inputs, *(name for instruction in instructions for name in instruction.node.outputs)]
        ):
            if name in last_reader and name not in returned:
                last_reader[name].last_reads.append(name)
        return body

    def _instruction(self, proto: NodeProto, name: str, scope: Scope, opsets: Mapping[str, int]) -> Instruction:
        self._require(_names_read(proto), scope, f'The node "{name}" reads')
        op, domain, attributes = text(proto.op_type), domain_of(proto), attributes_of(proto)
        proto.name = name  # so that the profiler's log uses our names
        for position, given in enumerate(proto.input):
            if given and not scope[given]:
                proto.input[position] = ""
        inputs = [scope[tensor] for tensor in proto.input if tensor]
        kind = op_kind_of(domain, op, attributes, op == "Dropout" and self._may_train(proto, scope))
        bodies = {}
        if function := self.model.functions.get(function_key(proto)):
            kind, bodies = OpKind.CONTROL, {CALL: self._call(proto, function, f"{name}/{op}", scope)}
        elif kind is OpKind.CONTROL and (op != "Scan" or opsets.get("", 0) > 8):
            bodies = {key: self._graph(body, f"{name}/{key}", scope, opsets) for key, body in bodies_of(proto)}
        captured = {tensor: scope[tensor] for tensor in _captured(proto) if scope[tensor]}
        if not bodies:
            inputs += captured.values()
        outputs = [scope[tensor] for tensor in proto.output if tensor]
        if op == "Constant" and "value" in attributes:
            self._literals |= dict.fromkeys(outputs, proto.attribute[0].t)
        node = Node(name, op, kind, inputs, outputs, attributes, stack=stack_of(proto))
        node.transposed = bool(attributes.get("transA")), bool(attributes.get("transB"))
        rule = axes_rule(op, kind, attributes, opsets.get("", 0))
        self.instructions[name] = Instruction(node, proto, opsets, bodies, captured, rule)
        return self.instructions[name]

    def _may_train(self, dropout: NodeProto, scope: Scope) -> bool:
        """A Dropout's third input turns it on, and exporters often store a False there."""
        if len(dropout.input) < 3 or not dropout.input[2]:
            return False
        switch = scope[dropout.input[2]]
        if switch in self._literals:
            return bool(self.model.read(self._literals[switch]).any())
        return switch not in self.weights or bool(self.weights[switch].any())

    def _declare(self, names: Iterable[str], prefix: str, scope: Scope) -> None:
        names = list(names)
        scope.update(zip(names, self._tensor_names.reserve([_join(prefix, text(name)) for name in names]), strict=True))

    def _require(self, names: Iterable[str], scope: Scope, reader: str) -> None:
        for name in names:
            if name not in scope:
                raise BadInput(f'{reader} "{name}", which nothing in {self.model.source.name} makes. Export it again.')

    def _running_order(self, nodes: Sequence[NodeProto]) -> list[int]:
        """The file's order, except that a node listed before its inputs waits for them, as it does in ONNX Runtime."""
        producers = {name: index for index, node in enumerate(nodes) for name in node.output}
        waiting = [{producers[name] for name in _names_read(node) if name in producers} for node in nodes]
        readers: list[list[int]] = [[] for _ in nodes]
        for index, needs in enumerate(waiting):
            for producer in needs:
                readers[producer].append(index)
        ready = [index for index, needs in enumerate(waiting) if not needs]
        order = []
        while ready:
            order.append(done := heapq.heappop(ready))
            for reader in readers[done]:
                waiting[reader].remove(done)
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
        if len(order) < len(nodes):
            raise BadInput(f"The nodes of {self.model.source.name} form a cycle. Export it again.")
        return order


class _Names:
    """Hands out unique names. A repeat gets a numeric suffix, chosen not to clash with another name in its graph."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def reserve(self, wanted: Sequence[str]) -> list[str]:
        spelt = set(wanted)
        names = []
        for base in wanted:
            name = base
            while name in self._counts or (name != base and name in spelt):
                self._counts[base] += 1
                name = f"{base}_{self._counts[base]}"
            self._counts[name] = 0
            names.append(name)
        return names


def _join(prefix: str, name: str) -> str:
    return f"{prefix}/{name.removeprefix('/')}" if prefix else name


def _names_read(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *_captured(node)]


def _captured(node: NodeProto) -> list[str]:
    names: dict[str, None] = {}
    for _, body in bodies_of(node):
        own = {info.name for info in body.input} | {tensor.name for tensor in body.initializer}
        own |= {tensor.values.name for tensor in body.sparse_initializer}
        own |= {name for inner in body.node for name in inner.output}
        read = [*(name for inner in body.node for name in _names_read(inner)), *(info.name for info in body.output)]
        names |= dict.fromkeys(name for name in read if name not in own)
    return list(names)


def _substitute(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """Fill in the attributes that a function's node takes from the call."""
    for position in reversed(range(len(node.attribute))):
        attribute = node.attribute[position]
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[position]
