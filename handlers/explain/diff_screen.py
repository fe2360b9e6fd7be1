"""The screen that names the node where two runs diverge."""

import math
from collections.abc import Sequence

import numpy as np

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.metrics import ErrorMetrics
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.regions import Region
from tfdbg_cli.analysis.findings import CauseCode, Verdict
from tfdbg_cli.core.names import counted, first_few, format_index
from tfdbg_cli.handlers.explain.input_set import input_set_lines
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import (
    BARS,
    iteration_label,
    number,
    source_link,
    tensor_label,
    tensor_reference,
)
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.model import Execution, Phase
from tfdbg_cli.trace.values import is_inexact, widened

_MOST_RESULTS = 3
_MOST_RANKED = 4
_MOST_SUSPECTS = 4
_NAME_WIDTH = 48
_PLOT_ROWS = 2
_PLOT_DECADES = 7
_AXIS_WIDTH = 9
_MOST_WEIGHTS = 3  # of those that are missing, extra or reshaped
_MOST_CHANGED = 8
_WEIGHT_WORDS = {
    "missing": "only in A",
    "extra": "only in B",
    "reshaped": "with another shape",
    "changed": "changed",
    "same": "the same",
}


def comparison_lines(comparison: Comparison, screen: Screen, actions: Sequence[Span] = ()) -> list[RichLine]:
    lines = [line for warning in comparison.warnings for line in wrapped(warning, screen, style=Style.WARNING)]
    lines += input_set_lines(comparison.inputs, screen, percent) if comparison.inputs else []
    lines += verdict_lines(comparison, screen)
    lines += pack_lines(actions, screen, 2)
    if comparison.is_of_checkpoints:
        lines += _differing_weights(comparison, screen) + _plot(comparison, screen)
    elif comparison.results:
        lines += _results(comparison, screen)
        lines += _ranking(comparison, screen)
        lines += _plot(comparison, screen)
    lines += _sides(comparison, screen)
    return lines + [line for note in comparison.notes for line in wrapped(note, screen, style=Style.WARNING)]


def percent(error: float) -> str:
    """A relative error as text: `18%`, `0.71%` or `3.1e-7`."""
    return f"{number(error * 100, 2)}%" if error >= 1e-4 else number(error, 2)


def pair_link(pair: Pair, width: int | None = None, style: Style = Style.PLAIN) -> Span:
    return link(tensor_label(pair.subject, width), _pair_command(pair), style)


def _pair_command(pair: Pair) -> str:
    return f"diff -t {tensor_reference(pair.subject)}"


def verdict_lines(comparison: Comparison, screen: Screen) -> list[RichLine]:
    if comparison.failure:
        side, execution = comparison.failure
        place = _place(execution) if execution else ["no node that was watched"]
        heading = Span(f"{side.label} raised at", Style.ERROR)
        return [*pack_lines([heading, *place], screen, gap=" "), *wrapped(side.run.error or "", screen, 2)[:6]]
    parts = list(dict.fromkeys(unseen.part for unseen in comparison.unseen))
    gaps = f"Not compared: {first_few(parts, _MOST_RESULTS)}."
    if comparison.verdict is Verdict.UNCHECKED:
        return wrapped(f"Unchecked. {gaps} For the rest, {_agreement(comparison)}.", screen, style=Style.WARNING)
    if comparison.verdict is Verdict.SAME and parts:
        text = f"{gaps} Otherwise A and B are the same: {_agreement(comparison)}."
        return wrapped(text, screen, style=Style.WARNING)
    if comparison.verdict is Verdict.SAME:
        return wrapped(f"A and B are the same: {_agreement(comparison)}.", screen, style=Style.GOOD)
    if comparison.origin is None:
        return [RichLine(Span("A and B diverge, and too little was kept to say where.", Style.ERROR))]
    if comparison.is_of_checkpoints:
        counts = {kind: len(regions) for kind, regions in comparison.differing_weights().items()}
        counts["same"] = len(comparison.results) - counts["reshaped"] - counts["changed"]
        listed = ", ".join(f"{count:,} {_WEIGHT_WORDS[kind]}" for kind, count in counts.items() if count)
        return wrapped(f"The weights of A and B differ: {listed}.", screen, style=Style.ERROR)
    return _origin(comparison, comparison.origin, screen)


