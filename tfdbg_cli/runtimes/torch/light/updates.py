"""Follows a step from its gradients to its new weights: through an optimizer, a loss scaler, or ops written by hand."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.light.checks.edges import norms_of, read_together
from tfdbg_cli.runtimes.torch.light.checks.step import Call
from tfdbg_cli.runtimes.torch.light.reports.recompute import stand_in_for
from tfdbg_cli.runtimes.torch.light.reports.report import BadUpdate
from tfdbg_cli.runtimes.torch.light.runs import LateCheck, LightRuns
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.tape.memory import Copies, Memory
from tfdbg_cli.runtimes.torch.light.tape.models import MOST_COPIED_BYTES, Holder, Weights
from tfdbg_cli.runtimes.torch.light.tape.state import current_modes
from tfdbg_cli.runtimes.torch.light.tape.tape import Made, tensors_within
from tfdbg_cli.trace.raw_stack import RawStack

# The copies of the tensors that an update changes, the dictionaries that hold its state, and copies of those.
SavedState = tuple[Copies, list[Holder], list[Holder]]

STEP = Callee("step", CallKind.UPDATE)
_TOO_LARGE = "the update has been made, and the weights are too large to copy at every step"
_EVALUATED_AGAIN = "the optimizer changed the weights between calls of its closure"


class Updates:
    def __init__(self, runs: LightRuns) -> None:
        self._runs = runs
        self._hidden = ExitStack()  # gives a dropped step's optimizer its gradients and counters back
        self._members: list[object] = []  # the weights and the optimizer's state, held so that no identity is reused
        self._member_identities: list[int] = []
        self._scan: tuple[Weights | None, Memory] = None, Memory([])
        self._copies: Copies | None = None  # None if they are too large
        self._is_first_update = False  # of the optimizer that is stepping, which has no state yet
        self._by_hand: dict[int, tuple[str, RawStack]] = {}  # the last write to each weight's memory
        self._addresses: tuple[Weights | None, frozenset[int]] = None, frozenset()

    def optimizer_seen(self, optimizer: torch.optim.Optimizer) -> None:
        self._runs.reporter.optimizer_seen(optimizer)
        self._runs.models.clear()

    def before_optimizer(self, optimizer: torch.optim.Optimizer, stack: RawStack, evaluations: int) -> None:
        """The gradients are final. `evaluations` counts the calls of the closure so far, if there is one."""
        runs = self._runs
        step = runs.step
        if step.gradients is None and not step.is_updated:  # the backward pass was inside a call that is taped whole
            step.has_new_gradients = True
        runs.check_before_update(optimizer)
        self._is_first_update = not optimizer.state
        if step.is_dropped:  # an optimizer leaves a weight that has no gradient alone, and its state too
            for group in optimizer.param_groups:
                self._hidden.callback(group.update, dict(group))
                for weight in group["params"]:
                    self._hidden.callback(setattr, weight, "grad", weight.grad)
                    weight.grad = None
        if evaluations > 1 or isinstance(optimizer, torch.optim.LBFGS):
            step.tape.lose(_EVALUATED_AGAIN)
        elif not (step.tape.lost or runs.full.is_on):
            self.tape_update(optimizer, stack, self.copy_state([optimizer]))
        if step.is_routine:
            weights = runs.weights(optimizer)
            step.is_routine = weights.is_small and not (evaluations or step.tape.lost or runs.full.is_on)
            step.calls.append(Call(None, stack, STEP, STEP.kind, current_modes(), weights=weights, optimizer=optimizer))

    def before_closure(self, evaluations: int) -> None:
        if evaluations and not self._runs.step.is_reported:
            self._runs.step.restart_tape()

    def tape_update(self, optimizer: torch.optim.Optimizer, stack: RawStack, saved: SavedState | None) -> None:
        tape = self._runs.step.tape
        if saved is None:
            tape.lose(_TOO_LARGE)
        else:
            self._tape_state(saved)
            tape.add(STEP, type(optimizer).step, (optimizer,), {}, stack)

    def save_state(self, optimizers: list[torch.optim.Optimizer]) -> bool:
        """Put on the tape all that an update changes. Returns False if that is too large."""
        if saved := self.copy_state(optimizers):
            self._tape_state(saved)
        return saved is not None

    def _tape_state(self, saved: SavedState) -> None:
        (copies, holders, contents), tape = saved, self._runs.step.tape
        tape.saved += copies.pairs
        tape.holders.append((holders, contents))

    def copy_state(self, optimizers: list[torch.optim.Optimizer]) -> SavedState | None:
        """Copy all that an update changes, for a replay to start from. None if that is too large."""
        members: list[Any] = []
        holders: list[Holder] = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                members += group["params"]
            holders.append(optimizer.state)
            for state in optimizer.state.values():
                if type(state) is dict:
                    holders.append(state)
                    members += state.values()
        identities = list(map(id, members))
        if identities != self._member_identities:
            self._note_members(members, identities)
        if self._copies and not self._copies.refresh():
            self._copies = _small_copies(self._copies.natives)
        return (self._copies, holders, list(map(dict.copy, holders))) if self._copies else None

    def _note_members(self, members: list[Any], identities: list[int]) -> None:
        natives = [member for member in members if isinstance(member, torch.Tensor)]
        if self._copies is None or list(map(id, natives)) != list(map(id, self._copies.natives)):
            self._copies = _small_copies(natives)
        self._member_identities, self._members = identities, members if self._copies else []

    def are_plainly_finite(self, weights: Weights) -> bool:
        """The quick check, for weights on the CPU. False means only that their norms are needed."""
        if weights.is_small:
            if self._scan[0] is not weights or not self._scan[1].is_current():
                self._scan = weights, Memory(weights.natives)
            if self._scan[1].is_plainly_finite():
                return True
        natives, finite = weights.natives, self._runs.tracer.builder.reader.finite
        return bool(natives) and natives[0].is_cpu and not weights.is_sharded and all(map(finite, natives))

    def after_optimizer(self, optimizer: torch.optim.Optimizer, stack: RawStack) -> None:
        if self._runs.step.is_dropped:
            self._hidden.close()
        rate = None
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float) and not math.isfinite(group["lr"]):
                rate = group["lr"]
        step = self._runs.step
        # The norm of finite gradients is Inf if their squares overflow, and so then is Adam's mean of those squares.
        if step.has_nonfinite_gradients and not (step.is_dropped or step.overflowed):
            self._check_state(optimizer, stack)
        self.check_weights(optimizer, {}, (type(optimizer).__name__, stack), rate)

    def _check_state(self, optimizer: torch.optim.Optimizer, stack: RawStack) -> None:
        """An Inf there leaves the weight finite, and stops it from ever changing again."""
        runs = self._runs
        weights, known = runs.weights(optimizer), runs.sightings.nonfinite_state
        finite = runs.tracer.builder.reader.finite
        for name, weight in zip(weights.names, weights.natives, strict=True):
            for key, member in optimizer.state.get(weight, {}).items():
                if id(member) not in known and _is_plain(member) and not finite(member) and finite(weight):
                    known.add(id(member))
                    op, number = type(optimizer).__name__, runs.segmenter.position[1]
                    runs.bad_updates.append(BadUpdate(f"{name}.{key}", member, op, stack, number))

    def check_weights(
        self,
        optimizer: torch.optim.Optimizer | None,
        writes: dict[int, tuple[str, RawStack]],
        other_write: tuple[str, RawStack],
        rate: float | None = None,
    ) -> None:
        """After the update. On an accelerator the answer comes with the next step's wait."""
        runs = self._runs
        step, weights = runs.step, runs.weights(optimizer)
        runs.segmenter.report(events.Update())
        if not step.is_updated:
            runs.meter.updated()
        step.is_updated = True
        if self.are_plainly_finite(weights):
            runs.is_ruined = False
        else:
            norms = norms_of(weights.natives)
            judge = partial(self._bad_updates, weights, writes, other_write, rate, runs.segmenter.position[1])
            if not norms.is_cpu:
                earlier = runs.late_check
                runs.late_check = (norms, judge) if earlier is None else _joined(earlier, (norms, judge))
            elif updates := judge(read_together([norms])[0]):
                if optimizer and step.tape.lost == _TOO_LARGE and step.plan.level:
                    updates[0].stand_in = stand_in_for(optimizer, updates[0].weight, self._is_first_update)
                runs.report_update(optimizer, updates)
        if step.nonfinite and not step.is_reported:
            runs.report_what_waited(optimizer)
        if not step.is_reported:
            step.restart_tape()

    def _bad_updates(
        self,
        weights: Weights,
        writes: dict[int, tuple[str, RawStack]],
        other_write: tuple[str, RawStack],
        rate: float | None,
        step_number: int | None,
        norms: Sequence[float],
    ) -> list[BadUpdate]:
        if math.isfinite(sum(norms)):
            self._runs.is_ruined = False
            return []
        known, updates = self._runs.sightings.nonfinite_state, []
        for name, weight, norm in zip(weights.names, weights.natives, norms, strict=True):
            if math.isfinite(norm):
                known.discard(id(weight))
            # The norm of a finite weight can overflow.
            elif id(weight) not in known and not (is_readable(weight) and weight.isfinite().all()):
                known.add(id(weight))
                op, stack = writes.get(_address(weight), other_write)
                updates.append(BadUpdate(name, weight, op, stack, step_number, rate))
        return updates

    def holds_weight(self, native: torch.Tensor) -> bool:
        """Whether it is a weight of this step, or shares the memory of one, as `weight.data` does."""
        weights = self._runs.weights()
        if id(native) in weights.identities:
            return True
        if self._addresses[0] is not weights or not self._by_hand:
            self._addresses = weights, frozenset(map(_address, weights.natives))
        return _address(native) in self._addresses[1]

    def by_hand(self, name: str, weight: torch.Tensor, operands: object, stack: RawStack) -> None:
        """An op is about to compute a weight's new value from these operands."""
        runs = self._runs
        if not self._by_hand:
            tape, runs.step.is_routine = runs.step.tape, False
            runs.use([native for native in tensors_within(operands) if type(tape.source_of(native)) is Made], stack)
            runs.check_before_update(None)
            runs.segmenter.report(events.Update())
        self._by_hand[_address(weight)] = name, stack

    @property
    def is_by_hand(self) -> bool:
        return bool(self._by_hand)

    def end_update_by_hand(self) -> None:
        """Call before the run ends, since only then is such an update known to be complete."""
        writes, self._by_hand = self._by_hand, {}
        self.check_weights(None, writes, next(reversed(writes.values())))

    def is_dropped_write(self, targets: object) -> bool:
        """In a dropped step, whether an op would write a weight, or the state that belongs to one."""
        shapes = {weight.shape for weight in self._runs.weights().natives}
        return any(
            self.holds_weight(target) or (target.ndim and target.shape in shapes) for target in tensors_within(targets)
        )

    def scaler_updated(self) -> None:
        """A loss scaler ends each step, even one whose update it has skipped."""
        runs = self._runs
        step = runs.step
        runs.segmenter.report(events.Update())
        if not step.is_updated:
            step.is_updated = True
            runs.meter.updated()
            if step.run and step.run.health:
                step.run.health.skipped = True
            if not step.is_reported:
                step.restart_tape()


def _small_copies(natives: list[torch.Tensor]) -> Copies | None:
    is_small = all(map(_is_plain, natives)) and 0 < sum(native.nbytes for native in natives) <= MOST_COPIED_BYTES
    return Copies(natives) if is_small else None


def _address(native: torch.Tensor) -> int:
    return native.untyped_storage().data_ptr() if _is_plain(native) else id(native)


def _is_plain(native: torch.Tensor) -> bool:
    return is_readable(native) and native.layout is torch.strided


def _joined(first: LateCheck, second: LateCheck) -> LateCheck:
    """For a step with two optimizers."""
    count = len(first[0])
    norms = torch.cat([first[0], second[0].to(first[0].device)])
    return norms, lambda values: first[1](values[:count]) + second[1](values[count:])
