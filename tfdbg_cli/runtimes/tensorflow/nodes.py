"""Fills in a Node from an op, whether eager or in a graph: its stack, attributes, axes and phase."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from linecache import getline
from typing import Any

import numpy as np
import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.source import Frame, is_own_file, is_user_file
from tfdbg_cli.trace.values import Value


class GraphStack:
    """Where a graph's op was made. AutoGraph has already mapped the frames back to the source as written."""

    def __init__(self, op: tf.Operation) -> None:
        self._traceback = op.traceback
        self.call = getattr(op, "_tfdbg_call", None)  # in an audit, facts.py notes the `CallFacts` on each op

    @cached_property
    def _frames(self) -> Sequence[Frame]:
        frames = (_frame(frame.filename, frame.lineno, frame.name) for frame in self._traceback or ())
        # Every op's stack passes through TensorFlow's tracing code, so those frames say nothing about the op.
        return [frame for frame in frames if not (is_own_file(frame.file) or internals.TRACING_FILE.search(frame.file))]

    def frames(self) -> Sequence[Frame]:
        return self._frames


def dropped_ops(graph: tf.Graph) -> list[tf.Operation]:
    """The ops whose results the program dropped. TensorFlow never runs them."""
    unread = (op for op in graph.get_operations() if op.outputs and not any(made.consumers() for made in op.outputs))
    computed = (op for op in unread if op.type != "Placeholder" and not op.op_def.is_stateful)
    return [op for op in computed if (call := GraphStack(op).call) and call.drops_result]


@lru_cache(maxsize=1 << 14)
def _frame(file: str, line: int, function: str) -> Frame:
    """TensorFlow's tracebacks lack a function's first line, so for the user's code it is read from the source."""
    definition = re.compile(rf"\s*def\s+{re.escape(function)}\b")
    above = range(line, 0, -1) if is_user_file(file) else ()
    return Frame(file, line, function, next((at for at in above if definition.match(getline(file, at))), None))


def refine(node: Node, attributes: Mapping[str, Any], ranks: Sequence[int | None]) -> None:
    """Note which operands a MatMul transposes. An op that broadcasts unlike numpy gets the kind OTHER."""
    if node.kind is OpKind.MATMUL:
        node.transposed = _any_set(attributes, "transpose_a", "adj_x"), _any_set(attributes, "transpose_b", "adj_y")
    channels_first = node.op == "BiasAdd" and attributes.get("data_format") in (b"NCHW", "NCHW")
    if channels_first or (node.op == "Select" and ranks[0] not in (0, ranks[1])):
        node.kind = OpKind.OTHER


def _any_set(attributes: Mapping[str, Any], *names: str) -> bool:
    return any(attributes.get(name) for name in names)


def set_axes(node: Node, indices: Value | None) -> None:
    """Set the axes of a reduction or a softmax. `indices` is a reduction's second input, or None if unknown."""
    if node.kind is OpKind.SOFTMAX:
        node.axes = (-1,)
    elif indices is None:
        node.kind = OpKind.OTHER
    else:
        node.axes = tuple(np.ravel(indices).tolist())


def displayed(attribute: object) -> object:
    """An attribute as a plain Python value that can be shown and recorded."""
    if isinstance(attribute, list | tuple):
        return [displayed(item) for item in attribute]
    if isinstance(attribute, tf.DType):
        return attribute.name
    if isinstance(attribute, bytes):
        return attribute.decode(errors="replace")
    return attribute if attribute is None or isinstance(attribute, str | int | float) else str(attribute)


def phase_of(files: Sequence[str]) -> Phase:
    """An op's phase, judged by the files in its stack."""
    if any(file.endswith(internals.GRADIENT_FILES) for file in files):
        return Phase.BACKWARD
    return Phase.OPTIMIZER if any(file.endswith(internals.OPTIMIZER_FILES) for file in files) else Phase.FORWARD
