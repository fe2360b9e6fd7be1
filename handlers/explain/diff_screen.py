"""The screen that names the node where two runs part."""

import math
from collections.abc import Sequence

import numpy as np

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.gap import Gap
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.steps import Step
from tfdbg_cli.analysis.findings import Verdict
from tfdbg_cli.core.names import counted, first_few, format_index
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import (
    BARS,
    iteration_label,
    number,
    source_link,
    tensor_label,
    tensor_reference,
)
from tfdbg_cli.handlers.render.layout import dim, flowed, wrapped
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


def comparison_lines(comparison: Comparison, screen: Screen, actions: Sequence[Span] = ()) -> list[RichLine]:
    lines = _verdict(comparison, screen)
    lines += flowed(actions, screen, 2)
    if comparison.results:
        lines += _results(comparison, screen)
        lines += _ranking(comparison, screen)
        lines += _plot(comparison, screen)
    lines += _sides(comparison, screen)
    return lines + [line for note in comparison.notes for line in wrapped(note, screen, style=Style.WARNING)]


def percent(error: float) -> str:
    """`18%`, `0.71%`, `3.1e-7`."""
    return f"{number(error * 100, 2)}%" if error >= 1e-4 else number(error, 2)


def pair_link(pair: Pair, width: int | None = None, style: Style = Style.PLAIN) -> Span:
    return link(tensor_label(pair.subject, width), _pair_command(pair), style)


def _pair_command(pair: Pair) -> str:
    return f"diff -t {tensor_reference(pair.subject)}"


def _verdict(comparison: Comparison, screen: Screen) -> list[RichLine]:
    if comparison.failure:
        side, execution = comparison.failure
        place = _place(execution) if execution else ["no node that was watched"]
        heading = Span(f"{side.label} raised at", Style.ERROR)
        return [*flowed([heading, *place], screen, gap=" "), *wrapped(side.run.error or "", screen, 2)[:6]]
    if comparison.verdict is Verdict.SAME:
        return wrapped(f"A and B are the same: {_agreement(comparison)}.", screen, style=Style.GOOD)
    if comparison.origin is None:
        return [RichLine(Span("A and B diverge, and too little was kept to say where.", Style.ERROR))]
    return _origin(comparison, comparison.origin, screen)


def _agreement(comparison: Comparison) -> str:
    if not comparison.error:
        sampled = any(pair.gap and pair.gap.sampled for pair in comparison.results)
        return "what was kept of their results is equal" if sampled else "their results are equal"
    given = [f"{name} {value:g}" for name, value in vars(comparison.tolerance).items() if value is not None]
    limit = " and ".join(given) or f"{comparison.rounding.name} rounding"
    largest = max(pair.gap.relative for pair in comparison.results if pair.gap)
    return f"their results differ by {percent(largest)}, which is within {limit}"


def _place(execution: Execution, command: str | None = None) -> list[str | Span]:
    node, frame = execution.node, execution.node.location()
    facts = [node.op, iteration_label(execution.iteration), "" if node.phase is Phase.FORWARD else node.phase.value]
    name = Span(node.name, Style.BOLD, command)
    return [name, f"({', '.join(filter(None, facts))})", source_link(frame) if frame else ""]


def _origin(comparison: Comparison, step: Step, screen: Screen) -> list[RichLine]:
    culprit, execution = step.culprit, comparison.node_of(step)
    place = _place(execution, _pair_command(step.pair)) if execution and culprit.execution else [pair_link(step.pair)]
    heading = [Span("A and B part at", Style.ERROR), *place, f"in {comparison.side_of(step).label}"]
    lines = [*flowed(heading, screen, gap=" "), *wrapped(comparison.reason(step), screen, 2, Style.BOLD)]
    if suspects := [shortened(each.node.name, _NAME_WIDTH) for each in culprit.suspects]:
        listed = first_few(suspects, _MOST_SUSPECTS)
        lines += wrapped(f"It may also be {listed}: no tensor between them has a partner.", screen, 2, Style.WARNING)
    lines += wrapped(" ".join(filter(None, [added_and_inherited(step), _worst(comparison, step.pair)])), screen, 2)
    if (amplifier := comparison.amplifier()) and (maker := amplifier.pair.subject.producer):
        grown = f"makes that {percent(amplifier.pair.error)}."
        lines += flowed(["Then", *_place(maker, _pair_command(amplifier.pair)), grown], screen, 2, gap=" ")
    if comparison.after_swap is not None and comparison.error:
        removed = max(1 - comparison.after_swap / comparison.error, 0)
        spread = " Most of it comes from elsewhere." if removed < 0.3 else ""
        text = f"Swapping in {comparison.reference.label}'s value here removes {removed:.0%} of the results' error."
        lines += wrapped(text + spread, screen, 2)
    if culprit.advice:
        lines += wrapped(f"Try: {culprit.advice}.", screen, 2)
    return lines


