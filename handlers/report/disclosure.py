"""What a report may show, under `--no-values` and `--no-source`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfdbg_cli.analysis.findings import Cause, CauseCode
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.render.formatting import tensor_label
from tfdbg_cli.handlers.report.pieces import Piece, Transcript, paragraph, short_line, short_name
from tfdbg_cli.shell.text import RichLine, Style
from tfdbg_cli.trace.model import Role, Tensor

_MOST_NOTES = 30
_MOST_LINES = 200
_HIDDEN = "…"
# A number that stands alone. One inside a name stays, and so does one that counts steps, runs, ranks or lines.
_NUMBER = re.compile(
    r"(?P<count>\b(?:[Ss]teps?|[Rr]anks?|line|iteration|run) #?[\d,]*\d|\.py:\d+)"
    r"|(?<![\w./])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?(?![\w/]|\.\w)"
)
_PLACE_IN_SOURCE = re.compile(r"[^\s(\"']+\.(?:pyw?|ipynb)\b(?::\d+(?: in [\w.<>]*[\w>])?)?|(?<=\bline )\d+")
_QUOTE_AN_EXCEPTION = (CauseCode.EXCEPTION, CauseCode.REPLAY_RAISED)


@dataclass(frozen=True)
class Disclosure:
    """With either part turned off, exceptions' messages and the notes go too, since they can quote anything."""

    values: bool = True
    source: bool = True

    @property
    def is_whole(self) -> bool:
        return self.values and self.source

    def prose(self, text: str) -> str:
        """One of tfdbg's own sentences, which may give values and places."""
        if not self.source:
            text = _PLACE_IN_SOURCE.sub(_HIDDEN, text)
        return text if self.values else _NUMBER.sub(lambda found: found["count"] or _HIDDEN, text)

    def without_places(self, line: RichLine) -> RichLine:
        if self.source:
            return line
        return RichLine(*(replace(span, text=_PLACE_IN_SOURCE.sub(_HIDDEN, span.text)) for span in line.spans))

    def error(self, message: str) -> str:
        return message if self.is_whole else "The exception's message is left out."

    def cause(self, cause: Cause) -> str:
        return self.error(cause.text) if cause.code in _QUOTE_AN_EXCEPTION else self.prose(cause.text)

    def name_of(self, tensor: Tensor) -> str:
        is_named_by_value = tensor.role is Role.CONSTANT and tensor.producer is None
        return "constant" if is_named_by_value and not self.values else short_name(tensor_label(tensor))

    def notes(self, notes: Sequence[str], style: Style = Style.WARNING) -> list[Piece]:
        shown = notes[:_MOST_NOTES] if self.is_whole else []
        pieces = [piece for note in shown for piece in paragraph(note, style)]
        if left_out := len(notes) - len(shown):
            text = f"This page leaves out {counted(left_out, 'note')} that the terminal shows."
            pieces += paragraph(text, Style.WARNING)
        return pieces

    def transcript(self, lines: Sequence[RichLine]) -> Transcript:
        def shown(line: RichLine) -> RichLine:
            return short_line(RichLine(*(replace(span, text=self.prose(span.text)) for span in line.spans)))

        return Transcript([shown(line) for line in lines[:_MOST_LINES]])

    def input_set(self, lines: Sequence[RichLine]) -> Transcript:
        """The first line only counts the inputs. The others name their files, which can say what is in them."""
        return self.transcript(lines) if self.is_whole else Transcript(lines[:1])

    def statement(self) -> list[Piece]:
        parts = ["" if self.values else "tensors' values", "" if self.source else "file names and source lines"]
        left_out = ", and also ".join(filter(None, parts))
        return paragraph(left_out and f"This page leaves out {left_out}.", Style.DIM)
