"""Checks the steps that stay on the fast path, and tells the observer of them a few at a time."""

import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np

from tfdbg_cli.runtimes.jax.arrays import Native, delete_all
from tfdbg_cli.runtimes.jax.graph.call import RUNTIME, JitCall
from tfdbg_cli.runtimes.jax.internals import intercepting
from tfdbg_cli.runtimes.jax.repeats.internals import Offer
from tfdbg_cli.runtimes.jax.training.stand_in import StoodIn
from tfdbg_cli.runtimes.jax.training.tracker import StepTracker
from tfdbg_cli.trace.control import LONGEST_SILENCE, Observer, most_late_steps
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.values import Value


class _Step(NamedTuple):
    """The latest step that the tracer has followed itself."""

    stood_in: StoodIn
    label: str | None
    fetches: object


class RepeatedSteps:
    """The FastPath's Follower, for one thread. The tracer calls `interrupt` before it does anything else."""

    def __init__(self, observer: Observer, tracker: StepTracker) -> None:
        self.made: Sequence[Native] | None = None  # by the copy, for the call that the tracer is about to hear of
        self._observer, self._tracker = observer, tracker
        self._step: _Step | None = None  # None if anything has happened since
        self._offer: Offer | None = None
        self._unreported: list[Value] = []  # the figures of each
        self._most_unreported = 0
        self._silent_until = 0.0

    def interrupt(self) -> StoodIn | None:
        """Report the steps so far. Returns what stood in for them, if nothing else has happened since."""
        self._report()
        step, self._step, self._offer = self._step, None, None
        return step and step.stood_in

    def step_ended(self, call: JitCall, previous: StoodIn | None) -> None:
        """The tracer has followed a call to its end. `previous` is what `interrupt` said just before it."""
        if (stood_in := call.repeatable()) and self._tracker.segmenter.counts_updates:
            self._step = _Step(stood_in, call.label, call.fetches)
            self._most_unreported = most_late_steps(call.number)
            if not call.has_been_made:
                self._silent_until = monotonic() + LONGEST_SILENCE
            if previous and previous.copy is stood_in.copy and self._most_unreported:
                self._offer = Offer(call.jaxpr, stood_in.copy, stood_in.figures, stood_in)

    @property
    def offer(self) -> Offer | None:
        return self._offer if monotonic() < self._silent_until else None

    def follows(self, step: StoodIn, figures: Native, arguments: Callable[[], Sequence[Native]]) -> bool:
        unreported = self._unreported
        if self._step is None or self._step.stood_in.copy is not step.copy:
            return False
        if self._tracker.figures.needs_weights(len(unreported)):
            return False
        try:
            numbers = np.asarray(figures)
        except Exception:  # the tracer will meet it too, and raise it as the program's own call would
            return False
        if not math.isfinite(np.vdot(numbers, numbers)):
            return False
        if step.donated:
            delete_all(arguments(), step.donated)
        unreported.append(numbers)
        if len(unreported) >= self._most_unreported or self.offer is None:
            with intercepting(False):
                self._report()
        return True

    def _report(self) -> None:
        if self._step is None or not self._unreported:
            return
        (stood_in, label, fetches), unreported, self._unreported = self._step, self._unreported, []
        run = Run(RUNTIME, fetches, label=label, kind=RunKind.TRAINING, repeats=len(unreported), light=True)
        *run.earlier_health, run.health = self._tracker.figures.of_repeated(stood_in.measured, unreported)
        for _ in unreported:
            run.step = self._tracker.segmenter.next_step
            self._tracker.segmenter.pass_step()
        self._observer.run_starting(run)
        run.finished = True
        self._observer.run_finished(run)
        self._most_unreported = most_late_steps(run.number)
