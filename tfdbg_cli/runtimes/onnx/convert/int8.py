"""Quantises a prepared model once with ONNX Runtime's quantiser, and then splices float32 nodes back into the result.

A kept node reads the original tensors and weights. With the quantiser's `nodes_to_exclude`, it would still read an
input that was rounded for a neighbour, and each choice of nodes would quantise every weight again.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, version_converter
from onnxruntime import quantization

from tfdbg_cli.runtimes.onnx.convert.graphs import (
    FreshNames,
    copy_of,
    drop_unused,
    needed_nodes,
    nodes_in,
    rename_reads,
    set_items,
)
from tfdbg_cli.runtimes.onnx.convert.weights import Workspace, bytes_of
from tfdbg_cli.runtimes.onnx.model.loading import graphs_in, opsets_of
from tfdbg_cli.trace.conversion import Scheme, Values

# For each op that the quantiser knows, the position of its main weight.
_PRODUCTS = {"MatMul": 1, "Gemm": 1}
# A dynamic convolution is slower than a float32 one on a CPU, so convolutions are left to the static schemes.
_DYNAMIC_LAYERS = {**_PRODUCTS, "Gather": 0, "LSTM": 1, "Attention": 1, "EmbedLayerNormalization": 2}
_STATIC_LAYERS = {**_PRODUCTS, "Gather": 0, "Conv": 1, "ConvTranspose": 1}
# These run in int8 after a convolution, so that the data need not go back to float32 between two of them.
_BETWEEN_CONVOLUTIONS = {"Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Add", "Concat"}
_FIRST_DYNAMIC_OPSET, _FIRST_PER_CHANNEL_OPSET = 11, 13


class DynamicGraphs:
    """Each layer takes the scale of its input as it runs, so each has a replacement that does not depend on the rest.

    The quantiser is given the layers side by side in one flat graph, which also reaches those in loops and branches.
    """

    def __init__(self, model: ModelProto, workspace: Workspace, scheme: Scheme) -> None:
        self._model = model = _in_opset(model, _FIRST_DYNAMIC_OPSET)
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        layers = [node for node in nodes_in(model.graph) if _weight_of(node, _DYNAMIC_LAYERS, model.graph, weights)]
        self.costs: dict[str, int] = {}
        self._replacements: dict[str, list[NodeProto]] = {}
        if not layers:
            return
        flat, real_names = _side_by_side(model, layers, weights)
        output = workspace.new_path()
        with _quietly():
            quantization.quantize_dynamic(
                workspace.write(flat),
                output,
                [*_DYNAMIC_LAYERS],
                scheme.per_channel,
                reduce_range=scheme.weight_bits == 7,
                use_external_data_format=True,
            )
        quantized = onnx.load_model(output, load_external_data=False)
        self._weights = [tensor for tensor in quantized.graph.initializer if tensor.name not in weights]
        self._opsets = [opset for opset in quantized.opset_import if opset.domain not in opsets_of(model.opset_import)]
        for layer in flat.graph.node:
            nodes = needed_nodes(quantized.graph.node, layer.output)
            dropped = weights.keys() & set(layer.input) - {name for node in nodes for name in node.input}
            if dropped:
                self._replacements[layer.name] = nodes
                self.costs[layer.name] = sum(bytes_of(weights[name]) for name in dropped) * 3 // 4
        rename_reads(quantized.graph.node, real_names)
        for node in quantized.graph.node:
            node.output[:] = [real_names.get(name, name) for name in node.output]

    def keeping(self, kept: Collection[str]) -> ModelProto:
        model = copy_of(self._model)
        for graph in reversed(list(graphs_in(model.graph))):
            nodes = ([node] if node.name in kept else self._replacements.get(node.name, [node]) for node in graph.node)
            # Layers with one weight share the nodes that prepare it.
            set_items(graph.node, {tuple(node.output): node for group in nodes for node in group}.values())
        model.graph.initializer.extend(self._weights)
        model.opset_import.extend(self._opsets)
        drop_unused(model)
        return model


class StaticGraphs:
    """In the QDQ format, whose nodes keep their names and read their inputs through a DequantizeLinear.

    The quantiser does not calibrate loops and branches, so their nodes stay in float32.
    """

    def __init__(self, model: ModelProto, workspace: Workspace, scheme: Scheme, feeds: Sequence[Values]) -> None:
        model = _in_opset(model, _FIRST_PER_CHANNEL_OPSET)
        self.costs = _static_costs(model.graph)
        if not self.costs:
            return
        self._output_copies = _copy_outputs(model)
        self._weights = list(model.graph.initializer)
        self._inputs = {node.name: list(node.input) for node in model.graph.node}
        layers = [node for node in model.graph.node if node.name in self.costs]
        # An int8 product can give float32. Any other op runs in int8 only if its readers take its rounded output.
        self._makers = {node.output[0]: node.name for node in layers if node.op_type not in _PRODUCTS}
        output = workspace.new_path()
        with _quietly():
            quantization.quantize_static(
                workspace.write(model),
                output,
                _Calibration(feeds),
                op_types_to_quantize=sorted({node.op_type for node in layers}),
                per_channel=scheme.per_channel,
                reduce_range=scheme.weight_bits == 7,
                nodes_to_quantize=list(self.costs),
                use_external_data_format=True,
                extra_options={"QDQKeepRemovableActivations": True, "OpTypesToExcludeOutputQuantization": [*_PRODUCTS]},
            )
        self._quantized = onnx.load_model(output, load_external_data=False)
        set_items(self._quantized.graph.value_info, model.graph.value_info)
        self._rename_replaced_weights()

    def _rename_replaced_weights(self) -> None:
        """The quantiser gives a bias's name to its rounded value, so the original needs another."""
        made, fresh = {name for node in self._quantized.graph.node for name in node.output}, FreshNames(self._quantized)
        renamed = {weight.name: fresh(f"{weight.name}_float32") for weight in self._weights if weight.name in made}
        for weight in self._weights:
            weight.name = renamed.get(weight.name, weight.name)
        for names in self._inputs.values():
            names[:] = [renamed.get(name, name) for name in names]

    def keeping(self, kept: Collection[str]) -> ModelProto:
        model = copy_of(self._quantized)
        for node in model.graph.node:
            if node.name not in self._inputs or (node.name in self.costs and node.name not in kept):
                continue
            is_exact = node.name in kept or node.name in self._output_copies
            for at, name in enumerate(self._inputs[node.name]):
                if is_exact or name not in self._makers or self._makers[name] in kept:
                    node.input[at] = name
        present = {tensor.name for tensor in model.graph.initializer}
        model.graph.initializer.extend(tensor for tensor in self._weights if tensor.name not in present)
        drop_unused(model)
        return model


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Values]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Values | None:
        return next(self._feeds, None)


