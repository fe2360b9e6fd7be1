"""Compares the run that is shown with another."""

import re
from typing import Annotated

from tfdbg_cli.analysis.diff.comparison import Comparison, Side
from tfdbg_cli.analysis.diff.search import compare
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.explain.diff_pair import find_pair, side_by_side
from tfdbg_cli.handlers.explain.diff_screen import comparison_lines, pair_columns
from tfdbg_cli.handlers.render.formatting import tensor_label, tensor_reference
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.recording.runs import as_runs, find_run
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import as_typed, parse_path
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import Span, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.run import Capability, Run
from tfdbg_cli.trace.run_names import run_name

_VARIANTS = ("optimized", "unoptimized", "reference", "tvm")


def _paired_names(debugger: Debugger) -> list[str]:
    return [pair.subject.name for pair in debugger.comparison.pairs()] if debugger.comparison else []


Other = Annotated[str, ArgumentKind("OTHER", as_typed, lambda debugger: _VARIANTS)]
PairedTensor = Annotated[str, ArgumentKind("TENSOR[SLICE]", as_typed, _paired_names)]


@command(family="Explain")
def diff(
    debugger: Debugger,
    screen: Screen,
    other: Other | None = None,
    *,
    tensor: Annotated[PairedTensor | None, Flag("-t", help="show a tensor of either side beside its partner")] = None,
    in_order: Annotated[bool, Flag("-o", help="with -t, list elements in order, not the worst first")] = False,
    list_: Annotated[bool, Flag("-l", help="list every pair")] = False,
    rtol: Annotated[float | None, Flag(help="relative tolerance; the default depends on the dtypes")] = None,
    atol: Annotated[float | None, Flag(help="absolute tolerance")] = None,
) -> Output:
    """Name the node where the run that is shown, B, parts from OTHER, A.

    OTHER is a run's number, a recording, or a model, which gets this run's feed. For an ONNX model it may also be
    `optimized`, `unoptimized`, `reference` or `tvm`: the same model run that way. Without OTHER, it shows the last
    comparison again, or else compares with the run before.
    """
    comparison = debugger.comparison = _comparison(debugger, other, Tolerance(rtol, atol))
    if tensor is not None:
        return side_by_side(comparison, *find_pair(comparison, tensor), in_order, screen)
    if list_:
        return _pair_list(comparison, screen)
    lines = comparison_lines(comparison, screen, _actions(debugger, comparison))
    return Output(lines, comparison.to_json, subject=comparison)


def _comparison(debugger: Debugger, other: str | None, tolerance: Tolerance) -> Comparison:
    last, run = debugger.comparison, debugger.run
    if last and (other is None or (other == last.sides[0].description and run is last.sides[1].run and not run.edits)):
        if tolerance == last.tolerance or (other is None and tolerance == Tolerance()):
            return last
        return compare(last.sides[0], last.sides[1], tolerance)
    if not (run.finished and run.executions):
        state = "was not watched" if run.finished else "has not finished"
        raise Unsupported(f"Run #{run.number} {state}, so there is nothing to compare yet. (run first)")
    first = _other_run(debugger, other)
    description = run_name(first) if other is None or _run_number(other) else other
    return compare(Side("A", description, first), Side("B", run_name(run), run), tolerance)


def _run_number(text: str) -> int | None:
    match = re.fullmatch(r"(?:#|run)?(\d{1,18})", text)
    return int(match[1]) if match else None


def _other_run(debugger: Debugger, other: str | None) -> Run:
    run = debugger.run
    if other is not None and _run_number(other) is None:
        if debugger.open_counterpart is None:
            raise Unsupported("Only this debugger's own runs can be compared here. Give a run's number.")
        return debugger.open_counterpart(run, other if other in _VARIANTS or "://" in other else str(parse_path(other)))
    runs = as_runs(debugger.runs)
    earlier = [number for number, _ in map(runs.identity, range(len(runs))) if number < run.number]
    number = _run_number(other) if other else max(earlier, default=None)
    if number is None:
        raise BadArguments(f"No earlier run is kept. Give a model, a recording, or one of {', '.join(_VARIANTS)}.")
    found = find_run(runs, number, run.rank)
    if found is None or not found.executions:
        raise BadArguments(f"Run #{number} is not kept with its tensors. (runs lists those that are)")
    return found


def shown_origin(debugger: Debugger) -> int | None:
    """The position of the last comparison's origin, if the run that is shown has that node there."""
    comparison, executions = debugger.comparison, debugger.run.executions
    execution = comparison.node_of(comparison.origin) if comparison and comparison.origin else None
    if execution is None or (execution.position >= len(executions) and debugger.run.finished):
        return None
    twins = executions[execution.position : execution.position + 1]
    return execution.position if all(twin.node.name == execution.node.name for twin in twins) else None


def _actions(debugger: Debugger, comparison: Comparison) -> list[Span]:
    region, position, runtime = comparison.origin, shown_origin(debugger), debugger.run.runtime
    actions = [link("[side by side]", f"diff -t {tensor_reference(region.pair.subject)}")] if region else []
    if region and position is not None and (execution := comparison.node_of(region)):
        name = quote(execution.node.name)
        if debugger.live_run is debugger.run and Capability.STEP in runtime.capabilities:
            actions.append(link("[step here]", f"invoke_stepper {name} -p {position + 1}"))
        if execution.node.frames():
            actions.append(link("[backtrace]", f"backtrace {name}"))
        if runtime.export:
            actions.append(link("[repro]", f"repro {name} tfdbg-repro"))
    return [*actions, link("[all pairs]", "diff -l")]


def _pair_list(comparison: Comparison, screen: Screen) -> Output:
    pairs = comparison.pairs()
    columns = [
        *pair_columns(comparison.subject.label),
        Column("by", lambda pair: dim(pair.paired_by), optional=True),
        Column(
            comparison.reference.label,
            lambda pair: "" if pair.subject.name == pair.reference.name else tensor_label(pair.reference),
            min_width=16,
            optional=True,
        ),
    ]
    origin = comparison.origin
    top = max(pairs.index(origin.pair) - 3, 0) if origin and origin.pair in pairs else None
    return Output(table(pairs, columns, screen), lambda: [comparison.pair_json(pair) for pair in pairs], scroll_to=top)


COMMANDS = [diff]
