"""Finds the tensor that the user's code calls by some name, such as `logits`."""

import ast
from collections.abc import Sequence
from functools import lru_cache

from tfdbg_cli.recording.format.encoding import source_lines
from tfdbg_cli.trace.model import Phase, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import is_user_file

_COMPUTING_EXPRESSIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript)


def tensors_called(run: Run, name: str) -> Sequence[Tensor]:
    """The tensor in a variable, as the adapter saw it.

    An adapter sees only the variables of the training loop. For any other, this gives the output of the last op that
    ran in a statement which assigns to it.
    """
    if name in run.variables:
        return [run.variables[name]]
    if not name.isidentifier():
        return ()
    lines: dict[str, frozenset[int]] = {}
    for execution in reversed(run.executions):
        if execution.node.phase is not Phase.FORWARD or not execution.outputs:
            continue
        for frame in execution.node.frames():
            if frame.file not in lines:
                source = source_lines(frame.file, run) if is_user_file(frame.file) else ()
                lines[frame.file] = _lines_assigning(name, "\n".join(line.rstrip("\n") for line in source))
            if frame.line in lines[frame.file]:
                return execution.outputs[:1]
    return ()


@lru_cache(maxsize=16)
def _lines_assigning(name: str, source: str) -> frozenset[int]:
    """The lines of the statements that give the variable the whole result of a computation."""
    if name not in source:
        return frozenset()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return frozenset()
    lines: set[int] = set()
    for statement in ast.walk(tree):
        if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            continue
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        computes = isinstance(statement, ast.AugAssign) or isinstance(statement.value, _COMPUTING_EXPRESSIONS)
        if computes and any(isinstance(target, ast.Name) and target.id == name for target in targets):
            lines.update(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))
    return frozenset(lines)
