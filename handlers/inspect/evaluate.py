"""The command eval, which computes a Python expression over tensors."""

import numpy as np

from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.expressions import Expression, evaluate
from tfdbg_cli.handlers.inspect.tensor_print import All, WritePath
from tfdbg_cli.handlers.inspect.value_page import TitledValue, value_page
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.trace.values import Value, as_value


@command(aliases=["ev"])
def eval_(
    debugger: Debugger, screen: Screen, expression: Expression, *, all_: All = False, write_path: WritePath = None
) -> Output:
    """Evaluate Python, with tensors in backticks and numpy as np.

    A > is a comparison, unless what follows it is plainly a file's name.

        ev np.abs(`logits`).max(axis=-1)
        ev (`relu_out` > 0).mean()
    """
    result = evaluate(debugger, expression)
    value = _as_array(result)
    if value is None and not write_path:
        text = repr(result)
        data = {"name": expression, "dtype": None, "shape": None, "values": text}
        return Output([RichLine(Span(expression, Style.TITLE)), *map(RichLine, text.splitlines())], data)
    titled = TitledValue(expression, np.array(None) if value is None else value)
    return value_page(titled, screen, whole=all_, show_all=f"ev -a {expression}", write_path=write_path)


def _as_array(result: object) -> Value | None:
    """The result as an array, or None if it reads better the way Python prints it."""
    if isinstance(result, list | tuple) and result and all(isinstance(item, np.ndarray) for item in result):
        return as_value(list(result))
    try:
        value = np.asarray(result)
    except ValueError:  # ragged
        return None
    return value if value.dtype != object or isinstance(result, np.ndarray) else None


COMMANDS = [eval_]
