"""Writes the runs that a debugger holds as a recording."""

from collections.abc import Sequence

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.recording.evidence import FaultTest
from tfdbg_cli.recording.format.folder import reason
from tfdbg_cli.recording.health_files import HealthWriter
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.runs import as_runs
from tfdbg_cli.recording.writer import UNLIMITED, Policy, Writer, available_values
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.health import HealthLog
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
    health: HealthLog | None = None,
) -> int:
    """Write the runs, and return how many. In a live program, dropped values are recomputed only for `shown`.

    `health` is a live program's log. The runs of a recording bring their own.
    """
    kept = as_runs(runs)
    identities = [kept.identity(position) for position in range(len(kept))]
    if (shown.number, shown.rank) not in identities:  # the program is stopped inside it
        kept = as_runs([*runs, shown])
        identities.append((shown.number, shown.rank))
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
    for rank, writer in writers.items():
        recorded = kept.recorded_health(rank)
        if log := recorded.log if recorded else health:
            try:
                HealthWriter(writer.folder, values, log).write_whole_log()
            except OSError as error:
                raise BadInput(f"Saving to {location} stopped at the health figures: {reason(error)}.") from None
    return len(kept)
