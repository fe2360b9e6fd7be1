"""Catches, in one pass at nearly full speed, a NaN that a later op would swallow.

The optimised graph is loaded again with a sum of each tensor that might be the last to hold a NaN. The kernels are the
same, so the results are too. A sum keeps NaN, which ReduceMax drops, but Inf - Inf makes one too: a replay confirms.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from tfdbg_cli.runtimes.onnx.model.loading import bodies_of
from tfdbg_cli.runtimes.onnx.ort.host import OrtHost
from tfdbg_cli.runtimes.onnx.ort.optimized import saving_session, without_weights
from tfdbg_cli.runtimes.onnx.ort.session import DATA_FOLDER_KEY, UNOPTIMIZED
from tfdbg_cli.trace.op_kind import OpKind

# A NaN anywhere in the first input of these reaches their first output; in any input, for the second group.
_KEEP_FIRST = {"Flatten", "Gemm", "Identity", "LayerNormalization", "Neg", "ReduceMean", "ReduceSum", "Reshape"}
_KEEP_FIRST |= {"SimplifiedLayerNormalization", "SkipLayerNormalization", "Sqrt", "Squeeze", "Transpose", "Unsqueeze"}
_KEEP_ANY = {"Add", "Concat", "Div", "FusedMatMul", "MatMul", "Mul", "Sub", "Sum"}
_SUMMED_AS_IS = ("tensor(float)", "tensor(double)")


class Probes:
    """Raises if the model cannot be probed."""

    def __init__(self, host: OrtHost) -> None:
        program = host.engine.program
        if any(node.kind is OpKind.RANDOM for node in program.nodes):
            raise ValueError("another session would draw other numbers")
        if any(bodies_of(step.proto) for step in program.steps.values()):
            raise ValueError("a body's tensors cannot be outputs")
        with saving_session(host, program.model.whole()) as (_, path):
            model = onnx.load(path, load_external_data=False)
            self._names = _add_sums(model.graph, _types(host, model, _exposed(model.graph)))
            self._session = host.twin(
                model.SerializeToString(),
                {DATA_FOLDER_KEY: str(path.parent)},
                graph_optimization_level=UNOPTIMIZED,
                execution_order=onnxruntime.ExecutionOrder.PRIORITY_BASED,  # sums a tensor while it is in the cache
            )

    def run(self, names: Sequence[str], feed: Mapping[str, Any]) -> tuple[Sequence[Any], bool]:
        """The outputs, and whether any tensor may have held a NaN."""
        results = self._session.run([*names, *self._names], feed)
        return results[: len(names)], bool(np.isnan(results[len(names) :]).any())


def _exposed(graph: GraphProto) -> list[str]:
    """Tensors with no reader that is sure to pass a NaN on."""
    passed_on = {node.input[0] for node in graph.node if node.op_type in _KEEP_FIRST}
    passed_on |= {name for node in graph.node if node.op_type in _KEEP_ANY for name in node.input}
    names = [*(info.name for info in graph.input), *(name for node in graph.node for name in node.output)]
    return [name for name in names if name and name not in passed_on]


def _types(host: OrtHost, model: ModelProto, names: Sequence[str]) -> dict[str, str]:
    """Only the runtime can infer types through its own fused ops."""
    light = without_weights(model)
    declared = {info.name for info in light.graph.output}
    light.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in declared)
    session = host.twin(light.SerializeToString(), graph_optimization_level=UNOPTIMIZED, intra_op_num_threads=1)
    types = {info.name: info.type for info in session.get_outputs()}
    return {name: types[name] for name in names}


def _add_sums(graph: GraphProto, types: Mapping[str, str]) -> list[str]:
    sums: list[str] = []

    def probe(names: Sequence[str]) -> list[onnx.NodeProto]:
        nodes = []
        for name in names:
            kind = types.get(name, "")
            if not kind.startswith(("tensor(float", "tensor(bfloat", "tensor(double")):
                continue
            sums.append(f"tfdbg_sum_{len(sums)}")
            if kind not in _SUMMED_AS_IS:
                nodes.append(helper.make_node("Cast", [name], [name := f"{sums[-1]}_input"], to=TensorProto.FLOAT))
            nodes.append(helper.make_node("ReduceSum", [name], [sums[-1]], keepdims=0))
        return nodes

    nodes = probe([info.name for info in graph.input])
    for node in graph.node:
        nodes += [node, *probe(node.output)]
    ordered = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(ordered.node)
    graph.output.extend(ValueInfoProto(name=name) for name in sums)
    return sums
