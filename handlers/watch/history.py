"""The command that follows a tensor over runs."""

from collections.abc import Sequence
from typing import Annotated

from tfdbg_cli.analysis.history import Point, Statistic, departures, history_of
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import find_tensor, tensor_names
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.handlers.watch.history_chart import history_chart
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote

_MOST_DEPARTURES_SHOWN = 4


@command(family="Watch", needs_pause=False)
def history(
    debugger: Debugger,
    screen: Screen,
    tensor: Annotated[str, ArgumentKind("TENSOR", as_typed, tensor_names, rest=True)],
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
    departed = departures(points)
    data = {
        "name": tensor,
        "statistic": statistic,
        "window": window,
        "left_band": [point.run for point in departed],
        "first_nonfinite": next((point.run for point in points if point.is_nonfinite), None),
        "points": [{**vars(point), "outside": point.is_outside} for point in points],
    }
    return Output(lines, data)


def _history_events(points: Sequence[Point]) -> list[RichLine]:
    """The lines under the chart: where the statistic left its band, and where it first became non-finite."""

    def run_link(point: Point) -> Span:
        return link(f"run #{point.run}", f"runs {point.run}")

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
