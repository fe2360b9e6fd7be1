"""The command that changes a value in a stopped run."""

import warnings
from pathlib import Path
from typing import Annotated

import numpy as np

from tfdbg_cli.analysis.findings import Verdict
from tfdbg_cli.core.errors import BadArguments, describe_exception
from tfdbg_cli.core.names import format_index
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import Selection, TensorSlice
from tfdbg_cli.handlers.expressions import Expression, evaluate
from tfdbg_cli.handlers.render.formatting import tensor_link, type_and_shape, value_range
from tfdbg_cli.handlers.render.layout import spaced
from tfdbg_cli.handlers.run.stops import opening
from tfdbg_cli.handlers.step.stepper_screen import staleness
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.shell.tokens import tokenize
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Capability
from tfdbg_cli.trace.tensor_files import load_tensor_file
from tfdbg_cli.trace.values import Value, as_value, dtype_name, is_inexact, widened

_FILE_SUFFIXES = (".npy", ".npz", ".safetensors", ".json")


@command(aliases=["inject_value", "override_value", "override"], family="Step", needs=Capability.INJECT)
def inject(
    debugger: Debugger,
    shell: Shell,
    tensor: TensorSlice | None = None,
    expression: Expression = "",
    *,
    file: Annotated[Path | None, Flag("-f", help="read the value from a file")] = None,
    undo: Annotated[bool, Flag("-u", help="take back the last injection, or the last into TENSOR")] = False,
) -> Output:
    """Replace a tensor, a feed or a weight, or a slice of one, for every later reader and for the caller.

    The value is an expression as for `eval`, or a .npy, .npz, .safetensors or .json file. It is broadcast to the
    tensor's shape and cast to its dtype. No file of yours is changed.
    """
    if undo:
        return _undo(debugger, shell, tensor)
    if tensor is None or bool(expression) == bool(file):
        raise BadArguments("Give a tensor, and an expression or a file: inject relu_out 0, inject x[0] row.npy")
    file = file or _named_file(expression)
    given = _from_file(file, tensor.tensor.name) if file else evaluate(debugger, expression)
    debugger.inject(tensor.tensor, _overwritten(tensor, given, debugger))
    return _report(debugger, shell, "Injected", tensor.tensor)


def _undo(debugger: Debugger, shell: Shell, selection: Selection | None) -> Output:
    edits = [edit for edit in debugger.injections if selection is None or edit.tensor.key == selection.tensor.key]
    if not edits:
        raise BadArguments(f"Nothing was injected{f' into {selection.tensor.name}' if selection else ''} in this run.")
    debugger.undo_injection(edits[-1])
    return _report(debugger, shell, "Restored", edits[-1].tensor)


def _report(debugger: Debugger, shell: Shell, verb: str, tensor: Tensor) -> Output:
    summary = spaced(verb, tensor_link(tensor), type_and_shape(tensor), value_range(tensor.statistics()))
    stale = staleness(debugger.run)
    shell.open_page(lambda screen: opening(debugger, screen))  # redraw the page, which still shows the old values
    lines = [summary, RichLine(stale)] if stale else [summary]
    return Output(lines, {"name": tensor.name}, remark=True)


def _named_file(expression: str) -> Path | None:
    words = tokenize(expression)
    is_file = len(words) == 1 and words[0].text.endswith(_FILE_SUFFIXES)
    return Path(words[0].text).expanduser() if is_file else None


def _from_file(file: Path, name: str) -> Value:
    loaded = load_tensor_file(file)
    if not isinstance(loaded, dict):
        return loaded
    if name not in loaded and len(loaded) != 1:
        raise BadArguments(f"{file} holds no tensor named {name}, and {len(loaded)} others: {', '.join(loaded)[:200]}")
    return loaded[name] if name in loaded else next(iter(loaded.values()))


def _overwritten(selection: Selection, given: object, debugger: Debugger) -> Value:
    """The tensor's value with the given one written over the selected part."""
    tensor, old = selection.tensor, selection.tensor.value()
    if tensor.dtype == "sequence":
        if selection.index is not None or not isinstance(given, list):
            raise BadArguments(f"{tensor.name} is a sequence; give all of it, as a list of arrays.")
        return as_value([np.array(item) for item in given])
    new, shape = _cast(given, old), selection.value().shape
    try:
        fitted = np.broadcast_to(new, shape)
    except ValueError:
        # A different shape can repair a wrong feed, or a fixed size that made the run raise. It needs a runtime that
        # can run the graph again.
        can_rerun = Capability.REVERSE in debugger.run.runtime.capabilities
        may_reshape = can_rerun and selection.index is None and new.ndim == old.ndim
        if may_reshape and (tensor.role is Role.FEED or debugger.finding().verdict is Verdict.ERROR):
            return new
        raise BadArguments(
            f"A value of shape {format_index(new.shape)} does not broadcast to "
            f"{tensor.name}{selection.brackets}, of shape {format_index(shape)}."
        ) from None
    merged = old.copy()
    merged[... if selection.index is None else selection.index] = fitted
    return merged


def _cast(given: object, old: Value) -> Value:
    """Convert the given value to the old one's dtype. Floats may be rounded, but integers must be exact."""
    dtype = dtype_name(old)
    try:
        source = np.asarray(given)
        if (source.dtype.kind in "OUST") != (dtype == "string"):
            raise ValueError(f"it is {type(given).__name__}")
        with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning), np.errstate(all="ignore"):
            cast = source.astype(old.dtype)
    except (TypeError, ValueError, OverflowError, np.exceptions.ComplexWarning) as error:
        raise BadArguments(f"The value cannot become {dtype}: {describe_exception(error)}") from None
    if dtype != "string" and not is_inexact(dtype) and not np.array_equal(widened(cast), widened(source)):
        raise BadArguments(f"{dtype} cannot hold that value exactly; round or clip it in the expression.")
    return cast


COMMANDS = [inject]