def _agreement(comparison: Comparison) -> str:
    if comparison.is_of_checkpoints and not comparison.error:
        return f"the values of {counted(len(comparison.results), 'weight')} are equal"
    if not comparison.error:
        sampled = any(pair.metrics and pair.metrics.sampled for pair in comparison.results)
        return "what was kept of their results is equal" if sampled else "their results are equal"
    given = [f"{name} {value:g}" for name, value in vars(comparison.tolerance).items() if value is not None]
    limit = " and ".join(given) or f"{comparison.rounding.name} rounding"
    largest = max(pair.metrics.relative for pair in comparison.results if pair.metrics)
    compared = "weights" if comparison.is_of_checkpoints else "results"
    return f"their {compared} differ by {percent(largest)}, which is within {limit}"


def _place(execution: Execution, command: str | None = None) -> list[str | Span]:
    node, frame = execution.node, execution.node.location()
    facts = [node.op, iteration_label(execution.iteration), "" if node.phase is Phase.FORWARD else node.phase.value]
    name = Span(node.name, Style.BOLD, command)
    return [name, f"({', '.join(filter(None, facts))})", source_link(frame) if frame else ""]


def _origin(comparison: Comparison, region: Region, screen: Screen) -> list[RichLine]:
    culprit, execution = region.culprit, comparison.node_of(region)
    place = (
        _place(execution, _pair_command(region.pair)) if execution and culprit.execution else [pair_link(region.pair)]
    )
    heading = [Span("A and B diverge at", Style.ERROR), *place]
    heading += [] if comparison.is_by_results else [f"in {comparison.side_of(region).label}"]
    if (line := comparison.line_of(region)) and line[0] is not comparison.side_of(region):
        heading += [f"and, in {line[0].label}, at", source_link(line[1])]
    lines = [*pack_lines(heading, screen, gap=" "), *wrapped(comparison.cause(region).text, screen, 2, Style.BOLD)]
    if suspects := [shortened(suspect.node.name, _NAME_WIDTH) for suspect in culprit.suspects]:
        listed = first_few(suspects, _MOST_SUSPECTS)
        lines += wrapped(f"It may also be {listed}: no tensor between them has a partner.", screen, 2, Style.WARNING)
    if culprit.is_measured:
        lines += wrapped(" ".join(filter(None, [added_and_inherited(region), _worst(comparison, region)])), screen, 2)
    if (amplifier := comparison.amplifier()) and (maker := amplifier.pair.subject.producer):
        grown = f"makes that {percent(amplifier.pair.error)}."
        lines += pack_lines(["Then", *_place(maker, _pair_command(amplifier.pair)), grown], screen, 2, gap=" ")
    if comparison.after_swap is not None and comparison.error:
        removed = max(1 - comparison.after_swap / comparison.error, 0)
        spread = " Most of it comes from elsewhere." if removed < 0.3 else ""
        text = f"Swapping in {comparison.reference.label}'s value here removes {removed:.0%} of the results' error."
        lines += wrapped(text + spread, screen, 2)
    if culprit.advice:
        lines += wrapped(f"Try: {culprit.advice}.", screen, 2)
    return lines


def added_and_inherited(region: Region) -> str:
    pair, metrics = region.pair, region.added_metrics or region.pair.metrics
    if metrics is None or not pair.fits:
        return ""
    if metrics.nonfinite:
        verb = "is" if metrics.nonfinite == 1 else "are"
        return f"{counted(metrics.nonfinite, 'element')} {verb} finite on one side only."
    if not pair.subject.producer or region.culprit.code is CauseCode.DIFFERENT_RESULT:
        return f"They differ by {percent(metrics.relative)}."
    added = ("" if region.added_metrics else "about ") + percent(region.added)
    local = (
        f" ({percent(metrics.channel.error)} in {channel_slice(metrics)}, {percent(metrics.relative)} of the whole)"
        if metrics.channel and metrics.is_local
        else ""
    )
    return (
        f"It adds an error of {added}{local}, and inherits {percent(region.inherited) if region.inherited else 'none'}."
    )


def channel_slice(metrics: ErrorMetrics) -> str:
    """The worst channel as a numpy slice: `[:,4]`."""
    assert metrics.channel
    return "[" + ":," * metrics.channel.axis + f"{metrics.channel.index}]"


