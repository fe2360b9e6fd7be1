"""The command that follows a tensor over runs."""

from collections.abc import Sequence
from typing import Annotated

from tfdbg_cli.analysis.history import (
    CURVES,
    Point,
    Reading,
    Readings,
    Statistic,
    departures,
    logged_readings,
    tensor_readings,
    with_bands,
)
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import find_tensor, tensor_names
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim, wrapped
from tfdbg_cli.handlers.watch.health import job_health, shown_rank
from tfdbg_cli.handlers.watch.history_chart import command_for, history_chart
from tfdbg_cli.recording.runs import caught_up
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.run import RunKind
from tfdbg_cli.trace.run_names import name_in_job

_MOST_DEPARTURES_SHOWN = 4


def _names(debugger: Debugger) -> list[str]:
    return [*CURVES, *(tensor_names(debugger) if debugger.current_run else ())]


@command(family="Watch", needs_pause=False)
def history(
    debugger: Debugger,
    screen: Screen,
    tensor: Annotated[str, ArgumentKind("TENSOR", as_typed, _names, rest=True)],
    *,
    statistic: Annotated[Statistic, Flag("-s", help="what to plot; absmax is the largest magnitude")] = "absmax",
    window: Annotated[int, Flag("-w", help="runs in the moving average")] = 10,
    evaluation: Annotated[bool, Flag("-e", help="plot the evaluation runs, not the training steps")] = False,
) -> Output:
    """Plot a statistic of a tensor over the kept runs, and mark where it left its band.

    The band is the moving average of the runs before, give or take four deviations or half of that average,
    whichever is more. Click a mark to show its run. `watch` keeps a tensor through runs that are otherwise unwatched.
    `loss`, `grad_norm`, `lr` and the norm of `WEIGHT.grad` are known for training steps that were not kept too.
    """
    if window < 1:
        raise BadArguments("The window must hold at least 1 run.")
    run, rank = debugger.current_run, shown_rank(debugger)
    debugger.runs = caught_up(debugger.runs)
    logged = _from_log(debugger, tensor, statistic, evaluation)
    # A graph may have a tensor of its own by such a name. An eager program's `loss` is the one in the log.
    is_tensor = run is not None and bool(run.named(tensor))
    readings = tensor_readings(debugger.runs, rank, tensor, statistic) if is_tensor or not logged else Readings()
    if not (logged or readings.found) and run and run.tensors:
        tensor = find_tensor(run, tensor).name
        readings = tensor_readings(debugger.runs, rank, tensor, statistic)
    measured = _of_one_kind(readings.found, evaluation)
    is_logged = len(logged) > len(measured)
    points = with_bands(logged if is_logged else measured, window)
    if not points:
        which = "evaluation run" if evaluation else "run"
        raise BadArguments(f"No kept {which} has measured {tensor}. (watch {quote(tensor)}, then run -t 20)")
    subject = tensor if is_logged and tensor in CURVES and statistic == "absmax" else f"{statistic} of {tensor}"
    title = f"{subject} over {counted(len(points), _unit(points))}" + ("" if rank is None else f" of rank {rank}")
    notes = _passed_over(readings.unreadable)
    if not (is_logged or evaluation) and len(measured) < len(readings.found):
        notes.append(f"Evaluation is left out. (history -e {quote(tensor)} plots it)")
    lines = [
        RichLine(Span(title, Style.TITLE)),
        *history_chart(points, screen, is_logged),
        *_history_events(points, is_logged),
        *(line for note in notes for line in wrapped(note, screen, style=Style.DIM)),
    ]
    departed = departures(points)
    data = {
        "name": tensor,
        "statistic": statistic,
        "window": window,
        "left_band": [point.run for point in departed],
        "first_nonfinite": next((point.run for point in points if point.is_nonfinite), None),
        "points": [{**vars(point), "outside": point.is_outside} for point in points],
        "notes": notes,
    }
    return Output(lines, data)


def _from_log(debugger: Debugger, name: str, statistic: Statistic, evaluation: bool) -> list[Reading]:
    if name not in CURVES and not name.endswith(".grad"):
        return []
    job = job_health(debugger)
    if evaluation:
        return logged_readings(job.evaluation, RunKind.EVALUATION, name, statistic)
    return logged_readings(job.training, RunKind.TRAINING, name, statistic)


def _of_one_kind(readings: Sequence[Reading], evaluation: bool) -> Sequence[Reading]:
    """Evaluation has other data and no dropout, so among the training steps each one would look like a jump."""
    if evaluation:
        return [reading for reading in readings if reading.kind is RunKind.EVALUATION]
    return [reading for reading in readings if reading.kind is RunKind.TRAINING] or readings


def _unit(points: Sequence[Point]) -> str:
    is_by_step = points[0].kind is RunKind.TRAINING and len({point.step for point in points} - {None}) == len(points)
    return "step" if is_by_step else "evaluation" if points[0].kind is RunKind.EVALUATION else "run"


def _passed_over(unreadable: dict[int, str]) -> list[str]:
    if not unreadable:
        return []
    number, why = next(iter(unreadable.items()))
    others = f" So were {counted(len(unreadable) - 1, 'other run')}." if len(unreadable) > 1 else ""
    return [f"Run #{number} was left out, because {why}.{others}"]


def _history_events(points: Sequence[Point], is_logged: bool) -> list[RichLine]:
    """The lines under the chart: where the statistic left its band, and where it first became non-finite."""

    def run_link(point: Point) -> Span:
        return link(name_in_job(point.run, point.kind, point.step), command_for(point, is_logged))

    first_nonfinite = next((point for point in points if point.is_nonfinite), None)
    departed = [point for point in departures(points) if first_nonfinite is None or point.run <= first_nonfinite.run]
    earlier = len(departed) - _MOST_DEPARTURES_SHOWN
    lines = [RichLine(dim(f"It left its band {counted(earlier, 'time')} before these:"))] if earlier > 0 else []
    for point in departed[-_MOST_DEPARTURES_SHOWN:]:
        band = " … ".join(map(number, point.band or ()))
        detail = f": {number(point.value)}, outside {band}"
        lines.append(RichLine(Span("Left its band", Style.WARNING), " at ", run_link(point), detail))
    if first_nonfinite:
        lines.append(
            RichLine(
                Span(f"First {'NaN' if first_nonfinite.nan else 'Inf'}", Style.ERROR), " at ", run_link(first_nonfinite)
            )
        )
    if not any(point.band for point in points):
        return lines or [RichLine(dim("Too few runs to set a band."))]
    if not departed and (finite := [point for point in points if point.value is not None and not point.is_nonfinite]):
        # The band moves with a steady climb, so staying inside it proves little. Show how far the value went.
        start, end = (RichLine(f"{number(point.value)} at ", run_link(point)) for point in (finite[0], finite[-1]))
        lines.insert(0, RichLine("No jump out of its band: from ", start, " to ", end))
    return lines


COMMANDS = [history]
