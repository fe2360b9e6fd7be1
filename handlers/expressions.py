"""Python expressions in which backticks name tensors."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import numpy as np

from tfdbg_cli.core.errors import BadArguments, describe_exception
from tfdbg_cli.handlers.arguments import Selection, select, tensor_names
from tfdbg_cli.shell.kinds import ArgumentKind, as_typed
from tfdbg_cli.trace.values import read_only

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger

_BACKTICKS = re.compile(r"`([^`]*)`")
# TensorFlow's tfdbg spelt the i-th dump of a tensor `node:slot[i]`.
_DUMP_NUMBER = re.compile(r"(?P<name>.+:\d+(?::Debug\w+)?)\[(?P<number>\d{1,18})\]")

Expression = Annotated[str, ArgumentKind("EXPRESSION", as_typed, tensor_names, expression=True)]


def evaluate(debugger: Debugger, text: str) -> object:
    """Evaluate a Python expression. It may use `np`, `nan`, `inf` and tensors in backticks, which are read-only."""
    source = _unquoted(text.strip())
    if source.count("`") % 2:
        raise BadArguments("A backtick is not closed. A tensor is written as `name`.")
    namespace: dict[str, object] = {"np": np, "numpy": np, "nan": np.nan, "inf": np.inf}

    def bind(reference: re.Match[str]) -> str:
        variable = f"_tensor_{len(namespace)}"
        namespace[variable] = read_only(_select(debugger, reference[1].strip()).value())
        return f"({variable})"

    code = _BACKTICKS.sub(bind, source)
    try:
        with np.errstate(all="ignore"):
            return eval(code, namespace)
    except SyntaxError as error:
        raise BadArguments(f'"{source}" is not a Python expression: {error.msg}.') from None
    except NameError as error:
        raise BadArguments(f'"{error.name}" is not defined. A tensor goes in backticks: `{error.name}`.') from None
    except (Exception, SystemExit) as error:
        raise BadArguments(f"The expression raised {describe_exception(error)}") from None


def _unquoted(text: str) -> str:
    """Remove quotes around the whole expression, which people add out of habit from the shell."""
    mark, inside = text[:1], text[1:-1]
    is_quoted = mark in "'\"" and text.endswith(mark) and mark not in inside
    return inside if is_quoted and ("`" in inside or "np." in inside) else text


def _select(debugger: Debugger, reference: str) -> Selection:
    selection = select(debugger, reference)
    if selection.index is not None and (dump := _DUMP_NUMBER.fullmatch(reference)):
        return select(debugger, dump["name"]).numbered(int(dump["number"]))
    return selection