def _worst(comparison: Comparison, region: Region) -> str:
    pair = region.shown_pair
    values = pair.values()
    if (
        values is None
        or pair.metrics is None
        or pair.metrics.shape != values[0].shape
        or values[0].dtype.kind in "OUSc"
    ):
        return ""
    index = pair.metrics.worst[0]
    labels = (comparison.subject.label, comparison.reference.label)
    shown = sorted(
        (label, widened(np.asarray(value[index])).item()) for label, value in zip(labels, values, strict=True)
    )
    if pair is not region.pair and not index:
        return ""  # the cause has given both values
    owner = "" if pair is region.pair else f" of {pair.subject.name}"
    where = f"The worst element{owner} is {format_index(index)}" if index else "The value is"
    return f"{where}: " + ", ".join(f"{number(value, 5)} in {label}" for label, value in shown) + "."


def pair_columns(heading: str) -> list[Column[Pair]]:
    def figure(pair: Pair, text: str) -> str:
        return text if pair.fits else "-"

    return [
        Column(heading, pair_link, min_width=16, narrow=pair_link),
        Column("max abs", lambda pair: figure(pair, number(pair.metrics and pair.metrics.worst[1])), right=True),
        Column(
            "relative", lambda pair: figure(pair, percent(pair.metrics.relative) if pair.metrics else "-"), right=True
        ),
        Column("cosine", lambda pair: figure(pair, number(pair.metrics and pair.metrics.cosine, 6)), right=True),
        Column("SNR dB", lambda pair: figure(pair, number(pair.metrics and pair.metrics.snr + 0)), right=True),
        Column("worst", _remark, min_width=10),
    ]


def _remark(pair: Pair) -> str | Span:
    metrics = pair.metrics
    if not pair.fits:
        return Span(f"shapes {format_index(pair.subject.shape)} and {format_index(pair.reference.shape)}", Style.ERROR)
    if metrics is None or metrics.sampled:
        return dim("sampled" if metrics else "not kept")
    if metrics.nonfinite:
        return Span(f"{format_index(metrics.worst[0])} NaN or Inf", Style.ERROR)
    where = format_index(metrics.worst[0]) if metrics.relative and metrics.shape else ""
    return (
        f"{where} {percent(metrics.channel.error)} in {channel_slice(metrics)}"
        if metrics.channel and metrics.is_local
        else where
    )


def _results(comparison: Comparison, screen: Screen) -> list[RichLine]:
    results = comparison.results
    lines = list(table(results[:_MOST_RESULTS], pair_columns("result"), screen, indent=2))
    more = len(results) - _MOST_RESULTS
    return [*lines, RichLine("  ", link(f"and {more:,} more, no worse", "diff -l", Style.DIM))] if more > 0 else lines


def _differing_weights(comparison: Comparison, screen: Screen) -> list[RichLine]:
    differing = comparison.differing_weights()
    changed = [region.pair for region in differing.pop("changed")]
    lines, more = list[RichLine](), max(len(changed) - _MOST_CHANGED, 0)
    for kind, regions in differing.items():
        more += max(len(regions) - _MOST_WEIGHTS, 0)
        for region in regions[:_MOST_WEIGHTS]:
            a, b = (format_index(tensor.shape) for tensor in (region.pair.reference, region.pair.subject))
            detail = f"is {a} in A, and {b} in B" if kind == "reshaped" else f"{a} is {_WEIGHT_WORDS[kind]}"
            lines += wrapped(f"{region.pair.subject.name} {detail}.", screen, 2)
    lines += table(changed[:_MOST_CHANGED], pair_columns("changed"), screen, indent=2) if changed else []
    return [*lines, RichLine("  ", dim(f"and {more:,} more, which --json lists"))] if more else lines


