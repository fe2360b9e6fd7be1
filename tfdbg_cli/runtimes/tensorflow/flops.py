"""Counts the FLOPs of executions with TensorFlow's own counters."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.trace.model import Execution


def count_flops(executions: Sequence[Execution]) -> None:
    """Set `flops` on each execution. A counter reads static shapes from a graph, so we give it the real shapes."""
    for execution in executions:
        definition = tf.compat.v1.NodeDef(name="op", op=execution.node.op)
        shapes = {f"op:{slot}": tensor.shape for slot, tensor in enumerate(execution.outputs)}
        for slot, tensor in enumerate(execution.inputs):
            definition.input.append(f"input{slot}:0")
            shapes[f"input{slot}:0"] = tensor.shape
        for name, value in execution.node.attributes.items():
            if isinstance(value, bool):
                definition.attr[name].b = value
            elif name == "data_format":
                definition.attr[name].s = tf.compat.as_bytes(value)
            elif name in ("ksize", "strides"):
                definition.attr[name].list.i.extend(value)
        # A counter may not know this form of its op.
        with suppress(KeyError, ValueError, IndexError):
            execution.flops = internals.flops_of(_GraphOfShapes(shapes), definition)


class _GraphOfShapes:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes

    def get_tensor_by_name(self, name: str) -> SimpleNamespace:
        shape = tf.TensorShape(self._shapes[name])
        return SimpleNamespace(get_shape=lambda: shape, shape=shape)
