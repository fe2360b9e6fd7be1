"""The command node_info, which shows one node with its inputs, outputs and neighbours."""

from collections.abc import Sequence
from typing import Annotated

from tfdbg_cli.analysis.profile.kernels import kernels_of
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import NodeOrStored
from tfdbg_cli.handlers.inspect.dataflow import Dataflow, Edge
from tfdbg_cli.handlers.inspect.neighbours import list_inputs, list_outputs
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import (
    iteration_label,
    node_link,
    source_link,
    tensor_link,
    type_and_shape,
    value_range,
)
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Cell, Column, table
from tfdbg_cli.handlers.render.tensor_columns import condition_column, name_column, tensor_rows
from tfdbg_cli.handlers.source.stack_page import frames_data, stack_lines
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Execution, Node, Phase, Tensor
from tfdbg_cli.trace.profile import Timing
from tfdbg_cli.trace.run import Run

_MOST_RELATED = 12
_LABEL_WIDTH = len("  gradient of  ")


@command(aliases=["ni"])
def node_info(
    debugger: Debugger,
    screen: Screen,
    node: NodeOrStored,
    *,
    attributes: Annotated[bool, Flag("-a", help="Show the op's attributes.")] = False,
    dumps: Annotated[bool, Flag("-d", help="List every value that it made, in each iteration.")] = False,
    traceback: Annotated[bool, Flag("-t", help="Show the Python stack that made it.")] = False,
) -> Output:
    """Show a node: its op and source line, its inputs and outputs, and the nodes on either side.

    A tensor's name stands for the node that makes it. A forward node links to its gradients and backward nodes, and a
    backward node to its forward one. In a profiled run, it names the kernel that computed the node.
    """
    run = debugger.run
    flow = Dataflow(run)
    start = flow.start(node)
    readers = list(dict.fromkeys(edge.node for edge in flow.outputs(start) if edge.node))
    if isinstance(node, Tensor):
        return _stored_tensor_page(flow, node, readers, screen)
    executions = run.executions_of(node)
    inputs = flow.inputs(start)
    last = start.execution
    if last:
        outputs = [Edge(tensor.name, tensor) for tensor in last.outputs]
    else:
        outputs = [Edge(name, None, node) for name in node.outputs if name]
    lines = [*_heading(run, node, executions, screen), RichLine(), *_operands(inputs, outputs, screen), RichLine()]
    producers = list(dict.fromkeys(edge.node for edge in inputs if edge.node))
    lines += _related("reads from", _node_links(producers, screen), screen)
    lines += _related("read by", _node_links(readers, screen), screen)
    lines += _gradient_lines(flow, node, last.outputs if last else (), screen)
    kernels = kernels_of(node, run)
    lines += _related("kernel", [_kernel_link(kernel, screen) for kernel in kernels], screen)
    sections: list[Sequence[RichLine]] = [lines]
    if attributes:
        sections += [_section("Attributes"), _attributes(node, screen)]
    made = [tensor for execution in executions for tensor in execution.outputs]
    if dumps:
        sections += [_section(counted(len(made), "value")), _values(made, screen)]
    if traceback:
        sections += [_section("Traceback"), stack_lines(run, node, screen)]
    if screen.scrolls:
        shown = {"-a": attributes, "-d": dumps, "-t": traceback}
        offered = {"-a": bool(node.attributes), "-d": len(executions) > 1, "-t": bool(node.frames())}
        if sections[-1] and sections[-1][-1].text:
            sections.append([RichLine()])
        sections.append(_actions(node, shown, offered, screen))
    data = {
        "name": node.name,
        "op": node.op,
        "phase": node.phase,
        "inputs": [edge.name for edge in inputs],
        "outputs": [edge.name for edge in outputs],
        "readers": [reader.name for reader in readers],
        "attributes": node.attributes,
        "executions": len(executions),
        "kernel": max(kernels, key=lambda kernel: kernel.duration_us).kernel if kernels else None,
        "error": last.error if last else None,
        "forward": node.forward.name if node.forward else None,
        "file": frame.file if (frame := node.location()) else None,
        "line": frame.line if frame else None,
        "traceback": frames_data(run, node.frames()) if traceback else None,
    }
    return Output(chain_lines(*sections), data)


def _stored_tensor_page(flow: Dataflow, tensor: Tensor, readers: list[Node], screen: Screen) -> Output:
    """The page for a feed, a weight or a literal, which no node makes."""
    lines = [RichLine(Span(f"{tensor.name} ({tensor.role})", Style.TITLE)), RichLine()]
    lines += [*tensor_rows([("", tensor)], screen), RichLine()]
    lines += _related("read by", _node_links(readers, screen) or [dim("no node")], screen)
    lines += _related("gradient", _gradients(flow, [tensor], screen), screen)
    return Output(lines, {"name": tensor.name, "op": tensor.role, "readers": [reader.name for reader in readers]})


