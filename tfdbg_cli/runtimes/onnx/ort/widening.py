"""Finds the float16 nodes that ONNX Runtime computes in float32."""

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from tfdbg_cli.runtimes.onnx.model.loading import graphs_in
from tfdbg_cli.runtimes.onnx.ort.optimized import WIDENED, saving_session, without_weights
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, SessionCloner
from tfdbg_cli.runtimes.onnx.replay.program import Instruction, Program
from tfdbg_cli.runtimes.onnx.replay.widening import Widening
from tfdbg_cli.trace.ops.kinds import OpKind


def find_widened(cloner: SessionCloner, program: Program) -> Mapping[Instruction, Widening]:
    """Empty if the runtime cannot save its graph. The replay then rounds at every node, and shows any mismatch."""
    model = program.model.proto
    try:
        with saving_session(cloner, without_weights(model), graph_optimization_level=UNOPTIMIZED) as (_, path):
            real = [node for graph in graphs_in(onnx.load(path, load_external_data=False).graph) for node in graph.node]
    except Exception:
        return {}
    inputs_of = {node.name: list(node.input) for node in real}
    widened = {name for node in real for name in node.output if name.startswith(WIDENED)}
    cast_up = {name for node in real if node.name.startswith(WIDENED) for name in node.output}
    if not widened:
        return {}
    found = {}
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        instruction = program.instructions.get(node.name)
        if instruction is None or instruction.node.kind in (OpKind.CONTROL, OpKind.CONSTANT, OpKind.RANDOM):
            continue
        outputs = [WIDENED + name for name in node.output if name]
        if node.op_type == "Cast":
            wide = [instruction.node.attributes.get("to") == TensorProto.FLOAT16 and outputs[0] not in cast_up]
            reads_wide = inputs_of.get(node.name) != list(node.input)  # it may have been dropped as redundant
        else:
            wide = [name in widened and name not in cast_up for name in outputs]
            if node.name not in inputs_of and not all(wide):
                continue  # the runtime expanded it into several nodes, some of which round to float16
            reads_wide = any(wide) or any(name in widened for name in inputs_of.get(node.name, ()))
        if reads_wide or any(wide):
            found[instruction] = Widening(reads_wide, wide)
    return found
