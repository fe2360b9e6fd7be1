import itertools

import pytest

from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.app.audit.auditor import Auditor
from tfdbg_cli.app.audit.limit import Limit
from tfdbg_cli.trace.run import Capability, Run, RunKind, Runtime


class Suspicious(Rule):
    name = "suspicious"

    def needs_more_steps(self):
        return True


def seen_of(runs, seconds_a_step=0, rules=(), **options):
    audit = Audit(rules)
    auditor = Auditor(audit, Limit(audit, clock=lambda: audit.seen.steps * seconds_a_step, **options))
    for kind, step in runs:
        run = Run(Runtime("test", Capability.NONE), kind=kind, step=step)
        auditor.run_starting(run)
        if audit.seen.stopped_early:
            break
        auditor.run_finished(run)
    return audit.seen


def training(runs_a_step=1, first=1):
    return ((RunKind.TRAINING, step) for step in itertools.count(first) for _ in range(runs_a_step))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 64),
        ({"seconds_a_step": 100}, 8),
        ({"seconds_a_step": 2}, 17),
        ({"seconds_a_step": 100, "rules": [Suspicious]}, 64),
        ({"seconds_a_step": 100, "ranks": 2}, 64),
        ({"seconds_a_step": 100, "steps": 100}, 100),
    ],
)
def test_how_many_steps_are_watched(options, steps):
    assert seen_of(training(), **options).steps == steps


def test_steps_are_counted_whole_and_from_where_the_job_resumed():
    seen = seen_of(training(runs_a_step=4, first=5000), steps=3)
    assert (seen.steps, seen.runs) == (3, 12)


def test_a_program_that_ends_at_the_limit_is_not_stopped():
    seen = seen_of([(RunKind.TRAINING, 1), (RunKind.TRAINING, 2), (RunKind.EVALUATION, 2)], steps=2)
    assert (seen.runs, seen.stopped_early) == (3, False)


@pytest.mark.parametrize("run", [(RunKind.INFERENCE, None), (RunKind.TRAINING, 1)])
def test_a_loop_that_never_reaches_a_new_step_is_stopped(run):
    assert seen_of(itertools.repeat(run)).stopped_early
