"""Follows a provider that lacks float16 kernels, and so keeps a chain of float16 nodes in float32.

Rounding after every node would show overflows, and then NaNs, that the real run never had. So a widened node's output
is shown in float16, as the model declares it, while the next widened node reads the float32 behind it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.onnx.replay.program import Instruction
from tfdbg_cli.trace.model import Compute, Iteration, Mark, Tensor
from tfdbg_cli.trace.values import Value


@dataclass(frozen=True, slots=True)
class Widening:
    """Which of one float16 node's values the provider keeps in float32."""

    reads_wide: bool  # whether its float16 inputs arrive as float32
    wide_outputs: Sequence[bool]  # for each output, whether it is float16 that is kept in float32


class WideValues:
    """The float32 values behind the float16 tensors of one pass."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._wide_values: dict[Tensor, tuple[Value, Value]] = {}  # the value shown, and the float32 one

    def execute(
        self,
        instruction: Instruction,
        widening: Widening,
        inputs: Sequence[Tensor],
        kernel: Compute,
        iteration: Iteration,
    ) -> Sequence[Tensor]:
        made: list[tuple[Value, Value]] = []

        def compute(values: Sequence[Value]) -> Sequence[Value]:
            if widening.reads_wide:
                values = [self._widened(tensor, value) for tensor, value in zip(inputs, values, strict=True)]
            outputs = kernel(values)
            # The provider drops the Cast to float16 that starts a chain, so the chain reads that Cast's input.
            wide = values[:1] if instruction.node.op == "Cast" else outputs
            with np.errstate(all="ignore"):
                pairs = zip(outputs, widening.wide_outputs, strict=True)
                shown = [value.astype(np.float16, copy=False) if is_wide else value for value, is_wide in pairs]
            if not finished:
                made.extend(zip(shown, wide, strict=True))
            return shown

        finished = False
        tensors = self._tracer.execute(instruction.node, inputs, compute, iteration)
        finished = True  # the trace keeps `compute`, which must not keep the values
        for tensor, pair, is_wide in zip(tensors, made, widening.wide_outputs, strict=False):
            if is_wide and pair[1].dtype == np.float32:
                self._wide_values[tensor] = pair
        made.clear()
        return tensors

    def forget(self, tensor: Tensor) -> None:
        self._wide_values.pop(tensor, None)

    def _widened(self, tensor: Tensor, value: Value) -> Value:
        if value.dtype != np.float16:
            return value
        shown, wide = self._wide_values.get(tensor, (None, value))
        if shown is not value:  # it has no float32 value, or the user has injected a new value
            return value.astype(np.float32)
        if tensor.is_nonfinite() and (np.isinf(value) & np.isfinite(wide)).any():
            tensor.marks |= Mark.WIDENED
        return wide
