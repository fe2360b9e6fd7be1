"""Finds where one run ends and the next begins, so that the k-th training step is run k, and numbers the steps.

A run ends only when an event shows that the next one has begun. Until then, more of the step may be to come.
"""

from collections.abc import Callable, Hashable
from enum import Enum, auto

from tfdbg_cli.runtimes.steps.events import (
    Backward,
    ClosureStep,
    Event,
    GradientsCleared,
    GradientsKept,
    GraphCalled,
    ModuleCall,
    ModuleReturn,
    Opening,
    OptimizerSeen,
    TapeOpened,
    TopLevelOp,
    Update,
    ValueRead,
    VariableWritten,
)
from tfdbg_cli.trace.run import RunKind

# Both count ops. They keep a loop that gives no other sign from growing one run without bound.
LONGEST_IMPLICIT_RUN = 10_000
_LONGEST_STEP = 10 * LONGEST_IMPLICIT_RUN


class Stage(Enum):
    """How far the open run has got."""

    PREPARING = auto()  # there have been only top-level ops, such as those that prepare a batch
    FORWARD = auto()  # something that can be differentiated was computed
    INFERRED = auto()  # a module has returned something that cannot be differentiated
    BACKWARD = auto()
    UPDATED = auto()


# Looked up once, since an enum's attributes are slow to read, and every op and call passes through here.
_PREPARING, _FORWARD, _INFERRED = Stage.PREPARING, Stage.FORWARD, Stage.INFERRED
_BACKWARD, _UPDATED = Stage.BACKWARD, Stage.UPDATED
_TRAINING, _EVALUATION, _INFERENCE = RunKind.TRAINING, RunKind.EVALUATION, RunKind.INFERENCE

# Only in these stages does it matter whether an op continues the run, which takes time to find out.
STAGES_THAT_MAY_END = (_INFERRED, _UPDATED)


