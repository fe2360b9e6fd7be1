"""watch, unwatch, history, runs and save."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from tfdbg_cli.analysis.history import Point, Statistic, departures, history_of
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import counted, did_you_mean
from tfdbg_cli.core.protos.debug_pb2 import DebugTensorWatch
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import find_tensor, node_names, tensor_names
from tfdbg_cli.handlers.formatting import dim, number, spaced, wrapped
from tfdbg_cli.handlers.history_chart import history_chart
from tfdbg_cli.handlers.stops import opening
from tfdbg_cli.handlers.table import Column, table
from tfdbg_cli.handlers.tensor_list import list_tensors
from tfdbg_cli.handlers.why import why
from tfdbg_cli.recording.debug_ops import DEBUG_OPS, IDENTITY
from tfdbg_cli.recording.runs import Outline, Runs, as_runs, find_run
from tfdbg_cli.recording.saving import save_runs
from tfdbg_cli.recording.watcher import EVERY_NODE, EVERY_SLOT, watch_target
from tfdbg_cli.shell.declare import Flag, Kind, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, chain_lines, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.run import Capability, Run

_MOST_DEPARTURES_SHOWN = 4


def _verbatim(debugger: Debugger, text: str) -> str:
    return text


def _watched(debugger: Debugger) -> list[str]:
    return [watch_target(watch) for watch in debugger.watcher.watches]


Target = Annotated[str, Kind("NODE[:SLOT]", _verbatim, lambda debugger: node_names(debugger) + tensor_names(debugger))]
Watched = Annotated[str, Kind("NODE[:SLOT]", _verbatim, _watched)]
DebugOpName = Annotated[str, Kind("OP", _verbatim, lambda debugger: DEBUG_OPS)]
Url = Annotated[str, Kind("URL", _verbatim)]


@command(family="Watch")
def watch(
    debugger: Debugger,
    target: Target | None = None,
    *,
    op: Annotated[Sequence[DebugOpName], Flag("-o", help="a debug op; DebugIdentity if none is given")] = (),
    url: Annotated[Sequence[Url], Flag("-u", help="record each run in this folder or fsspec URL")] = (),
    tolerate: Annotated[bool, Flag(help="only warn if the watch cannot be set")] = False,
) -> Output:
    """Watch a node's output, or a tensor, in every run from here on; with no argument, list the watches.

    Runs that are otherwise unwatched then keep that tensor, for `history` and `runs`. `*` watches every node.
    DebugIdentity keeps the value. DebugNanCount and DebugNumericSummary each add a tensor named TENSOR:OP.
    """
    if target is not None:
        debugger.require(Capability.LIVE, "watch")
        name, slot = _node_and_slot(debugger.run, target)
        added = DebugTensorWatch(
            node_name=name,
            output_slot=slot,
            debug_ops=op or [IDENTITY],
            debug_urls=url,
            tolerate_debug_op_creation_failures=tolerate,
        )
        if warning := debugger.watcher.add(added, debugger.live_run):
            return _watches(debugger, RichLine(Span(warning, Style.WARNING)))
    return _watches(debugger)


def _node_and_slot(run: Run, target: str) -> tuple[str, int]:
    name, _, slot = target.rpartition(":")
    is_slot = name and slot.isdecimal() and len(slot) < 9
    if is_slot and (not run.named(target) or any(node.name == name for node in run.nodes())):
        return (target, 0) if target in run.feeds else (name, int(slot))
    return target, EVERY_SLOT if target == EVERY_NODE else 0


@command(family="Watch")
def unwatch(debugger: Debugger, target: Watched | None = None) -> Output:
    """Remove the watches on a node, or on one of its outputs; with no argument, all of them."""
    watches = debugger.watcher.watches
    rest = [w for w in watches if target not in (None, w.node_name, f"{w.node_name}:{w.output_slot}")]
    if target is not None and len(rest) == len(watches):
        raise BadArguments(f"{target} is not watched.{did_you_mean(target, _watched(debugger))} (watch lists what is)")
    debugger.watcher.watches = rest
    return _watches(debugger)


def _watches(debugger: Debugger, *above: RichLine) -> Output:
    watches = debugger.watcher.watches
    lines = [RichLine(f"{counted(len(watches), 'watch', 'watches')}:" if watches else "No watches.")]
    for each in watches:
        target = f"{each.node_name}:{each.output_slot}"
        parts: list[str | Span] = [
            watch_target(each),
            dim(" ".join(each.debug_ops)),
            *(f"→ {url}" for url in each.debug_urls),
        ]
        lines.append(RichLine("  ", spaced(*parts, link("[unwatch]", f"unwatch {quote(target)}"), gap="  ")))
    data = [
        {
            "node_name": each.node_name,
            "output_slot": each.output_slot,
            "debug_ops": list(each.debug_ops),
            "debug_urls": list(each.debug_urls),
            "tolerate_debug_op_creation_failures": each.tolerate_debug_op_creation_failures,
        }
        for each in watches
    ]
    return Output([*above, *lines], data)


@command(family="Watch")
def history(
    debugger: Debugger,
    screen: Screen,
    tensor: Annotated[str, Kind("TENSOR", _verbatim, tensor_names, rest=True)],
    *,
    statistic: Annotated[Statistic, Flag("-s", help="what to plot; absmax is the largest magnitude")] = "absmax",
    window: Annotated[int, Flag("-w", help="runs in the moving average")] = 10,
) -> Output:
    """Plot a statistic of a tensor over the kept runs, and mark where it left its band.

    The band is the moving average of the runs before, give or take four deviations or half of that average,
    whichever is more. Click a mark to show its run. `watch` keeps a tensor through runs that are otherwise unwatched.
    """
    if window < 1:
        raise BadArguments("The window must hold at least 1 run.")
    run = debugger.run
    points = history_of(debugger.runs, run.rank, tensor, statistic, window)
    if not points and run.tensors:
        tensor = find_tensor(run, tensor).name
        points = history_of(debugger.runs, run.rank, tensor, statistic, window)
    if not points:
        raise BadArguments(f"No kept run has measured {tensor}. (watch {quote(tensor)}, then run -t 20)")
    rank = "" if run.rank is None else f" of rank {run.rank}"
    title = f"{statistic} of {tensor} over {counted(len(points), 'run')}{rank}"
    lines = [RichLine(Span(title, Style.TITLE)), *history_chart(points, screen), *_history_events(points)]
    left = departures(points)
    data = {
        "name": tensor,
        "statistic": statistic,
        "window": window,
        "left_band": [point.run for point in left],
        "first_nonfinite": next((point.run for point in points if point.is_nonfinite), None),
        "points": [{**vars(point), "outside": point.is_outside} for point in points],
    }
    return Output(lines, data)


def _history_events(points: Sequence[Point]) -> list[RichLine]:
    def run_link(point: Point) -> Span:
        return link(f"run #{point.run}", f"runs {point.run}")

    bad = next((point for point in points if point.is_nonfinite), None)
    left = [point for point in departures(points) if bad is None or point.run <= bad.run]
    earlier = len(left) - _MOST_DEPARTURES_SHOWN
    lines = [RichLine(dim(f"It left its band {counted(earlier, 'time')} before these:"))] if earlier > 0 else []
    for point in left[-_MOST_DEPARTURES_SHOWN:]:
        band = " … ".join(map(number, point.band or ()))
        detail = f": {number(point.value)}, outside {band}"
        lines.append(RichLine(Span("Left its band", Style.WARNING), " at ", run_link(point), detail))
    if bad:
        lines.append(RichLine(Span(f"First {'NaN' if bad.nan else 'Inf'}", Style.ERROR), " at ", run_link(bad)))
    if not any(point.band for point in points):
        return lines or [RichLine(dim("Too few runs to set a band."))]
    if not left and (finite := [point for point in points if point.value is not None and not point.is_nonfinite]):
        # The band follows a steady climb, so that alone is no all-clear.
        start, end = (RichLine(f"{number(point.value)} at ", run_link(point)) for point in (finite[0], finite[-1]))
        lines.insert(0, RichLine("No jump out of its band: from ", start, " to ", end))
    return lines


@command(family="Watch")
def runs(
    debugger: Debugger,
    shell: Shell,
    screen: Screen,
    number: int | None = None,
    *,
    rank: Annotated[int | None, Flag("-r", help="list or show this rank's runs")] = None,
) -> Output:
    """List the kept runs, or show the one with this number.

    Every other command then reads that run. In a job of many ranks, the rank stays the same unless `-r` names another.
    """
    kept = as_runs(debugger.runs)
    if number is not None:
        debugger.show(shown := _run_numbered(debugger, number, rank))
        body = _kept_run if shown.finished or shown is not debugger.live_run else None
        page = shell.open_page(lambda screen: opening(debugger, screen, body))
        return replace(page, data=_run_data(as_runs([shown]), 0, shown))
    shown = debugger.run
    positions = [position for position in range(len(kept)) if rank in (None, kept.identity(position)[1])]
    if not positions:
        whose = "" if rank is None else f" of rank {rank}"
        return Output(wrapped(f"No run{whose} is kept. A run is kept if it was watched, or went wrong.", screen), [])
    current = (shown.number, shown.rank)
    columns: list[Column[int]] = [
        Column("", lambda at: Span("→", Style.CURRENT) if kept.identity(at) == current else "", measure=lambda at: 1),
        Column("run", lambda at: _run_link(*kept.identity(at))),
        Column("runtime", lambda at: kept.outline(at).runtime, optional=True),
        Column("", lambda at: dim(_clock(kept.outline(at).ended)), optional=True),
        Column("what", lambda at: kept.outline(at).label or "", least=12),
        Column("outcome", lambda at: _outcome(kept.outline(at)), least=20),
    ]
    row = next((row for row, at in enumerate(positions) if kept.identity(at) == current), 0)
    lines = table(positions, columns, screen)
    return Output(lines, lambda: [_run_data(kept, at, shown) for at in positions], scroll_to=max(row - 5, 0))


def _kept_run(debugger: Debugger, screen: Screen) -> Output:
    run = debugger.run
    page = (why if may_have_fault(run) and debugger.finding().is_fault else list_tensors).function(debugger, screen)
    heading = spaced(f"Showing {_run_name(run.number, run.rank)}.", run.label or "", gap="  ")
    return replace(page, lines=chain_lines([heading], page.lines))


def _run_numbered(debugger: Debugger, number: int, rank: int | None) -> Run:
    live = debugger.live_run
    if live and live.number == number and rank in (None, live.rank):
        return live
    found = find_run(debugger.runs, number, debugger.run.rank if rank is None else rank)
    if found := found or find_run(debugger.runs, number, rank):
        return found
    raise BadArguments(f"{_run_name(number, rank).capitalize()} is not kept. (runs lists those that are)")


def _run_name(number: int, rank: int | None) -> str:
    return f"run #{number}" + ("" if rank is None else f" of rank {rank}")


def _run_link(number: int, rank: int | None) -> Span:
    if rank is None:
        return link(f"#{number}", f"runs {number}")
    return link(f"#{number} rank {rank}", f"runs {number} -r {rank}")


def _clock(seconds: float | None) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(seconds)) if seconds and 0 < seconds < 1e11 else ""


def _outcome(outline: Outline) -> Span:
    if outline.error or outline.trouble:
        return Span(f"✗ {(outline.error or outline.trouble).partition(chr(10))[0]}", Style.ERROR)
    return Span("✓", Style.GOOD) if outline.finished else dim("unfinished")


def _run_data(kept: Runs, position: int, shown: Run) -> dict[str, object]:
    number, rank = identity = kept.identity(position)
    outline = vars(kept.outline(position))
    return {"run": number, "rank": rank, **outline, "shown": identity == (shown.number, shown.rank)}


@command(family="Watch")
def save(
    debugger: Debugger,
    folder: Annotated[str, Kind("DIR", _verbatim)],
    *,
    no_values: Annotated[bool, Flag(help="leave out every tensor's elements")] = False,
    no_source: Annotated[bool, Flag(help="leave out paths and source lines")] = False,
) -> Output:
    """Write the kept runs as a recording, in a new folder or at an fsspec URL. `tfdbg DIR` opens it.

    The shown run is saved with every value that can still be had, and the others with those that were kept.
    """
    shown = debugger.run
    if not (debugger.runs or shown.executions):
        raise Unsupported("Nothing has run yet, so there is nothing to save. (step or run first)")
    if not shown.executions and not shown.finished:
        shown = debugger.runs[-1]

    def is_fault(run: Run) -> bool:
        return find_fault(run, debugger.ignore).is_fault

    count = save_runs(folder, debugger.runs, shown, is_fault, values=not no_values, source=not no_source)
    line = RichLine(f"Saved {counted(count, 'run')}. ", dim(f"To open: tfdbg {quote(folder)}"))
    return Output([line], {"folder": folder, "runs": count})


COMMANDS = [watch, unwatch, history, runs, save]
