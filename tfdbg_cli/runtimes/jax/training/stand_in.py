"""Runs the copy of a jitted step that also returns its health figures, in place of the step where that is safe.

More results can make XLA fuse ops differently, and so round differently. The copy therefore stands in only if XLA has
compiled both functions to the same kernels for every result. Otherwise the program's own function runs, and the figures
are recomputed beside it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import Native, is_deleted, without_keys
from tfdbg_cli.runtimes.jax.internals import Dispatch
from tfdbg_cli.runtimes.jax.training.kernels import has_same_kernels
from tfdbg_cli.runtimes.jax.training.measured import MeasuredStep, Reading
from tfdbg_cli.runtimes.patching import Function


class StoodIn(NamedTuple):
    """A copy that has stood in for a call."""

    copy: Function
    measured: MeasuredStep
    figures: Native
    donated: Sequence[int]  # the positions of the arguments that the caller has yet to delete


class Outcome(NamedTuple):
    results: Sequence[Native]
    reading: Reading | None  # None if the figures could not be had
    stood_in: StoodIn | None = None


class StandIn:
    """For one jaxpr, with one choice of `jit`'s options."""

    def __init__(self, step: MeasuredStep, dispatch: Dispatch) -> None:
        self._step = step
        jit = partial(jax.jit, compiler_options=internals.compiler_options(dispatch))
        self._figures_only = jit(partial(step.evaluate, with_results=False, sums_again=False))
        # The copies that may yet stand in. Which of the two leaves the step's kernels alone depends on the step.
        copies = (partial(step.evaluate, with_results=True, sums_again=again) for again in (False, True))
        self._copies = [] if dispatch.jaxpr.effects else list(map(jit, copies))
        self._checked_on: jax.sharding.Sharding | None = None  # the device for which the first copy has passed
        self._has_compared = False
        self._donated: Sequence[int] = ()  # the positions of the arguments that the program's own function deletes

    def run(
        self,
        dispatch: Dispatch,
        run_own: Callable[[Dispatch], Sequence[Native]],
        may_stand_in: bool,
        made: Sequence[Native] | None,
    ) -> Outcome:
        """Make the call. The copy deletes no argument, so a bad step can be replayed with no copy of the weights.

        `made` is given if the copy has run already.
        """
        copy = self._copies[0] if self._copies and (may_stand_in or made) else self._figures_only
        try:
            copies = list(made or copy(*dispatch.arguments))
            vector = copies.pop()
            figures = np.asarray(vector)
        except Exception:  # the device may be full; if the program is at fault, its own call will say so
            self._step.has_figures = False
            return Outcome(run_own(dispatch), None)
        if copy is self._figures_only:
            return Outcome(run_own(dispatch), self._step.reading(figures, is_recomputed=True))
        if made or vector.sharding == self._checked_on:
            stood_in = StoodIn(copy, self._step, vector, self._donated)
            return Outcome(copies, self._step.reading(figures, is_recomputed=False), stood_in)
        results, is_identical = self._compare(dispatch, run_own, copies, vector.sharding)
        return Outcome(results, self._step.reading(figures, is_recomputed=not is_identical))

    def _compare(
        self,
        dispatch: Dispatch,
        run_own: Callable[[Dispatch], Sequence[Native]],
        copies: Sequence[Native],
        device: jax.sharding.Sharding,
    ) -> tuple[Sequence[Native], bool]:
        """Run the program's own function, and judge the first copy. Also says whether this call's results matched."""
        arguments, copy_code, is_same = dispatch.arguments, "", False
        with suppress(Exception):  # a device need not give out its code, and the copy then fails the test
            copy_code = self._copies[0].lower(*arguments).compile().as_text() or ""
        own, own_code = internals.showing_code(dispatch)
        results = run_own(own)
        # The kernels do not show where the results are placed, nor which arguments are deleted.
        is_identical = all(map(_is_identical, results, copies))
        with suppress(Exception):
            is_same = is_identical and has_same_kernels(own_code(), copy_code, len(results))
        # A numpy array cannot be donated, but the JAX array that takes its place in the next call can.
        gave_numpy = any(isinstance(array, np.ndarray) for array in compress(arguments, dispatch.donated))
        self._donated = [position for position, array in enumerate(arguments) if is_deleted(array)]
        self._checked_on = device if is_same and (self._has_compared or not gave_numpy) else None
        self._has_compared = True
        if not is_same:
            del self._copies[0]
        return results, is_identical


def _is_identical(own: Native, copy: Native) -> bool:
    if jax.typeof(own) != jax.typeof(copy) or not (isinstance(own, jax.Array) and isinstance(copy, jax.Array)):
        return False
    if own.is_deleted() or copy.is_deleted():
        return False
    own, copy = without_keys(own), without_keys(copy)
    is_placed_alike = own.sharding == copy.sharding and own.committed == copy.committed
    return is_placed_alike and np.asarray(own).tobytes() == np.asarray(copy).tobytes()
