"""Chooses the pieces for each kind of thing that can be shown."""

from typing import cast

from tfdbg_cli.analysis.audit.result import AuditJson
from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.handlers.explain.why import Explained
from tfdbg_cli.handlers.report.audit import Audited, audit_pieces
from tfdbg_cli.handlers.report.comparison import comparison_pieces
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.finding import finding_pieces
from tfdbg_cli.handlers.report.pieces import Piece, Tensors
from tfdbg_cli.handlers.report.tensor_card import tensor_card
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.model import Tensor


def pieces_of(subject: object, disclosure: Disclosure, most_rows: int) -> list[Piece]:
    """A list of lines is shown as the terminal shows it, and a tuple of subjects one after the other."""
    match subject:
        case Tensor():
            return [Tensors([tensor_card(subject.role.value, subject, disclosure)])]
        case Explained():
            return finding_pieces(subject, disclosure)
        case Comparison():
            return comparison_pieces(subject, disclosure, most_rows)
        case Audited():
            return audit_pieces(subject, disclosure)
        case {"findings": _}:
            return audit_pieces(Audited(cast(AuditJson, subject)), disclosure)
        case tuple():
            return [piece for part in subject for piece in pieces_of(part, disclosure, most_rows)]
        case [RichLine(), *_]:
            return [disclosure.transcript(cast(list[RichLine], subject))]
    return []
