"""The command list_profile: a profile as one flat table, with the flags that TensorFlow's tfdbg had."""

import math
import re
from typing import Annotated, Literal

import numpy as np

from tfdbg_cli.analysis.profile.costs import RUNTIME_SCOPE, Metric
from tfdbg_cli.analysis.profile.report import known_flops
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.profile.run_choice import Step, chosen_costs
from tfdbg_cli.handlers.profile.text import (
    FIGURE_COLUMNS,
    MICROS_IN,
    TimeUnit,
    duration,
    share_bar,
    summary,
    view_links,
)
from tfdbg_cli.handlers.render.formatting import node_link, source_link
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import CommandLine, Output, Screen
from tfdbg_cli.shell.text import Span
from tfdbg_cli.shell.widths import fit
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.source import Frame

Pattern = re.Pattern[str]


def _micros(text: str, default: float) -> float:
    time = re.fullmatch(r"\s*(?:(\d+\.?\d*(?:e-?\d{1,3})?)\s*(us|ms|s)?)?\s*", text)
    if time is None:
        raise BadArguments(f'"{text}" is not a time such as 5ms. Units are us, ms and s.')
    return float(time[1]) * MICROS_IN[time[2] or "us"] if time[1] else default


def _interval(debugger: Debugger, text: str) -> tuple[float, float]:
    if text.startswith(">"):
        return _micros(text.lstrip(">="), 0), math.inf
    if text.startswith("<"):
        return 0, _micros(text.lstrip("<="), math.inf)
    low, comma, high = text.strip("[]()").partition(",")
    if not comma:
        raise BadArguments(f"\"{text}\" is not an interval such as '>5ms', '<1s' or [1us,2ms].")
    return _micros(low, 0), _micros(high, math.inf)


Interval = Annotated[tuple[float, float], ArgumentKind("INTERVAL", _interval)]
SortKey = Literal["node", "op_type", "start_time", "op_time", "exec_time", "line"]


@command(aliases=["lp"], family="Profile")
def list_profile(
    debugger: Debugger,
    screen: Screen,
    typed: CommandLine,
    *,
    node_name_filter: Annotated[
        Pattern | None, Flag("-n", help="only nodes whose name starts with this pattern")
    ] = None,
    op_type_filter: Annotated[Pattern | None, Flag("-t", help="only these op types")] = None,
    file_path_filter: Annotated[Pattern | None, Flag("-f", help="only nodes made in such a file")] = None,
    min_lineno: Annotated[int, Flag(help="only nodes made at this line or later")] = 0,
    max_lineno: Annotated[int | None, Flag(help="only nodes made before this line")] = None,
    execution_time: Annotated[Interval, Flag("-e", "-o", "--op_time", help="such as '>5ms'")] = (0, math.inf),
    sort_by: Annotated[SortKey, Flag("-s", help="times sort with the slowest first")] = "exec_time",
    reverse: Annotated[bool, Flag("-r", help="the other way round")] = False,
    time_unit: Annotated[TimeUnit | None, Flag(help="one unit for every time")] = None,
    step: Step = None,
) -> Output:
    """List each node's own time, in one flat table."""
    costs = chosen_costs(debugger, step)
    nodes, figures = costs.nodes, costs.figures
    micros = figures[:, Metric.MICROS]

    def place(node: Node) -> Frame:
        return node.location() or Frame("", 0)

    def is_wanted(node: Node) -> bool:
        if file_path_filter or min_lineno or max_lineno:
            frame = place(node)
            in_file = not file_path_filter or file_path_filter.search(frame.file)
            if not (in_file and min_lineno <= frame.line < (max_lineno or math.inf)):
                return False
        return all(
            not regex or regex.match(text) for regex, text in ((node_name_filter, node.name), (op_type_filter, node.op))
        )

    by_time = np.argsort(-micros, kind="stable")
    by_time = by_time[(execution_time[0] <= micros[by_time]) & (micros[by_time] <= execution_time[1])]
    rows: list[int] = by_time.tolist()
    if node_name_filter or op_type_filter or file_path_filter or min_lineno or max_lineno:
        rows = [row for row in rows if is_wanted(nodes[row])]
    if sort_by == "start_time":
        rows.sort(key=costs.starts_us.tolist().__getitem__)
    elif sort_by == "line":
        rows.sort(key=lambda row: (place(nodes[row]).file, place(nodes[row]).line))
    elif sort_by in ("node", "op_type"):
        rows.sort(key=lambda row: nodes[row].name if sort_by == "node" else nodes[row].op)
    if reverse:
        rows.reverse()

    def name(row: int, width: int | None = None) -> Span:
        node = nodes[row]
        if node.name.startswith(RUNTIME_SCOPE):  # the runtime's own work, which has no node to link to
            return dim(fit(node.name, width or len(node.name)))
        return node_link(node, width)

    def figure(key: str) -> Column[int]:
        heading, cell = FIGURE_COLUMNS[key]
        return Column(heading, lambda row: cell(figures[row]), right=True, optional=True)

    whole = float(micros.sum())
    columns: list[Column[int]] = [
        Column("node", name, command=f"{typed.line} -s node", min_width=32, narrow=name),
        Column("op", lambda row: nodes[row].op, command=f"{typed.line} -s op_type", min_width=8),
        Column("time", lambda row: duration(micros[row], time_unit), right=True, command=f"{typed.line} -s exec_time"),
        Column("share", lambda row: share_bar(micros[row], whole)),
        *map(figure, ("float_ops", "gflops", "bytes")),
        Column("", lambda row: source_link(frame) if (frame := nodes[row].location()) else "", optional=True),
        Column("", lambda row: dim("fused") if nodes[row].name in costs.kernels else "", optional=True),
    ]

    def data() -> list[dict[str, object]]:
        return [
            {
                "name": nodes[row].name,
                "op": nodes[row].op,
                "count": float(figures[row, Metric.COUNT]),
                "self_us": float(micros[row]),
                "flops": known_flops(figures[row]),
                "params": round(figures[row, Metric.PARAMS]),
                "bytes": round(figures[row, Metric.BYTES]),
                "kernel": costs.kernels.get(nodes[row].name),
            }
            for row in rows
        ]

    head = [*summary(costs, screen), *(view_links(costs.runs[-1], "flat", screen) if screen.scrolls else [])]
    return Output(chain_lines(head, table(rows, columns, screen)), data)


COMMANDS = [list_profile]
