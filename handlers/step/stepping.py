"""Commands that move through a run node by node. The stepper stops just after a node has run."""

import itertools
from collections.abc import Callable
from typing import Annotated

from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import scopes_of
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import Stop, StopCondition
from tfdbg_cli.handlers.arguments import NodeName
from tfdbg_cli.handlers.run.stops import opening
from tfdbg_cli.handlers.step.stepper_screen import NodeRow, node_table, upcoming_nodes
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.model import Execution, Node
from tfdbg_cli.trace.run import Capability

Times = Annotated[int | None, Flag("-t", help="the same as COUNT")]


def _resume_until(debugger: Debugger, stops: Callable[[Execution], bool]) -> Output:
    debugger.resume(StopCondition(at_node=stops))
    return Output()


def _count(count: int, times: int | None) -> int:
    count = count if times is None else times
    if count < 1:
        raise BadArguments("The number of steps must be 1 or more.")
    return count


@command(aliases=["s", "st"], family="Step", needs=Capability.STEP)
def step(debugger: Debugger, count: int = 1, *, num_times: Times = None) -> Output:
    """Run the next node, or the next COUNT, going into scopes, loops and branches."""
    last, steps = _count(count, num_times), itertools.count(1)
    return _resume_until(debugger, lambda execution: next(steps) >= last)


@command(aliases=["n"], family="Step", needs=Capability.STEP)
def next_(debugger: Debugger) -> Output:
    """Run the next node; if that enters a scope, loop or branch, run all of it.

    It stops at the node that holds the loop or branch, or at the first node after the scope.
    """
    here = scopes_of(debugger.execution.node.name) if debugger.execution else None
    entered: list[str] | None = None  # the scope that the next node enters, once that node has run

    def stops(execution: Execution) -> bool:
        nonlocal entered
        scopes = scopes_of(execution.node.name)
        if entered is None:
            if here is None or here[: len(scopes)] == scopes:
                return True
            is_same = map(str.__eq__, here, scopes)
            shared = len(list(itertools.takewhile(bool, is_same)))  # how many outer scopes the two have in common
            entered = scopes[: shared + 1]
        return scopes[: len(entered)] != entered

    return _resume_until(debugger, stops)


@command(family="Step", needs=Capability.STEP)
def finish(debugger: Debugger) -> Output:
    """Run to the first node outside the current scope or body; outside any, to the end of the run."""
    if debugger.execution is None:
        raise Unsupported("finish leaves the current node's scope, and the stepper is at no node. (step first)")
    here = scopes_of(debugger.execution.node.name)
    return _resume_until(debugger, lambda execution: scopes_of(execution.node.name)[: len(here)] != here)


@command(aliases=["c", "cont", "ct"], family="Step", needs=Capability.LIVE)
def continue_(debugger: Debugger, node: NodeName | None = None) -> Output:
    """Go on to a breakpoint, to NODE, or to the end of this run.

    Between runs it goes on through later ones until a breakpoint or a fault: with no breakpoints, at full speed.
    """
    if node:
        debugger.require(Capability.STEP, "continue NODE")
        return _resume_until(debugger, lambda execution: execution.node.name == node.name)
    if debugger.stop is Stop.NODE or debugger.must_rewind:
        debugger.resume(StopCondition())
    elif debugger.breakpoints:
        debugger.resume(StopCondition(at_end=False))
    else:
        debugger.resume(StopCondition() if debugger.stop is Stop.RUN_START else StopCondition.until_fault())
    return Output()


@command(aliases=["rs"], family="Step", needs=Capability.REVERSE)
def reverse_step(debugger: Debugger, shell: Shell, count: int = 1, *, num_times: Times = None) -> Output:
    """Go back one node, or COUNT. What you injected stays, and what follows is recomputed when you go on."""
    run = debugger.return_to_live_run()
    if not run.executions:
        raise Unsupported("No node has run yet, so there is nothing to step back to.")
    here = debugger.execution.position if debugger.execution else len(run.executions)
    return _go_back(debugger, shell, max(here - _count(count, num_times), -1))


@command(family="Step", needs=Capability.STEP)
def invoke_stepper(
    debugger: Debugger,
    shell: Shell,
    node: NodeName | None = None,
    *,
    position: Annotated[int | None, Flag("-p", help="which execution, as list_sorted_nodes numbers them")] = None,
) -> Output:
    """Start the stepper, at the first node or just after NODE.

    If that has already run, it goes back there; a runtime that cannot go back stops there in the next run.
    """
    run = debugger.return_to_live_run()
    if node is None and position is None and debugger.stop is Stop.NODE:
        return shell.open_page(lambda screen: opening(debugger, screen))
    done = [ran for ran in run.executions if _is_wanted(ran, node, position)]
    if done and Capability.REVERSE in run.runtime.capabilities:
        return _go_back(debugger, shell, done[0].position)
    return _resume_until(debugger, lambda execution: _is_wanted(execution, node, None if done and node else position))


def _is_wanted(execution: Execution, node: Node | None, position: int | None) -> bool:
    return (node is None or execution.node.name == node.name) and position in (None, execution.position + 1)


def _go_back(debugger: Debugger, shell: Shell, position: int) -> Output:
    debugger.go_back_to(position)
    return shell.open_page(lambda screen: opening(debugger, screen))


@command(aliases=["lsn"], family="Step")
def list_sorted_nodes(
    debugger: Debugger,
    screen: Screen,
    *,
    lower_bound: Annotated[int, Flag("-l", help="rows to leave out at the top")] = 0,
    upper_bound: Annotated[int | None, Flag("-u", help="the last row to show")] = None,
) -> Output:
    """List the nodes in running order: those that have run, then those that are still to."""
    run = debugger.run
    rows = [*(NodeRow(execution.node, execution) for execution in run.executions), *map(NodeRow, upcoming_nodes(run))]
    rows = rows[lower_bound:upper_bound]
    if not rows:
        return Output([RichLine("No nodes to list. In eager code, a node is listed once it has run.")], [])
    current = debugger.execution if run is debugger.live_run else None

    def data() -> list[dict[str, object]]:
        return [{"name": row.node.name, "op": row.node.op, "ran": row.execution is not None} for row in rows]

    scroll_to = max(current.position - lower_bound - 3, 0) if current else None
    return Output(node_table(rows, current, screen), data, scroll_to=scroll_to)


COMMANDS = [step, next_, finish, continue_, reverse_step, invoke_stepper, list_sorted_nodes]
