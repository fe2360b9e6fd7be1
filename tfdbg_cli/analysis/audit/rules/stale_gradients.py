"""A gradient that one update used is added to and used again, or it is cleared before any update uses it."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import ancestors, behind, is_uniform, is_view, kind_of
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at
from tfdbg_cli.analysis.audit.training.samples import is_stored
from tfdbg_cli.analysis.audit.training.step import Step, Update
from tfdbg_cli.trace.facts import BackwardEnded, Event, GradientsApplied, GradientsGone
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

_FEWEST_REUSES = 2
_FEWEST_WASTED_PASSES = 3
_MOST_SUMS_OF_ONE_SHAPE = 64
_TOLERANCES = {"float16": 0.02, "bfloat16": 0.05}


@dataclass(frozen=True)
class _Sum:
    """An op that adds a fresh gradient to a running sum."""

    execution: Execution
    old: Tensor
    fresh: Tensor


class StaleGradients(TrainingRule):
    name = "stale-gradients"
    explains = ("never-learns",)
    manual = Manual(
        summary="A gradient is used by two updates, or is cleared before any update uses it.",
        explanation="Gradients that are never cleared make each update repeat all the earlier ones, and those that "
        "are cleared too soon are lost. The rule follows each sum of gradients, in the framework's buffers or in the "
        "program's own. Accumulating over micro-batches, momentum, closures and the stray gradients of a GAN are "
        "correct, since no update uses a gradient twice. Only PyTorch stores gradients by itself, so only there can "
        "they be cleared too soon.",
        wrong="""
            loss.backward()
            optimizer.step()
        """,
        right="""
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
        before=examples.DATA
        + examples.MODEL
        + examples.OPTIMIZER
        + "for x, y in batches:\n    loss = F.cross_entropy(model(x), y)",
        indent=4,
    )

    def __init__(self) -> None:
        super().__init__()
        # Samples of the sums that hold a gradient which an update has used, by shape.
        self._spent: defaultdict[tuple[int, ...], deque[Value]] = defaultdict(
            lambda: deque(maxlen=_MOST_SUMS_OF_ONE_SHAPE)
        )
        self._carried: defaultdict[tuple[int, ...], deque[tuple[Value, Place]]] = defaultdict(
            lambda: deque(maxlen=_MOST_SUMS_OF_ONE_SHAPE)
        )
        self._reuses: Counter[str] = Counter()
        self._passes = self._unused_passes = self._wasted_passes = 0
        self._updates_were_asked_for = False
        self._waste: list[Place] = []
        self._last_pass: list[Place] = []
        self._weights: dict[str, None] = {}

    def step_finished(self, step: Step) -> None:
        self._weights |= dict.fromkeys(weight.name for weight in step.weights if weight.role is Role.WEIGHT)
        self._updates_were_asked_for |= bool(step.updates)
        if not self.findings:
            self._follow_sums(step)

    def _follow_sums(self, step: Step) -> None:
        updates = {update.execution: update for update in step.updates}
        spent: set[Tensor] = set()
        stale: dict[Tensor, Place] = {}  # the sums that hold both spent and fresh gradients, and where they began to
        for execution in step.run.executions:
            if update := updates.get(execution):
                used = _used_by(step, update)
                reused = next((stale[tensor] for tensor in used if tensor in stale), None)
                if reused or (reused := self._carried_into(step, used)):
                    self._note_reuse(update, reused)
                spent |= used
            elif (added := _as_sum(step, execution)) and (added.old in stale or self._is_spent(step, added, spent)):
                stale[execution.outputs[0]] = stale.get(added.old) or _place_of_sum(execution)
        for tensor in spent | stale.keys():
            sample = step.samples.floats(tensor)
            if sample is not None and (step.is_gradient(tensor) or is_stored(tensor) or kind_of(tensor) is OpKind.ADD):
                self._spent[tensor.shape].append(sample)
                if tensor in stale and tensor not in spent:
                    self._carried[tensor.shape].append((sample, stale[tensor]))

    def _is_spent(self, step: Step, added: _Sum, spent: set[Tensor]) -> bool:
        """Whether the running sum holds a gradient that an update has used."""
        total, fresh = step.samples.floats(added.execution.outputs[0]), step.samples.floats(added.fresh)
        old = step.samples.floats(added.old)
        if old is None and total is not None and fresh is not None:
            old = total - fresh  # the op has overwritten it
        if old is None or not old.any():
            return False
        source = behind(added.old)
        if not is_stored(source):
            return added.old in spent or source in spent
        # A few equal numbers can meet by chance, unless the framework itself says that they are a gradient.
        if added.execution.node.phase is not Phase.BACKWARD and len(np.unique(old)) < 3:
            return False
        limit = _TOLERANCES.get(added.old.dtype, 1e-4) * np.linalg.norm(old)
        return any(np.linalg.norm(old - earlier) <= limit for earlier in self._spent.get(added.old.shape, ()))

    def _carried_into(self, step: Step, used: set[Tensor]) -> Place | None:
        """Where an earlier run added to a spent sum that is among these tensors."""
        for tensor in filter(is_stored, used):
            for sample, place in self._carried.get(tensor.shape, ()):
                if (given := step.samples.floats(tensor)) is not None and np.array_equal(sample, given):
                    return place
        return None

    def _note_reuse(self, update: Update, added_at: Place) -> None:
        self._reuses[update.name] += 1
        if self._reuses[update.name] >= _FEWEST_REUSES and not self.findings:
            self.report(
                "Gradients are not cleared after an update, so the next update applies them again.",
                f"{_FEWEST_REUSES} updates of {update.name} used a sum that still held an earlier update's gradient.",
                "Clear the gradients, or the sum that holds them, after each update.",
                [added_at, Place.of(update.execution, "the update uses the sum")],
            )

    def op_finished(self, run: Run, execution: Execution) -> None:
        node = execution.node
        if not self._unused_passes or node.phase is Phase.BACKWARD or node.kind is OpKind.CONSTANT:
            return
        for tensor in execution.inputs:
            made_by_backward = tensor.producer is not None and tensor.producer.node.phase is Phase.BACKWARD
            if made_by_backward or (tensor.role is Role.GRADIENT and tensor.producer is None):
                self._unused_passes = 0

    def event_happened(self, event: Event) -> None:
        if isinstance(event, BackwardEnded):
            self._passes += 1
            self._unused_passes += 1
            self._last_pass = places_at(event.stack, "the gradients are computed")
        elif isinstance(event, GradientsApplied):
            self._unused_passes, self._updates_were_asked_for = 0, True
        elif isinstance(event, GradientsGone):
            self._updates_were_asked_for |= event.by_optimizer
            if self._unused_passes and not self._waste:
                self._waste = [*places_at(event.cleared_at, "the gradients are cleared"), *self._last_pass]
                if event.by_optimizer:
                    self._waste += places_at(event.noticed_at, "the optimizer finds none")
            self._wasted_passes += self._unused_passes
            self._unused_passes = 0

    def job_finished(self) -> None:
        # A program that skips a step now and then clears that step's gradients on purpose.
        is_habit = self._wasted_passes >= max(_FEWEST_WASTED_PASSES, (self._passes - 1) / 2)
        if is_habit and self._updates_were_asked_for:
            self.report(
                "Gradients are cleared before any update uses them.",
                f"{self._wasted_passes} of {self._passes} backward passes had their gradients cleared unread.",
                "Clear the gradients only after the update that uses them.",
                self._waste,
                list(self._weights),
            )


