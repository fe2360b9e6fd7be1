"""Commands that list, show and save the kept runs."""

import time
from dataclasses import replace
from typing import Annotated

from tfdbg_cli.core.errors import BadArguments, BadInput, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.explain.saved_diff import save_comparison
from tfdbg_cli.handlers.explain.why import why
from tfdbg_cli.handlers.inspect.tensor_list import list_tensors
from tfdbg_cli.handlers.render.layout import dim, spaced, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.run.stops import opening
from tfdbg_cli.handlers.watch.health import health
from tfdbg_cli.recording.runs import RunSummary, as_runs, caught_up, find_run, why_unreadable
from tfdbg_cli.recording.saving import save_runs
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import CommandLine, Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.run_names import run_name

_UNREADABLE = RunSummary("", None, False, None, "", RunKind.INFERENCE, None)


@command(family="Watch", needs_pause=False)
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
    debugger.runs = caught_up(debugger.runs)
    kept = as_runs(debugger.runs)
    if number is None and not debugger.paused and len(debugger.passed_runs) > len(kept):
        return _recent_runs(debugger, screen)
    if number is not None:
        shown = _run_numbered(debugger, number, rank)
        debugger.show(shown)
        body = _kept_run_page if shown.finished or shown is not debugger.live_run else None
        page = shell.open_page(lambda screen: opening(debugger, screen, body))
        return replace(page, data=_run_data((shown.number, shown.rank), as_runs([shown]).outline(0), shown))
    shown = debugger.run
    positions = [position for position in range(len(kept)) if rank in (None, kept.identity(position)[1])]
    if not positions:
        text = f"No run{_of_rank(rank)} is kept. A run is kept if it was watched, or went wrong."
        return Output(wrapped(text, screen), [])
    current = (shown.number, shown.rank)
    unreadable: dict[int, str] = {}  # why, by position

    def outline(index: int) -> RunSummary:
        """A run is read only when its row is shown. By then a job that still runs may have dropped it."""
        try:
            return kept.outline(index)
        except BadInput as error:
            unreadable[index] = why_unreadable(error)
            return _UNREADABLE

    def outcome(index: int) -> Span:
        summary = outline(index)
        return Span(f"left out: {unreadable[index]}", Style.WARNING) if index in unreadable else _outcome(summary)

    columns: list[Column[int]] = [
        Column(
            "",
            lambda index: Span("→", Style.CURRENT) if kept.identity(index) == current else "",
            measure=lambda index: 1,
        ),
        Column("run", lambda index: _run_link(*kept.identity(index))),
        Column("step", lambda index: _step(outline(index)), right=True),
        Column("runtime", lambda index: outline(index).runtime, optional=True),
        Column("", lambda index: dim(_date_and_time(outline(index).ended)), optional=True),
        Column("what", lambda index: outline(index).label or "", min_width=12),
        Column("outcome", outcome, min_width=20),
    ]
    if outline(positions[-1]).step is None and shown.step is None:
        columns = [column for column in columns if column.heading != "step"]

    def data() -> list[dict[str, object]]:
        outlines = [(index, outline(index)) for index in positions]
        return [_run_data(kept.identity(index), read, shown) for index, read in outlines if read is not _UNREADABLE]

    row = next((row for row, index in enumerate(positions) if kept.identity(index) == current), 0)
    return Output(table(positions, columns, screen), data, scroll_to=max(row - 5, 0))


def _recent_runs(debugger: Debugger, screen: Screen) -> Output:
    """For a job that is running, and keeps few of its runs or none: the latest ones, kept or not."""
    kept = as_runs(debugger.runs)
    outlines = {kept.identity(position)[0]: kept.outline(position) for position in range(len(kept))}
    rows = {
        passed.number: RunSummary("", passed.label, True, None, "", passed.kind, passed.step, passed.ended)
        for passed in debugger.passed_runs
    } | outlines
    numbers = sorted(rows)
    columns: list[Column[int]] = [
        Column("run", lambda number: _run_link(number, None) if number in outlines else Span(f"#{number}")),
        Column("step", lambda number: _step(rows[number]), right=True),
        Column("", lambda number: dim(_date_and_time(rows[number].ended)), optional=True),
        Column("what", lambda number: rows[number].label or "", min_width=12),
        Column("outcome", lambda number: _outcome(rows[number]) if number in outlines else dim("not kept")),
    ]
    data = [
        {"run": number, "rank": None, **vars(rows[number]), "shown": False, "kept": number in outlines}
        for number in numbers
    ]
    return Output(table(numbers, columns, screen), data, scroll_to=max(len(numbers) - screen.height + 1, 0))


