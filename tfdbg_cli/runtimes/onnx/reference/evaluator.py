"""Makes reference evaluators. Their module is slow to import, so that waits until a node has to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import ModelProto, defs

from tfdbg_cli.runtimes.onnx import internals
from tfdbg_cli.runtimes.onnx.model.loading import opsets_of
from tfdbg_cli.runtimes.onnx.reentry import passing_through
from tfdbg_cli.runtimes.onnx.replay.kernels import Loader
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.values import Value, as_value

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

_DEQUANTIZE_OPSET = 19


def new_evaluator(model: ModelProto, new_ops: Sequence[type[OpRun]] = ()) -> ReferenceEvaluator:
    from onnx.reference import ReferenceEvaluator

    # The evaluator has no DequantizeLinear before opset 19. Most quantised models are older, and the op was the same.
    if opsets_of(model.opset_import).get("", 0) < _DEQUANTIZE_OPSET:
        members = {"op_domain": "", "op_schema": defs.get_schema("DequantizeLinear", _DEQUANTIZE_OPSET)}
        new_ops = [*new_ops, type("DequantizeLinear", (internals.dequantize_linear_19(),), members)]
    return ReferenceEvaluator(model, new_ops=list(new_ops))


def reference_loader(new_ops: Sequence[type[OpRun]] = ()) -> Loader:
    def load(model: ModelProto) -> Compute:
        evaluator = new_evaluator(model, new_ops)
        inputs = [(info.name, info.type.HasField("sequence_type")) for info in model.graph.input]

        def compute(values: Sequence[Value]) -> Sequence[Value]:
            pairs = zip(inputs, values, strict=True)
            feed = {name: list(value) if is_list else value for (name, is_list), value in pairs}
            with np.errstate(all="ignore"), passing_through():
                return [as_value(output) for output in evaluator.run(None, feed)]

        return compute

    return load
