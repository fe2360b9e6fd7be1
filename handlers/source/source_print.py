"""The command print_source: picks a file and reads it, for `listing.py` to lay out."""

import re
from typing import Annotated, Literal

from tfdbg_cli.analysis.profile.costs import Metric, costs_of
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.profile.text import TimeUnit
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.source.listing import Listing
from tfdbg_cli.handlers.source.source_map import SourceLine, SourceMap
from tfdbg_cli.handlers.source.source_text import file_lines, highlighted
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import is_user_file

_FILE_AND_LINE = re.compile(r"(?P<file>.+):(?P<line>\d{1,9})")
_LINES_OF_CONTEXT = 4
_MOST_LINES_UNSCROLLED = 60

SourceFile = Annotated[
    str | None, ArgumentKind("FILE", as_typed, lambda debugger: SourceMap(debugger.run).files, rest=True)
]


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
        Literal["exec_time", "op_time"] | None,
        Flag(help="Show each line's time. Both choices give the time of its kernels."),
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
    path, target_line = _file_and_line(debugger, sources, file)
    target_line = target_line if line_begin is None else line_begin
    source_lines = sources.files.get(path, {})
    code, caveat = _code_lines(run, path, source_lines)
    if target_line is not None and not 1 <= target_line <= max(code):
        raise BadArguments(f"{path} has {counted(max(code), 'line')}, so there is no line {target_line}.")
    times = _times(run, source_lines)
    listing = Listing(path, sources, screen, max_elements_per_line, tensors)
    listing.lay_out(code, source_lines, times, time_unit)

    lines = pack_lines([Span(path, Style.TITLE), *listing.overview(source_lines)], screen)
    lines += wrapped(caveat, screen, style=Style.WARNING)
    scroll_to = None
    first = line_begin if line_begin and not screen.scrolls else 1
    shown = range(first, max(code) + 1)
    if target_line and not (screen.scrolls or line_begin) and len(code) > _MOST_LINES_UNSCROLLED:
        shown = range(max(target_line - _MOST_LINES_UNSCROLLED // 2, 1), target_line + _MOST_LINES_UNSCROLLED // 2)
        lines.append(RichLine(dim(f"The lines around line {target_line}; -b 1 shows them all.")))
    for lineno, text in code.items():
        if lineno == target_line:
            scroll_to = max(len(lines) - _LINES_OF_CONTEXT, 0) if len(lines) > screen.height // 2 else 0
        if lineno in shown:
            lines += listing.lines(lineno, text, source_lines.get(lineno), lineno == target_line)

    def data() -> dict[str, object]:
        rows = [
            _line_data(lineno, code.get(lineno), sources, line) | {"time_us": times.get(lineno)}
            for lineno, line in sorted(source_lines.items())
            if line.nodes and lineno >= first
        ]
        return {"file": path, "lines": rows}

    return Output(lines, data, scroll_to=scroll_to)


def node_in_question(debugger: Debugger) -> Node | None:
    """The node at which the stepper stands, or else the node where a finished run went wrong."""
    run = debugger.run
    if debugger.execution and debugger.live_run is run:
        return debugger.execution.node
    origins = debugger.finding().origins if run.finished else ()
    return next((origin.execution.node for origin in origins if origin.execution), None)


def _file_and_line(debugger: Debugger, sources: SourceMap, text: str | None) -> tuple[str, int | None]:
    """The file to show and the line to go to: those typed, or else the ones most likely to be wanted."""
    if text is not None:
        split = _FILE_AND_LINE.fullmatch(text) if text not in sources.files else None
        name, line = (split["file"], int(split["line"])) if split else (text, None)
        return sources.find_file(name, list(debugger.run.sources)), line
    if (node := node_in_question(debugger)) and (frame := node.location()):
        return frame.file, frame.line
    if not sources.files:
        raise Unsupported(f"No node of run #{debugger.run.number} has a source line. Name a file to show it anyway.")
    return max(sources.files, key=lambda file: (is_user_file(file), len(sources.files[file]))), None


def _code_lines(run: Run, path: str, source_lines: dict[int, SourceLine]) -> tuple[dict[int, RichLine], str]:
    """The highlighted lines by their numbers, and a warning if the file has changed or cannot be read."""
    text = file_lines(run, path)
    stored = {lineno: line.code.strip() for lineno, line in sorted(source_lines.items()) if line.code}
    changed = any(not 0 < lineno <= len(text) for lineno in source_lines) or any(
        code.partition("\n")[0].strip() not in text[lineno - 1] for lineno, code in stored.items()
    )
    if text and not (changed and stored):
        caveat = "The file has changed since these nodes were made." if changed else ""
        return dict(enumerate(highlighted(text), start=1)), caveat
    if not source_lines:
        raise BadArguments(f"{path} is empty, or cannot be read as Python source.")
    reason = "has changed since these nodes were made" if text else "cannot be read here"
    code = {lineno: highlighted([stored.get(lineno, "")])[0] for lineno in sorted(source_lines)}
    return code, f"The file {reason}, so only the lines that made nodes are shown."


def _times(run: Run, source_lines: dict[int, SourceLine]) -> dict[int, float]:
    """The microseconds spent in each line's nodes, by line number."""
    if run.profile is None:
        return {}
    costs = costs_of([run])
    by_node = dict(zip((node.name for node in costs.nodes), costs.figures[:, Metric.MICROS].tolist(), strict=True))
    return {lineno: sum(by_node.get(node.name, 0) for node in line.nodes) for lineno, line in source_lines.items()}


def _line_data(lineno: int, code: RichLine | None, sources: SourceMap, line: SourceLine) -> dict[str, object]:
    tensors = sources.tensors(line.nodes)
    return {
        "line": lineno,
        "code": code.text if code else None,
        "nodes": [node.name for node in line.nodes],
        "tensors": [tensor.name for tensor in tensors],
        "nonfinite": [tensor.name for tensor in tensors if tensor.is_nonfinite()],
    }


COMMANDS = [print_source]
