"""The command that says where a profiled run's time and memory went."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from tfdbg_cli.analysis.profile import exports
from tfdbg_cli.analysis.profile.costs import Costs, Metric, costs_of, profiled_runs
from tfdbg_cli.analysis.profile.report import Options, Patterns, Report
from tfdbg_cli.analysis.profile.views import build_tree
from tfdbg_cli.core.errors import BadArguments, writing
from tfdbg_cli.core.names import compile_pattern, did_you_mean
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.profile.comparison import comparison_screen
from tfdbg_cli.handlers.profile.kernel_screen import kernel_lines
from tfdbg_cli.handlers.profile.memory import memory_screen
from tfdbg_cli.handlers.profile.run_choice import Step, chosen_costs
from tfdbg_cli.handlers.profile.text import FIGURE_COLUMNS
from tfdbg_cli.handlers.profile.tree_screen import TreeScreen
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import parse_path
from tfdbg_cli.shell.output import CommandLine, Output, Screen
from tfdbg_cli.shell.text import RichLine

# Other names that are accepted for a metric. Most are tfprof's, which tells apart some that are one here.
_SYNONYMS = {
    **dict.fromkeys(["time", "total", "cpu_micros", "accelerator_micros"], "micros"),
    **dict.fromkeys(["output_bytes", "peak_bytes", "residual_bytes"], "bytes"),
    "flops": "float_ops",
    "count": "occurrence",
}
_ORDERS = {
    "micros": Metric.MICROS,
    "self": Metric.MICROS,
    "bytes": Metric.BYTES,
    "params": Metric.PARAMS,
    "float_ops": Metric.FLOPS,
    "occurrence": Metric.COUNT,
    "name": None,
}
_MINIMUM_HELP = "hide rows whose total is less"
_COLUMNS = ("micros", *FIGURE_COLUMNS, "op_types", "input_shapes")
_WRITERS: dict[str, Callable[[Report], bytes]] = {
    "timeline": exports.chrome_trace,
    "json": exports.json_file,
    "pprof": exports.pprof_file,
    "proto": exports.proto_file,
}
_KINDS_BY_ENDING = {".trace.json": "timeline", ".json": "json", ".pprof": "pprof", ".pb.gz": "pprof", ".pb": "proto"}


def _one_of(known: Sequence[str], text: str) -> str:
    name = _SYNONYMS.get(text, text)
    if name not in known:
        raise BadArguments(f'"{text}" is not one of {", ".join(known)}.{did_you_mean(text, known)}')
    return name


def _patterns(debugger: Debugger, text: str) -> Patterns:
    # Split at commas, except for one inside a repeat count such as {1,3}.
    return [compile_pattern(pattern) for pattern in re.split(r",(?![^{}]*\})", text) if pattern]


Regexes = Annotated[Patterns, ArgumentKind("REGEX,...", _patterns)]
Order = Annotated[str, ArgumentKind("METRIC", lambda _, text: _one_of(list(_ORDERS), text), lambda _: _ORDERS)]
Columns = Annotated[
    Sequence[str],
    ArgumentKind(
        "COLUMN,...", lambda _, text: [_one_of(_COLUMNS, name) for name in text.split(",")], lambda _: _COLUMNS
    ),
]


@command(family="Profile")
def profile(
    debugger: Debugger,
    screen: Screen,
    typed: CommandLine,
    view: Literal["scope", "graph", "code", "op", "kernel", "memory"] = "scope",
    *,
    max_depth: Annotated[int | None, Flag("-d", "-max_depth", "--depth", help="unfold to this depth")] = None,
    order_by: Annotated[Order, Flag("-s", "-order_by", "--order", help=", ".join(_ORDERS))] = "micros",
    select: Annotated[Columns, Flag("-select", "--columns", help=", ".join(_COLUMNS))] = (),
    min_micros: Annotated[
        float, Flag("-min_micros", "-min_cpu_micros", "-min_accelerator_micros", help=_MINIMUM_HELP)
    ] = 0,
    min_bytes: Annotated[
        float, Flag("-min_bytes", "-min_output_bytes", "-min_peak_bytes", "-min_residual_bytes", help=_MINIMUM_HELP)
    ] = 0,
    min_params: Annotated[float, Flag("-min_params", help=_MINIMUM_HELP)] = 0,
    min_float_ops: Annotated[float, Flag("-min_float_ops", "--min-flops", help=_MINIMUM_HELP)] = 0,
    min_occurrence: Annotated[float, Flag("-min_occurrence", "--min-count", help=_MINIMUM_HELP)] = 0,
    start_name_regexes: Annotated[Regexes, Flag("-start_name_regexes", "--start", help="show from these down")] = (),
    trim_name_regexes: Annotated[Regexes, Flag("-trim_name_regexes", "--trim", help="show nothing below these")] = (),
    show_name_regexes: Annotated[Regexes, Flag("-show_name_regexes", "--show", help="show only these")] = (),
    hide_name_regexes: Annotated[Regexes, Flag("-hide_name_regexes", "--hide", help="hide these")] = (),
    account_type_regexes: Annotated[Regexes, Flag("-account_type_regexes", help="count only these op types")] = (),
    account_displayed_op_only: Annotated[
        bool, Flag("-account_displayed_op_only", help="count only shown rows")
    ] = False,
    step: Step = None,
    compare: Annotated[str | None, Flag(help="a run's number, or a recording, to compare with")] = None,
    write_path: Annotated[Path | None, Flag("-w", help=f"export, by ending: {' '.join(_KINDS_BY_ENDING)}")] = None,
    output: Annotated[str, Flag("-output", help=f"KIND:outfile=FILE, for file, {', '.join(_WRITERS)}")] = "stdout",
    toggle: Annotated[list[int] | None, Flag(help="fold or unfold a row, as a click on its mark does")] = None,
) -> Output:
    """Show where the time went, by scope, data flow, source line, op type or kernel; or the peak of memory.

    It averages the runs that `run -p` profiled, after warm-up. `kernel` lists what really ran after fusing, with median
    times. A pattern must match the whole of a name. Only -account_type_regexes changes what is counted: a row that is
    not shown stays in its parent's total.
    """
    costs = chosen_costs(debugger, step, leave_out=int(compare) if compare and compare.isdecimal() else None)
    if view == "memory":
        return memory_screen(costs.runs[-1], screen)
    minimums = (min_micros, min_bytes, min_params, min_float_ops, min_occurrence)
    options = Options(
        account_type_regexes,
        account_displayed_op_only,
        max_depth,
        dict(zip((Metric.MICROS, Metric.BYTES, Metric.PARAMS, Metric.FLOPS, Metric.COUNT), minimums, strict=True)),
        start_name_regexes,
        trim_name_regexes,
        show_name_regexes,
        hide_name_regexes,
        _ORDERS[order_by],
        order_by == "self",
    )
    report = Report(build_tree(view, costs), options)
    if compare:
        before = Report(build_tree(view, _other_costs(debugger, compare)), options)
        return comparison_screen(before, report, f"run #{compare}" if compare.isdecimal() else compare, screen)
    columns = select or ["micros", *FIGURE_COLUMNS]
    if not select and len(costs.runs) == 1:  # one run has no spread
        columns = [name for name in columns if name != "spread"]
    if view == "kernel":
        lines, scroll_to = kernel_lines(report, screen), None
    else:
        lines, scroll_to = TreeScreen(report, screen, typed.line, columns, toggle or ()).output()
    if destination := _destination(write_path, output):
        kind, path = destination
        text = "".join(line.text + "\n" for line in lines) if kind == "file" else ""
        with writing(path):
            path.write_bytes(_WRITERS[kind](report) if kind in _WRITERS else text.encode())
        return Output([RichLine(f"Wrote {path} ({kind}).")], {"path": str(path), "kind": kind}, remark=True)
    return Output(() if output == "none" else lines, lambda: exports.as_json(report), scroll_to=scroll_to)


def _other_costs(debugger: Debugger, other: str) -> Costs:
    if other.isdecimal():
        return chosen_costs(debugger, int(other))
    recording = open_recording(other)
    return costs_of(profiled_runs(recording.first_shown, recording.runs))


def _destination(path: Path | None, output: str) -> tuple[str, Path] | None:
    """The format and the file that `-w` or `-output` asks for. None if no file is to be written."""
    if path:
        kind = next((kind for ending, kind in _KINDS_BY_ENDING.items() if path.name.endswith(ending)), None)
        if kind is None:
            raise BadArguments(f"{path.name} has none of the endings that name a format: {' '.join(_KINDS_BY_ENDING)}")
        return kind, path
    if output in ("stdout", "none"):
        return None
    kind, _, file = output.partition(":outfile=")
    return _one_of(["file", *_WRITERS], kind), parse_path(file)


COMMANDS = [profile]
