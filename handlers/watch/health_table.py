"""The table of weights on the health screen."""

from collections.abc import Collection, Sequence
from typing import Literal

from tfdbg_cli.analysis.health.weights import Outlier, SampledFigure, WeightHealth, WeightTable
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim, pack_lines
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.watch.health_curves import trend_line
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.health import severity

Order = Literal["model", "outliers", "grad_norm", "weight_norm", "update_ratio", "dead_units"]

_WORDS = {
    Outlier.NONFINITE: "NaN or Inf",
    Outlier.JUMP: "grad jumped",
    Outlier.ZERO_GRADIENT: "zero grad",
    Outlier.LARGE_GRADIENT: "huge grad",
    Outlier.SMALL_GRADIENT: "tiny grad",
    Outlier.NOT_UPDATED: "not moving",
    Outlier.LARGE_UPDATE: "big update",
    Outlier.MOSTLY_DEAD: "mostly dead",
}
_OF_GRADIENTS = list(Outlier)[: list(Outlier).index(Outlier.NOT_UPDATED)]
_SAMPLED: dict[SampledFigure, str] = {
    "weight_norms": "weight norms",
    "update_ratios": "update ratios",
    "dead_units": "dead units",
}


def outlier_summary(weights: WeightTable, screen: Screen) -> list[RichLine]:
    """Counts the marked weights, since most of a large model's table is off the screen."""
    kinds = [weight.outlier for weight in weights.weights if weight.outlier]
    if not kinds:
        return []
    counts = ", ".join(f"{kinds.count(kind):,} {_WORDS[kind]}" for kind in Outlier if kind in kinds)
    heading = f"! {len(kinds):,} of {counted(len(weights.weights), 'weight')} marked:"
    command = f"health --step {weights.trend_steps[-1]} -o outliers"
    return pack_lines([Span(heading, Style.WARNING), counts, link("[list first]", command)], screen, gap=" ")


def weight_lines(weights: WeightTable, order: Order, command: str, screen: Screen) -> Sequence[RichLine]:
    """`command` is the line that a click on a heading runs again, in another order."""
    if not weights.weights:
        return []
    trend_width = 10 if screen.width < 100 else 20

    def cell(text: str, weight: WeightHealth, marked_by: Collection[Outlier]) -> Span:
        return Span(text, _style(weight) if weight.outlier in marked_by else Style.PLAIN)

    def sorting(key: Order) -> str:
        return f"{command} -o {key}"

    columns: list[Column[WeightHealth]] = [
        Column(
            "weight",
            lambda weight: weight.name,
            command=sorting("model"),
            min_width=18,
            narrow=lambda weight, width: shortened(weight.name, width),
        ),
        Column(
            "grad norm",
            lambda weight: cell(number(weight.grad_norm), weight, _OF_GRADIENTS),
            right=True,
            command=sorting("grad_norm"),
        ),
        Column(
            f"since {weights.trend_steps[0]:,}",
            lambda weight: Span(trend_line(weight.trend, trend_width), Style.NUMBER),
        ),
        Column("~norm", lambda weight: number(weight.weight_norm), right=True, command=sorting("weight_norm")),
        Column(
            "~update" if screen.width < 100 else "~update ratio",
            lambda weight: cell(number(weight.update_ratio, 2), weight, (Outlier.NOT_UPDATED, Outlier.LARGE_UPDATE)),
            right=True,
            command=sorting("update_ratio"),
        ),
        Column(
            "~dead" if screen.width < 100 else "~dead units",
            lambda weight: cell(_percentage(weight.dead_units), weight, (Outlier.MOSTLY_DEAD,)),
            right=True,
            command=sorting("dead_units"),
        ),
        Column("", lambda weight: Span(f"! {_WORDS[weight.outlier]}", _style(weight)) if weight.outlier else dim("")),
    ]
    return table(_sorted(weights.weights, order), columns, screen)


def _style(weight: WeightHealth) -> Style:
    return Style.ERROR if weight.outlier is Outlier.NONFINITE else Style.WARNING


def _percentage(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _sorted(weights: Sequence[WeightHealth], order: Order) -> Sequence[WeightHealth]:
    if order == "model":
        return weights
    if order == "outliers":
        return sorted(weights, key=lambda weight: [*Outlier, None].index(weight.outlier))
    return sorted(weights, key=lambda weight: severity(getattr(weight, order)), reverse=True)


def sampling_note(weights: WeightTable) -> list[str]:
    """Says which step the figures marked ~ come from, and what they mean."""
    if not weights.sampled_at:
        return []
    steps = set(weights.sampled_at.values())
    latest = ", ".join(f"{_SAMPLED[figure]} at step {step:,}" for figure, step in weights.sampled_at.items())
    when = f" at step {steps.pop():,}" if len(steps) == 1 else f": {latest}"
    return [
        f"~ Sampled{when}. Those of a large weight are estimates. The update ratio is the size of a step's change over "
        "the weight's norm. A dead unit got no gradient from that step's batch."
    ]
