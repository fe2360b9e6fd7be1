"""Commands that let the program go on, or end it."""

import re
from collections.abc import Callable
from typing import Annotated

from tfdbg_cli.core.display import in_notebook
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import FilterSearch, Stop, StopCondition
from tfdbg_cli.handlers.arguments import FilterName
from tfdbg_cli.handlers.run.intro import flat_names, introduction
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.run import Capability

Pattern = re.Pattern[str]


@command(aliases=["r"], family="Run", needs=Capability.LIVE)
def run(
    debugger: Debugger,
    *,
    times: Annotated[int, Flag("-t", help="run this many times, and inspect only the last run")] = 1,
    no_debug: Annotated[bool, Flag("-n", help="run unwatched, and stop before the next run")] = False,
    till_filter_pass: Annotated[FilterName | None, Flag("-f", help="run until a tensor matches this filter")] = None,
    filter_exclude_node_names: Annotated[Pattern | None, Flag("-fenn", help="nodes that -f skips")] = None,
    node_name_filter: Annotated[
        Pattern | None, Flag(help="watch only nodes whose name starts with this pattern")
    ] = None,
    op_type_filter: Annotated[Pattern | None, Flag(help="watch only these op types")] = None,
    tensor_dtype_filter: Annotated[Pattern | None, Flag(help="watch only these dtypes")] = None,
    profile: Annotated[bool, Flag("-p", help="profile; with -t, each of the runs")] = False,
) -> Output:
    """Run to the end of this run, or of the next if this one is over, and browse its tensors.

    A breakpoint or an exception stops it sooner. Patterns are regular expressions, matched from the start.
    """
    if times < 1:
        raise BadArguments("-t counts runs, so it must be 1 or more.")
    if no_debug and (till_filter_pass or profile):
        raise BadArguments("-n watches nothing, so it cannot be combined with -f or -p.")
    is_mid_run = debugger.stop is Stop.NODE or debugger.must_rewind
    if profile:
        debugger.require(Capability.PROFILE, "run -p")
        if is_mid_run or (debugger.stop is Stop.RUN_START and debugger.injections):
            raise Unsupported("Only a whole, unedited run can be profiled. Finish this one with run, then use run -p.")
    if no_debug:
        debugger.resume(StopCondition(unwatched_runs=times - is_mid_run, at_start=True, at_end=False, at_fault=False))
        return Output()
    stop_condition = StopCondition(
        at_fault=False, profile=profile, selects=_watch_selector(node_name_filter, op_type_filter, tensor_dtype_filter)
    )
    if profile:
        stop_condition.watched_runs = times - 1
    elif times > 1:
        # A run that is under way is already being watched, and counts as the first.
        stop_condition.watched_runs = int(is_mid_run)
        stop_condition.unwatched_runs = times - 1 - is_mid_run
    if till_filter_pass:
        stop_condition.search = FilterSearch(till_filter_pass, filter_exclude_node_names)
        stop_condition.at_end = False
    debugger.resume(stop_condition)
    return Output()


def _watch_selector(
    name: Pattern | None, op: Pattern | None, dtype: Pattern | None
) -> Callable[[Node, Tensor], bool] | None:
    """The test of whether to watch a node's output. None if no pattern was given, so that all are watched."""

    def selects(node: Node, tensor: Tensor) -> bool:
        pairs = ((name, node.name), (op, node.op), (dtype, tensor.dtype))
        return all(pattern is None or pattern.match(text) for pattern, text in pairs)

    return selects if name or op or dtype else None


@command(aliases=["ri"], family="Run")
def run_info(debugger: Debugger, screen: Screen) -> Output:
    """Show this run's outputs and feeds, the commands that continue it, and the filters."""
    current = debugger.run
    fetches = [result.name for result in current.results] if current.fetches is None else current.fetches
    data = {
        "run": current.number,
        "runtime": current.runtime.name,
        "kind": current.kind.value,
        "step": current.step,
        "outputs": flat_names(fetches),
        "feeds": list(current.feeds),
        "filters": list(debugger.filters),
    }
    return Output(introduction(current, fetches, debugger.filters, debugger.live_run is not None, screen), data)


@command(family="Run")
def detach(debugger: Debugger) -> Output:
    """Let the program go on unwatched, to its end. What you injected stays."""
    debugger.resume(StopCondition.detached())
    return Output()


@command(aliases=["quit", "q"], family="Run")
def exit_(debugger: Debugger) -> Output:
    """End the program with status 0, running its clean-up. In a notebook, end only the debugging, as `detach` does."""
    if in_notebook():
        return detach.function(debugger)
    debugger.exiting = True
    raise SystemExit(0)


COMMANDS = [run, run_info, detach, exit_]
