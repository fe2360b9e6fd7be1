"""What an op means, where it came from, and which pass of training it belongs to."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from linecache import getline
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops

from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.source import Frame, is_own_file, is_user_file

_GRADIENT_FILES = ("imperative_grad.py", "gradients_util.py")
_OPTIMIZER_FILES = ("optimizer.py", "optimizer_v2.py")
# Every op's stack passes through these, which say nothing of it.
_TRACING_FILE = re.compile(r"tensorflow.python.(framework|util|autograph|eager.polymorphic_function)\W")
_TAPE_SCOPE = "gradient_tape/"
_GRADIENT_NAME = re.compile(r"gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


class GraphStack:
    """Where a graph's op was made. AutoGraph has already mapped the frames back to the source as written."""

    def __init__(self, op: Any) -> None:
        self._traceback = op.traceback

    @cached_property
    def _frames(self) -> Sequence[Frame]:
        frames = (_frame(frame.filename, frame.lineno, frame.name) for frame in self._traceback or ())
        return [frame for frame in frames if not (is_own_file(frame.file) or _TRACING_FILE.search(frame.file))]

    def frames(self) -> Sequence[Frame]:
        return self._frames


@lru_cache(maxsize=1 << 14)
def _frame(file: str, line: int, function: str) -> Frame:
    """TensorFlow's tracebacks lack a function's first line, so for the user's code it is read from the source."""
    definition = re.compile(rf"\s*def\s+{re.escape(function)}\b")
    above = range(line, 0, -1) if is_user_file(file) else ()
    return Frame(file, line, function, next((at for at in above if definition.match(getline(file, at))), None))


def refine(node: Node, attributes: Mapping[str, Any], ranks: Sequence[int | None]) -> None:
    """Say how the op lines its operands up, or that it does so otherwise than numpy would."""
    if node.kind is OpKind.MATMUL:
        node.transposed = _any_set(attributes, "transpose_a", "adj_x"), _any_set(attributes, "transpose_b", "adj_y")
    channels_first = node.op == "BiasAdd" and attributes.get("data_format") in (b"NCHW", "NCHW")
    if channels_first or (node.op == "Select" and ranks[0] not in (0, ranks[1])):
        node.kind = OpKind.OTHER


def _any_set(attributes: Mapping[str, Any], *names: str) -> bool:
    return any(attributes.get(name) for name in names)


def set_axes(node: Node, indices: Any) -> None:
    """`indices` is a reduction's second input, or None if it is not known."""
    if node.kind is OpKind.SOFTMAX:
        node.axes = (-1,)
    elif indices is None:
        node.kind = OpKind.OTHER
    else:
        node.axes = tuple(np.ravel(indices).tolist())


def displayed(attribute: Any) -> Any:
    if isinstance(attribute, list | tuple):
        return [displayed(item) for item in attribute]
    if isinstance(attribute, tf.DType):
        return attribute.name
    if isinstance(attribute, bytes):
        return attribute.decode(errors="replace")
    return attribute if attribute is None or isinstance(attribute, str | int | float) else str(attribute)


def phase_of(files: Sequence[str]) -> Phase:
    """From the files of a stack."""
    if any(file.endswith(_GRADIENT_FILES) for file in files):
        return Phase.BACKWARD
    return Phase.OPTIMIZER if any(file.endswith(_OPTIMIZER_FILES) for file in files) else Phase.FORWARD


def explain(made: Sequence[tuple[Node, Any]]) -> None:
    """Give nodes, in running order and each with its op, their phases and the ops that they differentiate."""
    by_op = {op: node for node, op in made}
    phases: dict[str, Phase] = {}  # of tensors
    for node, _ in made:
        frames = node.stack.frames() if node.stack else ()
        node.phase = phase_of([frame.file for frame in frames])
        if _TAPE_SCOPE in node.name or "_grad/" in node.name:  # an imported graph has no stacks
            node.phase = Phase.BACKWARD
    backward = [(node, op) for node, op in made if node.phase is Phase.BACKWARD]
    guesses = _guess_forwards(backward)
    by_name = {op.name: op for node, op in made if node.phase is Phase.FORWARD}
    for node, op in backward:
        named = _GRADIENT_NAME.search(op.name)
        if (forward := op._original_op or (named and by_name.get(named[1])) or guesses.get(op)) is not None:
            node.forward = by_op.get(forward) or Node(forward.name, forward.type, stack=GraphStack(forward))
    for node, _ in made:
        if node.phase is Phase.FORWARD and any(phases.get(name) for name in node.inputs):
            node.phase = Phase.OPTIMIZER
        if node.phase is not Phase.FORWARD:
            phases.update((name, node.phase) for name in node.outputs if name.startswith(node.name))
    _restore_penalties(made)


def _restore_penalties(made: Sequence[tuple[Node, Any]]) -> None:
    """What is computed from a gradient and then differentiated in turn is part of the loss."""
    for node, _ in made:
        if node.forward and node.forward.phase is Phase.OPTIMIZER:
            node.forward.phase = Phase.FORWARD


def _guess_forwards(backward: Sequence[tuple[Node, Any]]) -> dict[Any, Any]:
    """For a function traced before we came. A tape goes through the forward ops from last to first, and names the
    ops of each one's gradient function after its scope."""
    guesses: dict[Any, Any] = {}
    candidates: dict[Any, dict[str | None, list[Any]]] = {}
    latest = math.inf
    for function, group in _gradient_calls(backward):
        graph, path = group[0].graph, group[0].name.rpartition(_TAPE_SCOPE)[2]
        if graph not in candidates:
            candidates[graph] = {}
            for op in graph.get_operations():
                candidates[graph].setdefault(_gradient_name(op), []).append(op)
        read = {tensor.name for op in group for tensor in op.inputs}
        ranked = [
            (
                path.startswith(op.name.rpartition("/")[0]),
                op._id < latest,
                any(tensor.name in read for tensor in (*op.inputs, *op.outputs)),
                op._id,
                op,
            )
            for op in candidates[graph].get(function, ())
            if op._id < group[0]._id and _TAPE_SCOPE not in op.name
        ]
        if ranked:
            *_, latest, forward = max(ranked)
            guesses.update(dict.fromkeys(group, forward))
    return guesses


def _gradient_calls(backward: Sequence[tuple[Node, Any]]) -> list[tuple[str, list[Any]]]:
    """The name of the gradient function, and the ops that it made. A place seen twice means a second call."""
    calls: list[tuple[str, list[Any]]] = []
    places: set[tuple[Frame, ...]] = set()
    for node, op in backward:
        frames = node.stack.frames() if node.stack else ()
        depths = [depth for depth, frame in enumerate(frames[:-1]) if frame.function == "_gradient_function"]
        if depths and op._original_op is None and op.type != "Const":
            place = tuple(frames[depths[-1] + 1 :])
            scope = op.name.rpartition("/")[0]
            if (
                not calls
                or calls[-1][0] != place[0].function
                or place in places
                or not _shares_scope(calls[-1][1], scope)
            ):
                calls.append((place[0].function, []))
                places = set()
            calls[-1][1].append(op)
            places.add(place)
    return calls


def _shares_scope(group: Sequence[Any], scope: str) -> bool:
    first = group[0].name.rpartition("/")[0]
    return bool(first.startswith(scope) or scope.startswith(first))


def _gradient_name(op: Any) -> str | None:
    try:
        return getattr(ops._gradient_registry.lookup(op.type), "__name__", None)
    except LookupError:
        return None
