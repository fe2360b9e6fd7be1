"""Catches a `backward()` that comes after a wrapped call has returned.

The call leaves a BackwardHook on its outputs' autograd nodes. While any hook is alive, `torch.autograd.backward` is
replaced by a function that looks for one in the graph.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any
from weakref import ref

import torch

from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.internals import AutogradNode
from tfdbg_cli.runtimes.torch.training.backward import graph_behind

_KEY = "tfdbg"
_hooks: set[ref["BackwardHook"]] = set()
_lock = threading.RLock()  # the garbage collector may drop a hook while it is held


class BackwardHook:
    def __init__(self, follow: Callable[[Callable[[], Any]], Any], outputs: Iterable[torch.Tensor]) -> None:
        """`follow` is given the backward pass to run, if it is called on this thread."""
        self.follow, self.thread = follow, threading.get_ident()
        nodes: list[AutogradNode] = [output.grad_fn for output in outputs if output.grad_fn]
        for node in nodes:
            node.metadata[_KEY] = self
        if nodes:
            with _lock:
                _hooks.add(ref(self, _hook_dropped))
                if not hasattr(torch.autograd.backward, "before_tfdbg"):
                    torch.autograd.backward = _with_hooks(torch.autograd.backward)


def _hook_dropped(hook: ref[BackwardHook]) -> None:
    with _lock:
        _hooks.discard(hook)
        current: Any = torch.autograd.backward
        # Another tool may have wrapped it since, and copied its attributes.
        if not _hooks and hasattr(current, "before_tfdbg") and current.before_tfdbg is current.__wrapped__:
            torch.autograd.backward = current.before_tfdbg


def _with_hooks(original: Callable[..., Any]) -> Any:
    @wraps(original)
    def backward(
        tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: Any = False, *a: Any, **k: Any
    ) -> Any:
        call = partial(original, tensors, grad_tensors, retain_graph, create_graph, *a, **k)
        is_last = not (create_graph if retain_graph is None else retain_graph)
        marked = [node.metadata for node in graph_behind(tensors_in(tensors)) if _KEY in node.metadata]
        hooks = [metadata.pop(_KEY) if is_last else metadata[_KEY] for metadata in marked]
        nearest = next((hook for hook in hooks if hook.thread == threading.get_ident()), None)
        return nearest.follow(call) if nearest else call()

    backward.before_tfdbg = original  # type: ignore[attr-defined]
    return backward
