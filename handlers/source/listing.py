"""Lays a source file out for print_source, with what each line made beside it."""

from collections.abc import Sequence

from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.profile.text import MICROS_IN
from tfdbg_cli.handlers.render.formatting import health, node_link, number, tensor_link
from tfdbg_cli.handlers.render.layout import dim, pack_lines, spaced
from tfdbg_cli.handlers.render.table import Cell
from tfdbg_cli.handlers.render.tensor_columns import tensor_rows
from tfdbg_cli.handlers.source.source_map import SourceLine, SourceMap
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.model import Node, Phase, Tensor

_LONG_NAME = 32


class Listing:
    """Draws source lines: a gutter with the time, health and number, then the code, then what the line made.

    Call `lay_out` once, to fix the widths, before `lines`.
    """

    def __init__(self, path: str, sources: SourceMap, screen: Screen, most_per_line: int, as_rows: bool) -> None:
        self._path, self._sources, self._screen = path, sources, screen
        self._most_per_line = most_per_line  # how many of a line's tensors are shown
        self._as_rows = as_rows  # whether each tensor gets a row under its line, in place of a link beside it
        self._costs: dict[int, str] = {}
        self._cost_width = self._number_width = self._note_column = 0

    def lay_out(
        self, code: dict[int, RichLine], source_lines: dict[int, SourceLine], times: dict[int, float], unit: str | None
    ) -> None:
        slowest = max(times.values(), default=0)
        unit = unit or ("s" if slowest >= 1e7 else "ms" if slowest >= 1e4 else "us")
        self._costs = {lineno: f"{number(time / MICROS_IN[unit])} {unit} " for lineno, time in times.items() if time}
        self._cost_width = max(map(len, self._costs.values()), default=0)
        self._number_width = len(str(max(code)))
        widths = (self._gutter_width + cell_width(code[lineno].text) + 2 for lineno in source_lines if lineno in code)
        self._note_column = max((width for width in widths if width <= self._screen.width * 0.6), default=0)

    @property
    def _gutter_width(self) -> int:
        return self._cost_width + self._number_width + len("✗  │ ")

    def overview(self, source_lines: dict[int, SourceLine]) -> list[Span]:
        nodes = dict.fromkeys(node for line in source_lines.values() for node in line.nodes)
        producers = (
            tensor.producer for tensor in self._sources.tensors(nodes) if tensor.producer and tensor.is_nonfinite()
        )
        first = min(producers, key=lambda execution: execution.position, default=None)
        frames = first.node.frames() if first else ()
        lineno = next((frame.line for frame in reversed(frames) if frame.file == self._path), None)
        jump = link(f"first NaN or Inf at line {lineno}", f"ps {quote(self._path)} -b {lineno}", Style.ERROR)
        return [dim(counted(len(nodes), "node")), *([jump] if lineno else [])]

    def lines(self, lineno: int, code: RichLine, line: SourceLine | None, current: bool) -> list[RichLine]:
        nodes = line.nodes if line else []
        tensors = sorted(self._sources.tensors(nodes), key=_display_order)
        mark = Span("✗ ", Style.ERROR) if tensors and tensors[0].is_nonfinite() else "  "
        cost = Span(self._costs.get(lineno, "").rjust(self._cost_width), Style.NUMBER)
        number_style = Style.PLAIN if nodes else Style.DIM
        label = Span(str(lineno).rjust(self._number_width), Style.CURRENT if current else number_style)
        text = RichLine(cost, mark, label, Span(" → ", Style.BOLD) if current else dim(" │ "), code)
        if not nodes:
            return [text]
        indent = self._gutter_width + 2
        if self._as_rows and tensors:
            rows = tensor_rows([("", tensor) for tensor in tensors[: self._most_per_line]], self._screen, indent)
            more = self._more_link(lineno, len(tensors) - self._most_per_line, len(tensors))
            return [text, *rows, *([RichLine(" " * indent, more)] if more.text else [])]
        column = max(cell_width(text.text) + 2, self._note_column)
        first_name = (tensors or nodes)[0].name
        if not self._screen.scrolls:
            return self._lines_with_whole_names(text, column, lineno, tensors or nodes)
        if self._screen.width - column < min(len(first_name), _LONG_NAME) + len("▸  NaN +10"):
            column = max(self._note_column, indent)
            return [text, RichLine(" " * column, self._notes(lineno, tensors or nodes, self._screen.width - column))]
        notes = self._notes(lineno, tensors or nodes, self._screen.width - column)
        return [RichLine(text, " " * (column - cell_width(text.text)), notes)]

    def _lines_with_whole_names(
        self, text: RichLine, column: int, lineno: int, made: Sequence[Tensor | Node]
    ) -> list[RichLine]:
        """For a screen without clicks, names are not shortened. They go under the code if they do not fit beside it."""
        notes: list[Cell] = [
            dim("▸"),
            *map(_note, made[: self._most_per_line]),
            self._more_link(lineno, len(made) - self._most_per_line, len(made)),
        ]
        beside = pack_lines(notes, self._screen, column)
        if len(beside) > 1:
            return [text, *pack_lines(notes, self._screen, self._gutter_width + 2)]
        return [RichLine(text, " " * (column - cell_width(text.text)), *beside[0].spans[1:])]

    def _notes(self, lineno: int, made: Sequence[Tensor | Node], room: int) -> RichLine:
        """As many links as fit in `room`, and always at least one."""
        room -= len(f" +{len(made):,}") if len(made) > 1 else 0
        shown: list[RichLine] = []
        for item in made[: self._most_per_line]:
            note = _note(item, None if shown else room - len("▸ "))
            room -= cell_width(note.text) + 2
            if shown and room < 0:
                break
            shown.append(note)
        return spaced(dim("▸"), spaced(*shown, gap="  "), self._more_link(lineno, len(made) - len(shown), len(made)))

    def _more_link(self, lineno: int, hidden: int, total: int) -> Span:
        return link(
            f"+{hidden:,}" if hidden > 0 else "", f"ps {quote(self._path)} -t -b {lineno} -m {total}", Style.DIM
        )


def _note(made: Tensor | Node, room: int | None = None) -> RichLine:
    state = health(made, brief=True) if isinstance(made, Tensor) else RichLine()
    width = None if room is None else max(room - len(state) - 1, 8)
    return spaced(tensor_link(made, width) if isinstance(made, Tensor) else node_link(made, width), state)


def _display_order(tensor: Tensor) -> tuple[bool, bool, int]:
    """A sort key for a line's tensors: the non-finite ones first, the earliest of them leading.

    The rest follow from the last of the forward pass backwards, since that one is the value of the line.
    """
    producer = tensor.producer
    position = producer.position if producer else 0
    if tensor.is_nonfinite():
        return False, False, position
    return True, producer is not None and producer.node.phase is Phase.BACKWARD, -position
