"""The graph in a tfdbg v1 dump, without the nodes that TensorFlow added to dump tensors or to cross devices."""

import re
from collections.abc import Iterable

from tfdbg_cli.core.protos import tensorflow_dump_pb2 as pb
from tfdbg_cli.recording.tfdbg_v1.events import attributes_of, value_of
from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.ops.tensorflow import op_kind_of
from tfdbg_cli.trace.values import Value

_PLUMBING = ("__copy_", "__dbg_", "_SOURCE", "_SINK", "_retval_")
_TRANSFERS = ("_Send", "_HostSend", "_Recv", "_HostRecv")
_ARGUMENT = re.compile(r"_arg_(.+)_(\d+)_\d+")
_GRADIENT = re.compile(r"(?:^|/)gradients(?:_\d+)?/(?:(.+)_grad(?:_\d+)?/)?")
UPDATE_OP = re.compile(r"(Resource)?(Sparse)?(Apply|Assign|Scatter(Nd)?(Add|Sub|Update))")


def tensor_name(reference: str) -> str:
    """A reference as `node:slot`. A fed placeholder, which runs as `_arg_NAME_SLOT_N`, gets its own name back."""
    node, _, slot = reference.partition(":")
    if argument := _ARGUMENT.fullmatch(node):
        node, slot = argument.groups()
    return f"{node}:{slot or 0}"


class DumpedGraph:
    def __init__(self, graphs: Iterable[pb.Graph]) -> None:
        self._definitions = {node.name: node for graph in graphs for node in graph.nodes}
        sends = (node for node in self._definitions.values() if node.op.endswith("Send"))
        self._sent = {node.attributes["tensor_name"].text: node.inputs[0] for node in sends}
        self.nodes = {
            name: self._node(definition)
            for name, definition in self._definitions.items()
            if not name.startswith(_PLUMBING) and definition.op not in (*_TRANSFERS, "_Arg")
        }
        for node in self.nodes.values():
            if gradient := _GRADIENT.search(node.name):
                node.phase, node.forward = Phase.BACKWARD, self.nodes.get(gradient[1])
            elif "Apply" in node.op:
                node.phase = Phase.OPTIMIZER

    def constant(self, name: str) -> Value | None:
        definition = self._definitions.get(name.rpartition(":")[0])
        return value_of(definition.attributes["value"].tensor) if definition and definition.op == "Const" else None

    def _node(self, definition: pb.Node) -> Node:
        inputs = [self._source(name) for name in definition.inputs if not name.startswith("^")]
        node = Node(definition.name, definition.op, op_kind_of(definition.op), inputs, [], attributes_of(definition))
        if node.kind is OpKind.SOFTMAX:
            node.axes = (-1,)
        elif node.kind is OpKind.REDUCE and (listed := self.constant(inputs[-1])) is not None:
            node.axes = tuple(map(int, listed.flat))
        flags = {name for name, value in node.attributes.items() if value is True}
        node.transposed = bool(flags & {"transpose_a", "adj_x"}), bool(flags & {"transpose_b", "adj_y"})
        return node

    def _source(self, reference: str) -> str:
        for _ in self._definitions:  # bounded, in case a damaged file holds a cycle
            definition = self._definitions.get(reference.partition(":")[0])
            if definition and definition.name.startswith("__copy_"):
                reference = definition.inputs[0]
            elif definition and definition.op.endswith("Recv"):
                reference = self._sent.get(definition.attributes["tensor_name"].text, "")
            else:
                break
        return tensor_name(reference)
