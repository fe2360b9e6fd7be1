"""Reads an OpenVINO model as nodes, weights and a kernel for each node."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import openvino as ov

from tfdbg_cli.plugin import Node, OpKind
from tfdbg_cli.plugins.op_graph import Names, OpGraph, Value
from tfdbg_cli.plugins.openvino.kernels import WITH_BODY, Kernels
from tfdbg_cli.plugins.openvino.op_kinds import KINDS, axes_of
from tfdbg_cli.plugins.openvino.values import constant_value


class IrGraph(OpGraph):
    """`inputs` and `outputs` are the names to use for the model's own. A variable's state is a feed under its id."""

    def __init__(self, model: ov.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        model = model.clone()
        self.nodes_by_op_name: dict[str, str] = {}  # the profiler knows a node by its op's name, which may be shared
        self._kernels = Kernels()
        self._node_names, self._tensor_names = Names(), Names(inputs)
        self._tensors = {_key(port): name for port, name in zip(model.inputs, inputs, strict=True)}
        sources = [result.input_value(0) for result in model.get_results()]
        self._wanted = {_key(port): name for port, name in zip(sources, outputs, strict=True)}
        for op in model.get_ordered_ops():
            self._read(op)
        self.outputs = {name: self._tensors[_key(port)] for name, port in zip(outputs, sources, strict=True)}
        used = {*self.outputs.values(), *(name for node in self.nodes for name in node.inputs)}
        self.weights = {name: value for name, value in self.weights.items() if name in used}

    def _read(self, op: ov.Node) -> None:
        op_type = op.get_type_name()
        if op_type == "ReadValue":
            self._tensors[_key(op.output(0))] = op.get_attributes()["variable_id"]
        elif op_type not in ("Parameter", "Result"):
            inputs = [self._tensors[_key(port)] for port in op.input_values()]
            weight = constant_value(op) if op_type == "Constant" else self._same_weight(op, inputs)
            if weight is None:
                self._add_node(op, inputs)
            else:
                # A weight keeps its name through a reshape, and a compressed one's name is on its Convert.
                is_reshaped = KINDS.get(op_type) is OpKind.RESHAPE and not op.output(0).get_names()
                name = f"{inputs[0]}/reshaped" if is_reshaped else None
                self.weights[self._name_tensor(op.output(0), name)] = weight

    def _same_weight(self, op: ov.Node, inputs: Sequence[str]) -> Value | None:
        """The weight that this op only widens or reshapes. The op is then shown as that weight, not as a node.

        So a fault in a weight is blamed on the layer that reads it.
        """
        weight = self.weights.get(inputs[0]) if inputs else None
        if weight is None:
            return None
        kind, shape = KINDS.get(op.get_type_name()), op.get_output_partial_shape(0)
        if kind is OpKind.RESHAPE and shape.is_static:
            return weight.reshape(tuple(shape.to_shape()))
        widens = weight.dtype.name in ("float16", "bfloat16") and op.get_output_element_type(0) == ov.Type.f32
        return weight if kind is OpKind.CAST and widens else None

    def _add_node(self, op: ov.Node, inputs: list[str]) -> None:
        op_type = op.get_type_name()
        attributes: dict[str, Any] = {} if op_type in WITH_BODY else op.get_attributes()
        constants = [self.weights.get(name) for name in inputs]
        kind = KINDS.get(op_type, OpKind.OTHER)
        if kind is OpKind.CAST and constants[0] is not None and _is_code(op.get_input_element_type(0)):
            kind = OpKind.DEQUANTIZE
        rank = op.get_input_partial_shape(0).rank if inputs else None
        node = Node(
            self._node_names.claim(op.get_friendly_name()),
            op_type,
            kind,
            inputs,
            [self._name_tensor(port) for port in op.outputs()],
            attributes,
            axes_of(op_type, attributes, rank.get_length(), constants) if rank and rank.is_static else None,
            transposed=(bool(attributes.get("transpose_a")), bool(attributes.get("transpose_b"))),
        )
        self.nodes.append(node)
        self.nodes_by_op_name.setdefault(op.get_friendly_name(), node.name)
        types = [port.get_element_type() for port in op.inputs()]
        weights = {slot for slot, constant in enumerate(constants) if constant is not None}
        self.kernels[node.name] = list if op_type == "Assign" else partial(self._kernels.run, op, node, types, weights)

    def _name_tensor(self, port: ov.Output, name: str | None = None) -> str:
        op, names = port.get_node(), port.get_names()
        if (wanted := self._wanted.get(_key(port))) in names:
            name = wanted
        slot = f":{port.get_index()}" if op.get_output_size() > 1 else ""
        self._tensors[_key(port)] = self._tensor_names.claim(name or min(names, default=op.get_friendly_name() + slot))
        return self._tensors[_key(port)]


def _key(port: ov.Output) -> tuple[int, int]:
    return port.get_node().get_instance_id(), port.get_index()


def _is_code(element_type: ov.Type) -> bool:
    """Whether a stored tensor of this type holds quantised numbers."""
    return bool(element_type.bitwidth <= 8 and element_type != ov.Type.boolean)
