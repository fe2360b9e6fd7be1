"""The command plot, which draws a histogram and a heat map of a tensor."""

import math
from copy import copy

import numpy as np

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import LastTensorSlice
from tfdbg_cli.handlers.inspect.heat_map import heat_map
from tfdbg_cli.handlers.inspect.numbers import chunks, is_numeric
from tfdbg_cli.handlers.inspect.value_page import TitledValue, heading
from tfdbg_cli.handlers.render.formatting import BARS, number, statistics_data
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.trace.values import Value, comparable, dtype_name, is_inexact

_TICK_SPACING = 16


@command()
def plot(debugger: Debugger, screen: Screen, tensor: LastTensorSlice) -> Output:
    """Draw a histogram and a heat map of a tensor, or of a slice of it.

    The histogram counts every finite element. In the heat map the last axis runs across, N marks NaN, I marks Inf and
    i marks -Inf; a cell that covers several elements shows the most extreme. Slice the tensor to look closer.
    """
    titled = TitledValue.of(tensor)
    value = titled.value
    if not is_numeric(value):
        hint = f" Pick an item, as in {titled.title}[0]." if dtype_name(value) == "sequence" else ""
        raise BadArguments(f"plot draws numbers, and {titled.title} is of type {dtype_name(value)}.{hint}")
    stats = titled.statistics()
    lines = [*heading(titled, screen), RichLine()]
    data: dict[str, object] = {"name": tensor.tensor.name, **statistics_data(stats), "edges": [], "counts": []}
    if not value.size:
        return Output([*lines, RichLine(dim("No elements."))], data)
    rows = max(screen.height - len(lines) - 4, 8)
    bar_rows = min(max(rows // 3, 3), 10)
    if stats.min is not None and stats.max is not None:
        room = max(screen.width - len(f"{value.size:,}") - 3, 4)
        edges, counts = histogram(value, stats.min, stats.max, room)
        data |= {"edges": edges, "counts": counts}
        lines += [*_bars(edges, counts, room, bar_rows), RichLine()]
    shown = copy(titled.measured_tensor)
    shown.marks = tensor.tensor.marks
    return Output(lines + heat_map(value, screen, min(rows - bar_rows, 40)), data, subject=shown)


def histogram(value: Value, low: float, high: float, room: int) -> tuple[list[float], list[int]]:
    """The bins' edges and counts. Integers get bins of one whole width, since uneven bins would draw false spikes."""
    low, high = float(low), float(high)
    bins = 1 if low == high else min(room, max(2 * math.isqrt(value.size), 8))
    if not is_inexact(dtype_name(value)) and high > low:
        bin_width = math.ceil((high - low + 1) / room)
        bins = math.ceil((high - low + 1) / bin_width)
        high = low + bins * bin_width
    unit = 2.0 ** (math.frexp(max(-low, high))[1] - 1)  # scaled down, since high - low can overflow
    span = (high / unit - low / unit) or 1.0
    counts = np.zeros(bins, np.int64)
    for chunk in map(comparable, chunks(value, "Plotting")):
        places = (chunk[np.isfinite(chunk)].astype(np.float64) / unit - low / unit) * bins / span
        counts += np.bincount(places.clip(0, bins - 1).astype(np.intp), minlength=bins)
    return [float(edge) * unit for edge in np.linspace(low / unit, high / unit, bins + 1)], counts.tolist()


def _bars(edges: list[float], counts: list[int], room: int, height: int) -> list[RichLine]:
    bar_width = min(room // len(counts), 8)
    tallest = f"{max(counts):,}"
    # Heights are rounded up, so that a bin with one element still shows.
    eighths = [math.ceil(count / max(counts) * height * len(BARS)) for count in counts]
    lines = []
    for row in reversed(range(height)):
        cells = ((" " + BARS)[min(max(filled - row * len(BARS), 0), len(BARS))] * bar_width for filled in eighths)
        axis = f"{tallest} ┤" if row == height - 1 else " " * len(tallest) + " │"
        lines.append(RichLine(dim(axis), Span("".join(cells).rstrip(), Style.NUMBER)))
    return [*lines, RichLine(" " * (len(tallest) + 2), dim(_ticks(edges, bar_width)))]


def _ticks(edges: list[float], bar_width: int) -> str:
    """The labels under the histogram. Each starts under its edge, except the last, which ends there."""
    width, last = (len(edges) - 1) * bar_width, number(edges[-1])
    text = number(edges[0])
    for position in range(0, len(edges) - 1, -(-_TICK_SPACING // bar_width))[1:]:
        label = number(edges[position])
        if position * bar_width + len(label) + 2 + len(last) <= width:
            text = text.ljust(position * bar_width) + label
    return text if edges[0] == edges[-1] else text + last.rjust(max(width - len(text), len(last) + 1))


COMMANDS = [plot]
