"""Catches a `backward()` that comes after a wrapped call has returned.

The call leaves a claim on its outputs' autograd nodes, and `torch.autograd.backward` is replaced while any claim lives.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any
from weakref import ref

import torch

from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.training.backward import graph_behind

_KEY = "tfdbg"
_claims: set[ref["BackwardHook"]] = set()
_lock = threading.RLock()  # the garbage collector may end a claim while it is held


class BackwardHook:
    def __init__(self, follow: Callable[[Callable[[], Any]], Any], outputs: Iterable[torch.Tensor]) -> None:
        """`follow` is given the backward pass to run, if it is called on this thread."""
        self.follow, self.thread = follow, threading.get_ident()
        nodes = [output.grad_fn for output in outputs if output.grad_fn]
        for node in nodes:
            node.metadata[_KEY] = self
        if nodes:
            with _lock:
                _claims.add(ref(self, _ended))
                if not hasattr(torch.autograd.backward, "before_tfdbg"):
                    torch.autograd.backward = _following(torch.autograd.backward)


def _ended(claim: ref[BackwardHook]) -> None:
    with _lock:
        _claims.discard(claim)
        ours = getattr(torch.autograd.backward, "before_tfdbg", None)
        # Another tool may have wrapped it since, and copied its attributes.
        if not _claims and ours is not None and ours is torch.autograd.backward.__wrapped__:
            torch.autograd.backward = ours


def _following(original: Callable[..., Any]) -> Any:
    @wraps(original)
    def backward(
        tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: Any = False, *a: Any, **k: Any
    ) -> Any:
        call = partial(original, tensors, grad_tensors, retain_graph, create_graph, *a, **k)
        is_last = not (create_graph if retain_graph is None else retain_graph)
        notes = [node.metadata for node in graph_behind(tensors_in(tensors)) if _KEY in node.metadata]
        claims = [each.pop(_KEY) if is_last else each[_KEY] for each in notes]
        nearest = next((claim for claim in claims if claim.thread == threading.get_ident()), None)
        return nearest.follow(call) if nearest else call()

    backward.before_tfdbg = original  # type: ignore[attr-defined]
    return backward
