"""Decides when an audit has seen enough of a program."""

import time
from collections.abc import Callable

from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.core.names import counted
from tfdbg_cli.trace.run import Run, RunKind

MOST_STEPS = 64
FEWEST_STEPS = 8
ENOUGH_SECONDS = 30  # of training, not counting the first step, which may have to compile
# These end a program that makes no step, or no more of them.
_MOST_RUNS_WITHOUT_STEP = 1000
_MOST_OPS_WITHOUT_STEP = 500_000


class Limit:
    """Quick steps go on to MOST_STEPS, since an evaluation may yet come. Slow ones stop sooner.

    The program is stopped only as a further step begins, so it does all that follows the last step that is allowed.
    """

    def __init__(
        self, audit: Audit, steps: int | None = None, ranks: int = 1, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._audit = audit
        self._most_steps = steps or MOST_STEPS
        self._is_timed = steps is None and ranks == 1  # every rank must stop at the same step
        self._clock = clock
        self._first_step_ended = 0.0
        self._steps = self._runs_since_step = self._ops_since_step = 0
        self._has_enough_steps = False

    def ignore_time(self) -> None:
        """For a program that turns out to be one rank of many."""
        self._is_timed = False

    def run_finished(self, run: Run) -> None:
        """Call after the audit has heard the run."""
        steps = len(self._audit.steps)
        if steps == self._steps:
            self._runs_since_step += 1
            self._ops_since_step += len(run.executions)
            return
        self._steps, self._runs_since_step, self._ops_since_step = steps, 0, 0
        if steps == 1:
            self._first_step_ended = self._clock()
        is_slow = self._is_timed and steps >= FEWEST_STEPS and self._clock() - self._first_step_ended > ENOUGH_SECONDS
        self._has_enough_steps = steps >= self._most_steps or (is_slow and not self._audit.needs_more_steps())

    def reason_to_stop(self, run: Run) -> str | None:
        """Why the program should go no further into this run, in words that follow "stopped"."""
        if self._has_enough_steps and run.kind is RunKind.TRAINING and run.step not in self._audit.steps:
            return f"after {counted(self._steps, 'step')}; --steps changes that"
        too_many_runs = self._runs_since_step >= max(_MOST_RUNS_WITHOUT_STEP, self._most_steps)
        if too_many_runs or self._ops_since_step >= _MOST_OPS_WITHOUT_STEP:
            return f"after {counted(self._runs_since_step, 'run')} with no new training step"
        return None
