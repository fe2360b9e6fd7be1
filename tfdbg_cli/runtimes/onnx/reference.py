"""The evaluator that comes with the onnx package. It is slow to import, so that waits until a node has to run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, defs

from tfdbg_cli.runtimes.onnx.claims import claim
from tfdbg_cli.runtimes.onnx.model.loading import opsets_of
from tfdbg_cli.runtimes.onnx.replay.kernels import Loader
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.values import Value, as_value

_FIRST_OPSET_IT_DEQUANTIZES = 19


def new_evaluator(model: ModelProto, new_ops: Sequence[Any] = ()) -> Any:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_19

    # Most quantised models are older, and the op meant the same then.
    if opsets_of(model.opset_import).get("", 0) < _FIRST_OPSET_IT_DEQUANTIZES:
        members = {"op_domain": "", "op_schema": defs.get_schema("DequantizeLinear", _FIRST_OPSET_IT_DEQUANTIZES)}
        new_ops = [*new_ops, type("DequantizeLinear", (DequantizeLinear_19,), members)]
    return ReferenceEvaluator(model, new_ops=list(new_ops))


def reference_loader(new_ops: Sequence[Any] = ()) -> Loader:
    def load(model: ModelProto) -> Compute:
        evaluator = new_evaluator(model, new_ops)
        inputs = [(info.name, info.type.HasField("sequence_type")) for info in model.graph.input]

        def compute(values: Sequence[Value]) -> Sequence[Value]:
            pairs = zip(inputs, values, strict=True)
            feed = {name: list(value) if is_list else value for (name, is_list), value in pairs}
            with np.errstate(all="ignore"), claim():
                return [as_value(output) for output in evaluator.run(None, feed)]

        return compute

    return load
