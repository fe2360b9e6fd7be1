"""Patches on the calls by which data reaches the program with no op to show it: checkpoints, loaders, CUDA graphs."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.patching import Decorator, Function
from tfdbg_cli.runtimes.torch import internals
from tfdbg_cli.runtimes.torch.capture.arrivals import Arrival
from tfdbg_cli.runtimes.torch.capture.names import is_readable, named_tensors
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace.raw_stack import capture_stack

_GRAPH_REPLAY = Unseen(
    "the ops of a CUDA graph", "A CUDA graph was replayed. Its results are checked when they are read, but not its ops."
)

Note = Callable[[ThreadTracer, tuple[Any, ...], Mapping[str, Any], Any], None]  # given a call's arguments and result


def replacements(find_tracer: Callable[[], ThreadTracer | None]) -> list[tuple[object, str, Decorator]]:
    """Each owner, the name of its function, and the decorator for that. `find_tracer` gives None while it is busy."""
    capturing: dict[int, ThreadTracer] = {}  # by the identity of the graph

    def after(note: Note) -> Decorator:
        def decorate(original: Function) -> Function:
            def noted(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if tracer := find_tracer():
                    tracer.safely(note, tracer, args, kwargs, result)
                return result

            return noted

        return decorate

    def beginning_capture(original: Function) -> Function:
        # CUDA forbids waiting for a stream that is being captured, and its ops do not run yet, so none is looked at.
        def capture_begin(graph: object, /, *args: Any, **kwargs: Any) -> None:
            original(graph, *args, **kwargs)
            if tracer := find_tracer():
                capturing[id(graph)] = tracer
                tracer.set_busy(True)

        return capture_begin

    def ending_capture(original: Function) -> Function:
        def capture_end(graph: object, /) -> None:
            if tracer := capturing.pop(id(graph), None):
                tracer.set_busy(False)
                tracer.backward.skip()
            original(graph)

        return capture_end

    return [
        (torch, "load", after(_loaded_file)),
        (torch.nn.Module, "load_state_dict", after(_loaded_weights)),
        (torch.optim.Optimizer, "load_state_dict", after(_loaded_optimizer)),
        (*internals.WORKERS_NEXT_BATCH, after(_received_batch)),
        (torch.cuda.CUDAGraph, "capture_begin", beginning_capture),
        (torch.cuda.CUDAGraph, "capture_end", ending_capture),
        (torch.cuda.CUDAGraph, "replay", after(_replayed_graph)),
    ]


def _loaded_file(tracer: ThreadTracer, args: tuple[Any, ...], kwargs: Mapping[str, Any], loaded: object) -> None:
    file, stack = args[0] if args else kwargs["f"], capture_stack()
    origin = {"arrives_from": "checkpoint", **({"file": str(file)} if isinstance(file, str | os.PathLike) else {})}
    if isinstance(loaded, torch.nn.Module):
        loaded = dict((*loaded.named_parameters(), *loaded.named_buffers()))
    for key, native in named_tensors("", loaded):
        tracer.operands.arrived(native, Arrival("torch.load", {**origin, **({"key": key[1:]} if key else {})}, stack))


def _loaded_weights(tracer: ThreadTracer, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: object) -> None:
    module, saved = args[0], args[1] if len(args) > 1 else kwargs["state_dict"]
    weights = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    for key, native in weights:
        _restored(tracer, key, saved.get(key), native)


def _loaded_optimizer(tracer: ThreadTracer, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: object) -> None:
    optimizer, saved = args[0], args[1] if len(args) > 1 else kwargs["state_dict"]
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number, weight in zip(numbers, weights, strict=False):
        key = f"state.{number}"
        sources = dict(named_tensors(key, saved.get("state", {}).get(number)))
        for name, native in named_tensors(key, optimizer.state.get(weight)):
            _restored(tracer, name, sources.get(name), native)


def _restored(tracer: ThreadTracer, key: str, source: object, native: torch.Tensor) -> None:
    """`native` now holds a copy of `source`, which a state dict had under `key`."""
    if not (is_readable(source) and is_readable(native)):
        return
    storage, layout = tracer.operands.storages.locate(source)
    known = storage.current.get(layout)
    if storage.arrival:
        tracer.operands.arrived(native, storage.arrival)
    elif not (known and known.producer):  # otherwise the program computed it, and the trace shows how
        attributes = {"arrives_from": "checkpoint", "key": key}
        tracer.operands.arrived(native, Arrival("load_state_dict", attributes, capture_stack()))


def _received_batch(tracer: ThreadTracer, args: tuple[Any, ...], kwargs: Mapping[str, Any], batch: object) -> None:
    stack = capture_stack()
    for key, native in named_tensors("batch", batch):
        tracer.operands.arrived(native, Arrival("DataLoader", {"arrives_from": "loader", "key": key}, stack))


def _replayed_graph(tracer: ThreadTracer, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: object) -> None:
    tracer.builder.run.missed(_GRAPH_REPLAY)
    tracer.operands.graph_replayed(
        Arrival("CUDAGraph.replay", {"arrives_from": "kernel", "call": "CUDAGraph.replay"}, capture_stack())
    )
