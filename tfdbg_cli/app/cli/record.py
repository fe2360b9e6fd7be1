"""`tfdbg record`: run a target with no prompt, and keep what a later look at it needs."""

import argparse

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.targets import run_target, unattended
from tfdbg_cli.core.watches import read_watches
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import DEFAULT_BUDGET, Policy
from tfdbg_cli.trace.control import Plan


def run(arguments: argparse.Namespace) -> int:
    """Returns the target's own exit status."""
    budget = DEFAULT_BUDGET if arguments.budget is None else arguments.budget
    policy = Policy(not arguments.no_values, not arguments.no_source, budget, arguments.keep)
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

    def finish(status: int) -> int:
        recorder.close()
        recorder.report()
        return status

    try:
        with ending.if_cut_off(finish):
            outcome = run_target(arguments, unattended(arguments, recorder))
    except BaseException:
        recorder.close()
        raise
    return finish(outcome.status)
