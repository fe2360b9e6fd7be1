"""Runs a graph that torch.compile captured: compiled, op by op, and in float64; whole, or only its first nodes."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import fx

from tfdbg_cli.runtimes.compiled.graph import CapturedGraph, Outcome
from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.torch.capture.values import DTYPE_NAMES, to_value
from tfdbg_cli.runtimes.torch.compiled import internals
from tfdbg_cli.runtimes.torch.compiled.backend import GraphCalled, copies_of, written_inputs
from tfdbg_cli.runtimes.torch.compiled.snapshot import RandomState, Snapshot
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.run import Runtime
from tfdbg_cli.trace.source import Frame, ResolvedStack, is_own_file
from tfdbg_cli.trace.values import Value

Natives = dict[str, torch.Tensor]

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
# These draw other numbers in another dtype. Dropout draws the same mask in any.
_DRAWS_FLOATS = re.compile(r"rand(n|_|$)|normal(_|$)|uniform|exponential|gumbel")
_NOT_SCOPES = ("self", "fn", "_modules")  # in the way to a module, as in L['self'].layers.0
_OPERATORS = {"truediv": "div", "itruediv": "div_", "iadd": "add_", "isub": "sub_", "imul": "mul_"}


class FxGraph(CapturedGraph):
    def __init__(self, call: GraphCalled, runtime: Runtime, label: str, site: Sequence[Frame]) -> None:
        """`site` is the stack of the program's call of the compiled code."""
        self.runtime, self.label, self.compiler = runtime, label, f"torch.compile ({call.backend.name})"
        self._call, self._site = call, site
        self._placeholders = [node for node in call.module.graph.nodes if node.op == "placeholder"]

    @cached_property
    def _described(self) -> dict[fx.Node, Node]:
        claim = UniqueNames().claim
        return {
            node: _described(node, self._site, claim)
            for node in self._call.module.graph.nodes
            if node.op.startswith("call_") and node.target not in internals.MODE_SWITCHES
        }

    @cached_property
    def nodes(self) -> Sequence[Node]:  # type: ignore[override]
        return list(self._described.values())

    @cached_property
    def dtypes(self) -> set[str]:  # type: ignore[override]
        examples = (node.meta.get("example_value") for node in self._call.module.graph.nodes)
        return {DTYPE_NAMES[example.dtype] for example in examples if isinstance(example, torch.Tensor)}

    @property
    def was_differentiated(self) -> bool:
        return bool(self._call.cotangents)

    @property
    def gave_nan(self) -> bool:
        return any(isinstance(output, torch.Tensor) and output.isnan().any() for output in self._call.outputs)

    def outcomes(self, backward: bool) -> Sequence[Outcome]:
        call = self._call
        (output,) = call.module.graph.find_nodes(op="output")
        outputs: Any = output.args[0]
        run = partial(self._run, outputs=outputs, backward=backward, cotangents=call.cotangents)
        if not backward:
            return self._compared(call.module, run, self._named(outputs, call.outputs, call.written), backward)
        if not call.is_differentiable:
            return []
        compiled = call.compiled or self._compile(fx.GraphModule(call.module, copy.deepcopy(call.module.graph)))
        return self._compared(call.module, run, run(compiled), backward)

    def outcomes_of_first(self, count: int, backward: bool) -> Sequence[Outcome]:
        module, outputs = self._beginning(count)
        run = partial(self._run, outputs=outputs, backward=backward, cotangents={})
        return self._compared(module, run, run(self._compile(self._beginning(count)[0])), backward)

    def _compile(self, module: fx.GraphModule) -> Function:
        for node in module.graph.nodes:
            node.meta = {}  # it describes the symbolic tensors of a compilation that is over
        with self._call.modes.entered():
            return self._call.backend.compile(module, self._fresh_inputs()[1])

    def operands(self, node: Node) -> Sequence[Tensor]:
        wanted = list(self._described)[self.nodes.index(node)]
        module, outputs = self._beginning(self.nodes.index(node), wanted.all_input_nodes)
        natives = self._run(module, outputs, backward=False, cotangents={})
        names = map(self._name, wanted.all_input_nodes)
        return [Tensor.of(name, to_value(natives[name])) for name in names if name in natives]

    def first_nan(self) -> tuple[Node, Value] | None:
        """The first node that makes a NaN when the captured graph runs op by op."""
        finder = _NanFinder(self._call.module)
        self._run(finder.run, (), backward=False, cotangents={})
        return next(((self._described[node], value) for node, value in finder.found if node in self._described), None)

    def _compared(
        self, module: fx.GraphModule, run: Callable[..., Natives], compiled: Natives, backward: bool
    ) -> list[Outcome]:
        interpreter = _DrawKeeper(module)
        eager = run(interpreter.run)

        @cache
        def in_float64() -> Natives:
            try:
                return run(_Float64Interpreter(module, interpreter.draws).run, widen=True)
            except Exception:  # some op has no float64 kernel
                return {}

        def exact(name: str) -> Value | None:
            return to_value(in_float64()[name]) if name in in_float64() else None

        # Where one side lacks a gradient it is zero, and where it did not write to an input that is as it was.
        inputs = dict(zip(map(self._name, self._placeholders), self._call.inputs, strict=True))
        makers = {node.name: node for node in self.nodes}
        outcomes = []
        for name, native in (compiled | eager).items():
            absent = inputs.get(name)
            values = [
                to_value(side[name])
                if name in side
                else to_value(absent)
                if isinstance(absent, torch.Tensor)
                else np.zeros_like(to_value(native))
                for side in (eager, compiled)
            ]
            outcomes.append(Outcome(name, values[0], values[1], partial(exact, name), makers.get(name), backward))
        return outcomes

    def _fresh_inputs(self, widen: bool = False) -> tuple[list[object], list[object]]:
        """Leaves to differentiate by, and the graph's inputs. A leaf cannot be written to, so those are copies."""
        leaves = copies_of([_widened(item) for item in self._call.inputs] if widen else self._call.inputs)
        inputs = list(leaves)
        for position in self._call.written:
            leaf = leaves[position]
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                inputs[position] = leaf.clone()
        return leaves, inputs

    def _run(
        self,
        function: Function,
        outputs: Sequence[object],
        backward: bool,
        cotangents: Mapping[int, torch.Tensor],
        widen: bool = False,
    ) -> Natives:
        with torch.inference_mode(False), torch.enable_grad():
            leaves, inputs = self._fresh_inputs(widen)
        before = copies_of(inputs)
        buffers = Snapshot(self._call.module.named_buffers())  # of the program's own modules, if the graph calls any
        try:
            with self._call.modes.entered():
                results = function(*inputs)
        finally:
            buffers.restore()
        if not backward:
            return self._named(outputs, results, written_inputs(inputs, before))
        roots = {
            position: result
            for position, result in enumerate(results)
            if isinstance(result, torch.Tensor) and result.requires_grad and (position in cotangents or not cotangents)
        }
        wanted = {
            f"{self._name(node)}.grad": leaf
            for node, leaf in zip(self._placeholders, leaves, strict=True)
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        }
        if not (roots and wanted):
            return {}
        seeds = [cotangents.get(position, _made_up(root, position)).to(root) for position, root in roots.items()]
        gradients: Sequence[torch.Tensor | None] = torch.autograd.grad(
            list(roots.values()), list(wanted.values()), seeds, allow_unused=True
        )
        return {name: gradient for name, gradient in zip(wanted, gradients, strict=True) if gradient is not None}

    def _named(
        self, outputs: Sequence[object], results: Sequence[object], written: Mapping[int, torch.Tensor]
    ) -> Natives:
        named = {self._name(self._placeholders[position]): native for position, native in written.items()}
        for output, result in zip(outputs, results, strict=False):
            parts = enumerate(result) if isinstance(result, tuple | list) else [(0, result)]
            for slot, part in parts:
                if isinstance(output, fx.Node) and isinstance(part, torch.Tensor):
                    named[self._name(output) + (f":{slot}" if slot else "")] = part
        return named

    def _name(self, node: fx.Node) -> str:
        if node in self._described:
            return self._described[node].name
        # An input is named after the way to it, as in `l_self_modules_fc_parameters_weight_`.
        name = re.sub(r"^[lg]_+((self|fn)_)?", "", node.name).rstrip("_")
        return re.sub(r"(^|_)(modules|parameters|buffers)_", ".", name).lstrip(".")

    def _beginning(self, count: int, outputs: Sequence[fx.Node] | None = None) -> tuple[fx.GraphModule, list[fx.Node]]:
        """A graph of the first nodes, and its outputs as nodes of the whole graph."""
        whole = self._call.module
        later = set(list(self._described)[count:]) | set(whole.graph.find_nodes(op="output"))
        graph, copied = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in whole.graph.nodes:
            if node not in later:
                copied[node] = graph.node_copy(node, copied.__getitem__)
        if outputs is None:
            outputs = [
                node
                for node in list(self._described)[:count]
                if later.intersection(node.users) and _holds_tensors(node.meta.get("example_value"))
            ]
        kept = dict.fromkeys(outputs)
        graph.output(tuple(copied[node] for node in kept))
        return fx.GraphModule(whole, graph), list(kept)


