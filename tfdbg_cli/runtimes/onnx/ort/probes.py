"""Catches, in one pass at nearly full speed, a NaN or an overflow that a later op would swallow.

The optimised graph is loaded again, with an extra output for each tensor that might be the last to hold a NaN: its sum.
The kernels are the same, so the results are too. A sum keeps NaN, which ReduceMax drops. But a sum of Inf and -Inf is
NaN as well, so a replay confirms each hit. An Inf counts only where a division or the like reads it, since masks are
full of them.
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
from tfdbg_cli.trace.ops.kinds import OpKind

# A NaN anywhere in the first input of these ops reaches their first output.
_KEEP_FIRST = {"Flatten", "Gemm", "Identity", "LayerNormalization", "Neg", "ReduceMean", "ReduceSum", "Reshape"}
_KEEP_FIRST |= {"SimplifiedLayerNormalization", "SkipLayerNormalization", "Sqrt", "Squeeze", "Transpose", "Unsqueeze"}
# A NaN in any input of these ops reaches their output.
_KEEP_ANY = {"Add", "Concat", "Div", "FusedMatMul", "MatMul", "Mul", "Sub", "Sum"}
# These can make a wrong finite number of an Inf in the input at this position.
_SWALLOW_INF = {"Div": 1, "Reciprocal": 0, "Pow": 0, "Clip": 0, "Min": 0}
# These square their first input, and divide by a sum of the squares that may have overflowed.
_DIVIDE_BY_SQUARES = {"LayerNormalization", "SimplifiedLayerNormalization"}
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
            last_nan, divisors, squared = _may_hold_last_nan(model.graph), *_may_hold_last_inf(model.graph)
            types = _types(cloner, model, list(dict.fromkeys([*last_nan, *divisors, *squared])))
            sums = _add_sums(model.graph, types, squared)
            self._names = list(sums.values())
            self._must_be_finite = np.array([name in divisors or name in squared for name in sums], bool)
            self._session = cloner.clone(
                model.SerializeToString(),
                {DATA_FOLDER_KEY: str(path.parent)},
                graph_optimization_level=UNOPTIMIZED,
                execution_order=onnxruntime.ExecutionOrder.PRIORITY_BASED,  # sums a tensor while it is in the cache
            )

    def run(self, names: Sequence[str], feed: Feed) -> tuple[Sequence[Native], bool]:
        """The outputs, and whether any tensor may have held a NaN, or an Inf that was swallowed."""
        results = self._session.run([*names, *self._names], feed)
        sums = np.array(results[len(names) :], np.float64)
        return results[: len(names)], bool((np.isnan(sums) | (np.isinf(sums) & self._must_be_finite)).any())


def _may_hold_last_nan(graph: GraphProto) -> list[str]:
    """Tensors with no reader that is sure to pass a NaN on."""
    passed_on = {node.input[0] for node in graph.node if node.op_type in _KEEP_FIRST}
    passed_on |= {name for node in graph.node if node.op_type in _KEEP_ANY for name in node.input}
    names = [*(info.name for info in graph.input), *(name for node in graph.node for name in node.output)]
    return [name for name in names if name and name not in passed_on]


def _may_hold_last_inf(graph: GraphProto) -> tuple[set[str], set[str]]:
    """Tensors whose Inf a reader may swallow, and tensors whose squares a reader may let overflow unseen."""
    computed = {name for node in graph.node for name in node.output}
    divisors = {node.input[_SWALLOW_INF[node.op_type]] for node in graph.node if node.op_type in _SWALLOW_INF}
    squared = {node.input[0] for node in graph.node if node.op_type in _DIVIDE_BY_SQUARES}
    return divisors & computed, squared & (computed | {info.name for info in graph.input})


def _types(cloner: SessionCloner, model: ModelProto, names: Sequence[str]) -> dict[str, str]:
    """Only the runtime can infer types through its own fused ops."""
    light = without_weights(model)
    declared = {info.name for info in light.graph.output}
    light.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in declared)
    session = cloner.clone(light.SerializeToString(), graph_optimization_level=UNOPTIMIZED, intra_op_num_threads=1)
    types = {info.name: info.type for info in session.get_outputs()}
    return {name: types[name] for name in names}


def _add_sums(graph: GraphProto, types: Mapping[str, str], squared: set[str]) -> dict[str, str]:
    """Returns the name of each tensor's sum. For a tensor in `squared`, it is the sum of the squares."""
    sums: dict[str, str] = {}

    def probe(names: Sequence[str]) -> list[onnx.NodeProto]:
        nodes = []
        for name in names:
            kind = types.get(name, "")
            if not kind.startswith(("tensor(float", "tensor(bfloat", "tensor(double")):
                continue
            total = sums[name] = f"tfdbg_sum_{len(sums)}"
            reduction = "ReduceSumSquare" if name in squared else "ReduceSum"
            if kind not in _SUMMED_AS_IS:
                nodes.append(helper.make_node("Cast", [name], [name := f"{total}_input"], to=TensorProto.FLOAT))
            nodes.append(helper.make_node(reduction, [name], [total], keepdims=0))
        return nodes

    nodes = probe([info.name for info in graph.input])
    for node in graph.node:
        nodes += [node, *probe(node.output)]
    ordered = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(ordered.node)
    graph.output.extend(ValueInfoProto(name=name) for name in sums.values())
    return sums
