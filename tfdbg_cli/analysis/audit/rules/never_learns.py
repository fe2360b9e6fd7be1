"""A trainable weight feeds the loss, and no update writes it."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import behind, is_uniform
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.cuts import Paths
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at, subject
from tfdbg_cli.analysis.audit.training.samples import Fingerprint, fingerprint
from tfdbg_cli.analysis.audit.training.step import SUMS, Step
from tfdbg_cli.trace.facts import (
    ArrayInitialised,
    Event,
    GradientsGone,
    GradientStopped,
    OptimizerFacts,
    OptimizerMade,
    WeightFacts,
)
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.source import Stack
from tfdbg_cli.trace.values import Value

_FEWEST_STEPS = 3
_LOWEST_DECAY = 0.9
_STEPS_TO_WAIT = 32  # for an optimizer that steps only now and then


_Turn = tuple[int | None, int]  # a step, and how often its gradients had been thrown away


class _Cause(Enum):
    """Each has the reason, and the fix."""

    CUT_OFF = (
        "no gradient comes back from the loss",
        "Keep the path to the loss differentiable: do not detach it, stop its gradient or run it without gradients.",
    )
    MADE_LATE = ("the optimizer was made first", "Make the optimizer after the last change to the model.")
    UNREGISTERED = (
        "the model does not list its layer, so the optimizer never got it",
        "Keep layers in attributes or in the framework's own containers, such as a ModuleList, not in a plain list.",
    )
    LEFT_OUT = (
        "it is not among the weights that are updated",
        "Pass it to the optimizer, or freeze it if that is meant.",
    )
    NOT_APPLIED = ("the gradients are never applied", "Apply the update after each backward pass.")
    DROPPED = ("the updated value is computed and then dropped", "Store the new value, and use it in the next step.")


@dataclass
class _Weight:
    """One weight that no update has changed so far."""

    fingerprint: Fingerprint | None
    sample: Value | None
    steps: set[_Turn] = field(default_factory=set)  # those in which it fed the loss
    gradient_steps: set[_Turn] = field(default_factory=set)
    facts: WeightFacts | None = None
    decays: bool = False  # it shrinks as a whole, as under weight decay with a gradient of zero
    is_judged: bool = False  # whether those from here to `uses` are filled in
    is_kernel: bool = False
    is_in_trained_model: bool = False
    is_body: bool = False
    is_teacher: bool = False
    follows_trained: bool = False
    has_unused_gradient: bool = False
    cut: list[Place] | None = None  # None if no cut shows on its path
    has_update_op: bool = False  # an optimizer's arithmetic is applied to it, though that changes nothing
    uses: list[Place] = field(default_factory=list)
    dropped: list[Place] = field(default_factory=list)  # the op that computes its new value
    new_values: set[Fingerprint] = field(default_factory=set)


class NeverLearns(TrainingRule):
    name = "never-learns"
    manual = Manual(
        summary="A trainable weight feeds the loss, and no update writes it.",
        explanation="The rest of the model makes up for the stuck layer, so the loss still falls, only less far. The "
        "rule follows each weight for three steps or more, and then says why it stays: its gradient is cut off, no "
        "optimizer holds it, or its update is never applied or stored. Frozen layers, unused heads and master copies "
        "are left alone. A weight that was loaded, copied or put in eval mode may be meant to stay, and gets a note. "
        "So does a teacher that no optimizer holds, and a body under a trained head.",
        wrong="""
            optimizer = torch.optim.Adam(model.parameters())
            model[2] = nn.Linear(16, 3)
        """,
        right="""
            model[2] = nn.Linear(16, 3)
            optimizer = torch.optim.Adam(model.parameters())
        """,
        before=examples.DATA + examples.MODEL,
        after=examples.LOOP,
    )

    def __init__(self) -> None:
        super().__init__()
        self._stuck: dict[str, _Weight] = {}
        self._changed: set[str] = set()
        self._trained: set[str] = set()
        self._trains_parameters = self._writes_trainable = False
        self._optimizers: list[OptimizerFacts] = []
        self._detached: dict[str, Stack] = {}
        self._initial: set[int] = set()  # the hashes of the arrays that were made from random numbers
        self._clearings = 0  # of gradients that were never applied, in the open run
        self._backward_place: list[Place] = []
        self._update_place: list[Place] = []

    def event_happened(self, event: Event) -> None:
        if isinstance(event, OptimizerMade):
            self._optimizers.append(event.optimizer)
        elif isinstance(event, GradientsGone):
            self._clearings += 1
        elif isinstance(event, GradientStopped):
            self._detached.setdefault(event.tensor_name, event.stack)
        elif isinstance(event, ArrayInitialised):
            self._initial.add(fingerprint((), event.sample)[1])

    def step_finished(self, step: Step) -> None:
        for weight in step.weights:
            if weight.name not in self._changed and weight.name not in self._stuck:
                self._stuck[weight.name] = _Weight(step.samples.fingerprint(weight), step.samples.floats(weight))
            if weight.name in step.written and not self._writes_trainable:
                facts = self.facts.about(weight)
                self._writes_trainable = facts is not None and facts.trainable
        self._follow_updates(step)
        self._drop_changed(step)
        gradients = {tensor.gradient_of: tensor for tensor in step.run.results if tensor.gradient_of}
        # With no update to end a step, all the passes of a loop are one run.
        turns = {(step.run.step, turn) for turn in range(max(self._clearings, 1))}
        paths = Paths(step, self._trained, self._detached)
        for weight in step.weights:
            if known := self._stuck.get(weight.name):
                known.steps |= turns
                known.facts = self.facts.about(weight) or known.facts
                if weight in gradients and gradients[weight].finite is False:
                    known.steps -= turns  # a loss scaler skips such a step
                elif weight in gradients or (known.facts and known.facts.gets_gradient):
                    known.gradient_steps |= turns
                if len(known.steps) >= _FEWEST_STEPS and not known.is_judged:
                    self._judge(step, paths, weight, known)
        self._backward_place = self._backward_place or step.backward_place()
        self._detached, self._clearings = {}, 0

    def _follow_updates(self, step: Step) -> None:
        for update in step.updates:
            if update.weight.role is Role.FEED and _decays(*map(step.samples.floats, (update.weight, update.new))):
                continue
            self._trained.add(update.name)
            if not self._update_place:
                self._update_place = [Place.of(update.execution, "the other weights are updated")]
            if not self._trains_parameters:
                facts = self.facts.about(update.weight)
                self._trains_parameters = facts is None or facts.is_parameter
            known, new = self._stuck.get(update.name), step.samples.fingerprint(update.new)
            if known and new and new != step.samples.fingerprint(update.old) and update.new not in step.feeds_loss:
                known.new_values.add(new)
                known.dropped = known.dropped or _places_of_dropping(step, update.execution.position, update.weight)

    def _drop_changed(self, step: Step) -> None:
        read = {tensor.name: step.samples.fingerprint(tensor) for tensor in step.stored}
        values = set(read.values())
        for weight in step.weights:
            known, sample = self._stuck.get(weight.name), step.samples.floats(weight)
            if known and weight.role is Role.FEED and _decays(known.sample, sample):
                known.fingerprint, known.sample, known.decays = read[weight.name], sample, True
        for name, known in list(self._stuck.items()):
            differs = read.get(name, known.fingerprint) != known.fingerprint
            differs &= bool(step.backward) or known.facts is None  # a later model may have a weight of this name
            if name in step.written or differs or known.fingerprint is None or not values.isdisjoint(known.new_values):
                self._changed.add(name)
                del self._stuck[name]

    def _judge(self, step: Step, paths: Paths, weight: Tensor, known: _Weight) -> None:
        if known.facts and not known.facts.trainable:
            return
        known.is_judged, known.is_kernel = True, step.is_kernel(weight)
        known.is_in_trained_model = paths.is_in_trained_model(weight)
        known.follows_trained = paths.follows_trained(weight)
        known.is_body, known.is_teacher = paths.is_body(weight), paths.is_teacher(weight)
        known.has_unused_gradient = known.facts is None and known.is_kernel and paths.has_unused_gradient(weight)
        known.uses = [Place.of(reader, f"{weight.name} is used") for reader, _ in step.layers_of(weight)][:1]
        if not known.gradient_steps and paths.is_cut_off(weight) and (cut := paths.first_cut(weight)):
            known.cut = [] if paths.freezes(cut, weight) else paths.place_of(cut)
        elif step.differentiates_nothing:
            known.cut = step.backward_place() or None
        known.has_update_op = not step.updates or any(
            reader.node.kind in SUMS
            and reader.outputs[0] not in step.feeds_loss
            and not any(is_uniform(behind(operand)) for operand in reader.inputs if operand is not weight)
            for reader in step.flow.readers(weight)
        )

    def needs_more_steps(self) -> bool:
        return any(len(self._stuck[name].steps) < _STEPS_TO_WAIT for names in self._groups().values() for name in names)

    def job_finished(self) -> None:
        for (cause, is_proved, _), names in self._groups().items():
            known = self._stuck[names[0]]
            did = "got a gradient" if known.gradient_steps else "fed the loss"
            count = len(known.gradient_steps or known.steps)
            fate = "changed only by weight decay" if known.decays else "never changed"
            reason, fix = cause.value
            (self.report if is_proved else self.note)(
                f"{subject(names, 'never learns', 'never learn')}.",
                f"{names[0]} {did} in {count} steps and {fate}: {reason}.",
                fix,
                self._places(cause, names[0], known),
                names,
            )

    def _groups(self) -> dict[tuple[_Cause, bool, object], list[str]]:
        """The stuck weights, by their cause, by whether that proves a mistake, and by the cut that they share."""
        groups: defaultdict[tuple[_Cause, bool, object], list[str]] = defaultdict(list)
        for name, known in self._stuck.items():
            if known.is_judged and (verdict := self._verdict(name, known)):
                groups[*verdict, known.cut[0].line if known.cut else None].append(name)
        return groups

    def _verdict(self, name: str, known: _Weight) -> tuple[_Cause, bool] | None:
        facts, anything_learns = known.facts, bool(self._trained & self._changed)
        if len(known.new_values) >= 2 and (known.is_kernel or (facts and facts.is_parameter)):
            # Meta-learning starts from the same weights for many tasks before it moves them.
            return _Cause.DROPPED, not self.cut_short or len(known.steps) >= _STEPS_TO_WAIT
        if facts is None:
            return self._verdict_on_argument(name, known)
        if not facts.trainable or not (facts.is_parameter or facts.optimizer or known.is_kernel):
            return None
        looks_unmeant = facts.is_initial and not facts.in_eval_mode
        if facts.optimizer and not known.gradient_steps:
            if known.cut == []:
                return None
            # A program may begin with a layer under no_grad, and let it learn later.
            is_lasting = bool(known.cut) or not self.cut_short
            is_in_model = known.is_in_trained_model or not anything_learns
            return _Cause.CUT_OFF, looks_unmeant and is_in_model and is_lasting
        if facts.optimizer:
            if facts.optimizer.steps or not (anything_learns or self._optimizers):
                return None
            may_come_later = self.cut_short and (anything_learns or len(known.steps) < _STEPS_TO_WAIT)
            # A tape may be asked for the gradients of trained weights only to study them.
            is_studied = facts.optimizer.made_at is None and not facts.is_initial
            return _Cause.NOT_APPLIED, not (may_come_later or is_studied)
        return self._verdict_outside_optimizers(known, facts, anything_learns)

    def _verdict_outside_optimizers(
        self, known: _Weight, facts: WeightFacts, anything_learns: bool
    ) -> tuple[_Cause, bool] | None:
        """A teacher is such a weight too, and so is a model whose input is what the program optimises."""
        has_stepped = any(optimizer.steps for optimizer in self._optimizers)
        steps_in_vain = has_stepped and not (anything_learns or self._writes_trainable)
        would_get_gradient = known.gradient_steps or (facts.gets_gradient is False and known.cut is None)
        if not would_get_gradient or not (steps_in_vain or (anything_learns and self._trains_parameters)):
            return None
        if not (known.gradient_steps or known.is_in_trained_model):
            return None
        is_proved = steps_in_vain or (facts.is_initial and not facts.in_eval_mode)
        if facts.is_unregistered and facts.is_parameter:
            return _Cause.UNREGISTERED, is_proved
        # A teacher needs no optimizer, and a probe of random features leaves its body out of one on purpose.
        may_be_meant = not steps_in_vain and (known.is_teacher or (known.is_body and not facts.earlier_optimizer))
        return _Cause.MADE_LATE if facts.earlier_optimizer else _Cause.LEFT_OUT, is_proved and not may_be_meant

    def _verdict_on_argument(self, name: str, known: _Weight) -> tuple[_Cause, bool] | None:
        """Nothing marks an argument as trainable. It counts if it is passed in one tree with weights that learn."""
        tree, separator, _ = name.partition("/")
        shares_tree = separator and any(other.startswith(f"{tree}/") for other in self._trained & self._changed)
        if shares_tree and known.cut and known.is_in_trained_model and known.has_update_op:
            return _Cause.CUT_OFF, True
        if shares_tree and known.has_unused_gradient and not (known.has_update_op or known.decays):
            # Leaving a key out is also how such a program freezes loaded weights, or random features at its input.
            is_initial = known.fingerprint is not None and known.fingerprint[1] in self._initial
            return _Cause.LEFT_OUT, is_initial and known.follows_trained
        return None

    def _places(self, cause: _Cause, name: str, known: _Weight) -> list[Place]:
        facts = known.facts
        made = places_at(facts.made_at if facts else None, f"{name} is made")
        holder = (facts and (facts.optimizer or facts.earlier_optimizer)) or next(reversed(self._optimizers), None)
        optimizer = places_at(holder.made_at if holder else None, "the optimizer is made")
        match cause:
            case _Cause.CUT_OFF:
                return [*(known.cut or []), *known.uses]
            case _Cause.DROPPED:
                return known.dropped
            case _Cause.NOT_APPLIED:
                others = [] if optimizer else self._update_place
                return [*(others or self._backward_place), *optimizer]
            case _Cause.LEFT_OUT if not optimizer:
                gradients = [] if known.gradient_steps else self._backward_place
                return [*gradients, *self._update_place, *made]
            case _Cause.LEFT_OUT:
                return [*optimizer, *made]
        return [*made, *optimizer]


def _decays(old: Value | None, new: Value | None) -> bool:
    """Whether the new values are the old ones times one number just under 1."""
    if old is None or new is None or old.shape != new.shape or np.count_nonzero(old) < 2 or np.array_equal(old, new):
        return False
    factor = float(np.vdot(old, new) / np.vdot(old, old))
    return _LOWEST_DECAY < factor < 1 and np.allclose(new, factor * old, rtol=3e-7, atol=0)


def _places_of_dropping(step: Step, position: int, weight: Tensor) -> list[Place]:
    """A function that is passed its weights may compute and return new ones, which its caller then drops."""
    execution = step.run.executions[position]
    computed = Place.of(execution, "the new value is computed")
    if weight.role is Role.WEIGHT or not step.backward or len(computed.callers) < 2:
        return [computed]
    first = Place.of(step.run.executions[0]).callers
    shared = [frame for frame in execution.node.frames() if (frame.file, frame.line) in first]
    call = [Place.at(shared, "the step is called")] if shared else []
    new = execution.outputs[0]
    is_returned = any(behind(result) is new for result in step.run.results)
    return [*call, computed] if is_returned else [computed, *call]


RULE = NeverLearns
