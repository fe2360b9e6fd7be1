"""backtrace, list_source and pdb."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import NodeName
from tfdbg_cli.handlers.render.formatting import node_link
from tfdbg_cli.handlers.render.layout import dim, flowed, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.source.source_map import SourceMap
from tfdbg_cli.handlers.source.source_print import node_in_question, print_source
from tfdbg_cli.handlers.source.stack_page import frame_lines, frames_data, scope_entries, stack_lines
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.raw_stack import capture_stack, user_frames
from tfdbg_cli.trace.run import Capability
from tfdbg_cli.trace.source import is_user_file


@command(aliases=["bt"], family="Source")
def backtrace(debugger: Debugger, screen: Screen, node: NodeName | None = None) -> Output:
    """Show the Python stack that made a node, outermost call first, and where each of its scopes was entered.

    Without NODE, it is the node that has just run in the stepper, or else the one where the run went wrong. If there
    is none, it shows where the program is waiting.
    """
    run = debugger.run
    node = node or node_in_question(debugger)
    # Commands run on the program's own thread, so its frames are below ours.
    waiting = next(user_frames(), None) if debugger.live_run is run and not (node and node.frames()) else None
    if not node and not waiting:
        raise Unsupported(f"Run #{run.number} does not stand at a node. Name one: backtrace NODE.")
    lines, frames = [], node.frames() if node else ()
    if node:
        name = node_link(node, screen.width - 14 if screen.scrolls else None)
        lines += flowed([RichLine(Span("Backtrace of ", Style.TITLE), name), Span(node.op, Style.KEYWORD)], screen)
        lines += [*stack_lines(run, node, screen), *[RichLine()] * bool(waiting)]
    if waiting:
        frames = capture_stack(waiting).frames()
        lines += [RichLine(Span("The program is waiting at", Style.TITLE)), *frame_lines(run, frames, screen)]
    scopes = [
        {"name": name, "file": frame and frame.file, "line": frame and frame.line}
        for name, frame in (scope_entries(node) if node else ())
    ]
    return Output(lines, {"node": node and node.name, "frames": frames_data(run, frames), "scopes": scopes})


@dataclass(frozen=True)
class _File:
    file: str
    library: bool
    nodes: int
    tensors: int
    nonfinite: int
    first_line: int


@command(aliases=["ls"], family="Source")
def list_source(
    debugger: Debugger,
    screen: Screen,
    *,
    path_filter: Annotated[re.Pattern[str] | None, Flag("-p", help="Only files whose path or name matches.")] = None,
    node_name_filter: Annotated[re.Pattern[str] | None, Flag("-n", help="Count only nodes whose names match.")] = None,
) -> Output:
    """List the source files that made the run's nodes, the user's own first."""
    run = debugger.run
    sources = SourceMap(run, node_name_filter)
    files = []
    for file, lines in sources.files.items():
        nodes = dict.fromkeys(node for line in lines.values() for node in line.nodes)
        if nodes and (not path_filter or path_filter.match(file) or path_filter.match(Path(file).name)):
            tensors = sources.tensors(nodes)
            first_line = min(at for at, line in lines.items() if line.nodes)
            bad = sum(tensor.is_nonfinite() for tensor in tensors)
            files.append(_File(file, not is_user_file(file), len(nodes), len(tensors), bad, first_line))
    files.sort(key=lambda each: (each.library, each.file))
    if not sources.files:
        reason = "none has run yet" if not run.nodes() else f"{run.runtime.name} does not say where they came from"
        return Output(wrapped(f"No node of run #{run.number} has a source line: {reason}.", screen), [])
    title = RichLine(Span(counted(len(files), "source file"), Style.TITLE))
    return Output([title, *_file_table(files, screen)], [asdict(each) for each in files])


def _file_table(files: Sequence[_File], screen: Screen) -> Sequence[RichLine]:
    def path(each: _File, width: int | None = None) -> Span:
        text = each.file if width is None else "…" + each.file[1 - width :]
        return link(text, f"ps {quote(each.file)} -b {each.first_line}", Style.DIM if each.library else Style.PLAIN)

    columns: list[Column[_File]] = [
        Column("file", path, least=24, narrow=path),
        Column("nodes", lambda each: f"{each.nodes:,}", right=True),
        Column("tensors", lambda each: f"{each.tensors:,}", right=True),
        Column(
            "NaN or Inf",
            lambda each: Span(f"{each.nonfinite:,}", Style.ERROR) if each.nonfinite else dim("0"),
            right=True,
        ),
    ]
    return table(files, columns, screen) if files else ()


@command(family="Source", needs=Capability.LIVE)
def pdb(debugger: Debugger, shell: Shell) -> Output:
    """Open Python's debugger in the program's innermost frame, to read its variables or move up its stack.

    continue or quit comes back here, with the program still stopped.
    """
    from pdb import Pdb, Restart  # it loads readline and much else

    frame = next(user_frames(), None)
    if frame is None:
        raise Unsupported("No Python code of yours is running: the model was opened directly, or the script has ended.")
    tracer = sys.gettrace()
    with shell.terminal_released(), suppress(Restart):
        python_debugger = Pdb(nosigint=True)
        python_debugger.reset()
        try:
            python_debugger.interaction(frame, None)
        finally:
            sys.settrace(tracer)  # leaving pdb clears it
    return Output([RichLine("Back from pdb; the program has not moved.")])


COMMANDS = [list_source, print_source, backtrace, pdb]
