"""print_source."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from tfdbg_cli.analysis.profile.costs import Metric, costs_of
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.profile.text import MICROS_IN, TimeUnit
from tfdbg_cli.handlers.render.formatting import health, node_link, number, tensor_link
from tfdbg_cli.handlers.render.layout import dim, flowed, spaced, wrapped
from tfdbg_cli.handlers.render.table import Cell
from tfdbg_cli.handlers.render.tensor_columns import tensor_rows
from tfdbg_cli.handlers.source.source_map import SourceLine, SourceMap
from tfdbg_cli.handlers.source.source_text import file_lines, highlighted
from tfdbg_cli.shell.declare import Flag, Kind, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.model import Node, Phase, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import is_user_file

_FILE_AND_LINE = re.compile(r"(?P<file>.+):(?P<line>\d{1,9})")
_LONG_NAME = 32
_LINES_OF_CONTEXT = 4
_MOST_LINES_UNSCROLLED = 60

SourceFile = Annotated[str | None, Kind("FILE", as_typed, lambda debugger: SourceMap(debugger.run).files, rest=True)]


@command(aliases=["ps"], family="Source")
def print_source(
    debugger: Debugger,
    screen: Screen,
    file: SourceFile = None,
    *,
    tensors: Annotated[bool, Flag("-t", help="Under each line, give each of its tensors a row.")] = False,
    max_elements_per_line: Annotated[int, Flag("-m", help="The most tensors to show for one line.")] = 10,
    line_begin: Annotated[int | None, Flag("-b", "--init_line", help="The line to start at.")] = None,
    node_name_filter: Annotated[re.Pattern[str] | None, Flag("-n", help="Only nodes whose names match.")] = None,
    cost_type: Annotated[
        Literal["exec_time", "op_time"] | None, Flag(help="Show each line's time; both are that of its kernels.")
    ] = None,
    time_unit: Annotated[TimeUnit | None, Flag(help="The unit of each line's time.")] = None,
) -> Output:
    """Show a source file, with the tensors that each line made beside it.

    FILE is a path or the end of one, and may be followed by :LINE. Without it, the file is that of the node where the
    run stands, or where it went wrong. A line that calls a function is credited with all that the call made; tensors
    that hold NaN or Inf come first, and their line is marked with a cross. After a profiled run each line has its time.
    """
    run = debugger.run
    if (cost_type or time_unit) and run.profile is None:
        raise Unsupported(f"Run #{run.number} was not profiled, so its lines have no times. Use run -p.")
    if max_elements_per_line < 1:
        raise BadArguments(f"-m is 1 or more, not {max_elements_per_line}.")
    sources = SourceMap(run, node_name_filter)
    path, wanted = _place(debugger, sources, file)
    wanted = wanted if line_begin is None else line_begin
    made = sources.files.get(path, {})
    code, caveat = _code(run, path, made)
    if wanted is not None and not 1 <= wanted <= max(code):
        raise BadArguments(f"{path} has {counted(max(code), 'line')}, so there is no line {wanted}.")
    times = _times(run, made)
    listing = _Listing(path, sources, screen, max_elements_per_line, tensors)
    listing.lay_out(code, made, times, time_unit)

    lines = flowed([Span(path, Style.TITLE), *listing.overview(made)], screen)
    lines += wrapped(caveat, screen, style=Style.WARNING)
    scroll_to = None
    first = line_begin if line_begin and not screen.scrolls else 1
    shown = range(first, max(code) + 1)
    if wanted and not (screen.scrolls or line_begin) and len(code) > _MOST_LINES_UNSCROLLED:
        shown = range(max(wanted - _MOST_LINES_UNSCROLLED // 2, 1), wanted + _MOST_LINES_UNSCROLLED // 2)
        lines.append(RichLine(dim(f"The lines around line {wanted}; -b 1 shows them all.")))
    for at, text in code.items():
        if at == wanted:
            scroll_to = max(len(lines) - _LINES_OF_CONTEXT, 0) if len(lines) > screen.height // 2 else 0
        if at in shown:
            lines += listing.lines(at, text, made.get(at), at == wanted)

    def data() -> dict[str, object]:
        rows = [
            _line_data(at, code.get(at), sources, line) | {"time_us": times.get(at)}
            for at, line in sorted(made.items())
            if line.nodes and at >= first
        ]
        return {"file": path, "lines": rows}

    return Output(lines, data, scroll_to=scroll_to)


def node_in_question(debugger: Debugger) -> Node | None:
    run = debugger.run
    if debugger.execution and debugger.live_run is run:
        return debugger.execution.node
    origins = debugger.finding().origins if run.finished else ()
    return next((origin.execution.node for origin in origins if origin.execution), None)


def _place(debugger: Debugger, sources: SourceMap, text: str | None) -> tuple[str, int | None]:
    if text is not None:
        split = _FILE_AND_LINE.fullmatch(text) if text not in sources.files else None
        name, line = (split["file"], int(split["line"])) if split else (text, None)
        return sources.find_file(name, list(debugger.run.sources)), line
    if (node := node_in_question(debugger)) and (frame := node.location()):
        return frame.file, frame.line
    if not sources.files:
        raise Unsupported(f"No node of run #{debugger.run.number} has a source line. Name a file to show it anyway.")
    return max(sources.files, key=lambda file: (is_user_file(file), len(sources.files[file]))), None


def _code(run: Run, path: str, made: dict[int, SourceLine]) -> tuple[dict[int, RichLine], str]:
    """Lines by their numbers, and a warning if they are not the whole file."""
    text = file_lines(run, path)
    carried = {at: line.code.strip() for at, line in sorted(made.items()) if line.code}
    changed = any(not 0 < at <= len(text) for at in made) or any(
        code.partition("\n")[0].strip() not in text[at - 1] for at, code in carried.items()
    )
    if text and not (changed and carried):
        caveat = "The file has changed since these nodes were made." if changed else ""
        return dict(enumerate(highlighted(text), start=1)), caveat
    if not made:
        raise BadArguments(f"{path} is empty, or cannot be read as Python source.")
    reason = "has changed since these nodes were made" if text else "cannot be read here"
    code = {at: highlighted([carried.get(at, "")])[0] for at in sorted(made)}
    return code, f"The file {reason}, so only the lines that made nodes are shown."


def _times(run: Run, made: dict[int, SourceLine]) -> dict[int, float]:
    """Microseconds by line."""
    if run.profile is None:
        return {}
    costs = costs_of([run])
    by_node = dict(zip((node.name for node in costs.nodes), costs.figures[:, Metric.MICROS].tolist(), strict=True))
    return {at: sum(by_node.get(node.name, 0) for node in line.nodes) for at, line in made.items()}


def _line_data(at: int, code: RichLine | None, sources: SourceMap, line: SourceLine) -> dict[str, object]:
    tensors = sources.tensors(line.nodes)
    return {
        "line": at,
        "code": code.text if code else None,
        "nodes": [node.name for node in line.nodes],
        "tensors": [tensor.name for tensor in tensors],
        "nonfinite": [tensor.name for tensor in tensors if tensor.is_nonfinite()],
    }


class _Listing:
    """A gutter of time, health and line number, then the code, then what it made."""

    def __init__(self, path: str, sources: SourceMap, screen: Screen, most: int, rows: bool) -> None:
        self._path, self._sources, self._screen, self._most, self._rows = path, sources, screen, most, rows
        self._costs: dict[int, str] = {}
        self._cost_width = self._number_width = self._note_column = 0

    def lay_out(
        self, code: dict[int, RichLine], made: dict[int, SourceLine], times: dict[int, float], unit: str | None
    ) -> None:
        slowest = max(times.values(), default=0)
        unit = unit or ("s" if slowest >= 1e7 else "ms" if slowest >= 1e4 else "us")
        self._costs = {at: f"{number(time / MICROS_IN[unit])} {unit} " for at, time in times.items() if time}
        self._cost_width = max(map(len, self._costs.values()), default=0)
        self._number_width = len(str(max(code)))
        widths = (self._gutter_width + cell_width(code[at].text) + 2 for at in made if at in code)
        self._note_column = max((width for width in widths if width <= self._screen.width * 0.6), default=0)

    @property
    def _gutter_width(self) -> int:
        return self._cost_width + self._number_width + len("✗  │ ")

    def overview(self, made: dict[int, SourceLine]) -> list[Span]:
        nodes = dict.fromkeys(node for line in made.values() for node in line.nodes)
        makers = (each.producer for each in self._sources.tensors(nodes) if each.producer and each.is_nonfinite())
        first = min(makers, key=lambda execution: execution.position, default=None)
        frames = first.node.frames() if first else ()
        at = next((frame.line for frame in reversed(frames) if frame.file == self._path), None)
        first_bad = link(f"first NaN or Inf at line {at}", f"ps {quote(self._path)} -b {at}", Style.ERROR)
        return [dim(counted(len(nodes), "node")), *([first_bad] if at else [])]

    def lines(self, at: int, code: RichLine, line: SourceLine | None, current: bool) -> list[RichLine]:
        nodes = line.nodes if line else []
        tensors = sorted(self._sources.tensors(nodes), key=_interest)
        mark = Span("✗ ", Style.ERROR) if tensors and tensors[0].is_nonfinite() else "  "
        cost = Span(self._costs.get(at, "").rjust(self._cost_width), Style.NUMBER)
        label = Span(
            str(at).rjust(self._number_width), Style.CURRENT if current else Style.PLAIN if nodes else Style.DIM
        )
        text = RichLine(cost, mark, label, Span(" → ", Style.BOLD) if current else dim(" │ "), code)
        if not nodes:
            return [text]
        indent = self._gutter_width + 2
        if self._rows and tensors:
            rows = tensor_rows([("", tensor) for tensor in tensors[: self._most]], self._screen, indent)
            more = self._more(at, len(tensors) - self._most, len(tensors))
            return [text, *rows, *([RichLine(" " * indent, more)] if more.text else [])]
        column = max(cell_width(text.text) + 2, self._note_column)
        first_name = (tensors or nodes)[0].name
        if not self._screen.scrolls:
            return self._unclickable(text, column, at, tensors or nodes)
        if self._screen.width - column < min(len(first_name), _LONG_NAME) + len("▸  NaN +10"):
            column = max(self._note_column, indent)
            return [text, RichLine(" " * column, self._notes(at, tensors or nodes, self._screen.width - column))]
        notes = self._notes(at, tensors or nodes, self._screen.width - column)
        return [RichLine(text, " " * (column - cell_width(text.text)), notes)]

    def _unclickable(self, text: RichLine, column: int, at: int, made: Sequence[Tensor | Node]) -> list[RichLine]:
        """Whole names, under the line if they do not fit beside it."""
        notes: list[Cell] = [
            dim("▸"),
            *map(_note, made[: self._most]),
            self._more(at, len(made) - self._most, len(made)),
        ]
        beside = flowed(notes, self._screen, column)
        if len(beside) > 1:
            return [text, *flowed(notes, self._screen, self._gutter_width + 2)]
        return [RichLine(text, " " * (column - cell_width(text.text)), *beside[0].spans[1:])]

    def _notes(self, at: int, made: Sequence[Tensor | Node], room: int) -> RichLine:
        """As many links as fit, and always one."""
        room -= len(f" +{len(made):,}") if len(made) > 1 else 0
        shown: list[RichLine] = []
        for each in made[: self._most]:
            note = _note(each, None if shown else room - len("▸ "))
            room -= cell_width(note.text) + 2
            if shown and room < 0:
                break
            shown.append(note)
        return spaced(dim("▸"), spaced(*shown, gap="  "), self._more(at, len(made) - len(shown), len(made)))

    def _more(self, at: int, hidden: int, total: int) -> Span:
        return link(f"+{hidden:,}" if hidden > 0 else "", f"ps {quote(self._path)} -t -b {at} -m {total}", Style.DIM)


def _note(made: Tensor | Node, room: int | None = None) -> RichLine:
    state = health(made, brief=True) if isinstance(made, Tensor) else RichLine()
    width = None if room is None else max(room - len(state) - 1, 8)
    return spaced(tensor_link(made, width) if isinstance(made, Tensor) else node_link(made, width), state)


def _interest(tensor: Tensor) -> tuple[bool, bool, int]:
    """The first to go bad leads. Otherwise the last of the forward pass does: it is the value of the line."""
    made = tensor.producer
    position = made.position if made else 0
    if tensor.is_nonfinite():
        return False, False, position
    return True, made is not None and made.node.phase is Phase.BACKWARD, -position