def _weight_of(
    node: NodeProto, layers: Mapping[str, int], graph: GraphProto, weights: Mapping[str, TensorProto]
) -> TensorProto | None:
    """The float32 matrix or kernel of a layer that can be quantised."""
    position = layers.get(node.op_type, len(node.input))
    weight = weights.get(node.input[position]) if position < len(node.input) else None
    if weight is None or weight.data_type != TensorProto.FLOAT or len(weight.dims) < 2:
        return None
    return None if any(info.name == weight.name for info in graph.input) else weight


def _side_by_side(
    model: ModelProto, layers: Sequence[NodeProto], weights: Mapping[str, TensorProto]
) -> tuple[ModelProto, dict[str, str]]:
    """A model in which each layer has inputs and outputs of its own, and the real names of those."""
    flat = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=GraphProto(name="layers"))
    graph, fresh, real_names = flat.graph, FreshNames(model), {}
    graph.node.extend(layers)
    for node in graph.node:
        for names, infos, role in ((node.input, graph.input, "input"), (node.output, graph.output, "output")):
            for at, name in enumerate(names):
                if name and name not in weights:
                    names[at] = fresh(f"{node.name}_{role}")
                    real_names[names[at]] = name
                    infos.append(helper.make_tensor_value_info(names[at], TensorProto.FLOAT, None))
    read = {name for node in layers for name in node.input}
    graph.initializer.extend(tensor for name, tensor in weights.items() if name in read)
    return flat, real_names


def _static_costs(graph: GraphProto) -> dict[str, int]:
    weights = {tensor.name: tensor for tensor in graph.initializer}
    costs, convolved = {}, set[str]()
    for node in graph.node:
        if weight := _weight_of(node, _STATIC_LAYERS, graph, weights):
            costs[node.name] = bytes_of(weight) * 3 // 4
            convolved.update(node.output if "Conv" in node.op_type else ())
        elif node.op_type in _BETWEEN_CONVOLUTIONS and convolved.issuperset(
            node.input[:1] if node.op_type == "Clip" else node.input
        ):
            costs[node.name] = 0
            convolved.add(node.output[0])
    return costs


def _copy_outputs(model: ModelProto) -> set[str]:
    """Make each result by an Identity, which can read it unrounded. Returns the names of those nodes."""
    graph, fresh = model.graph, FreshNames(model)
    made = {name for node in graph.node for name in node.output}
    inner = {info.name: fresh(f"{info.name}_unrounded") for info in graph.output if info.name in made}
    rename_reads(nodes_in(graph), inner)
    for node in graph.node:
        node.output[:] = [inner.get(name, name) for name in node.output]
    copies = [helper.make_node("Identity", [source], [name], fresh(f"{name}_copy")) for name, source in inner.items()]
    graph.node.extend(copies)
    return {node.name for node in copies}


def _in_opset(model: ModelProto, least: int) -> ModelProto:
    """A copy whose operator set is at least this one."""
    if opsets_of(model.opset_import).get("", least) >= least:
        return copy_of(model)
    newer = version_converter.convert_version(model, least)
    fresh = FreshNames(newer)
    for node in nodes_in(newer.graph):
        node.name = node.name or fresh(node.op_type)
    set_items(newer.graph.value_info, model.graph.value_info)
    return newer


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser gives advice on the root logger, which would also set up logging for a program that has not."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    root.addFilter(reject := logging.Filter("nothing"))
    try:
        yield
    finally:
        root.removeFilter(reject)
        root.removeHandler(handler)
