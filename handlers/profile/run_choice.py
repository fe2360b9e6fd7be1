"""Chooses the profiled runs that a profile command shows."""

from typing import Annotated

from tfdbg_cli.analysis.profile.costs import Costs, costs_of, profiled_runs
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.shell.declare import Flag

Step = Annotated[int | None, Flag("-step", help="only this run, by its number")]


def chosen_costs(debugger: Debugger, step: int | None, leave_out: int | None = None) -> Costs:
    """The costs of the run numbered `step`, or else the average of the profiled runs that are like the shown one.

    The average omits the run numbered `leave_out`, unless that is the only one.
    """
    try:
        runs = profiled_runs(debugger.run, debugger.runs)
    except Unsupported:
        if debugger.live_run is not None:
            raise
        raise Unsupported("No run here was profiled. (tfdbg record --profile keeps profiles, as does run -p)") from None
    if step is None or step < 0:  # as in tfprof, -1 asks for the average
        return costs_of([run for run in runs if run.number != leave_out] or runs)
    for run in reversed(debugger.runs):
        if (run.number, run.rank) == (step, debugger.run.rank) and run.profile:
            return costs_of([run])
    numbers = ", ".join(str(run.number) for run in runs)
    raise BadArguments(f"Run #{step} was not profiled, or is no longer kept. These were: {numbers}.")
