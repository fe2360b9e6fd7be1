"""Gives one thread's training runs their health figures, from eager tapes and from calls of functions."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from weakref import ref

import numpy as np
import tensorflow as tf

from tfdbg_cli.runtimes.numpy_health import HealthMeter, norm_of
from tfdbg_cli.runtimes.tensorflow import internals, kernels, variables
from tfdbg_cli.runtimes.tensorflow.health.marks import is_handle
from tfdbg_cli.runtimes.tensorflow.health.staged import Given, Staged, value_at
from tfdbg_cli.runtimes.tensorflow.internals import EagerTensor, Handle
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.values import Value, widened

_KERAS_LOSS_TOTAL = re.compile(r"loss/total(_\d+)?:0")


class _Gradient(NamedTuple):
    variable: Handle
    values: Value
    indices: Value | None = None  # the rows that the values belong to, if it is sparse

    def norm(self) -> float:
        if self.indices is None:
            return norm_of(self.values)
        rows, places = np.unique(self.indices, return_inverse=True)  # the gradients of a repeated row add up
        summed = np.zeros((len(rows), *self.values.shape[1:]), widened(self.values).dtype)
        np.add.at(summed, places, self.values)
        return norm_of(summed)


class Figures:
    """A step's figures go on the run that computes its gradients. The update adds to them, even in a later run.

    Every method must be called with the thread unwatched.
    """

    def __init__(self, name_of: Callable[[Handle], str]) -> None:
        self._name_of = name_of
        self._meter = HealthMeter()
        self._weights: Sequence[ref[Handle]] = ()
        self._names: tuple[str, ...] = ()
        self._step: int | None = None  # of the latest function that computed gradients
        self._scaling: tuple[ref[EagerTensor], float] | None = None  # the latest scaled loss, and its loss
        self.awaits_rate = False  # gradients have been measured, and no update has shown its learning rate yet
        # By id, each eager result since then, with the scalar that it is a product of, if that is a setting.
        self._results: dict[int, tuple[ref[EagerTensor], float | None]] = {}

    def weights_before(self, staged: Staged) -> dict[str, Value]:
        """A function's weights, if its next call is sampled."""
        return self._read([gradient.variable for gradient in staged.gradients]) if self._meter.samples_next else {}

    def of_function(
        self, staged: Staged, given: Given, weights: dict[str, Value], step: int | None
    ) -> StepHealth | None:
        """None if the function computes no gradients."""
        health = None
        if staged.gradients:
            gradients = [
                _Gradient(gradient.variable(), values, value_at(given, gradient.indices))
                for gradient in staged.gradients
                if (values := value_at(given, gradient.values)) is not None
            ]
            self._meter.continues_step, self._step = step == self._step, step
            loss, scaled = (_number(value_at(given, place)) for place in (staged.loss, staged.scaled_loss))
            health = self._measure(gradients, loss, scaled, is_complete=len(gradients) == len(staged.gradients))
            if self._meter.is_sampling:
                self._weights = [gradient.variable for gradient in staged.gradients]
                self._meter.before_update(weights)
        rate = staged.rate
        self.rate_seen(value_at(given, rate) if isinstance(rate, tuple) else rate() if isinstance(rate, ref) else rate)
        return health

    def of_tape(
        self,
        targets: Sequence[EagerTensor],
        sources: Sequence[EagerTensor],
        natives: Sequence[EagerTensor | tf.IndexedSlices | None],
        earlier: StepHealth | None,
    ) -> StepHealth | None:
        """`earlier` has the figures of the run's other tapes, if any. It is returned, with the new weights added."""
        gradients = [
            _Gradient(source, *map(kernels.to_value, _parts_of(native)))
            for source, native in zip(sources, natives, strict=True)
            if native is not None and is_handle(source)
        ]
        if not gradients:
            return earlier
        if earlier:
            norms = dict(zip(earlier.names, earlier.grad_norms, strict=True))
            norms = {self._name_of(gradient.variable): gradient.norm() for gradient in gradients} | norms
            earlier.names = (*earlier.names, *(name for name in norms if name not in earlier.names))
            earlier.grad_norms = [norms[name] for name in earlier.names]
            earlier.grad_norm = norm_of(np.array(earlier.grad_norms))
            return earlier
        loss, scaled = _number(kernels.to_value(targets[0])) if len(targets) == 1 else None, None
        if self._scaling and self._scaling[0]() is targets[0]:
            loss, scaled = self._scaling[1], loss
        self._meter.continues_step = False  # each run with a tape is a step
        health = self._measure(gradients, loss, scaled)
        self._weights = [ref(gradient.variable) for gradient in gradients]
        self._results.update((id(native), (ref(native), None)) for native in natives if isinstance(native, EagerTensor))
        if self._meter.is_sampling:
            self._meter.before_update(self._read(self._weights))
        return health

    def loss_scaled(self, loss: object, scaled: object) -> None:
        is_eager = isinstance(loss, EagerTensor) and isinstance(scaled, EagerTensor)
        if is_eager and loss is not scaled and (number := _number(kernels.to_value(loss))) is not None:
            self._scaling = ref(scaled), number

    def rate_seen(self, rate: object) -> None:
        """An update has read its learning rate, which is a number, an eager tensor or a variable's handle."""
        if self.awaits_rate and rate is not None:
            native = variables.read(rate, internals.variable_dtype(rate)) if is_handle(rate) else rate
            value = kernels.to_value(native) if isinstance(native, EagerTensor) else np.asarray(native)
            self._meter.latest.lr, self.awaits_rate = _number(value), False

    def op_ran(self, op: str, operands: Sequence[EagerTensor], results: Sequence[EagerTensor]) -> None:
        """Call while `awaits_rate`, to find the learning rate in an eager `weight.assign_sub(rate * direction)`."""
        factor = None
        if op == "Mul":
            scalars = [native for native in operands if not internals.shape_of(native)]
            settings = [native for native in scalars if not self._is_result(native)]
            factor = _number(kernels.to_value(settings[0])) if len(settings) == 1 else None
        elif op == "AssignSubVariableOp" and self._is_result(operands[1]):
            is_update = any(weight() is operands[0] for weight in self._weights)
            self.rate_seen(self._results[id(operands[1])][1] if is_update else None)
        if op != "ReadVariableOp":
            self._results.update((id(result), (ref(result), factor)) for result in results)

    def _is_result(self, native: EagerTensor) -> bool:
        return id(native) in self._results and self._results[id(native)][0]() is native

    def updated(self) -> None:
        """The step's update has been made."""
        self.awaits_rate = False
        if self._meter.awaits_update:
            self._meter.after_update(self._read(self._weights))

    def _measure(
        self, gradients: Sequence[_Gradient], loss: float | None, scaled: float | None, is_complete: bool = True
    ) -> StepHealth:
        """`scaled` is the loss that was differentiated, if that is not `loss` itself."""
        scale = 1.0 if scaled is None else scaled / loss if loss else math.nan
        if not 0 < scale < math.inf:  # the scale is not known, so neither are the true norms
            gradients = []
        names = tuple(self._name_of(gradient.variable) for gradient in gradients)
        self._names = self._names if names == self._names else names
        health = self._meter.measure(
            self._names, [gradient.norm() / scale for gradient in gradients], loss, is_complete
        )
        if self._meter.is_sampling:
            dense = [
                (name, gradient) for name, gradient in zip(names, gradients, strict=True) if gradient.indices is None
            ]
            self._meter.count_dead_units({name: gradient.values for name, gradient in dense})
        self.awaits_rate = True
        self._results.clear()
        return health

    def _read(self, weights: Sequence[ref[Handle]]) -> dict[str, Value]:
        return {
            self._name_of(handle): kernels.to_value(variables.read(handle, internals.variable_dtype(handle)))
            for weight in weights
            if (handle := weight()) is not None
        }


def keras_batch_loss(before: Mapping[str, Value], after: Mapping[str, Value]) -> float | None:
    """The loss of a call's batches, from what the call added to the running mean that Keras keeps."""
    for total in filter(_KERAS_LOSS_TOTAL.fullmatch, before):
        count = total.replace("total", "count")
        if count in before and (added := float(after[count]) - float(before[count])) > 0:
            return (float(after[total]) - float(before[total])) / added
    return None


def _parts_of(gradient: EagerTensor | tf.IndexedSlices) -> Sequence[EagerTensor]:
    return (gradient.values, gradient.indices) if isinstance(gradient, tf.IndexedSlices) else (gradient,)


def _number(value: Value | None) -> float | None:
    return None if value is None or value.size != 1 else float(value.item().real)
