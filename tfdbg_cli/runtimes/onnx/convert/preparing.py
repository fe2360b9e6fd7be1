"""Rewrites a model, without changing what it computes, into the one form that the conversions have to handle."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from tfdbg_cli.runtimes.onnx.convert.graphs import (
    FreshNames,
    copy_of,
    defined_in,
    drop_unused,
    nodes_in,
    rename_reads,
    set_items,
)
from tfdbg_cli.runtimes.onnx.convert.weights import Workspace, is_large
from tfdbg_cli.runtimes.onnx.model.loading import Model, domain_of, graphs_in
from tfdbg_cli.runtimes.onnx.replay.program import Program
from tfdbg_cli.trace.values import Value

_FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS = 4


def prepared(program: Program, workspace: Workspace) -> ModelProto:
    """A copy of a program's model, in which these things hold.

    Nodes are in running order, and have the unique names that they have in a trace. Every float32 constant is an
    initializer of the main graph. Large initializers are in the workspace, and are not listed as inputs.
    """
    source, model = program.model, copy_of(program.model.proto)
    main, fresh = model.graph, FreshNames(model)
    definitions = Counter(name for graph in graphs_in(main) for name in defined_in(graph))
    order = {name: position for position, name in enumerate(program.instructions)}
    weights = [workspace.store(tensor.name, source.read(tensor)) for tensor in main.initializer]
    # Inner graphs come first, since setting a graph's nodes copies the graphs inside them.
    for graph in reversed(list(graphs_in(main))):
        set_items(graph.node, sorted(graph.node, key=lambda node: order.get(node.name, 0)))
        constants = _take_constants(graph, source, is_main=graph is main)
        returned = {info.name for info in graph.output}
        names = {name: fresh(name) for name in constants if definitions[name] > 1 or name in returned}
        weights += (workspace.store(names.get(name, name), value) for name, value in constants.items())
        rename_reads(nodes_in(graph), names)
        # A body may return only what it computes itself.
        copies = [_identity(names[name], name, fresh(f"{name}_copy")) for name in constants if name in returned]
        graph.node.extend(copies)
    set_items(main.initializer, weights)
    is_old = model.ir_version < _FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS  # every weight had to be listed as an input
    private = {tensor.name for tensor in weights if is_old or is_large(tensor)}
    set_items(main.input, (info for info in main.input if info.name not in private))
    model.ir_version = max(model.ir_version, _FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS)
    _read_weights_directly(model, {tensor.name: tensor for tensor in weights}, workspace)
    drop_unused(model)
    return model


def _take_constants(graph: GraphProto, source: Model, is_main: bool) -> dict[str, Value]:
    """Remove and return a graph's float32 Constant nodes, and a body's float32 initializers too."""
    constants = {}
    if not is_main:
        constants = {
            weight.name: source.read(weight) for weight in graph.initializer if weight.data_type == TensorProto.FLOAT
        }
        set_items(graph.initializer, (tensor for tensor in graph.initializer if tensor.name not in constants))
        source.embed_external(graph.initializer)
    for node in graph.node:
        if (value := _float_constant(node, source)) is not None:
            constants[node.output[0]] = value
        else:
            source.embed_external(attribute.t for attribute in node.attribute)
    set_items(graph.node, (node for node in graph.node if constants.keys().isdisjoint(node.output)))
    return constants


def _float_constant(node: NodeProto, source: Model) -> Value | None:
    if node.op_type != "Constant" or domain_of(node):
        return None
    attribute = node.attribute[0]
    if attribute.name in ("value_float", "value_floats"):
        return np.array(helper.get_attribute_value(attribute), np.float32)
    return source.read(attribute.t) if attribute.t.data_type == TensorProto.FLOAT else None


def _read_weights_directly(model: ModelProto, weights: Mapping[str, TensorProto], workspace: Workspace) -> None:
    """Exporters put an Identity or a Transpose between a weight and its layer, which would hide it from the quantiser.

    The transpose of a weight that has another reader is left as it is, since storing both could make the model larger.
    """
    graph, same, fresh = model.graph, {}, FreshNames(model)
    readers = Counter(name for node in nodes_in(graph) for name in node.input)
    for node in graph.node:
        weight = weights.get(node.input[0]) if node.input else None
        if weight is None or not is_large(weight):
            continue
        if node.op_type == "Identity":
            same[node.output[0]] = weight.name
        elif node.op_type == "Transpose" and readers[weight.name] == 1:
            axes = list(node.attribute[0].ints) if node.attribute else None
            same[node.output[0]] = name = fresh(f"{weight.name}_transposed")
            graph.initializer.append(workspace.store(name, workspace.read(weight).transpose(axes)))
    rename_reads(nodes_in(graph), same)


def _identity(source: str, target: str, name: str) -> NodeProto:
    return helper.make_node("Identity", [source], [target], name)
