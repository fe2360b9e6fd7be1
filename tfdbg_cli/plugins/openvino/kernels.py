"""Runs one op of a model by itself, on the CPU and in the types that the model declares.

Asking a compiled model for more outputs would change what it fuses, and would not let a value be replaced. So each op
is compiled as a model of its own. That takes tens of milliseconds, so like ops share the result.
"""

import hashlib
import threading
from collections.abc import Collection, Hashable, Sequence
from functools import cache

import numpy as np
import openvino as ov

from tfdbg_cli.plugin import Node, OpKind
from tfdbg_cli.plugins.op_graph import Value, own_calls
from tfdbg_cli.plugins.openvino.values import tensor_of, value_of

PRECISION = "INFERENCE_PRECISION_HINT"
IN_FLOAT32 = {PRECISION: "f32"}
WITH_BODY = ("If", "Loop", "TensorIterator")

_MOVES = (OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.MOVE, OpKind.CAST, OpKind.DEQUANTIZE)
# The kernels of these kinds take a weight as an input like any other, so one kernel serves every layer of a shape.
_TAKE_ANY_WEIGHT = (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY, OpKind.DIVIDE)
_MOST_SHAPE_ELEMENTS = 16
_MOST_COMPILED = 1024


@cache
def own_core() -> ov.Core:
    """The program's Core may have a cache folder, which must not fill up with single ops."""
    return ov.Core()


class Kernels:
    """Runs the ops of one model. It cuts them out of that model, which must therefore be a copy."""

    def __init__(self) -> None:
        self._requests: dict[Hashable, ov.InferRequest] = {}
        self._lock = threading.Lock()

    def run(
        self, op: ov.Node, node: Node, types: Sequence[ov.Type], weights: Collection[int], values: Sequence[Value]
    ) -> list[Value]:
        """`types` are those of the op's inputs, and `weights` the positions of the inputs that the model stores."""
        inputs = [tensor_of(value, element_type) for value, element_type in zip(values, types, strict=True)]
        with self._lock, own_calls():
            outputs = self._evaluated(op, node, inputs) or self._inferred(op, node, weights, inputs)
            return [value_of(tensor).copy() for tensor in outputs]

    def _evaluated(self, op: ov.Node, node: Node, inputs: list[ov.Tensor]) -> list[ov.Tensor]:
        """Ops that only move data or work out shapes need no compiling: the reference kernel gives the same bits."""
        types = [output.get_element_type() for output in op.outputs()]
        is_exact = node.kind in _MOVES or all(element_type.is_integral() for element_type in types)
        if not is_exact or node.op in WITH_BODY:
            return []
        outputs = [ov.Tensor(element_type, [0]) for element_type in types]
        return outputs if op.evaluate(outputs, inputs) else []

    def _inferred(self, op: ov.Node, node: Node, weights: Collection[int], inputs: list[ov.Tensor]) -> list[ov.Tensor]:
        # Many kernels need their axes, shapes and weights when they are compiled.
        fixed = [
            (slot in weights and node.kind not in _TAKE_ANY_WEIGHT) or (slot > 0 and _may_be_a_shape(tensor))
            for slot, tensor in enumerate(inputs)
        ]
        key = (
            node.name if node.op in WITH_BODY or node.kind is OpKind.RANDOM else None,
            op.type_info.name,
            op.type_info.version_id,
            repr(node.attributes),
            *map(_signature, inputs, fixed),
        )
        if key not in self._requests:
            if len(self._requests) == _MOST_COMPILED:
                self._requests.clear()
            self._requests[key] = _compiled(op, inputs, fixed).create_infer_request()
        request = self._requests[key]
        given = [tensor for tensor, is_fixed in zip(inputs, fixed, strict=True) if not is_fixed]
        request.infer(given or None, share_outputs=True)
        return list(request.output_tensors)


def _may_be_a_shape(tensor: ov.Tensor) -> bool:
    return bool(tensor.element_type.is_integral() and tensor.size <= _MOST_SHAPE_ELEMENTS)


def _signature(tensor: ov.Tensor, is_fixed: bool) -> Hashable:
    content = hashlib.blake2b(np.asarray(tensor.data).tobytes()).digest() if is_fixed else None
    return tensor.element_type.get_type_name(), tuple(tensor.shape), content


def _compiled(op: ov.Node, inputs: Sequence[ov.Tensor], fixed: Sequence[bool]) -> ov.CompiledModel:
    sources = [
        ov.op.Constant(tensor, shared_memory=False) if is_fixed else ov.op.Parameter(tensor.element_type, tensor.shape)
        for tensor, is_fixed in zip(inputs, fixed, strict=True)
    ]
    for port, source in zip(op.inputs(), sources, strict=True):
        port.replace_source_output(source.output(0))
    op.validate_and_infer_types()
    parameters = [source for source, is_fixed in zip(sources, fixed, strict=True) if not is_fixed]
    return own_core().compile_model(ov.Model(op.outputs(), parameters), "CPU", IN_FLOAT32)
