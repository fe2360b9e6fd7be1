"""Tells the segmenter of backward passes and updates, by following gradients and weights between computations."""

from collections.abc import Iterable, Sequence
from weakref import ref

import numpy as np

from tfdbg_cli.runtimes.jax.arrays import Native
from tfdbg_cli.runtimes.jax.internals import Dispatch
from tfdbg_cli.runtimes.jax.training.data_flow import data_flow_of
from tfdbg_cli.runtimes.jax.training.figures import Figures
from tfdbg_cli.runtimes.jax.training.resuming import updates_made
from tfdbg_cli.runtimes.steps.events import Backward, OptimizerSeen, Update
from tfdbg_cli.runtimes.steps.segmenter import Segmenter, Stage
from tfdbg_cli.runtimes.user_variables import user_variables


class _ArraySet:
    """A set of arrays by identity, which keeps none of them alive. A WeakValueDictionary would cost far more."""

    def __init__(self, natives: Iterable[object] = ()) -> None:
        self._by_id: dict[int, ref[object]] = {}
        if natives:
            self.add(natives)

    def add(self, natives: Iterable[object]) -> None:
        for native in natives:
            if type(native).__weakrefoffset__:  # a scalar has no identity to follow
                self._by_id[id(native)] = ref(native)

    def __contains__(self, native: object) -> bool:
        known = self._by_id.get(id(native))
        return known is not None and known() is native

    def has_any(self, natives: Iterable[object]) -> bool:
        return any(map(self.__contains__, natives))


class StepTracker:
    """Follows one thread. A step stays open from its first gradient until an update.

    An update is a computation that mixes a gradient into a weight, and a weight is an array that differentiated code
    has read. Gradients that are only added to each other are being accumulated, and leave the step open.

    The tracer calls `call_starting` before a call that is a run of its own, and `before` and `after` around every
    computation. It calls `run_ended` once a RunBuilder has finished a run, and `end_run` for any other run.
    """

    def __init__(self) -> None:
        self.segmenter = Segmenter(holds_gradients=lambda: True)  # only an update uses gradients up
        self.figures = Figures()
        self._looked_for_optimizer = False
        self._makes_gradients = self._makes_weights = False  # of the computation between `before` and `after`
        self._is_first_step = True
        self._close_step()

    def _close_step(self) -> None:
        self._gradients, self._weights = _ArraySet(), _ArraySet()
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._is_open = self._updated = False

    @property
    def has_new_gradients(self) -> bool:
        """Whether the open run has computed gradients, and has not used them."""
        return self.segmenter.stage is Stage.BACKWARD and not self._updated

    def call_starting(self, leaves: Sequence[Native], differentiates: bool) -> None:
        """Close the open step if the call has new weights: they were updated out of sight, as with numpy."""
        if not self._weight_shapes:
            return
        # A numpy array may have been updated in place, so only a JAX array shows that the weights are unchanged.
        if self._weights.has_any(leaf for leaf in leaves if not isinstance(leaf, np.ndarray)):
            return
        if differentiates or (not self._gradients.has_any(leaves) and self._weight_shapes <= _shapes_of(leaves)):
            self._report_update()
            self.end_run()

    def backward_starting(self, arguments: Sequence[object] = ()) -> None:
        """`arguments` are those of the call, as the program passed them."""
        if self._is_first_step:
            self._look_for_optimizer(arguments)
        if self._updated:  # one run has many steps
            self.figures.weights_updated()
        self.segmenter.report(Backward())
        self._is_open = True

    def gradients_returned(self, leaves: Sequence[Native], results: Sequence[Native]) -> None:
        """A call has computed gradients. Its weights are the arguments that have the shape of a result."""
        result_shapes = _shapes_of(results)
        weights = [leaf for leaf in leaves if getattr(leaf, "shape", ()) in result_shapes]
        if weights:
            self._weights, self._weight_shapes = _ArraySet(weights), _shapes_of(weights)
        self._gradients.add(results)

    def begins_next_step(self, transforms: Sequence[str]) -> bool:
        """Whether an op under these transformations is the forward pass that follows this run's update."""
        return self._updated and "jvp" in transforms

    def before(self, dispatch: Dispatch, transforms: Sequence[str] = ()) -> None:
        """`transforms` are those, such as `jvp`, that an eager op is dispatched under."""
        flow, operands = data_flow_of(dispatch.jaxpr), dispatch.arguments
        self._makes_gradients = self._makes_weights = False
        if flow.differentiates or "transpose" in transforms:
            self.backward_starting(dispatch.call_arguments)
            self._makes_gradients = not flow.updates
            if flow.updates:
                self._report_update()
        elif "jvp" in transforms:
            self._weights.add(operands)
        elif self._is_open and not self._updated:
            carries_weight = self._weights.has_any(operands[position] for position in flow.carried_inputs)
            if not self._gradients.has_any(operands):
                self._makes_weights = carries_weight and len(dispatch.jaxpr.out_avals) == 1  # as weight decay does
                return
            # Clipping or accumulating gradients is a part of the step too.
            self.backward_starting(dispatch.call_arguments)
            self._makes_gradients = True
            if carries_weight:
                weights = [position for position in flow.carried_inputs if operands[position] in self._weights]
                self._report_update()
                if self.figures.awaits_rate:
                    self.figures.update_starting(dispatch, weights)

    def after(self, dispatch: Dispatch, results: Sequence[Native]) -> None:
        if self._makes_weights:
            self._weights.add(results)
        elif self._makes_gradients and data_flow_of(dispatch.jaxpr).differentiates:
            self.gradients_returned(dispatch.arguments, results)
        elif self._makes_gradients:
            self._gradients.add(results)
        if self._is_open and self.figures.awaits_rate:
            self.figures.op_ran(dispatch, results, self._weights, self._gradients)

    def end_run(self) -> None:
        self.segmenter.end_run()
        self.run_ended()

    def run_ended(self, ends_step: bool = False) -> None:
        if self._updated or ends_step:
            self._is_first_step = False
            self.figures.weights_updated()
            self._close_step()

    def _report_update(self) -> None:
        self.segmenter.report(Update())
        self._updated = True

    def _look_for_optimizer(self, arguments: Sequence[object]) -> None:
        count = updates_made(arguments)
        if count is None and not self._looked_for_optimizer:
            # A call that only computes gradients is not given the optimizer's state, but its caller holds it.
            counts = (updates_made(list(variables.values())) for variables in user_variables())
            count = next((count for count in counts if count is not None), None)
        self._looked_for_optimizer = True
        if count:
            self.segmenter.report(OptimizerSeen(count))


def _shapes_of(natives: Iterable[object]) -> set[tuple[int, ...]]:
    return {getattr(native, "shape", ()) for native in natives}
