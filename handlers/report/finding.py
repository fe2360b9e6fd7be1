"""The report on a NaN, an Inf or an exception: what `why` and `check` say, with pictures."""

from dataclasses import replace

from tfdbg_cli.analysis.findings import Hop, Origin, Verdict
from tfdbg_cli.analysis.health.spikes import SpikeFinding
from tfdbg_cli.analysis.ranks.hangs import HangFinding
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.explain.input_set import input_set_lines
from tfdbg_cli.handlers.explain.why import (
    Explained,
    finding_lines,
    first_element,
    form_of,
    harmless_lines,
    headline,
    verdict_lines,
    whereabouts,
)
from tfdbg_cli.handlers.ranks.screens import hang_report
from tfdbg_cli.handlers.render.formatting import type_and_shape
from tfdbg_cli.handlers.render.layout import spaced
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.pieces import (
    TRANSCRIPT,
    UNWRAPPED,
    Heading,
    Headline,
    Paragraph,
    Piece,
    Stop,
    Tensors,
    paragraph,
    path_of,
    short_line,
    short_name,
)
from tfdbg_cli.handlers.report.source import source_at
from tfdbg_cli.handlers.report.tensor_card import tensor_card
from tfdbg_cli.handlers.source.source_text import file_lines
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.trace.run import Run

_MOST_ORIGINS = 3
_MOST_OPERANDS = 5


def finding_pieces(explained: Explained, disclosure: Disclosure) -> list[Piece]:
    finding, run, subject = explained
    if isinstance(finding, HangFinding):
        return [disclosure.transcript(hang_report(finding, TRANSCRIPT))]
    if isinstance(finding, SpikeFinding) and run:
        return [
            disclosure.transcript(finding_lines(replace(finding, notes=()), run, TRANSCRIPT)),
            *disclosure.notes(finding.notes),
        ]
    if run is None:
        text = "The program raised an exception outside any op." if finding.is_fault else "Unchecked."
        style = Style.ERROR if finding.is_fault else Style.WARNING
        return [Headline(RichLine(Span(text, style))), *disclosure.notes(finding.notes)]
    pieces: list[Piece] = [disclosure.input_set(input_set_lines(finding.inputs, TRANSCRIPT))] if finding.inputs else []
    pieces += [Headline(short_line(line)) for line in verdict_lines(finding, run, subject)]
    pieces += disclosure.notes(finding.warnings)
    for origin in finding.origins[:_MOST_ORIGINS]:
        pieces += _origin(origin, run, disclosure)
    if (more := len(finding.origins) - _MOST_ORIGINS) > 0:
        pieces += paragraph(f"This page leaves out {counted(more, 'more origin')}.", Style.WARNING)
    if finding.verdict is Verdict.ERROR and not finding.origins and run.error:
        pieces += paragraph(disclosure.error(run.error))
    if untraced := finding.untraced[:_MOST_OPERANDS]:
        pieces.append(Tensors([tensor_card("result", tensor, disclosure) for tensor in untraced]))
    closing = [Paragraph(short_line(line)) for line in harmless_lines(finding.harmless, run, UNWRAPPED)]
    notes = [*closing, *disclosure.notes(finding.notes)]
    return [*pieces, Heading("Notes"), *notes] if notes else pieces


def _origin(origin: Origin, run: Run, disclosure: Disclosure) -> list[Piece]:
    execution, tensor = origin.execution, origin.tensor
    pieces: list[Piece] = [
        Headline(short_line(spaced(*headline(origin), whereabouts(execution, run) if execution else ""))),
        *paragraph(disclosure.cause(origin.cause), Style.BOLD),
    ]
    if disclosure.values and (element := first_element(origin)):
        pieces.append(Paragraph(short_line(spaced(*element))))
    if origin.cause.advice:
        pieces += paragraph(f"Try: {disclosure.prose(origin.cause.advice)}")
    if disclosure.source and execution and (frame := execution.node.location()):
        pieces.append(source_at(frame, file_lines(run, frame.file)))
    if len(origin.path) > 1:
        pieces += [Heading("From the origin to the result"), path_of(origin.path, lambda hop: _stop(hop, disclosure))]
    operands = [("input", source) for source in execution.inputs[:_MOST_OPERANDS]] if execution else []
    if tensor:
        operands = [*operands, ("output", tensor)] if tensor.producer else [(tensor.role.value, tensor)]
    cards = [tensor_card(label, operand, disclosure) for label, operand in operands]
    return [*pieces, Heading("Operands"), Tensors(cards)] if cards else pieces


def _stop(hop: Hop, disclosure: Disclosure) -> Stop:
    tensor = hop.tensor
    maker = short_name(tensor.producer.node.op) if tensor.producer else tensor.role.value
    style = Style.ERROR if hop.kind else Style.WARNING
    return Stop(disclosure.name_of(tensor), f"{maker}, {type_and_shape(tensor)}", form_of(hop), style)