class Segmenter:
    """Follows one thread of a program.

    Before an `Opening` event, the adapter asks `ends_run`, and finishes the open run if it does. It then `report`s
    the event, as it does every other. It reads `position` when a run starts, and calls `end_run` when one ends.
    """

    def __init__(self, holds_gradients: Callable[[], bool] = lambda: False) -> None:
        """`holds_gradients` says whether the weights still have gradients that the next backward pass will add to."""
        self._holds_gradients = holds_gradients
        self._trains = False  # whether the program has made an optimizer or computed gradients
        self._steps_done = 0
        self._steps_before_resuming = 0
        self._steps_ended_by_hand = 0
        self._least_step = 0  # the number that a run had reached before the first `step()`
        self._passes = 0  # the backward passes of the open step
        self._most_passes = 0  # of any step that made an update
        self._step_is_open = False  # a run has computed gradients, and no update has used them yet
        self._begin_run()

    def _begin_run(self) -> None:
        self.ops = 0  # in the open run; the adapter adds to this, since an event for each op would cost too much
        self.stage = _PREPARING  # others may read it
        self._top_level_ops = 0
        self._value_was_read = False  # since the last module call
        self._gradients_cleared = False  # since the last backward pass
        self._expects_gradients = self._differentiated = self._updated = self._leaves_step_open = False
        self._preparing_sites: set[Hashable] = set()
        self._module_sites: dict[Hashable, set[Hashable]] = {}
        self._tape_site: Hashable | None = None
        self._closure_optimizers: tuple[Hashable, ...] = ()

    @property
    def has_tape(self) -> bool:
        return self._tape_site is not None

    @property
    def is_past_backward(self) -> bool:
        return self.stage is _BACKWARD or self.stage is _UPDATED

    @property
    def is_past_update(self) -> bool:
        """Unlike the stage, this stays true if a second backward pass follows the update."""
        return self._updated and self.is_past_backward

    @property
    def counts_updates(self) -> bool:
        """Whether each update ends a step. It does not once the program has called `step()`."""
        return not self._steps_ended_by_hand

    @property
    def next_step(self) -> int:
        """The number of the training step that is open, or that comes next."""
        return max(self._steps_done + 1, self._least_step)

    @property
    def position(self) -> tuple[RunKind, int | None]:
        """The open run's kind and step number, as far as the events so far tell."""
        if self._expects_gradients or self._differentiated or self._updated:
            return _TRAINING, self.next_step
        kind = _EVALUATION if self._trains else _INFERENCE
        return kind, max(self._steps_done, self._least_step) or None

    def ends_run(self, event: Opening) -> bool:
        """Whether the event belongs to the next run."""
        if isinstance(event, TopLevelOp):
            return self._ends_at_op(event)
        if isinstance(event, ModuleCall):
            return self._ends_at_module(event)
        if isinstance(event, ClosureStep):  # no run can end inside the closure, so this is the last chance
            is_repeated = self.stage is _UPDATED and event.optimizer in self._closure_optimizers
            return is_repeated or self.stage is _INFERRED
        return self.is_past_update or (self.stage is _BACKWARD and event.site == self._tape_site)

    def report(self, event: Event) -> None:
        match event:
            case TopLevelOp():
                self._top_level_ops += 1
                if self.stage is _PREPARING:
                    self._preparing_sites.add(event.site)
            case ModuleCall():
                self._module_called(event)
            case ModuleReturn(differentiable=True):
                self.stage = _FORWARD
            case ModuleReturn() if self.stage is _PREPARING:
                self.stage = _INFERRED
            case TapeOpened() if self._tape_site is None:
                self._tape_site, self.stage, self._expects_gradients = event.site, _FORWARD, True
            case ClosureStep():
                self._closure_optimizers += (event.optimizer,)
            case GraphCalled():
                self._graph_called(event)
            case VariableWritten() if self.is_past_backward:
                self.stage, self._updated = _UPDATED, True
            case VariableWritten():
                self._updated |= self._step_is_open or self._leaves_step_open
            case ValueRead():
                self._value_was_read = True
            case OptimizerSeen():
                self._trains = True
                self._resume_from(event.updates_made)
            case Backward():
                self._trains = self._differentiated = True
                self.stage, self._gradients_cleared = _BACKWARD, False
                self._passes += 1
            case GradientsKept() if not self._gradients_cleared:
                # Non-finite gradients end a run early. If steps have more micro-batches than this, the step goes on.
                self._leaves_step_open |= self._passes < self._most_passes
            case GradientsCleared():
                self._gradients_cleared = True
            case Update():
                self.stage, self._updated = _UPDATED, True

    def end_run(self) -> tuple[RunKind, int | None]:
        """Returns the kind and step number of the run that has ended, and begins the next."""
        position = self.position
        if self._updated or (self._differentiated and not (self._leaves_step_open or self._is_accumulating())):
            self._steps_done += not self._steps_ended_by_hand
            if self._updated and self._passes > self._most_passes:
                self._most_passes = self._passes
            self._step_is_open, self._passes = False, 0
        else:
            self._step_is_open |= self._differentiated
        self._begin_run()
        return position

    def pass_step(self) -> None:
        """Count a training step that was just like the last, in place of its events and of `end_run`."""
        self._steps_done += not self._steps_ended_by_hand

    def step_ended_by_hand(self) -> None:
        """Call once for each `step()`, after `end_run`. From now on, only those calls advance the step.

        Updates that came before the first call were numbered as steps. So that numbers never go back, they stay
        where they are until the count of calls has caught up.
        """
        if not self._steps_ended_by_hand:
            self._least_step = self._steps_done
        self._steps_ended_by_hand += 1
        self._step_is_open, self._passes = False, 0
        self._steps_done = self._steps_before_resuming + self._steps_ended_by_hand

    def _resume_from(self, updates_made: int) -> None:
        if not self._steps_done:
            self._steps_done = self._steps_before_resuming = updates_made

    def _graph_called(self, call: GraphCalled) -> None:
        self._trains |= call.differentiates
        self._differentiated |= call.differentiates
        self._leaves_step_open |= call.differentiates and call.leaves_step_open
        self._updated |= call.updates and (self._differentiated or self._step_is_open)
        self._resume_from(call.updates_before)
        if not self._steps_ended_by_hand:  # one call of a graph with a loop can make many updates
            self._steps_done = max(self._steps_done, call.updates_before)

    def _module_called(self, call: ModuleCall) -> None:
        self._expects_gradients |= self._trains and call.records_graph and call.training_mode
        self._module_sites.setdefault(call.module, set()).add(call.site)
        self._value_was_read = False
        if self.stage is _BACKWARD:  # the next micro-batch of the same step
            self.stage = _FORWARD
            self._module_sites = {call.module: {call.site}}

    def _ends_at_op(self, op: TopLevelOp) -> bool:
        stage = self.stage
        if op.run_is_full is None:
            if self._top_level_ops >= (_LONGEST_STEP if stage is _FORWARD else LONGEST_IMPLICIT_RUN):
                return stage is not _BACKWARD or self._top_level_ops >= _LONGEST_STEP
        elif op.run_is_full and (not self.has_tape or self.is_past_update):
            return True
        if stage is _PREPARING:
            return False
        if op.site not in self._preparing_sites:
            # In a program that trains, a call without gradients may be a teacher's, with the step still to come.
            is_over = stage is _UPDATED or (stage is _INFERRED and not self._trains)
            return is_over and not op.continues_run
        # The line that prepared this run's batch is running again, so a loop has come round.
        if stage is _FORWARD:
            # With no backward pass yet, it is a loop over time, unless the program read the loss and skipped the step.
            return self._value_was_read
        return stage is not _BACKWARD or not self._continues_accumulating()

    def _ends_at_module(self, call: ModuleCall) -> bool:
        stage, earlier_sites = self.stage, self._module_sites.get(call.module)
        if stage is _FORWARD:
            if earlier_sites is None:
                return not (self._trains or call.takes_graph)
            if call.takes_graph:
                return self.ops >= _LONGEST_STEP
            return call.site in earlier_sites or self._value_was_read or not self._trains
        if stage is _INFERRED:
            # A teacher or a frozen encoder runs before the model that learns from it.
            return not (self._trains and call.records_graph and earlier_sites is None)
        if stage is _BACKWARD:
            is_repeated = earlier_sites is not None and call.site in earlier_sites
            return not call.records_graph or (is_repeated and not self._continues_accumulating())
        return stage is _UPDATED

    def _continues_accumulating(self) -> bool:
        return self.ops < _LONGEST_STEP and self._is_accumulating()

    def _is_accumulating(self) -> bool:
        return not self._gradients_cleared and self._holds_gradients()