def added_and_inherited(step: Step) -> str:
    pair, gap = step.pair, step.added_gap or step.pair.gap
    if gap is None or not pair.fits:
        return ""
    if gap.nonfinite:
        return f"{counted(gap.nonfinite, 'element')} {'is' if gap.nonfinite == 1 else 'are'} finite on one side only."
    if not pair.subject.producer:
        return f"They differ by {percent(gap.relative)}."
    added = percent(gap.relative) if step.added_gap else f"about {percent(step.added)}"
    local = f" ({percent(gap.channel.error)} in {channel_slice(gap)})" if gap.channel and gap.is_local else ""
    return f"It adds an error of {added}{local}, and inherits {percent(step.inherited) if step.inherited else 'none'}."


def channel_slice(gap: Gap) -> str:
    """`[:,4]`."""
    assert gap.channel
    return "[" + ":," * gap.channel.axis + f"{gap.channel.index}]"


def _worst(comparison: Comparison, pair: Pair) -> str:
    values = pair.values()
    if values is None or pair.gap is None or pair.gap.shape != values[0].shape or values[0].dtype.kind in "OUSc":
        return ""
    index = pair.gap.worst[0]
    labels = (comparison.subject.label, comparison.reference.label)
    shown = sorted(
        (label, widened(np.asarray(value[index])).item()) for label, value in zip(labels, values, strict=True)
    )
    where = f"The worst element is {format_index(index)}" if index else "The value is"
    return f"{where}: " + ", ".join(f"{number(value, 5)} in {label}" for label, value in shown) + "."


def pair_columns(heading: str) -> list[Column[Pair]]:
    def figure(pair: Pair, text: str) -> str:
        return text if pair.fits else "-"

    return [
        Column(heading, pair_link, least=16, narrow=pair_link),
        Column("max abs", lambda pair: figure(pair, number(pair.gap and pair.gap.worst[1])), right=True),
        Column("relative", lambda pair: figure(pair, percent(pair.gap.relative) if pair.gap else "-"), right=True),
        Column("cosine", lambda pair: figure(pair, number(pair.gap and pair.gap.cosine, 6)), right=True),
        Column("SNR dB", lambda pair: figure(pair, number(pair.gap and pair.gap.snr + 0)), right=True),
        Column("worst", _remark, least=10),
    ]


def _remark(pair: Pair) -> str | Span:
    gap = pair.gap
    if not pair.fits:
        return Span(f"shapes {format_index(pair.subject.shape)} and {format_index(pair.reference.shape)}", Style.ERROR)
    if gap is None or gap.sampled:
        return dim("sampled" if gap else "not kept")
    if gap.nonfinite:
        return Span(f"{format_index(gap.worst[0])} NaN or Inf", Style.ERROR)
    where = format_index(gap.worst[0]) if gap.relative and gap.shape else ""
    return f"{where} {percent(gap.channel.error)} in {channel_slice(gap)}" if gap.channel and gap.is_local else where


def _results(comparison: Comparison, screen: Screen) -> list[RichLine]:
    results = comparison.results
    lines = list(table(results[:_MOST_RESULTS], pair_columns("result"), screen, indent=2))
    more = len(results) - _MOST_RESULTS
    return [*lines, RichLine("  ", link(f"and {more:,} more, no worse", "diff -l", Style.DIM))] if more > 0 else lines


def _ranking(comparison: Comparison, screen: Screen) -> list[RichLine]:
    if comparison.origin is None:
        return []
    least = comparison.effect(comparison.origin) / 20
    steps = [step for step in comparison.ranked[:_MOST_RANKED] if comparison.effect(step) >= least]

    def name(step: Step, width: int | None = None) -> Span:
        execution = step.culprit.execution
        return link(
            shortened(execution.node.name if execution else step.pair.subject.name, width), _pair_command(step.pair)
        )

    def effect(step: Step) -> str:
        return ("~" if step.effect is None else "") + percent(comparison.effect(step))

    columns: list[Column[Step]] = [
        Column("source of error", name, least=20, narrow=name),
        Column("op", lambda step: step.culprit.execution.node.op if step.culprit.execution else "", optional=True),
        Column("adds", lambda step: ("" if step.added_gap else "~") + percent(step.added), right=True),
        Column("inherits", lambda step: percent(step.inherited), right=True),
        Column("effect", effect, right=True),
    ]
    return list(table(steps, columns, screen, indent=2)) if len(steps) > 1 else []


def _plot(comparison: Comparison, screen: Screen) -> list[RichLine]:
    """Error along the run, on a logarithmic scale. Each column shows its worst pair, and is a link to it."""
    origin = comparison.origin
    pairs = [each for each in comparison.pairs() if is_inexact(each.subject.dtype) or (origin and each is origin.pair)]
    errors = {pair: pair.gap.relative for pair in pairs if pair.gap}
    errors |= {pair: pair.error for pair in comparison.steps if pair in errors}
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
        facts = f"({side.run.runtime.name}): {paired:,} of {counted(total, 'tensor')} paired"
        bases = ", ".join(f"{count:,} by {basis}" for basis, count in comparison.bases().items())
        how = f"({bases})" if side is comparison.subject and bases else ""
        room = max(screen.width - len(facts) - len(how) - 4, 32)
        name = side.description if len(side.description) <= room else "…" + side.description[1 - room :]
        lines += flowed([Span(side.label, Style.BOLD), name, dim(facts), dim(how)], screen, gap=" ")
    return lines
