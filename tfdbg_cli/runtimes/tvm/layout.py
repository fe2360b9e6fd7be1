"""The kernels of one function and the tensors between them, learnt by watching it run."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from tfdbg_cli.runtimes.tvm import kernels
from tfdbg_cli.runtimes.tvm.launches import Launch, Place, place_of, view
from tfdbg_cli.runtimes.tvm.onnx_names import Binding, ImportedGraph, Matcher, fingerprint
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.values import Value


@dataclass(eq=False)
class Wire:
    """A tensor of the function: a feed, a weight or a kernel's output."""

    name: str = ""
    weight: Value | None = None


@dataclass(eq=False)
class Kernel:
    symbol: str
    inputs: Sequence[Wire]
    outputs: Sequence[Wire]
    shape: tuple[int, ...]  # of its first output
    node: Node


class Layout:
    def __init__(self, feed_names: Sequence[str]) -> None:
        self._names = UniqueNames()
        self.feeds = [Wire(self._names.claim(name)) for name in feed_names]
        self.weights: dict[Place, Wire] = {}
        self.kernels: dict[tuple[str, tuple[Wire, ...], int], Kernel] = {}
        self.output_names: Sequence[str] = ()
        self.notices: list[str] = []
        self.bytes = 0  # of all its kernels' outputs, at four bytes an element
        self.is_named = False

    def name(self, results: Sequence[Wire], graphs: Sequence[ImportedGraph]) -> None:
        """Once the first call has been seen. A kernel that only a later call reaches keeps its own name."""
        tried = [(self._match(graph), graph) for graph in graphs]
        matches, graph = max(tried, key=lambda each: len(each[0]), default=({}, None))
        # Another model can share a first layer, but not most of its kernels.
        if graph and 2 * len(matches) > len(self.kernels):
            self._take_onnx_names(matches, graph)
        for position, wire in enumerate(results):
            wire.name = wire.name or self._names.claim("output" if len(results) == 1 else f"output/{position}")
        self.output_names = list(map(UniqueNames().claim, (wire.name for wire in results)))
        for kernel in self.kernels.values():
            self.complete(kernel)
        self.is_named = True

    def complete(self, kernel: Kernel) -> None:
        node = kernel.node
        node.name = node.name or self._names.claim(node.op)
        for slot, wire in enumerate(kernel.outputs):
            wire.name = wire.name or (node.name if len(kernel.outputs) == 1 else f"{node.name}:{slot}")
        for wire in kernel.inputs:
            wire.name = wire.name or self._names.claim("weight")
        node.inputs, node.outputs = [wire.name for wire in kernel.inputs], [wire.name for wire in kernel.outputs]

    def _match(self, graph: ImportedGraph) -> dict[Kernel, Sequence[Binding]]:
        matcher, matches = Matcher(graph), {}
        bindings = {wire: graph.inputs[wire.name] for wire in self.feeds if wire.name in graph.inputs}
        for kernel in self.kernels.values():
            inputs = [bindings[wire] for wire in kernel.inputs if wire in bindings]
            weights = [fingerprint(wire.weight) for wire in kernel.inputs if wire.weight is not None]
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
            for slot, wire in enumerate(kernel.outputs):
                wire.name = last.tensors.get(slot, "")
                self._names.claim(wire.name)
        for wire in self.weights.values():
            if wire.weight is not None and (name := graph.weight_names.get(fingerprint(wire.weight))):
                wire.name = self._names.claim(name)
        if missing := len(self.kernels) - len(matches):
            self.notices.append(f"{missing} of {len(self.kernels)} kernels match no ONNX node, and keep TVM's names.")


class Walk:
    """Follows one call through a layout, adding what is new to it."""

    def __init__(self, layout: Layout, feeds: Sequence[Any]) -> None:
        self._layout = layout
        self._at: dict[int, dict[tuple[int, ...], Wire]] = {}  # by address, then shape
        self._seen: Counter[tuple[str, tuple[Wire, ...]]] = Counter()
        for tensor, wire in zip(feeds, layout.feeds, strict=True):
            address, shape = place_of(tensor)
            self._at.setdefault(address, {})[shape] = wire

    def wire_of(self, tensor: Any) -> Wire:
        """Anything that the call was not given and did not make is a weight."""
        address, shape = place = place_of(tensor)
        if wire := self._at.get(address, {}).get(shape) or self._layout.weights.get(place):
            return wire
        self._layout.weights[place] = Wire(weight=view(tensor))
        return self._layout.weights[place]

    def kernel_of(self, launch: Launch) -> Kernel:
        layout, inputs = self._layout, tuple(map(self.wire_of, launch.inputs))
        self._seen[launch.symbol, inputs] += 1
        key = launch.symbol, inputs, self._seen[launch.symbol, inputs]
        if key not in layout.kernels or len(layout.kernels[key].outputs) != len(launch.outputs):
            op, outputs = kernels.op_of(launch.symbol), launch.outputs
            node = Node("", op, kernels.op_kind_of(op, len(inputs), None), attributes={"kernel": launch.symbol})
            shape = tuple(outputs[0].shape) if outputs else ()
            layout.kernels[key] = Kernel(launch.symbol, inputs, [Wire() for _ in outputs], shape, node)
            layout.bytes += sum(4 * math.prod(tensor.shape) for tensor in outputs)
            if not launch.symbol.startswith(("vm.", "tvm.")) and tvm.get_global_func(launch.symbol, allow_missing=True):
                layout.notices.append(f"Each replay calls the packed function {launch.symbol} again.")
            if layout.is_named:
                layout.complete(layout.kernels[key])
        return layout.kernels[key]

    def store(self, launch: Launch, kernel: Kernel) -> list[Wire]:
        """Note where a kernel's outputs are. Returns the wires that were there before."""
        replaced: list[Wire] = []
        for tensor, wire in zip(launch.outputs, kernel.outputs, strict=True):
            address, shape = place_of(tensor)
            if launch.symbol != kernels.RESHAPE:
                replaced += self._at.pop(address, {}).values()
            self._at.setdefault(address, {})[shape] = wire
        return replaced