def _as_sum(step: Step, execution: Execution) -> _Sum | None:
    if execution.node.kind is not OpKind.ADD or len(execution.inputs) != 2 or not execution.outputs:
        return None
    first, second = execution.inputs
    if not first.shape == second.shape == execution.outputs[0].shape:
        return None
    for old, fresh in ((first, second), (second, first)):
        if step.is_gradient(behind(fresh, _only_scales)) and behind(old) not in step.weight_set:
            return _Sum(execution, old, fresh)
    return None


def _only_scales(execution: Execution) -> bool:
    if execution.node.phase is Phase.BACKWARD:
        return False
    scales = execution.node.kind in (OpKind.MULTIPLY, OpKind.DIVIDE) and all(map(is_uniform, execution.inputs[1:]))
    return scales or is_view(execution)


def _used_by(step: Step, update: Update) -> set[Tensor]:
    """The tensors of the weight's shape that its change was computed from, back to the backward pass."""
    shape = update.new.shape

    def passes(execution: Execution) -> bool:
        is_own = any(tensor.shape == shape for tensor in execution.outputs)
        return is_own and execution.node.phase is not Phase.BACKWARD and not step.feeds_loss & {*execution.outputs}

    return {tensor for tensor in ancestors([update.change], passes) if tensor.shape == shape}


def _place_of_sum(execution: Execution) -> Place:
    return Place.of(execution, "new gradients are added to used ones")


RULE = StaleGradients
