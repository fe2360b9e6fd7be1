"""Takes the health figures of a jitted step, whose gradients exist only inside its compiled code.

A step that is replayed has them among the replay's values. For any other, `evaluate` is a copy of the function that
also returns the figures, and `stand_in` runs it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, repeat
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import Native
from tfdbg_cli.runtimes.jax.graph.program import Program
from tfdbg_cli.runtimes.jax.training.anatomy import anatomy_of
from tfdbg_cli.runtimes.jax.training.operations import Operations, Slot
from tfdbg_cli.runtimes.numpy_health import dead_share, has_units, norm_of
from tfdbg_cli.trace.values import Value

_LONGEST_UNSUMMED = 4096  # elements of a vector
# XLA fuses these into the update when they are the last ops of a gradient, unless something else reads their result.
_FINISHING_OPS = frozenset({"add_any", "div", "convert_element_type", "reshape", "squeeze", "broadcast_in_dim"})


class Reading(NamedTuple):
    """The figures of one call."""

    loss: float | None
    rate: float | None
    norms: Sequence[float]
    dead_units: Callable[[], dict[str, float]]
    is_recomputed: bool  # they come from a pass that is not known to match the results
    results_are_finite: bool = False  # false means only that the results must be looked at


class MeasuredStep:
    """One jaxpr that computes gradients.

    The copy's figures are one vector, so that reading them is the step's only wait for the device. It holds the loss,
    the learning rate, partial sums of each gradient's squares, and then partial sums of the results' magnitudes, which
    show whether those are finite.
    """

    def __init__(self, jaxpr: ClosedJaxpr, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        self._operations = operations = Operations(jaxpr)
        self.anatomy = anatomy = anatomy_of(operations, input_names, output_names)
        self.loss_site = operations.producers[anatomy.loss].site if anatomy.loss in operations.producers else ()
        self.names = tuple(weight.name for weight in anatomy.weights)
        self._gradients = [weight.gradient for weight in anatomy.weights]
        self._measured = [*self._gradients, *(slot for slot in (anatomy.loss, anatomy.rate) if slot is not None)]
        shapes = list(map(operations.shape, self._gradients))
        self._by_unit = [has_units(name, len(shape)) for name, shape in zip(self.names, shapes, strict=True)]
        self._bounds = list(accumulate(map(_count_of_sums, shapes), initial=2))
        self._starts = np.array([0, 1, *self._bounds], np.intp)
        repeats_effects = any(operation.eqn.effects for operation in operations.needed_for(self._measured))
        self.has_figures = bool(self._measured) and not repeats_effects

    def reading(self, figures: Value, is_recomputed: bool) -> Reading:
        """`figures` is the last result of `evaluate`."""
        loss, rate, *squares, magnitude = np.add.reduceat(figures, self._starts, dtype=np.float64).tolist()
        return Reading(
            None if self.anatomy.loss is None else loss,
            None if self.anatomy.rate is None else rate,
            list(map(math.sqrt, squares)),
            partial(self._dead_units, figures),
            is_recomputed,
            not is_recomputed and math.isfinite(magnitude),
        )

    def curves(self, figures: Sequence[Value]) -> Iterator[tuple[float | None, float | None, list[float]]]:
        """The loss, the rate and the norms of each `reading`, for many calls at once."""
        sums = np.add.reduceat(np.array(figures), self._starts, axis=1, dtype=np.float64)
        losses = repeat(None) if self.anatomy.loss is None else sums[:, 0].tolist()
        rates = repeat(None) if self.anatomy.rate is None else sums[:, 1].tolist()
        return zip(losses, rates, np.sqrt(sums[:, 2:-1]).tolist(), strict=False)

    def places_in(self, program: Program) -> dict[Slot, Slot]:
        """The program's slot for each variable that the figures come from, unless that is a constant."""
        places = {slot: slot for slot in self._measured if slot in self._operations.inputs}
        for slot in self._measured:
            if producer := self._operations.producers.get(slot):
                places[slot] = program.results_at[producer.path][producer.outputs.index(slot)]
        return places

    def reading_of_replay(self, values: Mapping[Slot, Value]) -> Reading:
        """`values` are those of the variables that `places_in` lists."""
        known = {**self._operations.constants, **values}
        scalars = (self.anatomy.loss, self.anatomy.rate)
        loss, rate = (None if slot is None else float(np.asarray(known[slot]).real) for slot in scalars)
        gradients = [values[slot] for slot in self._gradients]

        def dead_units() -> dict[str, float]:
            named = zip(self.names, self._by_unit, gradients, strict=True)
            return {name: dead_share(gradient) for name, by_unit, gradient in named if by_unit}

        return Reading(loss, rate, list(map(norm_of, gradients)), dead_units, True)

    def _dead_units(self, figures: Value) -> dict[str, float]:
        sums = zip(self.names, self._by_unit, self._bounds, self._bounds[1:], strict=False)
        return {name: float(np.mean(figures[start:end] == 0)) for name, by_unit, start, end in sums if by_unit}

    def evaluate(self, *arguments: Native, with_results: bool, sums_again: bool) -> list[Native]:
        """The step's results if they are asked for, and then the figures. See `_finished_apart` for `sums_again`."""
        operations, anatomy = self._operations, self.anatomy
        returned = operations.outputs if with_results else []
        known = operations.evaluate(arguments, [*returned, *self._measured])
        scalars = [0.0 if slot is None else known[slot] for slot in (anatomy.loss, anatomy.rate)]
        gradients = (self._finished_apart(slot, known, sums_again) for slot in self._gradients)
        squares = [_partial_sums(jnp.square(_real(gradient))) for gradient in gradients]
        floats = [known[slot] for slot in dict.fromkeys(returned) if operations.is_float(slot)]

        def pack() -> Native:
            magnitudes = (_partial_sums(jnp.abs(array)) for array in _added_by_shape(floats))
            return jnp.concatenate([_real(part).ravel() for part in (*scalars, *squares, 0.0, *magnitudes)])

        return [*(known[slot] for slot in returned), _compiled_apart(pack)]

    def _finished_apart(self, gradient: Slot, known: dict[Slot, Native], sums_again: bool) -> Native:
        """The gradient, with its last ops done a second time, so that the program's own ones gain no reader.

        With `sums_again` those include a sum over the batch, as for a bias. Plain SGD has that fused into its update.
        """
        operations, size = self._operations, math.prod(self._operations.shape(gradient))

        def again(slot: Slot) -> Native:
            operation, dtype = operations.producers.get(slot), operations.avals[slot].dtype
            # A CPU computes bfloat16 in float32. Any other dtype has its transpose folded into the product before it.
            is_widened = dtype == jnp.bfloat16
            if operation and math.prod(operations.shape(slot)) == size:
                name = operation.name
                if (
                    name in _FINISHING_OPS
                    or (name == "reduce_sum" and sums_again)
                    or (name == "transpose" and is_widened)
                ):
                    return internals.bind_equation(operation.eqn, list(map(again, operation.inputs)))[0]
            array = jnp.asarray(known[slot], dtype)
            return jax.lax.optimization_barrier(array.astype(jnp.float32) if is_widened else array).astype(dtype)

        return again(gradient)


def _compiled_apart(compute: Callable[[], Native]) -> Native:
    """XLA fuses nothing into a branch. On a CPU, it drops a barrier before it fuses."""
    shape = jax.eval_shape(compute)
    return jax.lax.cond(jax.lax.optimization_barrier(True), compute, lambda: jnp.zeros(shape.shape, shape.dtype))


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
