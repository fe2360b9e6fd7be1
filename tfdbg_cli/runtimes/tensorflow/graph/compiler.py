"""Compiles a part of a function with XLA, to find where that parts from the same ops run one by one."""

from collections.abc import Sequence

import tensorflow as tf

from tfdbg_cli.runtimes.compiled.replayed import Compiler, Computation
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.graph.program import InstructionKind, Program
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.values import Value

_NARROW_FLOATS = {dtype.as_datatype_enum for dtype in (tf.float16, tf.bfloat16, tf.float32)}


def calls_compiled_code(program: Program) -> bool:
    """Whether it calls a function with `jit_compile=True`, as a Keras step may."""
    calls = (instruction.op for instruction in program.block.walk() if instruction.kind is InstructionKind.CALL)
    return any("_XlaMustCompile" in op.node_def.attr and op.node_def.attr["_XlaMustCompile"].b for op in calls)


class XlaCompiler(Compiler):
    draws_like_the_replay = False

    def __init__(self, program: Program) -> None:
        pure = (instruction for instruction in program.block.walk() if instruction.kind is InstructionKind.PURE)
        self._ops = {instruction.node: instruction.op for instruction in pure}

    def can_apply(self, execution: Execution) -> bool:
        op = self._ops.get(execution.node)
        if op is None or not execution.inputs:
            return False
        return all(tensor.dtype not in (tf.resource, tf.variant, tf.string) for tensor in (*op.inputs, *op.outputs))

    def apply(self, execution: Execution, operands: Sequence[tf.Tensor | Value], widen: bool) -> Sequence[tf.Tensor]:
        op = self._ops[execution.node]
        attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
        if widen:
            double = tf.compat.v1.AttrValue(type=tf.float64.as_datatype_enum)
            attributes |= {name: double for name, value in attributes.items() if value.type in _NARROW_FLOATS}
        inputs = [tf.convert_to_tensor(operand) for operand in operands]
        return list(tf.compat.v1.get_default_graph().create_op(op.type, inputs, attrs=attributes).outputs)

    def run_compiled(self, computation: Computation, inputs: Sequence[Value]) -> Sequence[Value]:
        return _run(computation, inputs, jit_compile=True)

    def run_in_float64(self, computation: Computation, inputs: Sequence[Value]) -> Sequence[Value]:
        return _run(computation, inputs, jit_compile=False)


def _run(computation: Computation, inputs: Sequence[Value], jit_compile: bool) -> list[Value]:
    function = tf.function(computation, jit_compile=jit_compile, autograph=False)
    return [kernels.to_value(result) for result in function(*map(kernels.to_native, inputs))]
