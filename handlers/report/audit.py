"""The report on an audit."""

import linecache
from typing import NamedTuple

from tfdbg_cli.analysis.audit.ignoring import SourceLines
from tfdbg_cli.analysis.audit.result import AuditFindingJson, AuditJson
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.explain.audit_screen import verdict_parts
from tfdbg_cli.handlers.render.layout import spaced
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.pieces import Heading, Headline, Piece, paragraph, short_line, short_name
from tfdbg_cli.handlers.report.source import source_at
from tfdbg_cli.shell.text import Style
from tfdbg_cli.trace.source import Frame

_MOST_FINDINGS = 40
_MOST_PLACES = 4


class Audited(NamedTuple):
    answer: AuditJson
    source: SourceLines = linecache.getlines


def audit_pieces(audited: Audited, disclosure: Disclosure) -> list[Piece]:
    answer, source = audited
    pieces: list[Piece] = [Headline(short_line(spaced(*verdict_parts(answer))))]
    for finding in answer["findings"][:_MOST_FINDINGS]:
        pieces += _finding(finding, disclosure, source)
    if (more := len(answer["findings"]) - _MOST_FINDINGS) > 0:
        pieces += paragraph(f"This page leaves out {counted(more, 'more finding')}.", Style.WARNING)
    ignored = ", ".join(dict.fromkeys(finding["rule"] for finding in answer["ignored"]))
    notes = [*disclosure.notes(answer["notes"], Style.PLAIN), *paragraph(ignored and f"Ignored: {ignored}.", Style.DIM)]
    return [*pieces, Heading("Notes"), *notes] if notes else pieces


def _finding(finding: AuditFindingJson, disclosure: Disclosure, source: SourceLines) -> list[Piece]:
    pieces: list[Piece] = [
        Heading(short_name(finding["rule"])),
        *paragraph(disclosure.prose(finding["message"].removesuffix(finding["evidence"])), Style.BOLD),
        *paragraph(disclosure.prose(finding["evidence"])),
        *paragraph(f"Fix: {disclosure.prose(finding['fix'])}"),
    ]
    for place in finding["places"][:_MOST_PLACES]:
        file, line, label = place["file"], place["line"], disclosure.prose(place["label"])
        if disclosure.source and file and line:
            pieces.append(source_at(Frame(file, line), source(file), short_name(label)))
        elif place["node"]:
            pieces += paragraph(": ".join(filter(None, [place["node"], label])), Style.DIM)
    return pieces
