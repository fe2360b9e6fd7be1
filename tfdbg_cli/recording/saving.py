"""Writes the runs that a debugger holds as a recording."""

from collections.abc import Sequence

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.recording.evidence import FaultTest
from tfdbg_cli.recording.format.folder import reason
from tfdbg_cli.recording.runs import as_runs
from tfdbg_cli.recording.writer import UNLIMITED, Policy, RankInfo, Writer, available_values
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.run import Capability, Run


def save_runs(
    location: str,
    runs: Sequence[Run],
    shown: Run,
    is_fault: FaultTest,
    *,
    values: bool,
    source: bool,
    may_be_faulty: FaultTest = may_have_fault,
) -> int:
    """Write the runs, and return how many. In a live program, dropped values are recomputed only for `shown`."""
    kept = as_runs(runs)
    identities = [kept.identity(position) for position in range(len(kept))]
    if (shown.number, shown.rank) not in identities:  # the program is stopped inside it
        return save_runs(
            location, [*runs, shown], shown, is_fault, values=values, source=source, may_be_faulty=may_be_faulty
        )
    ranks = dict.fromkeys(rank for _, rank in identities)
    policy = Policy(values, source, budget=UNLIMITED, keep=UNLIMITED)
    writers = {
        rank: Writer(location, policy, is_fault, RankInfo(rank, len(ranks)), may_be_faulty=may_be_faulty)
        for rank in ranks
    }
    for position, run in enumerate(kept):
        report_progress("Saving", position, len(kept))
        recompute = run is shown or Capability.LIVE not in run.runtime.capabilities
        try:
            writers[run.rank].write(run, available_values(run, recompute=recompute))
        except OSError as error:
            raise BadInput(f"Saving to {location} stopped at run #{run.number}: {reason(error)}.") from None
    return len(kept)
