"""Many of torch's functions check their arguments before any op is dispatched. This finds what they were given."""

import ast
import dis
import linecache
import os
from dataclasses import dataclass
from itertools import islice
from types import TracebackType

import torch

from tfdbg_cli.runtimes.torch import internals
from tfdbg_cli.runtimes.torch.capture.names import is_readable, named_tensors
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.internals import AutogradNode
from tfdbg_cli.runtimes.torch.training.backward import graph_behind
from tfdbg_cli.runtimes.user_variables import locals_of
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.source import is_own_file

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OVERWRITTEN = "modified by an inplace operation"
_OPERATORS = {ast.MatMult: "matmul", ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}


@dataclass(frozen=True)
class Refusal:
    """A call of torch that raised before it reached the dispatcher."""

    op: str
    stack: RawStack
    operands: list[torch.Tensor]
    grad_node: AutogradNode | None = None  # the autograd node that raised, where that can be told

    def rejected_nans(self) -> list[torch.Tensor]:
        """The NaN arguments that a distribution rejected. The fault is then where the NaN was made, not here."""
        is_validation = self.stack[0].co_filename.startswith(f"{_TORCH}distributions{os.sep}")
        return [native for native in self.operands if is_validation and native.isnan().any()]


def refusal_behind(error: BaseException) -> Refusal | None:
    """None if the exception is not torch's."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries += [] if is_own_file(entry.tb_frame.f_code.co_filename) else [entry]
        entry = entry.tb_next
    if not entries or not isinstance(error, RuntimeError | IndexError | ValueError | AssertionError):
        return None
    last = entries[-1]
    code, variables = last.tb_frame.f_code, locals_of(last.tb_frame)
    stack = capture_stack(last.tb_frame)
    stack[:] = [part for entry in reversed(entries) for part in (entry.tb_frame.f_code, entry.tb_lasti)]
    stack += capture_stack(outer) if (outer := entries[0].tb_frame.f_back) else ()
    raised_here = dis.opname[code.co_code[last.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    if code.co_filename.startswith(_TORCH):
        if code is internals.ENGINE:
            return Refusal("backward", stack, [], _node_that_raised(variables.get(internals.ENGINE_ROOTS), error))
        operands = [native for name, variable in variables.items() for _, native in named_tensors(name, variable)]
        is_constructor = code.co_name == "__init__" and "self" in variables
        op = type(variables["self"]).__name__ if is_constructor else code.co_name.strip("_")
        return Refusal(op, stack, operands) if operands else None
    expression = None if raised_here else _expression_at(last)
    if expression is None:
        return None
    scope = {**last.tb_frame.f_globals, **variables}
    if isinstance(expression, ast.Subscript) and not _operands(expression.value, scope):
        return None
    operands = _operands(expression, scope)
    is_torch_error = isinstance(error, RuntimeError) or (isinstance(error, IndexError) and "imension" in str(error))
    return Refusal(_op_of(expression), stack, operands) if operands and is_torch_error else None


def _node_that_raised(roots: object, error: BaseException) -> AutogradNode | None:
    """The autograd node that saved a tensor which the program then wrote over, if that is what the error says."""
    if _OVERWRITTEN not in str(error):
        return None
    nodes = graph_behind(tensors_in(roots))
    return next((node for node in nodes if str(error) in map(str, internals.unpacking_errors(node))), None)


def _expression_at(entry: TracebackType) -> ast.expr | None:
    code = entry.tb_frame.f_code
    wanted = next(islice(code.co_positions(), entry.tb_lasti // 2, None))
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has changed since it was loaded
        return None
    expressions = (node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.BinOp | ast.Subscript))
    ending_here = [node for node in expressions if (node.end_lineno, node.end_col_offset) == wanted[1::2]]
    return next(
        (node for node in ending_here if node.col_offset == wanted[2]), ending_here[-1] if ending_here else None
    )


def _op_of(expression: ast.expr) -> str:
    if isinstance(expression, ast.Call):
        return ast.unparse(expression.func).rpartition(".")[2]
    return _OPERATORS.get(type(expression.op), "operator") if isinstance(expression, ast.BinOp) else "index"


def _operands(expression: ast.AST, scope: dict[str, object]) -> list[torch.Tensor]:
    """The tensors that an expression names. Nothing is evaluated, so no code of the program runs."""
    found = _resolve(expression, scope)
    if is_readable(found):
        return [found]
    return [native for child in ast.iter_child_nodes(expression) for native in _operands(child, scope)]


def _resolve(expression: ast.AST, scope: dict[str, object]) -> object:
    if isinstance(expression, ast.Name):
        return scope.get(expression.id)
    owner = _resolve(expression.value, scope) if isinstance(expression, ast.Attribute) else None
    if isinstance(expression, ast.Attribute) and isinstance(owner, torch.nn.Module):
        parameters, buffers = internals.own_weights(owner)
        return {**vars(owner), **internals.child_modules(owner), **buffers, **parameters}.get(expression.attr)
    return None
