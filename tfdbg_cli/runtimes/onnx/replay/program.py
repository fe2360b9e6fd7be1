"""Turns a model into steps in running order, with one name for every node and tensor, bodies included."""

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
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.values import Value

CALL = "call"  # the key of a local function's body among a step's bodies

Scope = ChainMap[str, str]  # from a name in the protobuf to ours; to "" for an input that a call left out


@dataclass(slots=True, eq=False)
class Step:
    """`node.inputs` and `node.outputs` leave out the optional ones that `proto` leaves empty."""

    node: Node
    proto: NodeProto
    opsets: Mapping[str, int]
    bodies: Mapping[str, Body]
    captured: Mapping[str, str]  # what the bodies read from outside, by its name in the protobuf
    axes_rule: AxesRule | None
    place: int = 0  # in its graph's file order, as ONNX Runtime counts it: without the Constant nodes
    last_reads: list[str] = field(default_factory=list)  # tensors that no later step of its body needs

    def reads(self) -> list[str]:
        return [*self.node.inputs, *self.captured.values()]


@dataclass(slots=True, eq=False)
class Body:
    inputs: Sequence[str]
    steps: Sequence[Step]
    outputs: Sequence[str]


class Program:
    """Raises BadInput for a graph that cannot be run in any order."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: dict[str, Step] = {}  # by node name, a body before the step that holds it
        self.weights: dict[str, Value] = {}
        self._literals: dict[str, TensorProto] = {}
        self._node_names, self._tensor_names = _Names(), _Names()
        try:
            self.main = self._graph(model.proto.graph, "", ChainMap(), model.opsets)
        except (ValueError, TypeError, KeyError) as error:
            raise BadInput(f"{model.source.name} has a damaged node: {error}. Export it again.") from None
        self.nodes = [step.node for step in self.steps.values()]

    def _graph(self, graph: GraphProto, prefix: str, outer: Scope, opsets: Mapping[str, int]) -> Body:
        scope = outer.new_child()
        stored = {tensor.name: self.model.read(tensor) for tensor in graph.initializer}
        stored |= {tensor.values.name: self.model.read(tensor) for tensor in graph.sparse_initializer}
        self._declare({**dict.fromkeys(each.name for each in graph.input), **stored}, prefix, scope)
        self.weights |= {scope[name]: value for name, value in stored.items()}
        inputs = [scope[each.name] for each in graph.input if each.name not in stored]
        return self._body(inputs, graph.node, [each.name for each in graph.output], prefix, scope, opsets)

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
        given, invented = iter(self._node_names.claim(spelt)), iter(self._node_names.claim(made_up))
        names = [next(given if node.name else invented) for node in nodes]
        places = list(accumulate((node.op_type != "Constant" for node in nodes), initial=0))
        steps = []
        for index in self._running_order(nodes):
            steps.append(self._step(nodes[index], names[index], scope, opsets))
            steps[-1].place = places[index]
        body = Body(inputs, steps, [scope[name] for name in outputs])
        returned = set(body.outputs)
        last_reader = {name: step for step in steps for name in (*step.reads(), *step.node.outputs)}
        for name in dict.fromkeys([*inputs, *(name for step in steps for name in step.node.outputs)]):
            if name in last_reader and name not in returned:
                last_reader[name].last_reads.append(name)
        return body

    def _step(self, proto: NodeProto, name: str, scope: Scope, opsets: Mapping[str, int]) -> Step:
        self._require(_names_read(proto), scope, f'The node "{name}" reads')
        op, domain, attributes = text(proto.op_type), domain_of(proto), attributes_of(proto)
        proto.name = name  # so that a profile of this model speaks of the same nodes
        for position, given in enumerate(proto.input):
            if given and not scope[given]:
                proto.input[position] = ""
        inputs = [scope[each] for each in proto.input if each]
        kind = op_kind_of(domain, op, attributes, op == "Dropout" and self._may_train(proto, scope))
        bodies = {}
        if function := self.model.functions.get(function_key(proto)):
            kind, bodies = OpKind.CONTROL, {CALL: self._call(proto, function, f"{name}/{op}", scope)}
        elif kind is OpKind.CONTROL and (op != "Scan" or opsets.get("", 0) > 8):
            bodies = {key: self._graph(body, f"{name}/{key}", scope, opsets) for key, body in bodies_of(proto)}
        captured = {each: scope[each] for each in _captured(proto) if scope[each]}
        if not bodies:
            inputs += captured.values()
        outputs = [scope[each] for each in proto.output if each]
        if op == "Constant" and "value" in attributes:
            self._literals |= dict.fromkeys(outputs, proto.attribute[0].t)
        node = Node(name, op, kind, inputs, outputs, attributes, stack=stack_of(proto))
        node.transposed = bool(attributes.get("transA")), bool(attributes.get("transB"))
        rule = axes_rule(op, kind, attributes, opsets.get("", 0))
        self.steps[name] = Step(node, proto, opsets, bodies, captured, rule)
        return self.steps[name]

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
        scope.update(zip(names, self._tensor_names.claim([_join(prefix, text(each)) for each in names]), strict=True))

    def _require(self, names: Iterable[str], scope: Scope, reader: str) -> None:
        for name in names:
            if name not in scope:
                raise BadInput(f'{reader} "{name}", which nothing in {self.model.source.name} makes. Export it again.')

    def _running_order(self, nodes: Sequence[NodeProto]) -> list[int]:
        """The file's order, but for nodes that come too early: ONNX Runtime accepts those."""
        makers = {name: index for index, node in enumerate(nodes) for name in node.output}
        waiting = [{makers[name] for name in _names_read(node) if name in makers} for node in nodes]
        readers: list[list[int]] = [[] for _ in nodes]
        for index, needs in enumerate(waiting):
            for maker in needs:
                readers[maker].append(index)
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
    """Hands out unique names. A repeat gets a number, which never takes a name that the same graph spells out."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, wanted: Sequence[str]) -> list[str]:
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
        own = {each.name for each in body.input} | {each.name for each in body.initializer}
        own |= {each.values.name for each in body.sparse_initializer}
        own |= {name for inner in body.node for name in inner.output}
        read = [*(name for inner in body.node for name in _names_read(inner)), *(each.name for each in body.output)]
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
