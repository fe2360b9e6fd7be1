"""Edits of a model's protobuf that the conversions share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto

from tfdbg_cli.runtimes.onnx.model.loading import graphs_in


class FreshNames:
    """Hands out names that no node or tensor of a model has."""

    def __init__(self, model: ModelProto) -> None:
        self._used = {name for graph in graphs_in(model.graph) for name in defined_in(graph)}
        self._used.update(node.name for node in nodes_in(model.graph))

    def __call__(self, name: str) -> str:
        while name in self._used:
            name += "_"
        self._used.add(name)
        return name


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    """The nodes of a graph and of every body inside it."""
    return (node for inner in graphs_in(graph) for node in inner.node)


def defined_in(graph: GraphProto) -> set[str]:
    names = {tensor.name for tensor in graph.initializer} | {info.name for info in graph.input}
    return names | {name for node in graph.node for name in node.output if name}


def set_items(field: Any, items: Iterable[Any]) -> None:
    """Replace the contents of a repeated field, which protobuf does not allow by assignment."""
    items = list(items)
    del field[:]
    field.extend(items)


def rename_reads(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]


def needed_nodes(nodes: Iterable[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Of nodes in running order, those that the outputs depend on."""
    wanted, needed = set(outputs), []
    for node in reversed(list(nodes)):
        if wanted.intersection(filter(None, node.output)):
            needed.append(node)
            inner = (inner for attribute in node.attribute for inner in nodes_in(attribute.g))
            wanted.update(name for reader in (node, *inner) for name in reader.input)
    return needed[::-1]


def drop_unused(model: ModelProto) -> None:
    """Remove the nodes and the weights that no output depends on."""
    graph = model.graph
    outputs = [info.name for info in graph.output]
    set_items(graph.node, needed_nodes(graph.node, outputs))
    used = {*outputs, *(info.name for info in graph.input), *(name for node in nodes_in(graph) for name in node.input)}
    set_items(graph.initializer, (tensor for tensor in graph.initializer if tensor.name in used))
    set_items(graph.value_info, (info for info in graph.value_info if info.name in used))
