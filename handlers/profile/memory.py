"""The screen that shows a run's peak of memory, and the tensors that were alive at the peak."""

from tfdbg_cli.analysis.profile.memory import peak_memory
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.profile.text import share_bar, view_links
from tfdbg_cli.handlers.render.formatting import byte_size, node_link, type_and_shape
from tfdbg_cli.handlers.render.layout import pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.render.tensor_columns import name_column
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import Span, Style
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run


def memory_screen(run: Run, screen: Screen) -> Output:
    peak = peak_memory(run)
    if peak is None:
        raise Unsupported(f"Run #{run.number} made no tensor.")
    columns: list[Column[tuple[Tensor, int]]] = [
        name_column(lambda row: row[0], "alive then"),
        Column("", lambda row: type_and_shape(row[0])),
        Column("size", lambda row: byte_size(row[1]), right=True),
        Column("share", lambda row: share_bar(row[1], peak.size)),
    ]
    title = Span(f"Peak of {byte_size(peak.size)} in {counted(len(peak.alive), 'tensor')}, at", Style.TITLE)
    head = [
        *pack_lines([title, node_link(peak.execution.node, screen.width)], screen, gap=" "),
        *wrapped(
            "Estimated from shapes, freeing each tensor after its last use. Feeds and weights are left out.",
            screen,
            style=Style.DIM,
        ),
        *(view_links(run, "memory", screen) if screen.scrolls else []),
    ]
    alive = [{"name": tensor.name, "bytes": size} for tensor, size in peak.alive]
    data = {"bytes": peak.size, "node": peak.execution.node.name, "alive": alive}
    return Output(chain_lines(head, table(peak.alive, columns, screen)), data)
