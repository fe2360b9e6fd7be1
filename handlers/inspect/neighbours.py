"""The commands list_inputs and list_outputs, which show the nodes on either side of a node as a tree."""

from collections.abc import Callable, Sequence
from typing import Annotated

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import NodeOrStored
from tfdbg_cli.handlers.inspect.dataflow import MOST_GUIDES, Branch, Dataflow, Edge, walk
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import health, marks, node_link, tensor_link, tensor_reference, type_and_shape
from tfdbg_cli.handlers.render.layout import dim, pack_lines, spaced
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.lazy_lines import LazyLines, chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.model import Mark, Role

Control = Annotated[bool, Flag("-c", help="Also follow control flow, between a loop or branch and its body.")]
Depth = Annotated[int | None, Flag("-d", help="How many nodes away to go; it implies -r.")]
Recursive = Annotated[bool, Flag("-r", help="Follow the graph as deep as the setting graph_recursion_depth allows.")]
OpType = Annotated[bool, Flag("-t", help="Show each node's op.")]

_MIN_NAME_WIDTH = 16


@command(aliases=["li"])
def list_inputs(
    debugger: Debugger,
    shell: Shell,
    screen: Screen,
    node: NodeOrStored,
    *,
    control: Control = False,
    depth: Depth = None,
    recursive: Recursive = False,
    op_type: OpType = False,
) -> Output:
    """Show what a node reads, as a tree of the nodes that made it."""
    flow = Dataflow(debugger.run, control)
    link_command = "li -c" if control else "li"
    max_depth = _max_depth(depth, recursive, shell)
    return _tree("Inputs", link_command, flow.start(node), flow.inputs, max_depth, op_type, screen)


@command(aliases=["lo"])
def list_outputs(
    debugger: Debugger,
    shell: Shell,
    screen: Screen,
    node: NodeOrStored,
    *,
    control: Control = False,
    depth: Depth = None,
    recursive: Recursive = False,
    op_type: OpType = False,
) -> Output:
    """Show the nodes that read a node's outputs, or a feed or weight, as a tree."""
    flow = Dataflow(debugger.run, control)
    root = flow.start(node)

    def outputs(edge: Edge) -> list[Edge]:
        return flow.outputs(edge) if edge.node or edge is root else []

    link_command = "lo -c" if control else "lo"
    return _tree("Outputs", link_command, root, outputs, _max_depth(depth, recursive, shell), op_type, screen)


def _max_depth(depth: int | None, recursive: bool, shell: Shell) -> int:
    if depth is not None and depth < 1:
        raise BadArguments(f"-d is a depth of 1 or more, not {depth}.")
    return depth or (shell.settings.graph_recursion_depth if recursive else 1)


def _tree(
    title: str,
    link_command: str,
    root: Edge,
    neighbours: Callable[[Edge], Sequence[Edge]],
    depth: int,
    show_ops: bool,
    screen: Screen,
) -> Output:
    branches = list(walk(root, neighbours, depth))
    if show_ops:
        link_command += " -t"
    name = link(shortened(root.name, screen.width - 12 if screen.scrolls else None), f"ni {quote(root.name)}")
    deeper = link("[recursive]", f"{link_command} -r {quote(root.name)}") if screen.scrolls and branches else ""
    heading = RichLine(Span(f"{title} of ", Style.TITLE), name)
    op = Span(root.node.op, Style.KEYWORD) if show_ops and root.node else ""
    top = pack_lines([heading, op, dim(f"to depth {depth:,}") if depth > 1 else deeper], screen)
    if not branches:
        top.append(RichLine(dim("None.")))
    lines = LazyLines(len(branches), lambda number: _line(branches[number], link_command, show_ops, screen))
    return Output(chain_lines(top, lines), lambda: list(map(_data, branches)))


def _line(branch: Branch, link_command: str, show_ops: bool, screen: Screen) -> RichLine:
    edge, tensor = branch.edge, branch.edge.tensor
    guides = "".join("│ " if more else "  " for more in branch.guides[:-1]) + ("├ " if branch.guides[-1] else "└ ")
    guides += f"({branch.depth}) " if branch.depth > MOST_GUIDES else ""
    facts: list[str | Span | RichLine] = []
    if tensor:
        facts += [
            link(type_and_shape(tensor), f"pt {tensor_reference(tensor)}", Style.DIM),
            health(tensor),
            "" if tensor.marks is Mark.RECOMPUTED else marks(tensor),  # this matters only where a value is shown
        ]
        facts.append(dim(tensor.role) if not edge.node and tensor.role is not Role.COMPUTED else "")
    if branch.repeated:
        facts.append(dim("(repeated)"))
    if branch.cut:
        facts.append(link("…", f"{link_command} -r {quote(edge.node.name if edge.node else edge.name)}"))
    op = Span(edge.node.op, Style.KEYWORD) if show_ops and edge.node else ""
    room = screen.width - cell_width(guides + spaced(op, *facts, gap="  ").text) - 2
    # A tensor named after its node need not be named again: its shape is the link to it.
    name_tensor_too = edge.node is not None and not edge.name.startswith(edge.node.name)
    if name_tensor_too and edge.node and screen.scrolls and cell_width(edge.node.name + edge.name) + 2 > room:
        name_tensor_too = False
    width = max(room, _MIN_NAME_WIDTH) if screen.scrolls else None
    about = f"ni {quote(edge.name)}" if edge.node else None  # a loop's variable has no node to link to
    tensor_name = tensor_link(tensor, width) if tensor else Span(shortened(edge.name, width), command=about)
    names = [node_link(edge.node, width), op, tensor_name if name_tensor_too else ""] if edge.node else [tensor_name]
    return RichLine(dim(guides), spaced(*names, *facts, gap="  "))


def _data(branch: Branch) -> dict[str, object]:
    node = branch.edge.node
    return {
        "depth": branch.depth,
        "node": node.name if node else None,
        "op": node.op if node else None,
        "tensor": branch.edge.name,
    }
