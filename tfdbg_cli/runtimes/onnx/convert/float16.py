"""Converts any choice of a model's nodes to float16, with a Cast only where the two dtypes meet.

ONNX Runtime's `convert_float_to_float16` is not used. It passes values through float16 between two nodes that it keeps
in float32, its tool for removing those Casts can leave a model that does not load, and it cannot keep a node of a body.
The inputs and outputs of the model, and of each loop and branch, stay in float32.
"""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference

from tfdbg_cli.runtimes.onnx.convert.graphs import FreshNames, copy_of, drop_unused, nodes_in, set_items
from tfdbg_cli.runtimes.onnx.convert.weights import Workspace, bytes_of, is_large
from tfdbg_cli.runtimes.onnx.model.loading import bodies_of, domain_of, opsets_of
from tfdbg_cli.runtimes.onnx.model.op_kinds import is_random
from tfdbg_cli.trace.values import Value

WIDE, NARROW = TensorProto.FLOAT, TensorProto.FLOAT16
_LIMITS = np.finfo(np.float16)
# These allow float16, but they sum, sort or locate with it, and few devices have such a kernel.
_ALWAYS_WIDE = {"CumSum", "Range", "RoiAlign", "TopK", "Upsample"}
_READ_ANY_DTYPE = {"Cast", "Shape", "Size"}
_DTYPE_IN_ATTRIBUTE = {"Cast": "to", "ConstantOfShape": "value"}


@dataclass(frozen=True)
class _Narrowing:
    """The positions of the inputs and outputs that are float16 when a node is."""

    inputs: Collection[int]
    outputs: Collection[int]


@dataclass(frozen=True)
class _Weight:
    narrow: TensorProto
    fits: bool  # whether no element was clipped


class Float16Graphs:
    """Makes the mixed-precision graphs of one prepared model.

    `known_dtypes` gives the element types of tensors that ONNX cannot infer, since ops of other domains make them.
    """

    def __init__(self, model: ModelProto, workspace: Workspace, known_dtypes: Mapping[str, int]) -> None:
        self._model = copy_of(model)
        self._opset = opsets_of(model.opset_import).get("", 0)
        fed = {info.name for info in model.graph.input}
        self._originals = {
            tensor.name: tensor
            for tensor in model.graph.initializer
            if tensor.data_type == WIDE and tensor.name not in fed
        }
        self._weights = {}
        for name, tensor in self._originals.items():
            value, fits = _to_float16(workspace.read(tensor))
            self._weights[name] = _Weight(workspace.store(name, value), fits)
        self._narrowings: dict[str, _Narrowing] = {}
        self._idle_casts: set[str] = set()
        typed = copy_of(model)
        typed.graph.value_info.extend(helper.make_tensor_value_info(*entry, None) for entry in known_dtypes.items())
        self._plan(shape_inference.infer_shapes(typed).graph, ChainMap(), set())
        for node in nodes_in(self._model.graph):
            # Exporters leave Casts from float32 to float32. A chain of them trips ONNX Runtime's optimiser.
            if node.name in self._idle_casts:
                node.op_type = "Identity"
                del node.attribute[:]

    def costs(self, wide_weights: bool) -> dict[str, int]:
        def cost(name: str) -> int:
            return bytes_of(self._originals[name]) // 2 if wide_weights and name in self._originals else 0

        nodes = nodes_in(self._model.graph)
        return {node.name: sum(map(cost, node.input)) for node in nodes if node.name in self._narrowings}

    def keeping(self, kept: Collection[str], wide_weights: bool) -> ModelProto:
        """Unless `wide_weights`, a kept node's large weights are stored in float16, and widened as the model loads."""
        model = copy_of(self._model)
        narrowings = {name: narrowing for name, narrowing in self._narrowings.items() if name not in kept}
        exact = {info.name for info in model.graph.output}
        for node in nodes_in(model.graph):
            narrow = narrowings[node.name].inputs if node.name in narrowings else ()
            for position, name in enumerate(node.input):
                if name in self._weights and position not in narrow:
                    may_round = self._weights[name].fits and is_large(self._originals[name]) and not wide_weights
                    exact.update(() if may_round else [name])
        rewriter = _Rewriter(narrowings, FreshNames(model))
        held: dict[tuple[str, int], str] = {}
        rounded = self._weights.keys() - exact
        weights = [tensor for tensor in model.graph.initializer if tensor.name not in rounded]
        for name, weight in self._weights.items():
            weights.append(TensorProto())
            weights[-1].CopyFrom(weight.narrow)
            held[name, NARROW] = weights[-1].name = rewriter.fresh(f"{name}_float16") if name in exact else name
        set_items(model.graph.initializer, weights)
        rewriter.rewrite(model.graph, ChainMap(held))
        drop_unused(model)
        return model

    def _plan(self, graph: GraphProto, outer: ChainMap[str, int], from_shapes: set[str]) -> None:
        """Find how each node would be narrowed. `from_shapes` gains the tensors that are computed from shapes alone."""
        infos = (*graph.value_info, *graph.input, *graph.output)
        dtypes = outer.new_child({info.name: dtype for info in infos if (dtype := info.type.tensor_type.elem_type)})
        dtypes.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        constants = {tensor.name for tensor in graph.initializer if not is_large(tensor)}
        constants -= {name for name, weight in self._weights.items() if not weight.fits}
        for node in graph.node:
            for _, body in bodies_of(node):
                self._plan(body, dtypes, from_shapes)
            if node.op_type == "Cast" and dtypes.get(node.input[0]) == _attribute(node, "to") == WIDE:
                self._idle_casts.add(node.name)
            reads = set(filter(None, node.input))
            if node.op_type == "Constant":
                constants.update(node.output)
            elif node.op_type in ("Shape", "Size") or _is_shape_arithmetic(node, reads - constants, from_shapes):
                # Positions and sizes need whole numbers, which float16 loses past 2048. Short samples would hide that.
                from_shapes.update(node.output)
            elif narrowing := self._narrowing(node, dtypes):
                self._narrowings[node.name] = narrowing

    def _narrowing(self, node: NodeProto, dtypes: Mapping[str, int]) -> _Narrowing | None:
        """None if the node has no float32 tensor, or cannot be shown to allow float16."""
        op = node.op_type
        if domain_of(node) or bodies_of(node) or op in _ALWAYS_WIDE or is_random(op) or not defs.has(op, self._opset):
            return None
        if not all(name in dtypes for name in (*node.input, *node.output) if name):
            return None
        schema = defs.get_schema(op, self._opset)

        def formals(names: Collection[str], declared: Sequence[defs.OpSchema.FormalParameter]) -> dict[int, str | None]:
            """For each float32 tensor, its type variable, or None if that cannot be float16."""
            found = {
                at: declared[min(at, len(declared) - 1)] for at, name in enumerate(names) if dtypes.get(name) == WIDE
            }
            return {at: formal.type_str if "tensor(float16)" in formal.types else None for at, formal in found.items()}

        inputs, outputs = formals(node.input, schema.inputs), formals(node.output, schema.outputs)
        narrowed = {variable for variable in inputs.values() if variable}
        if op in _DTYPE_IN_ATTRIBUTE:
            return _Narrowing(list(inputs), [0]) if outputs else None
        if not narrowed or not narrowed.issuperset(outputs.values()):
            return None
        return _Narrowing([at for at, variable in inputs.items() if variable], list(outputs))


