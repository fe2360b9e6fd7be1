"""The kernels of one function and the tensors between them, learned by watching it run."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import tvm

from tfdbg_cli.runtimes.tvm import kernels
from tfdbg_cli.runtimes.tvm.launches import BufferKey, Launch, Native, key_of, view
from tfdbg_cli.runtimes.tvm.onnx_names import Binding, ImportedGraph, Matcher, fingerprint
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.values import Value


@dataclass(eq=False)
class Edge:
    """A tensor of the function: a feed, a weight or a kernel's output."""

    name: str = ""
    weight: Value | None = None


@dataclass(eq=False)
class Kernel:
    symbol: str
    inputs: Sequence[Edge]
    outputs: Sequence[Edge]
    shape: tuple[int, ...]  # of its first output
    node: Node


class KernelGraph:
    """The graph of one function for one set of input shapes. It grows when a call takes a new branch."""

    def __init__(self, feed_names: Sequence[str]) -> None:
        self._names = UniqueNames()
        self.feeds = [Edge(self._names.claim(name)) for name in feed_names]
        self.weights: dict[BufferKey, Edge] = {}
        self.kernels: dict[tuple[str, tuple[Edge, ...], int], Kernel] = {}
        self.output_names: Sequence[str] = ()
        self.notices: list[str] = []
        self.bytes = 0  # of all its kernels' outputs, at four bytes an element
        self.is_named = False

    def name(self, results: Sequence[Edge], graphs: Sequence[ImportedGraph]) -> None:
        """Name everything, once the first call has been seen. A kernel that appears later keeps TVM's name."""
        tried = [(self._match(graph), graph) for graph in graphs]
        matches, graph = max(tried, key=lambda attempt: len(attempt[0]), default=({}, None))
        # Another model can share a first layer, but not most of its kernels.
        if graph and 2 * len(matches) > len(self.kernels):
            self._take_onnx_names(matches, graph)
        for position, edge in enumerate(results):
            edge.name = edge.name or self._names.claim("output" if len(results) == 1 else f"output/{position}")
        self.output_names = list(map(UniqueNames().claim, (edge.name for edge in results)))
        for kernel in self.kernels.values():
            self.complete(kernel)
        self.is_named = True

    def complete(self, kernel: Kernel) -> None:
        """Give a default name to the kernel, and to each of its tensors, if it has none."""
        node = kernel.node
        node.name = node.name or self._names.claim(node.op)
        for slot, edge in enumerate(kernel.outputs):
            edge.name = edge.name or (node.name if len(kernel.outputs) == 1 else f"{node.name}:{slot}")
        for edge in kernel.inputs:
            edge.name = edge.name or self._names.claim("weight")
        node.inputs, node.outputs = [edge.name for edge in kernel.inputs], [edge.name for edge in kernel.outputs]

    def _match(self, graph: ImportedGraph) -> dict[Kernel, Sequence[Binding]]:
        matcher, matches = Matcher(graph), {}
        bindings = {edge: graph.inputs[edge.name] for edge in self.feeds if edge.name in graph.inputs}
        for kernel in self.kernels.values():
            inputs = [bindings[edge] for edge in kernel.inputs if edge in bindings]
            weights = [fingerprint(edge.weight) for edge in kernel.inputs if edge.weight is not None]
            if group := matcher.match(kernel.symbol, inputs, weights, kernel.shape):
                matches[kernel] = group
                bindings |= dict.fromkeys(kernel.outputs, group[-1])
        return matches

    def _take_onnx_names(self, matches: dict[Kernel, Sequence[Binding]], graph: ImportedGraph) -> None:
        node_names = UniqueNames()
        for kernel, group in matches.items():
            node, last = kernel.node, group[-1]
            if not last.node:
                continue
            covered = list(dict.fromkeys(binding.node for binding in group))
            node.attributes = {**node.attributes, "onnx_nodes": covered}
            node.name = node_names.claim(last.node if last.tensors else f"{last.node}/{last.op}")
            self._names.claim(node.name)
            if len(group) == 1:
                node.axes, node.kind = last.axes, kernels.op_kind_of(node.op, len(kernel.inputs), last.axes)
            if last.tensors and len(covered) == 1:
                node.op = last.node_op
            for slot, edge in enumerate(kernel.outputs):
                edge.name = last.tensors.get(slot, "")
                self._names.claim(edge.name)
        for edge in self.weights.values():
            if edge.weight is not None and (name := graph.weight_names.get(fingerprint(edge.weight))):
                edge.name = self._names.claim(name)
        if missing := len(self.kernels) - len(matches):
            self.notices.append(f"{missing} of {len(self.kernels)} kernels match no ONNX node, and keep TVM's names.")


class CallCursor:
    """Follows one call through a kernel graph, and adds the kernels and weights that the graph lacks."""

    def __init__(self, kernel_graph: KernelGraph, feeds: Sequence[Native]) -> None:
        self._kernel_graph = kernel_graph
        self._at: dict[int, dict[tuple[int, ...], Edge]] = {}  # by address, then shape
        self._seen: Counter[tuple[str, tuple[Edge, ...]]] = Counter()
        for tensor, edge in zip(feeds, kernel_graph.feeds, strict=True):
            address, shape = key_of(tensor)
            self._at.setdefault(address, {})[shape] = edge

    def edge_of(self, tensor: Native) -> Edge:
        """Anything that the call was not given and did not make is a weight."""
        address, shape = key = key_of(tensor)
        if edge := self._at.get(address, {}).get(shape) or self._kernel_graph.weights.get(key):
            return edge
        self._kernel_graph.weights[key] = Edge(weight=view(tensor))
        return self._kernel_graph.weights[key]

    def kernel_of(self, launch: Launch) -> Kernel:
        kernel_graph, inputs = self._kernel_graph, tuple(map(self.edge_of, launch.inputs))
        self._seen[launch.symbol, inputs] += 1
        key = launch.symbol, inputs, self._seen[launch.symbol, inputs]
        if key not in kernel_graph.kernels or len(kernel_graph.kernels[key].outputs) != len(launch.outputs):
            op, outputs = kernels.op_of(launch.symbol), launch.outputs
            node = Node("", op, kernels.op_kind_of(op, len(inputs), None), attributes={"kernel": launch.symbol})
            shape = tuple(outputs[0].shape) if outputs else ()
            kernel_graph.kernels[key] = Kernel(launch.symbol, inputs, [Edge() for _ in outputs], shape, node)
            kernel_graph.bytes += sum(4 * math.prod(tensor.shape) for tensor in outputs)
            if not launch.symbol.startswith(("vm.", "tvm.")) and tvm.get_global_func(launch.symbol, allow_missing=True):
                kernel_graph.notices.append(f"Each replay calls the packed function {launch.symbol} again.")
            if kernel_graph.is_named:
                kernel_graph.complete(kernel_graph.kernels[key])
        return kernel_graph.kernels[key]

    def store(self, launch: Launch, kernel: Kernel) -> list[Edge]:
        """Note where a kernel's outputs are. Returns the edges whose buffers they have overwritten."""
        replaced: list[Edge] = []
        for tensor, edge in zip(launch.outputs, kernel.outputs, strict=True):
            address, shape = key_of(tensor)
            if launch.symbol != kernels.RESHAPE:
                replaced += self._at.pop(address, {}).values()
            self._at.setdefault(address, {})[shape] = edge
        return replaced
