"""The stepper's screen: the nodes around the current one, with its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.render.formatting import health, iteration_label, node_link, notices, source_link
from tfdbg_cli.handlers.render.layout import dim, pack_lines, spaced, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.render.tensor_columns import tensor_rows
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.edits import stale_tensors
from tfdbg_cli.trace.model import Execution, Mark, Node, Phase
from tfdbg_cli.trace.run import Capability, Run

_NODES_BEFORE, _NODES_AFTER = 4, 3
_MOST_OPERANDS = 12
_ARROW = "-->"


@dataclass(frozen=True)
class NodeRow:
    node: Node
    execution: Execution | None = None  # None if it is still to run


def upcoming_nodes(run: Run) -> Sequence[Node]:
    """The nodes still to run, in the graph's order. A loop or a branch may yet repeat or skip some."""
    nodes = run.graph.nodes
    if run.finished:
        return ()
    if not run.executions:
        return nodes
    last = run.executions[-1].node
    return nodes[nodes.index(last) + 1 :] if last in nodes else ()


def node_table(rows: Sequence[NodeRow], current: Execution | None, screen: Screen) -> Sequence[RichLine]:
    def style(row: NodeRow) -> Style:
        if row.execution is None or (current and _is_after(row.execution, current)):
            return Style.DIM
        return Style.BOLD if row.execution is current else Style.PLAIN

    def arrow(row: NodeRow) -> Span | str:
        return Span(_ARROW, Style.CURRENT) if current and row.execution is current else ""

    columns: list[Column[NodeRow]] = [
        Column("", arrow, measure=lambda row: len(_ARROW) if current else 0),
        Column("", lambda row: dim(str(row.execution.position + 1) if row.execution else "")),
        Column(
            "",
            lambda row: node_link(row.node, style=style(row)),
            min_width=22,
            narrow=lambda row, width: node_link(row.node, width, style(row)),
        ),
        Column("", lambda row: Span(row.node.op, style(row))),
        Column("", lambda row: _state(row.execution) if row.execution else ""),
    ]
    return table(rows, columns, screen, headings=False, indent=0)


def _is_after(execution: Execution, current: Execution) -> bool:
    return execution.run_number == current.run_number and execution.position > current.position


def _state(execution: Execution) -> RichLine:
    outputs = execution.outputs
    edited = [mark for mark in (Mark.INJECTED, Mark.STALE) if any(mark in tensor.marks for tensor in outputs)]
    nonfinite = (health(tensor, brief=True) for tensor in outputs if tensor.is_nonfinite())
    return spaced(
        dim(iteration_label(execution.iteration)),
        Span("raised" if execution.error else "", Style.ERROR),
        next(nonfinite, ""),
        *(Span(str(mark.name).lower(), Style.WARNING) for mark in edited),
    )


def stepper_screen(debugger: Debugger, screen: Screen) -> Output:
    run, execution = debugger.run, debugger.execution
    assert execution, "the debugger is stopped at a node"
    node = execution.node
    around = run.executions[max(execution.position - _NODES_BEFORE, 0) : execution.position + _NODES_AFTER + 1]
    rows = [NodeRow(nearby.node, nearby) for nearby in around]
    rows += map(NodeRow, upcoming_nodes(run)[:_NODES_AFTER])
    frame = node.location()
    heading = spaced(
        node_link(node, screen.width, Style.TITLE),
        f"({node.op})",
        "" if node.phase is Phase.FORWARD else node.phase.value,
        iteration_label(execution.iteration),
    )
    operands = [("in", tensor) for tensor in execution.inputs[:_MOST_OPERANDS]]
    operands += [("out", tensor) for tensor in execution.outputs[:_MOST_OPERANDS]]
    warnings = notices(run, screen)
    lines = [
        *node_table(rows, execution, screen),
        RichLine(),
        *pack_lines([heading, source_link(frame) if frame else ""], screen),
        *wrapped(execution.error or "", screen, 2, Style.ERROR),
        *tensor_rows(operands, screen),
        *_injection_lines(debugger, screen),
        *([RichLine(), *warnings] if warnings else []),
    ]
    return Output(lines, _execution_data(execution))


def _injection_lines(debugger: Debugger, screen: Screen) -> list[RichLine]:
    if not debugger.injections:
        return []
    names = dict.fromkeys(edit.tensor.name for edit in debugger.injections)
    parts: list[str | Span] = [Span("Injected:", Style.WARNING), *names, link("undo", "inject --undo")]
    return [RichLine(), *pack_lines(parts, screen), *wrapped(staleness(debugger.run), screen, 0, Style.WARNING)]


def staleness(run: Run) -> str:
    """A sentence on the tensors that an injection made stale. Empty if there are none."""
    stale = len(stale_tensors(run))
    if not stale:
        return ""
    if Capability.REVERSE in run.runtime.capabilities:
        return f"{counted(stale, 'tensor')} stale, to be recomputed when you go on."
    return f"{counted(stale, 'tensor')} stale: {run.runtime.name} cannot redo ops that already read the old value."


def _execution_data(execution: Execution) -> dict[str, object]:
    return {
        "node": execution.node.name,
        "op": execution.node.op,
        "phase": execution.node.phase.value,
        "run": execution.run_number,
        "iteration": execution.iteration[-1] if execution.iteration else None,
        "inputs": [tensor.name for tensor in execution.inputs],
        "outputs": [tensor.name for tensor in execution.outputs],
        "error": execution.error,
    }
