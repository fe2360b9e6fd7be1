"""Reads one subgraph of a model as nodes, weights and a kernel for each node."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdbg_cli.plugin import Node, OpKind, Unsupported
from tfdbg_cli.plugins.litert.flatbuffer import FlatBuffer, indices, names_by_number, shape_of, text_of
from tfdbg_cli.plugins.litert.kernels import Kernel
from tfdbg_cli.plugins.litert.op_kinds import KINDS, axes_of
from tfdbg_cli.plugins.op_graph import Names, OpGraph, Value

_ENUMS = {"fusedActivationFunction": "ActivationFunctionType", "padding": "Padding"}
# The converter names a tensor after all the source ops that were fused to make it, with semicolons between.
_LAYER_OP = re.compile(r"/(MatMul|convolution|depthwise|Conv[23]D|conv[23]d_transpose|Einsum)\w*$")
_SAYS_NOTHING = re.compile(r"(Stateful)?PartitionedCall|Identity|$")


class LiteGraph(OpGraph):
    """`feeds` and `results` map the names to use to tensor indices. A layer's state counts as a feed."""

    def __init__(
        self, file: FlatBuffer, subgraph: int, feeds: Mapping[str, int], results: Mapping[str, int], delegates: bool
    ) -> None:
        super().__init__()
        self.dequantized: set[str] = set()
        self._file, self._subgraph, self._delegates = file, file.model.subgraphs[subgraph], delegates
        self._node_names, self._tensor_names = Names(), Names([*feeds, *results])
        self._names = {index: name for name, index in (*results.items(), *feeds.items())}
        self._fed = set(feeds.values())
        self._stored: dict[int, Value] = {}
        self._variables: dict[bytes, Value] = {}  # the first value of each, by its shared name
        self._handles: dict[int, bytes] = {}
        for operator in self._subgraph.operators or ():
            self._read(operator)
        self.outputs = {name: self._input(index) for name, index in results.items()}

    def _read(self, operator: Any) -> None:
        file, tensors = self._file, self._subgraph.tensors
        op, inputs, outputs = file.op_name(operator), indices(operator.inputs), indices(operator.outputs)
        if op == "CALL_ONCE":
            self._variables |= _first_values(file, file.model.subgraphs[operator.builtinOptions.initSubgraphIndex])
        elif op == "VAR_HANDLE":
            self._handles[outputs[0]] = operator.builtinOptions.sharedName
        elif op == "READ_VARIABLE" and self._handles.get(inputs[0]) in self._variables:
            self._stored[outputs[0]] = self._variables[self._handles[inputs[0]]]
        elif any(file.type_name(tensors[index]) in ("RESOURCE", "VARIANT") for index in (*inputs, *outputs)):
            raise Unsupported(f"Its {op} op works on a variable, a table or a list, which LiteRT does not give out.")
        elif op == "DEQUANTIZE" and self._weight(inputs[0]) is not None:
            # This only widens a weight, so it is shown as that weight. A fault is then blamed on the layer.
            self._stored[outputs[0]] = self._stored[inputs[0]]
            if file.units_of(tensors[inputs[0]]).is_quantised:
                self.dequantized.add(self._name(outputs[0]))
        else:
            self._add_node(operator, op, inputs, outputs)

    def _add_node(self, operator: Any, op: str, inputs: list[int], outputs: list[int]) -> None:
        constants = [self._weight(index) for index in inputs]
        rank = len(shape_of(self._subgraph.tensors[inputs[0]])) if inputs else 0
        attributes = self._attributes(operator, outputs)
        node = Node(
            self._node_names.claim(self._node_name(op, inputs, outputs)),
            op,
            KINDS.get(op, OpKind.OTHER),
            [self._input(index) for index in inputs],
            [self._name(index) for index in outputs],
            attributes,
            axes_of(op, rank, constants),
            transposed=(bool(attributes.get("adj_x")), op == "FULLY_CONNECTED" or bool(attributes.get("adj_y"))),
        )
        self.nodes.append(node)
        weights = {index: self._stored[index] for index in inputs if index in self._stored}
        self.kernels[node.name] = Kernel(self._file, self._subgraph, operator, weights, self._delegates)

    def _weight(self, index: int) -> Value | None:
        """A stored tensor's value, in real units. None for a tensor that is fed or computed."""
        file, tensor = self._file, self._subgraph.tensors[index]
        is_known = index in self._stored or index in self._fed or (index in self._names and not tensor.buffer)
        if not is_known and file.is_constant(tensor):
            stored = file.stored_value(tensor)
            self._stored[index] = stored if tensor.sparsity else file.units_of(tensor).real(stored)
        return self._stored.get(index)

    def _input(self, index: int) -> str:
        if (weight := self._weight(index)) is not None:
            self.weights[self._name(index)] = weight
        return self._name(index)

    def _name(self, index: int) -> str:
        tensor = self._subgraph.tensors[index]
        if index not in self._names:
            self._names[index] = self._tensor_names.claim(text_of(tensor.name) or f"tensor_{index}")
        if self._file.units_of(tensor).is_quantised and not tensor.sparsity:
            self.dequantized.add(self._names[index])
        return self._names[index]

    def _node_name(self, op: str, inputs: list[int], outputs: list[int]) -> str:
        """A file does not name its ops. So one is named after the source op that does its main work.

        That is among the names of its output. A model's result has lost those, but its layer's weight may have them.
        """
        tensors = self._subgraph.tensors
        own = text_of(tensors[outputs[0]].name).split(";") if outputs else [""]
        if KINDS.get(op) in (OpKind.MATMUL, OpKind.CONVOLUTION):
            of_weight = text_of(tensors[inputs[1]].name).split(";") if self._weight(inputs[1]) is not None else []
            return next(filter(_LAYER_OP.search, (*own, *of_weight)), op if _SAYS_NOTHING.match(own[0]) else own[0])
        named_for_op = (part for part in own if part.rpartition("/")[2].upper().startswith(op))
        return next(named_for_op, op if _SAYS_NOTHING.match(own[0]) else own[0])

    def _attributes(self, operator: Any, outputs: list[int]) -> dict[str, Any]:
        options = operator.builtinOptions or getattr(operator, "builtinOptions2", None)
        attributes: dict[str, Any] = {}
        for name, value in vars(options).items() if options else ():
            if name in _ENUMS and isinstance(value, int):
                value = names_by_number(getattr(self._file.schema, _ENUMS[name]))[value]
            plain = text_of(value) if isinstance(value, bytes) else np.asarray(value).tolist()
            attributes[re.sub("[A-Z]", r"_\g<0>", name).lower()] = plain
        units = self._file.units_of(self._subgraph.tensors[outputs[0]]) if outputs else None
        if units and units.scales is not None and units.zero_points is not None:
            attributes["output_dtype"] = units.dtype.name
            attributes["output_scale"], attributes["output_zero_point"] = (
                float(units.scales[0]),
                int(units.zero_points[0]),
            )
        return attributes


def _first_values(file: FlatBuffer, subgraph: Any) -> dict[bytes, Value]:
    """What the subgraph that runs once puts in each variable. A converter may keep its weights there."""
    handles, values = {}, {}
    for operator in subgraph.operators or ():
        op, inputs = file.op_name(operator), indices(operator.inputs)
        if op == "VAR_HANDLE":
            handles[int(operator.outputs[0])] = operator.builtinOptions.sharedName
        elif op == "ASSIGN_VARIABLE" and file.is_constant(tensor := subgraph.tensors[inputs[1]]):
            values[handles[inputs[0]]] = file.units_of(tensor).real(file.stored_value(tensor))
    return values
