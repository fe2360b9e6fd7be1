"""`tfdbg record`: run a target with no prompt, and keep what a later look at it needs."""

import argparse

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.app.attach.unattended import attachable
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.targets import run_target, unattended
from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen, collecting_unseen
from tfdbg_cli.core.watches import read_watches
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import DEFAULT_BUDGET, Policy
from tfdbg_cli.trace.control import Plan


def run(arguments: argparse.Namespace) -> int:
    """Returns the target's own exit status."""
    budget = DEFAULT_BUDGET if arguments.budget is None else arguments.budget
    policy = Policy(not arguments.no_values, not arguments.no_source, budget, arguments.keep, light=arguments.light)
    watcher = Watcher(read_watches(arguments.watches) if arguments.watches else None)
    detectors = Detectors(arguments.ignore)
    recorder = FlightRecorder(
        arguments.output,
        policy,
        lambda run: detectors.judge(run).is_fault,
        watcher,
        Plan(strict=arguments.strict, profile=arguments.profile),
        may_be_faulty=detectors.may_be_faulty,
    )
    unseen: list[Unseen] = []
    if job := current_job():
        job.record_states(recorder)

    def close(status: int, error: BaseException | None) -> None:
        if job:
            job.program_ended(status, error)
        recorder.program_ended(status, describe_exception(error) if error else None, unseen)
        recorder.close()

    def finish(status: int, error: BaseException | None = None) -> int:
        close(status, error)
        recorder.report()
        return status

    try:
        with (
            collecting_unseen(unseen),
            ending.if_cut_off(finish),
            attachable(arguments, recorder, "record", arguments.output) as observer,
        ):
            outcome = run_target(arguments, unattended(arguments, observer))
    except BaseException as error:
        close(2, error)
        raise
    return finish(outcome.status, outcome.exception)