class _Rewriter:
    def __init__(self, narrowings: Mapping[str, _Narrowing], fresh: FreshNames) -> None:
        self._narrowings, self.fresh = narrowings, fresh

    def rewrite(self, graph: GraphProto, held: ChainMap[tuple[str, int], str]) -> None:
        """`held` gives the name under which a tensor exists in a dtype. A tensor that it lacks is as it was."""
        nodes: list[NodeProto] = []
        returned = [info.name for info in graph.output]

        def in_dtype(name: str, dtype: int, new_name: str | None = None) -> str:
            if dtype == WIDE and held.get((name, NARROW)) != name and not new_name:
                return held.get((name, WIDE), name)
            if (name, dtype) not in held:
                source = held.get((name, NARROW), name)
                held[name, dtype] = new_name or self.fresh(f"{name}_float{32 if dtype == WIDE else 16}")
                cast_name = self.fresh(f"{held[name, dtype]}_cast")
                nodes.append(helper.make_node("Cast", [source], [held[name, dtype]], cast_name, to=dtype))
            return held[name, dtype]

        for node in graph.node:
            narrowing = self._narrowings.get(node.name, _Narrowing((), ()))
            for _, body in bodies_of(node):
                self.rewrite(body, held.new_child())
            if node.op_type not in _READ_ANY_DTYPE:
                node.input[:] = [
                    in_dtype(name, NARROW if at in narrowing.inputs else WIDE) for at, name in enumerate(node.input)
                ]
            nodes.append(node)
            if narrowing.outputs and node.op_type in _DTYPE_IN_ATTRIBUTE:
                _make_float16(node)
            for at in narrowing.outputs:
                name = node.output[at]
                held[name, NARROW] = node.output[at] = self.fresh(f"{name}_float16") if name in returned else name
                if name in returned:
                    in_dtype(name, WIDE, name)
        set_items(graph.node, nodes)
        for info in graph.value_info:
            if held.get((info.name, NARROW)) == info.name:
                info.type.tensor_type.elem_type = NARROW


def _is_shape_arithmetic(node: NodeProto, variables: set[str], from_shapes: set[str]) -> bool:
    fills = (numpy_helper.to_array(attribute.t) for attribute in node.attribute if attribute.t.data_type == WIDE)
    return bool(variables) and variables <= from_shapes and all(_to_float16(fill)[1] for fill in fills)


def _attribute(node: NodeProto, name: str) -> object:
    return next((helper.get_attribute_value(field) for field in node.attribute if field.name == name), None)


def _make_float16(node: NodeProto) -> None:
    """For an op whose attribute gives the dtype of its output."""
    name = _DTYPE_IN_ATTRIBUTE[node.op_type]
    value: int | TensorProto = NARROW
    if name == "value":
        fill = _attribute(node, name)
        value = numpy_helper.from_array(
            _to_float16(numpy_helper.to_array(fill) if isinstance(fill, TensorProto) else np.zeros(1, np.float32))[0]
        )
    set_items(
        node.attribute, [*(field for field in node.attribute if field.name != name), helper.make_attribute(name, value)]
    )


def _to_float16(value: Value) -> tuple[Value, bool]:
    """The value, and whether it fits. A finite mask stays finite, and an epsilon stays above 0."""
    with np.errstate(all="ignore"):
        narrow = np.asarray(value.astype(np.float16))
    overflowed, flushed = np.isinf(narrow) & np.isfinite(value), (narrow == 0) & (value != 0)
    narrow[overflowed] = np.copysign(_LIMITS.max, value[overflowed])
    narrow[flushed] = np.copysign(_LIMITS.smallest_subnormal, value[flushed])
    return narrow, not overflowed.any()
