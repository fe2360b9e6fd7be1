"""Compiles a part of a jitted function, to find where XLA parts from the same ops run one by one."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from tfdbg_cli.runtimes.compiled.replayed import Compiler, Computation
from tfdbg_cli.runtimes.jax import primitives
from tfdbg_cli.runtimes.jax.arrays import Native, without_keys
from tfdbg_cli.runtimes.jax.graph.program import Block, Instruction, Program
from tfdbg_cli.runtimes.jax.internals import intercepting
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.values import Value

_RESULT_DTYPES = {
    "convert_element_type": "new_dtype",
    "dot_general": "preferred_element_type",
    "conv_general_dilated": "preferred_element_type",
}


class JaxCompiler(Compiler):
    def __init__(self, program: Program, compiled_the_replay: bool = False) -> None:
        self.compiled_the_replay = compiled_the_replay
        self._equations = {instruction.node: instruction.eqn for instruction in _walk(program.main)}

    def can_apply(self, execution: Execution) -> bool:
        eqn = self._equations.get(execution.node)
        return execution.node in self._equations and not (eqn and eqn.effects)

    def apply(self, execution: Execution, operands: Sequence[Native], widen: bool) -> Sequence[Native]:
        eqn = self._equations[execution.node]
        if eqn is None:
            return operands
        results = map(without_keys, primitives.bind(_widened(eqn) if widen else eqn, operands))
        return [result.astype(np.float64) if widen and _is_float(result.dtype) else result for result in results]

    def run_compiled(self, computation: Computation, inputs: Sequence[Value]) -> Sequence[Value]:
        with intercepting(False):
            return [np.asarray(result) for result in jax.jit(computation)(*inputs)]

    def run_in_float64(self, computation: Computation, inputs: Sequence[Value]) -> Sequence[Value]:
        """Op by op, so that the reference cannot share a fault of the compiler's."""
        was_enabled = jax.config.read("jax_enable_x64")
        jax.config.update("jax_enable_x64", True)
        try:
            with intercepting(False):
                return [np.asarray(result) for result in computation(*inputs)]
        finally:
            jax.config.update("jax_enable_x64", was_enabled)


def _walk(block: Block) -> Iterator[Instruction]:
    for instruction in block.instructions:
        yield instruction
        for body in instruction.bodies:
            yield from _walk(body)


def _is_float(dtype: jax.typing.DTypeLike | None) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def _widened(eqn: JaxprEqn) -> JaxprEqn:
    key = _RESULT_DTYPES.get(eqn.primitive.name)
    if key and _is_float(eqn.params[key]):
        eqn = eqn.replace(params={**eqn.params, key: np.dtype(np.float64)})
    return eqn