def _ranking(comparison: Comparison, screen: Screen) -> list[RichLine]:
    if comparison.origin is None or comparison.is_by_results:
        return []
    least = comparison.effect(comparison.origin) / 20
    regions = [region for region in comparison.ranked[:_MOST_RANKED] if comparison.effect(region) >= least]

    def name(region: Region, width: int | None = None) -> Span:
        execution = region.culprit.execution
        return link(
            shortened(execution.node.name if execution else region.pair.subject.name, width), _pair_command(region.pair)
        )

    def effect(region: Region) -> str:
        return ("~" if region.effect is None else "") + percent(comparison.effect(region))

    columns: list[Column[Region]] = [
        Column("source of error", name, min_width=20, narrow=name),
        Column(
            "op", lambda region: region.culprit.execution.node.op if region.culprit.execution else "", optional=True
        ),
        Column("adds", lambda region: ("" if region.added_metrics else "~") + percent(region.added), right=True),
        Column("inherits", lambda region: percent(region.inherited), right=True),
        Column("effect", effect, right=True),
    ]
    return list(table(regions, columns, screen, indent=2)) if len(regions) > 1 else []


def errors_along(comparison: Comparison) -> dict[Pair, float]:
    """The relative error of each floating-point pair, and of the origin, in running order."""
    origin = comparison.origin
    pairs = [pair for pair in comparison.pairs() if is_inexact(pair.subject.dtype) or (origin and pair is origin.pair)]
    errors = {pair: pair.metrics.relative for pair in pairs if pair.metrics}
    return errors | {pair: pair.error for pair in comparison.regions if pair in errors}


def _plot(comparison: Comparison, screen: Screen) -> list[RichLine]:
    """Error along the run, on a logarithmic scale. Each column shows its worst pair, and is a link to it."""
    origin, errors = comparison.origin, errors_along(comparison)
    pairs = list(errors)
    if len(pairs) < 2 or not any(errors.values()):
        return []
    room = max(screen.width - _AXIS_WIDTH - 3, 8)
    count = min(len(pairs), room)
    groups = [pairs[at * len(pairs) // count : (at + 1) * len(pairs) // count] for at in range(count)]
    top = math.ceil(math.log10(max(errors.values())) - 0.31)
    bottom = max(math.floor(math.log10(min(filter(None, errors.values())))), top - _PLOT_DECADES)
    bottom, repeat = min(bottom, top - 1), min(room // count, 3)

    def bar(group: Sequence[Pair], row: int) -> Span:
        worst = max(group, key=errors.__getitem__)
        height = (math.log10(errors[worst] or 1e-300) - bottom) / (top - bottom) * _PLOT_ROWS - row
        level = min(math.ceil(height * len(BARS)), len(BARS))
        style = Style.ERROR if origin and origin.pair in group else Style.NUMBER
        return Span((BARS[level - 1] if level > 0 else " " if row else "_") * repeat, style, _pair_command(worst))

    labels = {_PLOT_ROWS - 1: percent(10.0**top), 0: percent(10.0**bottom)}
    lines = [
        RichLine(dim(f"{labels.get(row, ''):>{_AXIS_WIDTH}} │"), *(bar(group, row) for group in groups))
        for row in reversed(range(_PLOT_ROWS))
    ]
    caption = f"error along {counted(len(pairs), 'pair')}"
    at = next((at * repeat for at, group in enumerate(groups) if origin and origin.pair in group), None)
    if at is None:
        legend = RichLine(dim(caption))
    elif at > len(caption):
        legend = RichLine(dim(caption.ljust(at)), Span("▲", Style.ERROR))
    else:
        legend = RichLine(" " * at, Span("▲ ", Style.ERROR), dim(caption))
    return [*lines, RichLine(" " * (_AXIS_WIDTH + 2), legend)]


def _sides(comparison: Comparison, screen: Screen) -> list[RichLine]:
    lines = []
    for side in comparison.sides:
        paired, total = comparison.coverage(side)
        facts = f"({side.run.runtime.name})"
        if not comparison.is_by_results:
            facts += f": {paired:,} of {counted(total, 'tensor')} paired"
        counts = ", ".join(f"{count:,} by {paired_by}" for paired_by, count in comparison.pairing_counts().items())
        how = f"({counts})" if side is comparison.subject and counts and not comparison.is_by_results else ""
        room = max(screen.width - len(facts) - len(how) - 4, 32)
        name = side.description if len(side.description) <= room else "…" + side.description[1 - room :]
        lines += pack_lines([Span(side.label, Style.BOLD), name, dim(facts), dim(how)], screen, gap=" ")
    return lines
