"""The report on two runs: what `diff` says, with the error along the model and every pair."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.regions import Region
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.explain.diff_screen import errors_along, percent, verdict_lines
from tfdbg_cli.handlers.explain.input_set import input_set_lines
from tfdbg_cli.handlers.render.formatting import number, type_and_shape
from tfdbg_cli.handlers.report.charts import line_chart
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.pieces import (
    TRANSCRIPT,
    UNWRAPPED,
    Cell,
    Charts,
    Heading,
    Headline,
    Paragraph,
    Piece,
    Stop,
    Table,
    Tensors,
    paragraph,
    path_of,
    short_line,
    short_name,
)
from tfdbg_cli.handlers.report.source import source_at
from tfdbg_cli.handlers.report.tensor_card import tensor_card
from tfdbg_cli.handlers.source.source_text import file_lines
from tfdbg_cli.shell.text import RichLine, Style
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import comparable

_MOST_RANKED = 10


def comparison_pieces(comparison: Comparison, disclosure: Disclosure, most_rows: int) -> list[Piece]:
    pieces = [*_verdict(comparison, disclosure), *disclosure.notes(comparison.warnings)]
    if comparison.inputs:
        pieces.insert(0, disclosure.input_set(input_set_lines(comparison.inputs, TRANSCRIPT, percent)))
    if origin := comparison.origin:
        if disclosure.source and (line := comparison.line_of(origin)):
            side, frame = line
            pieces.append(source_at(frame, file_lines(side.run, frame.file), f"in {side.label}"))
        if len(chain := comparison.chain()) > 1:
            path = path_of(chain, lambda region: _stop(region, disclosure))
            pieces += [Heading("From the origin to the result"), path]
        pieces += [Heading("Where they diverge"), _both_values(comparison, origin.shown_pair, disclosure)]
        pieces += _ranking(comparison, disclosure)
    if comparison.results:
        pieces += [*_error_chart(comparison), *_pairs(comparison, disclosure, most_rows)]
    pieces.append(Heading("The two sides"))
    for side in comparison.sides:
        paired, total = comparison.coverage(side)
        name = f"{short_name(side.description)}, " if disclosure.source else ""
        pieces += paragraph(
            f"{side.label} is {name}run by {side.run.runtime.name}. "
            f"{paired:,} of its {counted(total, 'tensor')} have a partner."
        )
    return pieces + disclosure.notes(comparison.notes)


def _verdict(comparison: Comparison, disclosure: Disclosure) -> list[Piece]:
    first, *others = (disclosure.without_places(line) for line in verdict_lines(comparison, UNWRAPPED))
    pieces: list[Piece] = [Headline(short_line(first))]
    if comparison.failure:
        return pieces + paragraph(disclosure.error(comparison.failure[0].run.error or ""))
    if comparison.origin and not disclosure.values:  # the other lines quote elements
        return pieces + paragraph(disclosure.cause(comparison.cause(comparison.origin)), Style.BOLD)
    for line in others:
        spans = (replace(span, text=disclosure.prose(span.text)) for span in line.spans)
        pieces.append(Paragraph(short_line(RichLine(*spans))))
    return pieces


def _stop(region: Region, disclosure: Disclosure) -> Stop:
    pair, tensor = region.pair, region.pair.subject
    maker = short_name(tensor.producer.node.op) if tensor.producer else tensor.role.value
    error = "no match" if pair.is_total_mismatch else percent(pair.error)
    return Stop(disclosure.name_of(tensor), f"{maker}, {type_and_shape(tensor)}", error, Style.ERROR)


def _both_values(comparison: Comparison, pair: Pair, disclosure: Disclosure) -> Tensors:
    """Where both values are kept, they are shown in one layout and in real units, so that the pictures compare."""
    ours, theirs, difference = pair.subject, pair.reference, []
    if disclosure.values and (values := pair.values()) and values[0].dtype.kind not in "OUSTc":
        ours, theirs = (
            replace(Tensor.of(tensor.name, value), marks=tensor.marks)
            for tensor, value in zip((ours, theirs), values, strict=True)
        )
        with np.errstate(all="ignore"):
            gap = np.abs(comparable(values[0]).astype(np.float64) - comparable(values[1]))
        difference = [("difference", Tensor.of("|A - B|", np.asarray(gap)))]
    sides = sorted({comparison.subject.label: ours, comparison.reference.label: theirs}.items())
    return Tensors([tensor_card(label, tensor, disclosure) for label, tensor in [*sides, *difference]])


def _ranking(comparison: Comparison, disclosure: Disclosure) -> list[Piece]:
    def row(region: Region) -> list[Cell]:
        execution, effect = region.culprit.execution, comparison.effect(region)
        return [
            Cell(short_name(execution.node.name) if execution else disclosure.name_of(region.pair.subject)),
            Cell(short_name(execution.node.op) if execution else ""),
            Cell(("" if region.added_metrics else "about ") + percent(region.added), region.added),
            Cell(percent(region.inherited), region.inherited),
            Cell(("about " if region.effect is None else "") + percent(effect), effect),
        ]

    rows = list(map(row, comparison.ranked[:_MOST_RANKED]))
    headings = ["Node", "Op", "Error that it adds", "Error that it inherits", "Effect on the results"]
    return [Heading("Sources of error"), Table(headings, 2, rows, marked=0)] if len(rows) > 1 else []


def _error_chart(comparison: Comparison) -> list[Piece]:
    errors = errors_along(comparison)
    if len(errors) < 2 or not any(errors.values()):
        return []
    origin = comparison.origin
    markers = [(place, "origin") for place, pair in enumerate(errors, 1) if origin and pair is origin.pair]
    points = list(enumerate(errors.values(), 1))
    chart = line_chart("Relative error", "pair, in running order", points, markers, label=percent)
    return [Heading("Error along the model"), Charts([chart])]


def _pairs(comparison: Comparison, disclosure: Disclosure, most_rows: int) -> list[Piece]:
    pairs = comparison.pairs()
    origin = comparison.origin.pair if comparison.origin else None
    kept = set(heapq.nlargest(most_rows, pairs, key=lambda pair: (pair is origin, pair.is_result, pair.error)))
    shown = [(place, pair) for place, pair in enumerate(pairs, 1) if pair in kept]
    figures: dict[str, Callable[[Pair], Cell]] = {
        "Relative error": _relative_error,
        "Largest difference": lambda pair: _figure(pair, pair.metrics.worst[1] if pair.metrics else None, 3),
        "Cosine": lambda pair: _figure(pair, pair.metrics.cosine if pair.metrics else None, 6),
    }
    if not disclosure.values:  # it is the element itself where the other side has 0
        del figures["Largest difference"]

    def row(place: int, pair: Pair) -> Sequence[Cell]:
        ours, theirs = disclosure.name_of(pair.subject), disclosure.name_of(pair.reference)
        names = [Cell(ours), Cell("the same" if theirs == ours else theirs), Cell(pair.paired_by.value)]
        return [*names, Cell(f"{place:,}", place), *(cell(pair) for cell in figures.values())]

    headings = [f"In {comparison.subject.label}", f"In {comparison.reference.label}", "Paired by", "Order", *figures]
    marked = next((at for at, (_, pair) in enumerate(shown) if pair is origin), None)
    limit = f"Of {len(pairs):,} pairs, these are the origin, the results and those with the largest errors."
    return [
        Heading("Pairs of tensors"),
        *paragraph(limit if len(shown) < len(pairs) else "", Style.DIM),
        Table(headings, 3, [row(place, pair) for place, pair in shown], marked),
    ]


def _relative_error(pair: Pair) -> Cell:
    if pair.metrics is None:
        return Cell("not kept")
    if pair.is_total_mismatch:
        return Cell("NaN or Inf" if pair.fits else "other shape", np.finfo(float).max.item())
    return Cell(percent(pair.metrics.relative) + (" (sampled)" if pair.metrics.sampled else ""), pair.metrics.relative)


def _figure(pair: Pair, figure: float | None, digits: int) -> Cell:
    has_meaning = pair.fits and figure is not None and np.isfinite(figure)
    return Cell(number(figure, digits), figure) if has_meaning else Cell("-")