def _kept_run_page(debugger: Debugger, screen: Screen) -> Output:
    run = debugger.run
    if debugger.fault():
        page = why.function(debugger, screen)
    elif run.light and run.kind is not RunKind.INFERENCE and not run.executions:
        page = health.function(debugger, screen, CommandLine("health"))
    else:
        page = list_tensors.function(debugger, screen)
    heading = spaced(f"Showing {run_name(run)}{_of_rank(run.rank)}.", run.label or "", gap="  ")
    return replace(page, lines=chain_lines([heading], page.lines))


def _run_numbered(debugger: Debugger, number: int, rank: int | None) -> Run:
    """Find a run by its number. With no rank given, that of the shown run is preferred."""
    live = debugger.live_run
    if live and live.number == number and rank in (None, live.rank):
        return live
    found = find_run(debugger.runs, number, debugger.run.rank if rank is None else rank)
    found = found or find_run(debugger.runs, number, rank)
    if found:
        return found
    raise BadArguments(f"Run #{number}{_of_rank(rank)} is not kept. (runs lists those that are)")


def _of_rank(rank: int | None) -> str:
    return "" if rank is None else f" of rank {rank}"


def _step(outline: RunSummary) -> Span:
    if outline.step is None:
        return Span("")
    return Span(str(outline.step)) if outline.kind is RunKind.TRAINING else dim(f"after {outline.step}")


def _run_link(number: int, rank: int | None) -> Span:
    if rank is None:
        return link(f"#{number}", f"runs {number}")
    return link(f"#{number} rank {rank}", f"runs {number} -r {rank}")


def _date_and_time(seconds: float | None) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(seconds)) if seconds and 0 < seconds < 1e11 else ""


def _outcome(outline: RunSummary) -> Span:
    if problem := outline.error or outline.trouble:
        return Span("✗ " + problem.partition("\n")[0], Style.ERROR)
    return Span("✓", Style.GOOD) if outline.finished else dim("unfinished")


def _run_data(identity: tuple[int, int | None], outline: RunSummary, shown: Run) -> dict[str, object]:
    number, rank = identity
    return {"run": number, "rank": rank, **vars(outline), "shown": identity == (shown.number, shown.rank)}


@command(family="Watch")
def save(
    debugger: Debugger,
    folder: Annotated[str, ArgumentKind("DIR", as_typed)],
    *,
    no_values: Annotated[bool, Flag(help="leave out every tensor's elements")] = False,
    no_source: Annotated[bool, Flag(help="leave out paths and source lines")] = False,
) -> Output:
    """Write the kept runs as a recording, in a new folder or at an fsspec URL. `tfdbg DIR` opens it.

    The shown run is saved with every value that can still be had, and the others with those that were kept. After
    a `diff`, both sides are saved, and the recording opens on their comparison.
    """
    shown = debugger.run
    if not (debugger.runs or shown.executions):
        raise Unsupported("Nothing has run yet, so there is nothing to save. (step or run first)")
    if not shown.executions and not shown.finished:
        shown = debugger.runs[-1]

    detectors = debugger.detectors
    count = save_runs(
        folder,
        debugger.runs,
        shown,
        detectors.is_faulty,
        values=not no_values,
        source=not no_source,
        may_be_faulty=detectors.may_be_faulty,
        health=debugger.health,
    )
    saved = counted(count, "run")
    if comparison := debugger.comparison:
        save_comparison(folder, comparison, shown, detectors.is_faulty, values=not no_values, source=not no_source)
        saved += " and the comparison"
    line = RichLine(f"Saved {saved}. ", dim(f"To open: tfdbg {quote(folder)}"))
    return Output([line], {"folder": folder, "runs": count})


COMMANDS = [runs, save]
