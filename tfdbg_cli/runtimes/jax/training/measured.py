"""Takes the health figures of a jitted step, whose gradients exist only inside its compiled code.

A copy of the function also returns the figures. More results can make XLA round differently, so the program gets the
copy's results only while those match its own function's bit for bit. Both are run, and compared, on each of the first
steps and on a few later ones. If they ever differ, the program's own function runs from then on, and the figures are
recomputed beside it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from tfdbg_cli.runtimes.jax.arrays import Native, is_deleted, without_keys
from tfdbg_cli.runtimes.jax.training.anatomy import anatomy_of
from tfdbg_cli.runtimes.jax.training.operations import Operations
from tfdbg_cli.runtimes.numpy_health import HealthMeter, has_units
from tfdbg_cli.trace.health import StepHealth, is_sampled_step
from tfdbg_cli.trace.values import Value

_LONGEST_UNSUMMED = 4096  # elements of a vector


class Outcome(NamedTuple):
    results: Sequence[Native]
    figures: Value | None  # None if they could not be had
    is_recomputed: bool = False  # the figures come from a pass that is not known to match the results
    undeleted: Sequence[int] = ()  # the positions of the donated arguments, if the caller has yet to delete them

    @property
    def is_surely_finite(self) -> bool:
        """Finite results can overflow the sum that this goes by, so false means only that they must be looked at."""
        return self.figures is not None and not self.is_recomputed and bool(np.isfinite(self.figures).all())


class MeasuredStep:
    """One jaxpr that computes gradients, and its copy.

    The copy's figures are one vector, so that reading them is the step's only wait for the device. It holds the loss,
    the learning rate, partial sums of each gradient's squares, and then partial sums of the results, which show whether
    those are finite.
    """

    def __init__(self, jaxpr: ClosedJaxpr, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        self._operations = operations = Operations(jaxpr)
        self.anatomy = anatomy = anatomy_of(operations, input_names, output_names)
        self.loss_site = operations.producers[anatomy.loss].site if anatomy.loss in operations.producers else ()
        self._names = tuple(weight.name for weight in anatomy.weights)
        shapes = [operations.shape(weight.gradient) for weight in anatomy.weights]
        self._by_unit = [has_units(name, len(shape)) for name, shape in zip(self._names, shapes, strict=True)]
        self._bounds = list(accumulate(map(_count_of_sums, shapes), initial=2))
        self._starts = np.array(self._bounds[:-1], np.intp)
        self._measured = [weight.gradient for weight in anatomy.weights]
        self._measured += [slot for slot in (anatomy.loss, anatomy.rate) if slot is not None]
        repeats_effects = any(operation.eqn.effects for operation in operations.needed_for(self._measured))
        self.has_figures = bool(self._measured) and not repeats_effects
        self._stands_in = not jaxpr.effects
        self._calls = 0
        self._donated: Sequence[int] = ()  # the positions of the arguments that the program's own function deletes
        self._with_results = jax.jit(partial(self._evaluate, with_results=True))
        self._figures_only = jax.jit(partial(self._evaluate, with_results=False))

    def run(self, arguments: Sequence[Native], run_own: Callable[[], Sequence[Native]], may_stand_in: bool) -> Outcome:
        """Make the call. The copy deletes no argument, so a bad step can be replayed with no copy of the weights."""
        self._calls += 1
        self._stands_in &= may_stand_in
        try:
            *copies, vector = (self._with_results if self._stands_in else self._figures_only)(*arguments)
            figures = np.asarray(vector)
        except Exception:  # the device may be full; if the program is at fault, its own call will say so
            self.has_figures = False
            return Outcome(run_own(), None)
        if self._stands_in and not is_sampled_step(self._calls):
            return Outcome(copies, figures, False, self._donated)
        results = run_own()
        if self._stands_in:
            self._stands_in = all(map(_is_identical, results, copies))
            self._donated = [position for position, array in enumerate(arguments) if is_deleted(array)]
        return Outcome(results, figures, not self._stands_in)

    def health(self, figures: Value, meter: HealthMeter) -> StepHealth:
        anatomy = self.anatomy
        loss, rate = figures[:2].tolist()
        norms = np.sqrt(np.add.reduceat(figures[: self._bounds[-1]], self._starts)).tolist() if self._names else []
        health = meter.measure(self._names, norms, None if anatomy.loss is None else loss, anatomy.is_complete)
        health.lr = None if anatomy.rate is None else abs(rate)
        if meter.is_sampling:
            sums = zip(self._names, self._by_unit, self._bounds, self._bounds[1:], strict=False)
            health.dead_units = {
                name: float(np.mean(figures[start:end] == 0)) for name, by_unit, start, end in sums if by_unit
            }
        return health

    def _evaluate(self, *arguments: Native, with_results: bool) -> list[Native]:
        operations, anatomy = self._operations, self.anatomy
        returned = operations.outputs if with_results else []
        known = operations.evaluate(arguments, [*returned, *self._measured])
        floats = [known[slot] for slot in dict.fromkeys(returned) if operations.is_float(slot)]
        parts = [0.0 if slot is None else known[slot] for slot in (anatomy.loss, anatomy.rate)]
        parts += [_partial_sums(jnp.square(_real(known[weight.gradient]))) for weight in anatomy.weights]
        parts += map(_partial_sums, _added_by_shape(floats))
        return [*(known[slot] for slot in returned), jnp.concatenate([_real(part).ravel() for part in parts])]


def _real(array: Native) -> Native:
    """The numbers, or their magnitudes if they are complex, in at least 32 bits."""
    array = jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array)
    return array.astype(array.dtype if array.dtype.itemsize > 4 else jnp.float32)


def _count_of_sums(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape and shape[-1] and (len(shape) > 1 or shape[0] <= _LONGEST_UNSUMMED) else 1


def _partial_sums(array: Native) -> Native:
    """One sum for each place along the last axis. That shows dead units, and is faster on a CPU than one whole sum."""
    return array.sum(range(array.ndim - 1)) if _count_of_sums(array.shape) > 1 else array.sum()


def _added_by_shape(arrays: Sequence[Native]) -> list[Native]:
    """Adding the arrays of one shape keeps their NaNs and Infs, and spares a kernel for each."""
    by_shape: dict[tuple[int, ...], Native] = {}
    for array in map(_real, arrays):
        by_shape[array.shape] = by_shape[array.shape] + array if array.shape in by_shape else array
    return list(by_shape.values())


def _is_identical(own: Native, copy: Native) -> bool:
    if jax.typeof(own) != jax.typeof(copy) or not (isinstance(own, jax.Array) and isinstance(copy, jax.Array)):
        return False
    if own.is_deleted() or copy.is_deleted():
        return False
    own, copy = without_keys(own), without_keys(copy)
    is_placed_alike = own.sharding == copy.sharding and own.committed == copy.committed
    return is_placed_alike and np.asarray(own).tobytes() == np.asarray(copy).tobytes()
