"""Runs the optimised graph again, to place a NaN or an Inf that the model's own nodes do not make."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx

from tfdbg_cli.runtimes.graph.optimized import add_optimized_path
from tfdbg_cli.runtimes.graph.replay import Replays
from tfdbg_cli.runtimes.graph.tracer import Memo
from tfdbg_cli.runtimes.onnx.backend import Backend
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.model.loading import graphs_in
from tfdbg_cli.runtimes.onnx.ort.fusion import KernelMap
from tfdbg_cli.runtimes.onnx.ort.optimized import optimized_session
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, SessionCloner
from tfdbg_cli.runtimes.onnx.ort.values import run_values
from tfdbg_cli.runtimes.onnx.replay.program import Program
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.faults import adds_nonfinite
from tfdbg_cli.trace.model import MAIN_NODE, OPTIMIZED_SCOPE, STANDS_FOR, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Graph, Run
from tfdbg_cli.trace.values import Value


def place_fused_fault(
    cloner: SessionCloner, program: Program, backend_of: Callable[..., Backend], run: Run, results: Sequence[Tensor]
) -> None:
    """Try the optimised graph kernel by kernel, and then whole with every tensor tapped, which needs more memory.

    If neither has the fault, the run gets a notice that says whether turning fusion off makes it go.
    `backend_of` makes a backend from a session and its source.
    """
    if any(execution.node.kind is OpKind.RANDOM for execution in run.executions):
        # Another pass would draw other numbers again, so a fault in it would be no evidence against fusion.
        run.notice("The model has random ops, so the real run may have drawn other numbers than the replay.")
        return
    names = [result.name for result in results]
    feed = {name: tensor.value() for name, tensor in run.feeds.items()}
    # This copy of the model has our names for its nodes, which the kernels then inherit.
    with optimized_session(cloner, program.model.whole()) as (session, source):
        optimized = backend_of(session, source)
        saved = onnx.load_model_from_string(source.view().tobytes())
        nodes = _nodes_of_kernels(program, saved.graph, optimized.replay.program)
        call = OnnxCall(optimized, names, feed, lambda: run_values(session, names, feed))
        traced, faulty = _trace(call, run, results, {})
        if not faulty and _has_fault(results, call.run()):
            traced, faulty = _trace(
                call, run, results, _tapped(SessionCloner(session, source), optimized.replay.program, saved, feed)
            )
    if faulty:
        add_optimized_path(run, traced, faulty, nodes)
        return
    unfused = cloner.clone(cloner.source.loadable(), graph_optimization_level=UNOPTIMIZED)
    outcome = "has it too" if _has_fault(results, run_values(unfused, names, feed)) else "does not have it"
    run.notice(f"The optimised graph did not repeat the fault. With fusion off, the whole model {outcome}.")


def _trace(call: OnnxCall, run: Run, results: Sequence[Tensor], known: Memo) -> tuple[Run, dict[Tensor, Tensor]]:
    """A run of the optimised graph, and its faulty outputs by the results that they stand for."""
    weights = {name: Tensor.of(name, value, Role.WEIGHT) for name, value in call.weights().items()}
    traced = Run(run.runtime, feeds=run.feeds, load_graph=lambda: Graph(call.nodes(), weights))
    traced.store.budget = run.store.budget
    outputs = Replays(call, known).trace(traced, Plan(Level.VALUES), None)
    return traced, {result: outputs[result.name] for result in results if _repeats(result, outputs[result.name])}


def _repeats(result: Tensor, output: Tensor) -> bool:
    """Whether another pass has the result's fault. The result's alias is its value in the replay."""
    return adds_nonfinite(output, result.aliases[0].tensor)


def _has_fault(results: Sequence[Tensor], values: Sequence[Value]) -> bool:
    return any(_repeats(result, Tensor.of(result.name, value)) for result, value in zip(results, values, strict=True))


def _tapped(cloner: SessionCloner, optimized: Program, saved: onnx.ModelProto, feed: Mapping[str, Value]) -> Memo:
    """The outputs of each kernel in one call of the whole graph. It is fused already, so taps stop no fusion."""
    kernels = [instruction.node for instruction in optimized.main.instructions if not instruction.bodies]
    names = [name for kernel in kernels for name in kernel.outputs]
    returned = {info.name for info in saved.graph.output}
    saved.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in returned)
    session = cloner.clone(saved.SerializeToString(), graph_optimization_level=UNOPTIMIZED)
    values = dict(zip(names, run_values(session, names, feed), strict=True))
    return {(kernel.name, ()): [values[name] for name in kernel.outputs] for kernel in kernels}


def _nodes_of_kernels(program: Program, saved: onnx.GraphProto, optimized: Program) -> dict[Node, Node]:
    """For each kernel, a node that says which of the model's nodes it stands for."""
    kernel_map = KernelMap(program, saved)
    # Reading a graph renames its nodes, so the map goes by the graph as it was saved.
    as_saved, as_read = (
        [kernel for graph in graphs_in(root) for kernel in graph.node] for root in (saved, optimized.model.proto.graph)
    )
    groups = {
        read.name: kernel_map.nodes_of(kernel.name, kernel.op_type)
        for kernel, read in zip(as_saved, as_read, strict=True)
    }
    return {
        kernel: _standing_for(kernel, [program.instructions[name].node for name in groups.get(kernel.name, ())])
        for kernel in optimized.nodes
    }


def _standing_for(kernel: Node, nodes: Sequence[Node]) -> Node:
    """The main node is the one that the kernel is named after, as MatMul for FusedMatMul, or else the last."""
    namesakes = [node for node in nodes if kernel.op.endswith(node.op)]
    main = max(namesakes, key=lambda node: len(node.op), default=nodes[-1] if nodes else kernel)
    attributes = {**kernel.attributes, STANDS_FOR: [node.name for node in nodes], MAIN_NODE: main.name}
    name = f"{OPTIMIZED_SCOPE}/{kernel.name.rstrip('/')}"
    return replace(kernel, name=name, inputs=(), outputs=(), attributes=attributes, stack=main.stack)
