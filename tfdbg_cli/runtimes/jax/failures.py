"""Finds the op that rejected a shape or a dtype. JAX raises such errors while it traces, before there is a run."""

import traceback
from types import FrameType

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import is_array_type
from tfdbg_cli.runtimes.jax.stacks import is_jax_file
from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack

_OP_FOLDERS = internals.source_folders("numpy", "lax", "nn", "scipy")
_FORWARDERS = frozenset({"meth", "op", "__call__"})  # these only pass an operator or a method on to its op


def failed_execution(error: BaseException) -> Execution | None:
    """None if the error is not an op's, or JAX has already cut its own frames from the traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [position for position, frame in enumerate(frames) if not is_jax_file(frame.f_code.co_filename)]
    if not callers:
        return None
    inside = frames[callers[-1] + 1 :]
    binds = list(filter(None, map(internals.failed_primitive, inside)))
    functions = [frame.f_code.co_name for frame in inside if _is_op(frame)]
    if not (binds or functions):
        return None
    op, operand_types = binds[-1] if binds else (functions[0].strip("_"), ())
    avals = [aval for aval in operand_types if is_array_type(aval)]
    inputs = [Tensor(f"operand_{n}", str(aval.dtype), tuple(aval.shape), finite=True) for n, aval in enumerate(avals)]
    return Execution(Node(op, op, stack=_stack(error, frames[0])), inputs, error=describe_exception(error))


def _is_op(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name not in _FORWARDERS and code.co_filename.startswith(_OP_FOLDERS)


def _stack(error: BaseException, outermost: FrameType) -> RawStack:
    stack = capture_stack(outermost.f_back) if outermost.f_back else RawStack()
    link = error.__traceback__
    while link:
        stack[:0] = link.tb_frame.f_code, link.tb_lasti
        link = link.tb_next
    pairs = zip(stack[::2], stack[1::2], strict=True)
    return RawStack(part for pair in pairs if not is_jax_file(pair[0].co_filename) for part in pair)
