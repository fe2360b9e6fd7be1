"""Catches, in one pass at nearly full speed, a NaN that a later op would swallow.

The optimised graph is loaded again, with an extra output for each tensor that might be the last to hold a NaN: its sum.
The kernels are the same, so the results are too. A sum keeps NaN, which ReduceMax drops. But a sum of Inf and -Inf is
NaN as well, so a replay confirms each hit.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from tfdbg_cli.runtimes.onnx.backend import Feed, Native
from tfdbg_cli.runtimes.onnx.model.loading import bodies_of
from tfdbg_cli.runtimes.onnx.ort.optimized import saving_session, without_weights
from tfdbg_cli.runtimes.onnx.ort.session import DATA_FOLDER_KEY, UNOPTIMIZED, SessionCloner
from tfdbg_cli.runtimes.onnx.replay.program import Program
from tfdbg_cli.trace.op_kind import OpKind

# A NaN anywhere in the first input of these ops reaches their first output.
_KEEP_FIRST = {"Flatten", "Gemm", "Identity", "LayerNormalization", "Neg", "ReduceMean", "ReduceSum", "Reshape"}
_KEEP_FIRST |= {"SimplifiedLayerNormalization", "SkipLayerNormalization", "Sqrt", "Squeeze", "Transpose", "Unsqueeze"}
# A NaN in any input of these ops reaches their output.
_KEEP_ANY = {"Add", "Concat", "Div", "FusedMatMul", "MatMul", "Mul", "Sub", "Sum"}
_SUMMED_AS_IS = ("tensor(float)", "tensor(double)")


class Probes:
    """A clone of the program's session with the extra outputs. Making one raises if the model cannot be probed."""

    def __init__(self, cloner: SessionCloner, program: Program) -> None:
        if any(node.kind is OpKind.RANDOM for node in program.nodes):
            raise ValueError("another session would draw other numbers")
        if any(bodies_of(instruction.proto) for instruction in program.instructions.values()):
            raise ValueError("a body's tensors cannot be outputs")
        with saving_session(cloner, program.model.whole()) as (_, path):
            model = onnx.load(path, load_external_data=False)
            self._names = _add_sums(model.graph, _types(cloner, model, _may_hold_last_nan(model.graph)))
            self._session = cloner.clone(
                model.SerializeToString(),
                {DATA_FOLDER_KEY: str(path.parent)},
                graph_optimization_level=UNOPTIMIZED,
                execution_order=onnxruntime.ExecutionOrder.PRIORITY_BASED,  # sums a tensor while it is in the cache
            )

    def run(self, names: Sequence[str], feed: Feed) -> tuple[Sequence[Native], bool]:
        """The outputs, and whether any tensor may have held a NaN."""
        results = self._session.run([*names, *self._names], feed)
        return results[: len(names)], bool(np.isnan(results[len(names) :]).any())


def _may_hold_last_nan(graph: GraphProto) -> list[str]:
    """Tensors with no reader that is sure to pass a NaN on."""
    passed_on = {node.input[0] for node in graph.node if node.op_type in _KEEP_FIRST}
    passed_on |= {name for node in graph.node if node.op_type in _KEEP_ANY for name in node.input}
    names = [*(info.name for info in graph.input), *(name for node in graph.node for name in node.output)]
    return [name for name in names if name and name not in passed_on]


def _types(cloner: SessionCloner, model: ModelProto, names: Sequence[str]) -> dict[str, str]:
    """Only the runtime can infer types through its own fused ops."""
    light = without_weights(model)
    declared = {info.name for info in light.graph.output}
    light.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in declared)
    session = cloner.clone(light.SerializeToString(), graph_optimization_level=UNOPTIMIZED, intra_op_num_threads=1)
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