def _heading(run: Run, node: Node, executions: list[Execution], screen: Screen) -> list[RichLine]:
    facts: list[Cell] = [Span(node.name, Style.TITLE), Span(node.op, Style.KEYWORD)]
    facts.append("" if node.phase is Phase.FORWARD else node.phase)
    if not executions:
        if run.finished:
            facts.append(dim("did not run" if run.watched else "was not watched"))
        else:
            facts.append(dim("has not run yet"))
    elif len(executions) > 1 or executions[-1].iteration:
        last = iteration_label(executions[-1].iteration) or "the last"
        facts.append(dim(f"ran {counted(len(executions), 'time')}; this is {last}"))
    facts.append(source_link(frame) if (frame := node.location()) else "")
    error = executions[-1].error if executions else None
    return pack_lines(facts, screen) + (wrapped(error, screen, style=Style.ERROR) if error else [])


def _operands(inputs: list[Edge], outputs: list[Edge], screen: Screen) -> list[RichLine]:
    labelled = [*(("in", edge) for edge in inputs), *(("out", edge) for edge in outputs)]
    label_width = len("out") if outputs else len("in")
    known = iter(
        tensor_rows([(label.ljust(label_width), edge.tensor) for label, edge in labelled if edge.tensor], screen)
    )

    def pending(label: str, edge: Edge) -> RichLine:
        name = shortened(edge.name, screen.width - 24 if screen.scrolls else None)
        command = f"ni {quote(edge.node.name)}" if edge.node else None
        return RichLine(dim(f"  {label:{label_width}}  "), Span(name, command=command), dim("  no value"))

    return [next(known) if edge.tensor else pending(label, edge) for label, edge in labelled]


def _name_width(screen: Screen) -> int | None:
    return max(screen.width - _LABEL_WIDTH, 16) if screen.scrolls else None


def _node_links(nodes: Sequence[Node], screen: Screen) -> list[Span]:
    return [node_link(node, _name_width(screen)) for node in nodes]


def _related(label: str, links: list[Span], screen: Screen) -> list[RichLine]:
    more = [dim(f"and {len(links) - _MOST_RELATED:,} more")] if len(links) > _MOST_RELATED else []
    lines = pack_lines(links[:_MOST_RELATED] + more, screen, indent=_LABEL_WIDTH)
    first = [RichLine(dim(f"  {label}".ljust(_LABEL_WIDTH)), *line.spans[1:]) for line in lines[:1]]
    return first + lines[1:]


def _kernel_link(kernel: Timing, screen: Screen) -> Span:
    fused = f", with {counted(len(kernel.nodes) - 1, 'other node')}" if len(kernel.nodes) > 1 else ""
    return link(f"{shortened(kernel.kernel, _name_width(screen))} ({kernel.op}{fused})", "profile kernel")


def _gradients(flow: Dataflow, tensors: Sequence[Tensor], screen: Screen) -> list[Span]:
    return [tensor_link(gradient, _name_width(screen)) for gradient in flow.gradients(tensors)]


def _gradient_lines(flow: Dataflow, node: Node, outputs: Sequence[Tensor], screen: Screen) -> list[RichLine]:
    differentiated = [tensor_link(tensor.gradient_of, _name_width(screen)) for tensor in outputs if tensor.gradient_of]
    return [
        *_related("forward", _node_links([node.forward] if node.forward else [], screen), screen),
        *_related("gradient of", differentiated, screen),
        *_related("backward", _node_links(flow.backward_nodes(node), screen), screen),
        *_related("gradient", _gradients(flow, outputs, screen), screen),
    ]


def _section(title: str) -> list[RichLine]:
    return [RichLine(), RichLine(Span(title, Style.BOLD))]


def _attributes(node: Node, screen: Screen) -> list[RichLine]:
    lines = [line for name, value in node.attributes.items() for line in wrapped(f"{name} = {value}", screen, indent=2)]
    return lines or [RichLine(dim("  None."))]


def _values(tensors: list[Tensor], screen: Screen) -> Sequence[RichLine]:
    columns: list[Column[Tensor]] = [
        name_column(lambda tensor: tensor),
        Column("", type_and_shape),
        Column("", lambda tensor: value_range(tensor.statistics()), optional=True),
        condition_column(lambda tensor: tensor),
    ]
    return table(tensors, columns, screen, headings=False, indent=2)


def _actions(node: Node, shown: dict[str, bool], offered: dict[str, bool], screen: Screen) -> list[RichLine]:
    name = quote(node.name)
    flags = "".join(f" {flag}" for flag, on in shown.items() if on)
    captions = {"-a": "[attributes]", "-d": "[every iteration]", "-t": "[traceback]"}
    more = [link(captions[flag], f"ni {name}{flags} {flag}") for flag in captions if offered[flag] and not shown[flag]]
    return pack_lines([link("[inputs]", f"li -r -t {name}"), link("[outputs]", f"lo -r -t {name}"), *more], screen)


COMMANDS = [node_info, list_inputs, list_outputs]
