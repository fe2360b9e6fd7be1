"""What an op means, where it came from, and which pass of training it belongs to."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops

from tfdbg_cli.trace.meaning import Meaning
from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.source import Frame, is_own_file

_GRADIENT_FILES = ("imperative_grad.py", "gradients_util.py")
_OPTIMIZER_FILES = ("optimizer.py", "optimizer_v2.py")
_TAPE_SCOPE = "gradient_tape/"


class GraphStack:
    """Where a graph's op was made. AutoGraph has already mapped the frames back to the source as written."""

    def __init__(self, op: Any) -> None:
        self._traceback = op.traceback

    @cached_property
    def _frames(self) -> Sequence[Frame]:
        frames = (Frame(frame.filename, frame.lineno, frame.name) for frame in self._traceback or ())
        return [frame for frame in frames if not is_own_file(frame.file)]

    def frames(self) -> Sequence[Frame]:
        return self._frames


def refine(node: Node, attributes: Mapping[str, Any], ranks: Sequence[int | None]) -> None:
    """Say how the op lines its operands up, or that it does so otherwise than numpy would."""
    if node.meaning is Meaning.MATMUL:
        node.transposed = _any_set(attributes, "transpose_a", "adj_x"), _any_set(attributes, "transpose_b", "adj_y")
    channels_first = node.op == "BiasAdd" and attributes.get("data_format") in (b"NCHW", "NCHW")
    if channels_first or (node.op == "Select" and ranks[0] not in (0, ranks[1])):
        node.meaning = Meaning.OTHER


def _any_set(attributes: Mapping[str, Any], *names: str) -> bool:
    return any(attributes.get(name) for name in names)


def set_axes(node: Node, indices: Any) -> None:
    """`indices` is a reduction's second input, or None if it is not known."""
    if node.meaning is Meaning.SOFTMAX:
        node.axes = (-1,)
    elif indices is None:
        node.meaning = Meaning.OTHER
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
    for node, op in made:
        frames = node.stack.frames() if node.stack else ()
        node.phase = phase_of([frame.file for frame in frames])
        if _TAPE_SCOPE in node.name or "_grad/" in node.name:  # an imported graph has no stacks
            node.phase = Phase.BACKWARD
        if node.phase is Phase.BACKWARD:
            forward = op._original_op or _guess_forward(op, frames)
            if forward is not None:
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


def _guess_forward(op: Any, frames: Sequence[Frame]) -> Any:
    """For a function traced before we came: the tape names a gradient op after the scope of its forward op."""
    callers = [frame.function for frame in frames]
    if "_gradient_function" not in callers[:-1] or _TAPE_SCOPE not in op.name:
        return None
    gradient_function = callers[len(callers) - callers[::-1].index("_gradient_function")]
    path = op.name.rpartition(_TAPE_SCOPE)[2]
    candidates = [
        each
        for each in op.graph.get_operations()
        if each._id < op._id and _gradient_name(each) == gradient_function and _TAPE_SCOPE not in each.name
    ]
    read = {tensor.name for tensor in op.inputs}

    def likeness(candidate: Any) -> tuple[bool, int, bool]:
        scope = candidate.name.rpartition("/")[0]
        shared = sum(tensor.name in read for tensor in (*candidate.inputs, *candidate.outputs))
        return path.startswith(candidate.name + "/"), shared, bool(scope) and path.startswith(scope + "/")

    ranked = sorted(candidates, key=likeness, reverse=True)
    tied = len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1])
    return ranked[0] if ranked and not tied else None


def _gradient_name(op: Any) -> str | None:
    try:
        return getattr(ops._gradient_registry.lookup(op.type), "__name__", None)
    except LookupError:
        return None
