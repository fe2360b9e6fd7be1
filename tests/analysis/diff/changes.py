"""Plants one change in an ONNX model, and hides its names."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

OTHER_OPS = {
    "Add": ["Sub", "Mul", "Max"],
    "Sub": ["Add"],
    "Mul": ["Add", "Max"],
    "Div": ["Mul"],
    "Sqrt": ["Abs", "Identity"],
    "Erf": ["Tanh", "Identity", "Softsign"],
    "Tanh": ["Sigmoid", "Softsign"],
    "Sigmoid": ["HardSigmoid", "Tanh"],
    "Relu": ["LeakyRelu", "Abs", "Identity"],
    "Gelu": ["Relu", "HardSwish"],
    "Softmax": ["LogSoftmax"],
    "ReduceMean": ["ReduceMax"],
    "MaxPool": ["AveragePool"],
}
OTHER_SETTINGS = {"Softmax": ("axis", -2), "LayerNormalization": ("epsilon", 0.1), "Gemm": ("alpha", 1.1)}


def scrambled(model, rng):
    """A copy whose nodes and tensors, inputs and outputs too, have random names, and whose nodes are reordered."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph, names = copy.graph, {"": ""}

    def renamed(name):
        return names.setdefault(name, f"t{rng.integers(1 << 48):x}")

    del graph.value_info[:]
    for each in (*graph.input, *graph.output, *graph.initializer):
        each.name = renamed(each.name)
    for node in graph.node:
        node.name = f"n{rng.integers(1 << 48):x}"
        node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
        del node.metadata_props[:]
    # Sorting by a random depth that grows along every edge keeps the order valid.
    depths, keys = {}, []
    for node in graph.node:
        keys.append(max((depths.get(name, 0) for name in node.input), default=0) + 0.01 + rng.random())
        depths.update(dict.fromkeys(node.output, keys[-1]))
    nodes = [onnx.NodeProto.FromString(graph.node[place].SerializeToString()) for place in np.argsort(keys)]
    del graph.node[:]
    graph.node.extend(nodes)
    return copy


def changed(model, rng):
    """A copy with one node's op, setting or weight changed, that node's name, and what was done."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    weights = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    whole = _whole_numbers(graph)
    choices = []
    for node in (each for each in graph.node if each.output[0] not in whole):
        choices += [(node, "op")] * (node.op_type in OTHER_OPS)
        choices += [(node, "setting")] * (node.op_type in OTHER_SETTINGS)
        choices += [(node, "weight")] * any(name in weights for name in node.input)
    node, kind = choices[rng.integers(len(choices))]
    what = f"{kind} of {node.op_type}"
    if kind == "op":
        node.op_type = str(rng.choice(OTHER_OPS[node.op_type]))
        known = onnx.defs.get_schema(node.op_type, copy.opset_import[0].version).attributes
        _keep_attributes(node, known)
        what += f" to {node.op_type}"
    elif kind == "setting":
        name, value = OTHER_SETTINGS[node.op_type]
        _keep_attributes(node, {each.name for each in node.attribute} - {name})
        node.attribute.append(helper.make_attribute(name, value))
    else:
        slot = next(slot for slot, name in enumerate(node.input) if name in weights)
        value = numpy_helper.to_array(weights[node.input[slot]])
        noisy = value * (1 + 0.2 * rng.standard_normal(value.shape)) + 0.01
        node.input[slot] += "x"
        graph.initializer.append(numpy_helper.from_array(noisy.astype(np.float32), node.input[slot]))
    return copy, node.name, what


def _keep_attributes(node, names):
    for attribute in list(node.attribute):
        if attribute.name not in names:
            node.attribute.remove(attribute)


def _casts_to_float(node):
    return node.op_type == "Cast" and any(
        each.name == "to" and each.i == onnx.TensorProto.FLOAT for each in node.attribute
    )


def _whole_numbers(graph):
    """Tensors that hold shapes."""
    whole = {each.name for each in graph.initializer if each.data_type == onnx.TensorProto.INT64}
    for node in graph.node:
        if node.op_type == "Shape" or (node.input and node.input[0] in whole and not _casts_to_float(node)):
            whole.update(node.output)
    return whole