def _holds_tensors(example: object) -> bool:
    return any(isinstance(part, torch.Tensor) for part in (example if isinstance(example, tuple | list) else [example]))


def _described(node: fx.Node, site: Sequence[Frame], claim: Callable[[str], str]) -> Node:
    op = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", node.name)
    op = _OPERATORS.get(op, op.removesuffix(".default"))
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    scopes = [word for word in re.findall(r"\w+", "".join(paths[-1:]))[1:] if word not in _NOT_SCOPES]
    lines = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [Frame(file, int(line), function) for file, line, function in lines if not is_own_file(file)]
    return Node(
        claim("/".join([*scopes, op])),
        f"aten.{op}" if hasattr(torch.ops.aten, op) else op,
        stack=ResolvedStack((*site, *frames)),
    )


def _made_up(output: torch.Tensor, seed: int) -> torch.Tensor:
    """A gradient for an output. Ones would not do: through a softmax or a normalisation they give only zeros."""
    return torch.from_numpy(np.asarray(np.random.default_rng(seed).standard_normal(tuple(output.shape)), np.float32))


def _widened(item: object) -> object:
    if isinstance(item, torch.Tensor) and item.is_floating_point() and item.dtype is not torch.float64:
        with torch.set_grad_enabled(item.requires_grad):
            return item.double()
    return item


class _DrawKeeper(fx.Interpreter):
    """Runs a graph op by op, and keeps its random floats for the run in float64."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.draws: dict[fx.Node, tuple[torch.Tensor, RandomState]] = {}

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.op.startswith("call_") and isinstance(result, torch.Tensor) and _DRAWS_FLOATS.search(n.name):
            self.draws[n] = result.detach().clone(), RandomState()
        return result


class _Float64Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, draws: Mapping[fx.Node, tuple[torch.Tensor, RandomState]]) -> None:
        super().__init__(module)
        self._draws = draws

    def run_node(self, n: fx.Node) -> Any:
        result: Any = _widened(super().run_node(n))
        if n in self._draws:
            drawn, random_state = self._draws[n]
            result.data.copy_(drawn)
            random_state.restore()
        return result


class _NanFinder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.found: list[tuple[fx.Node, Value]] = []

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if not self.found and n.op.startswith("call_") and isinstance(result, torch.Tensor) and result.isnan().any():
            self.found.append((n, to_value(result)))
        return result
