"""The command list_source, which lists the files that made a run's nodes."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.render.layout import dim, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.source.source_map import SourceMap
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.source import is_user_file


@dataclass(frozen=True)
class _FileRow:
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
            first_line = min(number for number, line in lines.items() if line.nodes)
            nonfinite = sum(tensor.is_nonfinite() for tensor in tensors)
            files.append(_FileRow(file, not is_user_file(file), len(nodes), len(tensors), nonfinite, first_line))
    files.sort(key=lambda row: (row.library, row.file))
    if not sources.files:
        reason = "none has run yet" if not run.nodes() else f"{run.runtime.name} does not say where they came from"
        return Output(wrapped(f"No node of run #{run.number} has a source line: {reason}.", screen), [])
    title = RichLine(Span(counted(len(files), "source file"), Style.TITLE))
    return Output([title, *_file_table(files, screen)], [asdict(row) for row in files])


def _file_table(files: Sequence[_FileRow], screen: Screen) -> Sequence[RichLine]:
    def path(row: _FileRow, width: int | None = None) -> Span:
        text = row.file if width is None else "…" + row.file[1 - width :]
        return link(text, f"ps {quote(row.file)} -b {row.first_line}", Style.DIM if row.library else Style.PLAIN)

    columns: list[Column[_FileRow]] = [
        Column("file", path, min_width=24, narrow=path),
        Column("nodes", lambda row: f"{row.nodes:,}", right=True),
        Column("tensors", lambda row: f"{row.tensors:,}", right=True),
        Column(
            "NaN or Inf",
            lambda row: Span(f"{row.nonfinite:,}", Style.ERROR) if row.nonfinite else dim("0"),
            right=True,
        ),
    ]
    return table(files, columns, screen) if files else ()


COMMANDS = [list_source]
