"""Commands that show where every rank is, and switch to one."""

import shlex
from dataclasses import replace

from tfdbg_cli.analysis.ranks.hangs import HangFinding, find_hang, ranks_named, unreported
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.ranks.screens import hang_lines, rank_table
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.handlers.watch.runs import runs
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.recording.runs import RecordedRuns, as_runs
from tfdbg_cli.recording.state_files import recorded_states
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import Style


@command(family="Watch", needs_pause=False)
def ranks(debugger: Debugger, screen: Screen) -> Output:
    """Show each rank's step, its line in your code, and the collective that it waits in.

    If ranks wait for each other, the one that went another way, or has not arrived yet, is named first.
    """
    shown = debugger.current_run
    return ranks_page(_states(debugger), screen, shown.rank if shown else None)


def ranks_page(states: list[RankState], screen: Screen, current: int | None = None) -> Output:
    hang, notes = find_hang(states), []
    if not hang and any(state.silent for state in states):
        notes.append("A rank stops reporting if native code holds its GIL, or if the process is stopped or gone.")
    if not hang and (missing := unreported(states)):
        notes.append(
            f"No report has come from {ranks_named(missing)}. It may not have started yet, or not under tfdbg."
        )
    closing = [line for note in notes for line in wrapped(note, screen, style=Style.WARNING)]
    culprits = {culprit.rank for culprit in hang.culprits} if hang else set()
    data = [_state_data(state, hang if state.rank in culprits else None) for state in states]
    heading = hang_lines(hang, screen) if hang else []
    return Output(chain_lines(heading, rank_table(states, screen, current), closing), data)


@command(family="Watch", needs_pause=False)
def rank(debugger: Debugger, shell: Shell, screen: Screen, number: int) -> Output:
    """Switch to another rank. Every other command then reads that rank.

    In a recording it shows the rank's run with the same number, or else its last.
    """
    states = _states(debugger)
    if number not in (known := [state.rank for state in states]):
        raise BadArguments(f"There is no rank {number} here, only {ranks_named(known)}.")
    if elsewhere := states[known.index(number)].elsewhere:
        host, process = elsewhere
        raise Unsupported(f"Rank {number} is on {host}. To go there: ssh -t {shlex.quote(host)} tfdbg attach {process}")
    if debugger.paused and debugger.switch_rank and debugger.switch_rank(number):
        return Output()
    kept = as_runs(debugger.runs)
    numbers = [run for run, owner in map(kept.identity, range(len(kept))) if owner == number]
    if isinstance(kept, RecordedRuns) and numbers:
        shown = debugger.run.number if debugger.run.number in numbers else numbers[-1]
        page = runs.function(debugger, shell, screen, shown, rank=number)
        return replace(page, data=ranks_page(states, screen).data)
    if len(states) > 1 and isinstance(kept, RecordedRuns):
        raise Unsupported(f"Rank {number} recorded no run. (ranks shows where it was)")
    return ranks_page(states, screen, number)


def _states(debugger: Debugger) -> list[RankState]:
    if isinstance(debugger.runs, RecordedRuns):
        return recorded_states(debugger.runs.readers)
    if debugger.rank_states:
        return debugger.rank_states()
    raise Unsupported("Ranks are known only for a script that was started by the tfdbg command, or for a recording.")


def _state_data(state: RankState, hang: HangFinding | None) -> dict[str, object]:
    """`hang` is given only for a rank that it names."""
    return {
        "rank": state.rank,
        "step": state.step,
        "collective": state.collective.name if state.collective else None,
        "file": state.frame.file if state.frame else None,
        "line": state.frame.line if state.frame else None,
        "state": state.activity.value,
        "stalled": round(state.stalled, 1),
        "stale": bool(state.silent),
        "code": hang.cause.code.value if hang else None,
        "proved": hang.is_proved if hang else None,
        "host": state.elsewhere[0] if state.elsewhere else None,
    }


COMMANDS = [ranks, rank]
