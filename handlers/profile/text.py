"""The figures of a profile as text: units, columns, and the lines that head every view."""

from collections.abc import Callable
from typing import Literal, get_args

from tfdbg_cli.analysis.profile.costs import Costs, Figures, Metric
from tfdbg_cli.analysis.profile.memory import peak_memory
from tfdbg_cli.analysis.profile.report import known_flops, spread_us
from tfdbg_cli.analysis.profile.views import View
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.render.formatting import byte_size, number
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.run import Run

TimeUnit = Literal["us", "ms", "s"]
MICROS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0}

_EIGHTHS = " ▏▎▍▌▋▊▉█"
_BAR_WIDTH = 6
_MOST_NODES_FOR_A_QUICK_PEAK = 20_000


def duration(micros: float, unit: TimeUnit | None = None) -> str:
    name: str = unit or next((name for name, size in MICROS_IN.items() if abs(micros) >= size), "us")
    micros = round(micros, 2)  # a node's share of a fused kernel can have more digits than any clock gives
    return f"{number(micros / MICROS_IN[name])} {name}"


def amount(count: float) -> str:
    """Format a large count, as in `22.6M`."""
    for letter, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return number(count / size) + letter
    return number(count)


def share_bar(part: float, whole: float) -> RichLine:
    share = min(part / whole, 1) if whole else 0
    full, rest = divmod(round(share * _BAR_WIDTH * 8), 8)
    bar = ("█" * full + _EIGHTHS[rest])[:_BAR_WIDTH].ljust(_BAR_WIDTH)
    return RichLine(f"{share:4.0%} ", Span(bar, Style.NUMBER))


def flops_text(figures: Figures) -> str:
    flops = known_flops(figures)
    return "unknown" if flops is None else ("≥" if figures[Metric.UNKNOWN_FLOPS] else "") + amount(flops)


def _per_second(amount_of: Callable[[Figures], float]) -> Callable[[Figures], str]:
    def text(figures: Figures) -> str:
        micros, done = figures[Metric.MICROS], amount_of(figures)
        return number(done / micros / 1e3) if micros and done else "-"

    return text


gflops_per_second = _per_second(lambda figures: figures[Metric.FLOPS])
gigabytes_per_second = _per_second(lambda figures: figures[Metric.BYTES] + figures[Metric.READ_BYTES])

# For each name that --select takes: the column's heading, and the function that makes a cell from a row's totals.
FIGURE_COLUMNS: dict[str, tuple[str, Callable[[Figures], str]]] = {
    "spread": ("±", lambda figures: "" if (spread := spread_us(figures)) is None else duration(spread)),
    "bytes": ("output", lambda figures: byte_size(figures[Metric.BYTES])),
    "params": ("params", lambda figures: amount(figures[Metric.PARAMS])),
    "float_ops": ("FLOPs", flops_text),
    "occurrence": ("count", lambda figures: amount(figures[Metric.COUNT])),
    "gflops": ("GFLOP/s", gflops_per_second),
    "gbps": ("GB/s", gigabytes_per_second),
}


def summary(costs: Costs, screen: Screen) -> list[RichLine]:
    """The lines above every view. They cover all the nodes, even if the view counts only some."""
    whole, runs = costs.figures.sum(axis=0), costs.runs
    spread = spread_us(whole)
    average = "Median" if costs.timings else "Mean"
    which = f"Run #{runs[0].number}" if len(runs) == 1 else f"{average} of {counted(len(runs), 'run')}"
    share = whole[Metric.MICROS] / costs.wall_us if costs.wall_us else 0
    facts: list[str | Span] = [
        Span(f"{which}: {duration(whole[Metric.MICROS])}" + (f" ± {duration(spread)}" if spread else ""), Style.TITLE),
        f"{share:.0%} of {duration(costs.wall_us)} wall time",
        f"{gflops_per_second(whole)} GFLOP/s",
        f"{gigabytes_per_second(whole)} GB/s",
    ]
    caveats = [
        costs.profiles[-1].method.rstrip(".") + ".",
        "It is a first call, which pays for warming up." if costs.profiles[-1].warm_up else "",
        "Kernels ran side by side, so their times add up to more than the wall time." if share > 1.005 else "",
        "Nodes of a fused kernel share its time by FLOPs." if costs.kernels else "",
    ]
    # Rates are also columns of the table, so on a narrow screen they do not get a line of their own.
    head = pack_lines(facts, screen, gap=" · ")[: 1 if screen.scrolls else None]
    return [*head, *wrapped(" ".join(filter(None, caveats)), screen, style=Style.DIM)]


def view_links(run: Run, current: str, screen: Screen) -> list[RichLine]:
    peak = peak_memory(run) if len(run.executions) <= _MOST_NODES_FOR_A_QUICK_PEAK else None
    views = {view: (view, f"profile {view}") for view in get_args(View)}
    views["flat"] = "flat", "list_profile"
    views["memory"] = "peak memory" + (f" {byte_size(peak.size)}" if peak else ""), "profile memory"
    links = [
        link(text, command, Style.BOLD if view == current else Style.PLAIN) for view, (text, command) in views.items()
    ]
    return pack_lines([dim("View:"), *links], screen)
