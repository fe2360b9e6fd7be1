"""Gives one thread's training and evaluation runs their health figures, whether they are jitted or eager."""

from collections.abc import Callable, Container, Sequence
from types import CodeType
from weakref import WeakKeyDictionary, ref

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from tfdbg_cli.runtimes.jax import trees
from tfdbg_cli.runtimes.jax.arrays import Native, is_array_type, is_deleted, is_readable
from tfdbg_cli.runtimes.jax.internals import Differentiation, Dispatch
from tfdbg_cli.runtimes.jax.training.anatomy import rate_of
from tfdbg_cli.runtimes.jax.training.measured import MeasuredStep, Reading
from tfdbg_cli.runtimes.jax.training.operations import Operations, Slot
from tfdbg_cli.runtimes.numpy_health import HealthMeter, norm_of
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.values import Value, is_inexact

_RateReader = Callable[[Sequence[Native]], Native]


class Figures:
    """A step's figures go on the run that computes its gradients. A later run's update adds to them."""

    def __init__(self) -> None:
        self._meter = HealthMeter()
        self._loss_places: set[tuple[CodeType, int]] = set()  # where in the source the training losses are computed
        self._evaluated: WeakKeyDictionary[ClosedJaxpr, int | None] = WeakKeyDictionary()
        self._rate_readers: WeakKeyDictionary[ClosedJaxpr, _RateReader | None] = WeakKeyDictionary()
        self._eager_names: dict[object, tuple[str, ...]] = {}
        self._factors: dict[int, tuple[ref[Native], Native]] = {}  # by id, eager products and the scalar in each
        self._was_updated = False
        self.awaits_rate = False  # gradients have been measured, and no update has shown its learning rate yet

    def needs_weights(self, unmeasured_steps: int = 0) -> bool:
        """Whether the next step's figures do, when so many steps before it have yet to be given theirs."""
        return self._meter.awaits_update or self._meter.samples_after(unmeasured_steps)

    def weights_read(self, step: MeasuredStep, dispatch: Dispatch) -> dict[str, Value]:
        """A jitted step's weights if they will be needed. Ask first, since the step may delete them."""
        if not self.needs_weights():
            return {}
        return {
            weight.name: (np.array if dispatch.donated[position] else np.asarray)(dispatch.arguments[position])
            for weight in step.anatomy.weights
            if (position := weight.argument) is not None and not is_deleted(dispatch.arguments[position])
        }

    def of_jitted(
        self, step: MeasuredStep, reading: Reading, weights: dict[str, Value], results: Sequence[Native]
    ) -> StepHealth:
        meter = self._meter
        self._next_pass(weights)
        health = meter.measure(step.names, reading.norms, reading.loss, step.anatomy.is_complete)
        health.recomputed, self.awaits_rate = reading.is_recomputed, reading.rate is None
        health.lr = None if reading.rate is None else abs(reading.rate)
        if meter.is_sampling:
            health.dead_units = reading.dead_units()
            self._loss_places.update(step.loss_site[-1:])
            meter.before_update(weights)
            positions = {weight.name: weight.result for weight in step.anatomy.weights if weight.result is not None}
            if positions:
                meter.after_update({name: np.asarray(results[position]) for name, position in positions.items()})
        return health

    def of_repeated(self, step: MeasuredStep, figures: Sequence[Value]) -> list[StepHealth]:
        """For whole steps that have followed one another, and of which none `needs_weights`."""
        healths = []
        for loss, rate, norms in step.curves(figures):
            healths.append(health := self._meter.measure(step.names, norms, loss, step.anatomy.is_complete))
            health.lr = None if rate is None else abs(rate)
        return healths

    def of_eager(self, call: Differentiation) -> StepHealth | None:
        """None if the gradients are out of numpy's reach."""
        meter = self._meter
        pairs = zip(jax.tree.leaves(call.arguments), jax.tree.leaves(call.gradients), strict=True)
        named = [
            (name, weight, gradient)
            for name, (weight, gradient) in zip(self._names_of(call), pairs, strict=True)
            if gradient.dtype != jax.dtypes.float0
        ]
        if not all(is_readable(gradient) for _, _, gradient in named):
            return None
        is_needed = self.needs_weights()
        weights = {name: np.asarray(weight) for name, weight, _ in named if is_needed}
        self._next_pass(weights)
        names, gradients = tuple(name for name, _, _ in named), [np.asarray(gradient) for _, _, gradient in named]
        names = meter.latest.names if names == meter.latest.names else names
        health = meter.measure(names, list(map(norm_of, gradients)), float(np.asarray(call.loss).real))
        if meter.is_sampling:
            meter.count_dead_units(dict(zip(names, gradients, strict=True)))
            meter.before_update(weights)
        return health

    def of_evaluation(
        self, jaxpr: ClosedJaxpr, function: str, names: Sequence[str], results: Sequence[Native]
    ) -> StepHealth | None:
        """The loss, if a result is named as one or is computed by the same code as a training loss."""
        if jaxpr not in self._evaluated:
            self._evaluated[jaxpr] = self._loss_position(jaxpr, function, names)
        position = self._evaluated[jaxpr]
        return None if position is None else StepHealth(loss=float(np.asarray(results[position]).real))

    def op_ran(
        self, dispatch: Dispatch, results: Sequence[Native], weights: Container[object], gradients: Container[object]
    ) -> None:
        """Call while `awaits_rate`, to find the learning rate in an eager `weight - rate * direction`."""
        operands, factor = dispatch.arguments, None
        factors = list(map(self._factor_of, operands))
        if dispatch.name in ("multiply", "mul") and len(operands) == 2:
            settings = [n for n, native in enumerate(operands) if np.ndim(native) == 0 and native not in gradients]
            if len(settings) == 1:
                factor, earlier = operands[settings[0]], factors[1 - settings[0]]
                factor = earlier if earlier is not None and np.asarray(factor) == -1 else factor
        elif dispatch.name in ("negative", "true_divide", "convert_element_type"):
            factor = factors[0]
        elif dispatch.name in ("add", "subtract", "sub") and len(operands) == 2:
            is_update = operands[0] in weights and factors[0] is None and operands[1] not in weights
            self._set_rate(factors[1] if is_update else None)
        if factor is not None:
            self._factors[id(results[0])] = ref(results[0]), factor

    def update_starting(self, dispatch: Dispatch, weights: Sequence[int]) -> None:
        """A computation is about to apply an earlier run's gradients. `weights` are positions among its arguments."""
        if dispatch.jaxpr not in self._rate_readers:
            self._rate_readers[dispatch.jaxpr] = _rate_reader(dispatch.jaxpr, weights)
        if reader := self._rate_readers[dispatch.jaxpr]:
            self._set_rate(reader(dispatch.arguments))

    def _set_rate(self, rate: Native | None) -> None:
        if rate is not None:
            self._meter.latest.lr, self.awaits_rate = abs(float(np.asarray(rate))), False

    def _factor_of(self, native: Native) -> Native | None:
        product, factor = self._factors.get(id(native), (None, None))
        return factor if product and product() is native else None

    def weights_updated(self) -> None:
        self._was_updated = True

    def _next_pass(self, weights: dict[str, Value]) -> None:
        """The weights that a backward pass reads are those that the last step's update gave."""
        if self._meter.awaits_update:
            self._meter.after_update(weights if self._was_updated else {})
        self._meter.continues_step, self._was_updated, self.awaits_rate = not self._was_updated, False, True
        self._factors.clear()

    def _names_of(self, call: Differentiation) -> tuple[str, ...]:
        """Whatever the function calls its arguments, as `params/hidden/kernel`."""
        key = getattr(call.function, "__code__", None), tuple(call.positions), jax.tree.structure(call.arguments)
        if key not in self._eager_names:
            given = dict(zip(call.positions, call.arguments, strict=True))
            if min(given) < 0 or list(given) != sorted(given):
                arguments, function = list(call.arguments), print
            else:
                arguments, function = [given.get(position) for position in range(max(given) + 1)], call.function
            self._eager_names[key] = tuple(trees.argument_names(function, arguments, {}))
        return self._eager_names[key]

    def _loss_position(self, jaxpr: ClosedJaxpr, function: str, names: Sequence[str]) -> int | None:
        avals = jaxpr.out_avals
        scalars = [
            n for n, aval in enumerate(avals) if is_array_type(aval) and not aval.shape and is_inexact(str(aval.dtype))
        ]
        if not scalars:
            return None
        operations = Operations(jaxpr)
        producers = {n: operations.producers.get(operations.outputs[n]) for n in scalars}
        found = [n for n, producer in producers.items() if producer and self._loss_places & set(producer.site[-1:])]
        found = found or [n for n in scalars if names[n].endswith("/loss")]
        found = found or [n for n in scalars if len(avals) == 1 and "loss" in function]
        return found[0] if len(found) == 1 else None


def _rate_reader(jaxpr: ClosedJaxpr, weights: Sequence[int]) -> _RateReader | None:
    """A function that computes the update's learning rate from its arguments."""
    operations = Operations(jaxpr)
    rates = (rate_of(operations, result, weight) for weight in weights[:1] for result in range(len(jaxpr.out_avals)))
    found = next((rate for rate in rates if rate is not None), None)
    if found is None or any(operation.eqn.effects for operation in operations.needed_for([found])):
        return None
    rate: Slot = found
    if rate in operations.constants:
        return lambda arguments: operations.constants[rate]
    return jax.jit(lambda arguments: operations.evaluate(arguments, [rate])[rate])
