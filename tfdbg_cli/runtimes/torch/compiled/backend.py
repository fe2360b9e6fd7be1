"""A backend that hands each graph to the user's own backend, and notes every call of what that returns."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.torch.compiled import internals
from tfdbg_cli.runtimes.torch.compiled.snapshot import RandomState, is_unchanged


@dataclass(frozen=True)
class NotingBackend:
    """Equal instances share compiled code, so each graph is compiled once."""

    backend: Function
    eager_randomness: bool  # whether dropout must draw eager's masks, as a comparison of values needs

    @property
    def name(self) -> str:
        return internals.name_of_backend(self.backend)

    def compile(self, module: fx.GraphModule, inputs: Sequence[object]) -> Function:
        same_draws: AbstractContextManager[object] = nullcontext()
        if self.eager_randomness:
            same_draws = internals.eager_randomness(self.backend)
        with same_draws:
            compiled: Function = self.backend(module, list(inputs))
        return compiled

    def __call__(self, module: fx.GraphModule, inputs: Sequence[object]) -> Function:
        captured, held = _with_all_inputs(module)  # first, since a backend may rewrite the graph that it gets
        compiled = self.compile(module, inputs)

        def call_and_note(*arguments: Any) -> Any:
            call = GraphCalled(self, captured, None if held else compiled, copies_of([*held, *arguments]))
            outputs = compiled(*arguments)
            call.note_results([*held, *arguments], outputs)
            _noted.calls.append(call)
            return outputs

        return call_and_note


def _with_all_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """A copy of the graph in which the tensors that it holds, such as an optimizer's, are its first inputs."""
    graph, held = copy.deepcopy(module.graph), list[torch.Tensor]()
    for node in list(graph.find_nodes(op="get_attr")):
        if isinstance(native := attrgetter(node.target)(module), torch.Tensor):
            with graph.inserting_before(None):
                placeholder = graph.placeholder(node.name)
            placeholder.target, placeholder.meta = placeholder.name, node.meta
            node.replace_all_uses_with(placeholder)
            graph.erase_node(node)
            held.insert(0, native)
    return fx.GraphModule(module, graph), held


class Modes:
    """The grad mode, autocast and random state that a graph was called in."""

    def __init__(self) -> None:
        self._random = RandomState()
        self._gradients, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocasts = [
            (device, torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        ]

    @contextmanager
    def entered(self) -> Iterator[None]:
        before = RandomState()
        device, dtype = self._autocasts[-1] if self._autocasts else ("cpu", None)
        self._random.restore()
        try:
            with (
                torch.inference_mode(self._inference),
                torch.set_grad_enabled(self._gradients),
                torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False),
            ):
                yield
        finally:
            before.restore()


@dataclass(eq=False)
class GraphCalled:
    """One call of a compiled graph. It holds only copies of the program's tensors."""

    backend: NotingBackend
    module: fx.GraphModule  # as it was captured
    compiled: Function | None  # None if it holds tensors of the program's, and so must not be called again
    inputs: Sequence[object]
    modes: Modes = field(default_factory=Modes)
    outputs: Sequence[object] = ()
    is_differentiable: bool = False
    written: dict[int, torch.Tensor] = field(default_factory=dict)  # the inputs that it changed, by position
    cotangents: dict[int, torch.Tensor] = field(default_factory=dict)  # its outputs' gradients, once there are any

    def note_results(self, arguments: Sequence[object], outputs: Sequence[object]) -> None:
        self.outputs = [output.detach().clone() if isinstance(output, torch.Tensor) else output for output in outputs]
        self.written = written_inputs(arguments, self.inputs)
        for position, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn:
                self.is_differentiable = True
                output.register_hook(partial(_keep, self.cotangents, position))


def _keep(cotangents: dict[int, torch.Tensor], position: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        cotangents[position] = gradient.detach().clone()


def written_inputs(after: Sequence[object], before: Sequence[object]) -> dict[int, torch.Tensor]:
    return {
        position: native.detach().clone()
        for position, (native, old) in enumerate(zip(after, before, strict=True))
        if isinstance(native, torch.Tensor) and isinstance(old, torch.Tensor) and not is_unchanged(native, old)
    }


def copies_of(arguments: Sequence[object]) -> list[object]:
    """Copies with the same strides, which compiled code checks. Each is a leaf of autograd's graph."""

    def copied(native: torch.Tensor) -> torch.Tensor:
        source = native.detach()
        if source.layout is not torch.strided or not source.numel():
            return source.clone().requires_grad_(native.requires_grad)
        span = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
        memory = source.as_strided((span,), (1,)).clone()
        return memory.as_strided(source.shape, source.stride()).detach().requires_grad_(native.requires_grad)

    return [copied(argument) if isinstance(argument, torch.Tensor) else argument for argument in arguments]


class _Noted(threading.local):
    def __init__(self) -> None:
        self.calls: list[GraphCalled] = []


_noted = _Noted()


@contextmanager
def noting_calls() -> Iterator[list[GraphCalled]]:
    """Yields a list that gains this thread's calls of graphs."""
    try:
        yield _noted.calls
    finally:
        _noted.calls = []
