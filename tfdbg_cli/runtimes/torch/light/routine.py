"""The fast path, for a healthy run that makes the same calls from the same places as the two runs before it.

It makes every check that the watcher makes, but builds no tape: it only logs each call with the state that it began in.
At the first call that differs, or the first value that is not finite, the watcher goes through the log and takes over.

Where the observer allows it, tiny runs are reported a few at a time.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import dropwhile
from time import monotonic
from typing import Any

import torch

from tfdbg_cli.runtimes.backoff import Backoff
from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.torch.capture.names import named_arguments
from tfdbg_cli.runtimes.torch.light.checks.edges import Gradients, finite_bytes, total_of, total_of_bytes
from tfdbg_cli.runtimes.torch.light.checks.step import Call, Step, Totals
from tfdbg_cli.runtimes.torch.light.runs import RUNS_BETWEEN_SCANS, LightRuns
from tfdbg_cli.runtimes.torch.light.tape.calls import CallKind, writes_in_place
from tfdbg_cli.runtimes.torch.light.tape.models import Model, ModelStart
from tfdbg_cli.runtimes.torch.light.tape.state import RandomState, current_modes, random_state
from tfdbg_cli.runtimes.torch.light.tape.tape import ATOMS, tensors_within
from tfdbg_cli.runtimes.torch.light.updates import SavedState, Updates
from tfdbg_cli.runtimes.torch.light.writes import is_large_store
from tfdbg_cli.trace.control import LONGEST_SILENCE, most_late_steps
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.run import Run, RunKind

# A call that was made: its arguments, the state before it, the totals of the tensors that were checked (by identity),
# and, unless it raised, its result. It is a list because that is the cheapest thing to build.
Logged = list[Any]
# Tapes a call that was made already, given its arguments, the random state, and its result if it has one.
Taper = Callable[[Call, Any, Any, RandomState | None, list[Any]], None]

DIFFERS = object()

_MODEL, _BACKWARD, _UPDATE = CallKind.MODEL, CallKind.BACKWARD, CallKind.UPDATE
_READS_OUT, _CLEARS, _SCALES = CallKind.READS_OUT, CallKind.CLEARS_GRADIENTS, CallKind.SCALES_GRADIENTS
_WRITES = CallKind.WRITES
_TRAINING, _EVALUATION = RunKind.TRAINING, RunKind.EVALUATION
_TENSOR = torch.Tensor
_UNCHANGING = ATOMS | {torch.Tensor, torch.nn.Parameter}  # arguments that the log can hold without a copy
_LARGEST_RESULT = 1 << 16  # elements, since the log keeps results alive until the run ends


class _Differs(Exception):
    """The call is one that only the watcher can follow."""


class Routine:
    """Follows the runs that repeat one.

    If a method returns DIFFERS or False, or `is_intact` is false after a call, the routine is over: call `catch_up`.
    """

    def __init__(self, runs: LightRuns, updates: Updates, pattern: Step) -> None:
        assert pattern.run is not None
        self.is_intact = True  # every call so far has returned, and has been found healthy
        self.has_lasted = False  # for a whole run
        self._runs, self._updates, self._step = runs, updates, runs.step
        self._calls, self._length = pattern.calls, len(pattern.calls)
        self._kind, self._label = pattern.run.kind, pattern.run.label or ""
        self._plain_calls: list[Any] = list(map(tuple, self._calls))  # which unpack faster than named ones
        self._has_loss = self._kind is _EVALUATION and pattern.run.health is not None
        self._first_model = next(index for index, call in enumerate(self._calls) if call.kind is _MODEL)
        self._log: list[Logged] = []
        self._gradients: Gradients | None = None
        self._loss: float | None = None
        self._reports_left = RUNS_BETWEEN_SCANS
        self._repeats = 0  # the runs that have begun since the observer last heard of one
        self._late_health: list[StepHealth] = []  # of those of them that are steps, and have come to the update
        self._most_repeats = self._silent_until = 0.0

    def call(self, function: Function, args: Any, kwargs: Any, stack: RawStack) -> Any:
        """Make the program's call if it is the next one, and check what it read and gave. Otherwise return DIFFERS."""
        log = self._log
        position = len(log) % self._length
        expected, expected_stack, _, kind, modes, is_random, model, training, weights, _ = self._plain_calls[position]
        if stack != expected_stack or function != expected or current_modes() is not modes:
            return DIFFERS
        operands, logged_args, logged_kwargs, start = args, args, kwargs, None
        if model is not None:
            if args[0] is not model.module or args[0].training is not training:
                return DIFFERS
            operands = args[1:]
        elif kind is _WRITES and not is_large_store(args[0]):
            return DIFFERS
        is_flat = not kwargs
        for operand in operands:
            if type(operand) not in _UNCHANGING:
                is_flat = False
        if not is_flat and kind is not _CLEARS:
            try:
                logged_args, logged_kwargs = _copied_arguments(args, kwargs, skipped=len(args) - len(operands))
            except _Differs:
                return DIFFERS
        if not position and log and not self._end_run():
            return DIFFERS
        if position == self._first_model:
            if self._repeats < self._most_repeats and monotonic() < self._silent_until:
                self._repeats += 1
            elif not self._runs.safely(self._start_run, model, args, kwargs):
                return DIFFERS
        elif weights is not None:
            self._gradients = self._runs.safely(Gradients, weights.natives, weights.names, position)

        if model is not None:
            start = model.start()
        totals: Totals = {}
        log.append(logged := [logged_args, logged_kwargs, start, random_state() if is_random else None, totals])
        self.is_intact = False
        result = function(*args, **kwargs) if kwargs else function(*args)
        logged.append(result)

        try:
            if kind is _BACKWARD or kind is _READS_OUT:
                natives = args[:1]
            else:
                natives = (result,) if type(result) is _TENSOR else tuple(tensors_within(result))
            if start is not None:
                natives += operands if is_flat else tuple(tensors_within((operands, kwargs)))
                if (start.buffers or model.stores) and not _has_healthy_state(model, start):
                    return result
            for native in natives:
                if isinstance(native, _TENSOR):
                    if (content := finite_bytes(native)) is not None:
                        totals[id(native)] = content
                    elif not _is_finite(native, totals, is_op=model is None and kind is not _READS_OUT):
                        return result
            if kind is _BACKWARD:
                self._loss = args[0].item()
            self.is_intact = True
        except Exception:  # the watcher will meet it too, and report it
            pass
        return result

    def expects_update(self, optimizer: torch.optim.Optimizer, stack: RawStack) -> bool:
        """Whether this is the next call, and the gradients are finite. If so, call `updated` after it."""
        position, step = len(self._log), self._step
        call = self._calls[position % self._length]
        weights, run = call.weights, step.run
        if call.optimizer is not optimizer or stack != call.stack or weights is None:
            return False
        gradients = self._gradients or Gradients(weights.natives, weights.names, position)
        norms, health = gradients.read_without_waiting(), None
        if not (norms and math.isfinite(sum(norms))):
            return False
        if step.plan.health:
            health = self._runs.meter.measure(
                gradients.names, gradients.weights, norms, loss=self._loss, optimizers=(optimizer,)
            )
        if run is not None:
            run.health = health
            if step.plan.suspects and step.plan.suspects(run):
                return False
        elif health:
            self._late_health.append(health)
        if (saved := self._updates.copy_state([optimizer])) is None:
            return False
        self._log.append([gradients, norms, saved])
        return True

    def updated(self) -> bool:
        """Returns whether the new weights are finite."""
        weights = self._calls[len(self._log) - 1].weights
        if weights is None or not self._updates.are_plainly_finite(weights):
            return False
        self._runs.meter.updated()
        self._log[-1].append(None)
        return True

    def _start_run(self, model: Model, args: Any, kwargs: Any) -> bool:
        """Tell the observer, which may pause. Returns False if it wants more than a check of the run's edges."""
        runs, step = self._runs, self._step
        self._report_repeats()
        feeds = partial(named_arguments, model.module.forward, args[1:], kwargs)
        run = runs.announce(self._label, feeds, model.named_weights, self._position())
        self._reports_left -= 1
        if step.plan.counts_repeats and not step.plan.suspects and self._may_be_late(run):
            self._silent_until = monotonic() + LONGEST_SILENCE
            self._most_repeats = most_late_steps(run.number) if self._kind is _TRAINING else math.inf
        else:
            self._most_repeats = 0
        return not step.plan.needs_every_op

    def _may_be_late(self, run: Run) -> bool:
        """Ranks must agree on each step's edge. A late step's number is counted back from the newest one's."""
        is_numbered = self._kind is not _TRAINING or self._runs.segmenter.counts_updates
        return run.rank is None and is_numbered and not self._has_loss

    def _position(self) -> tuple[RunKind, int | None]:
        segmenter = self._runs.segmenter
        return (_TRAINING, segmenter.next_step) if self._kind is _TRAINING else segmenter.position

    def _end_run(self) -> bool:
        """Returns False if it is time to look at the models again."""
        run = self._step.run
        if run is not None and self._reports_left <= 0:
            return False
        if self._kind is _TRAINING:
            self._runs.segmenter.pass_step()
        elif self._has_loss and run is not None and (score := self._score()) is not None:
            run.health = StepHealth(loss=score)
        self._log.clear()
        self._gradients, self.has_lasted = None, True
        if run is not None:
            self._step.run = None
            self._runs.safely(self._runs.report_healthy, run)
        return True

    def _score(self) -> float | None:
        """As `Step.score`."""
        for call, (*_, totals, result) in zip(self._calls, self._log, strict=True):
            for native in tensors_within(result) if call.model or call.callee.is_loss else ():
                is_score = not native.ndim and (call.model or not native.requires_grad)
                if is_score and (total := totals[id(native)]) is not None:
                    return total_of_bytes(total, native.dtype) if isinstance(total, bytes) else total
        return None

    def _report_repeats(self, last_is_open: bool = False) -> None:
        """Tell the observer of the runs that it has not heard of. One that is still open is reported by itself."""
        repeats, self._repeats = self._repeats, 0
        healths, self._late_health = self._late_health, []
        (kind, number), finished = self._position(), repeats - last_is_open
        if finished > 0:
            run = self._announce_late((kind, number - 1 if number and kind is _TRAINING else number), finished)
            if healths:
                *run.earlier_health, run.health = healths[:finished]
            self._step.run = None
            self._runs.report_healthy(run)
        if repeats and last_is_open:
            self._announce_late((kind, number), 1).health = next(iter(healths[finished:]), None)

    def _announce_late(self, position: tuple[RunKind, int | None], repeats: int) -> Run:
        plan = self._step.plan
        run = self._runs.announce(self._label, tuple, tuple, position, repeats)
        self._step.plan = plan  # it is too late for another
        return run

    def catch_up(self, tape_call: Taper) -> None:
        """Bring the open step to where it would be if the watcher had followed it."""
        step = self._step
        self._report_repeats(last_is_open=len(self._log) > self._first_model)
        for call, logged in zip(self._calls, self._log, strict=False):
            step.calls.append(call)
            if call.kind is _UPDATE:
                self._tape_update(call, *logged)
                continue
            args, kwargs, start, random, step.known_totals, *result = logged
            if call.model:
                step.add_model(call.model, start)
            tape_call(call, args, kwargs, random, result)
            if call.kind is _SCALES and self._gradients:  # they are clipped by now
                step.gradients = self._gradients
        step.known_totals = {}
        if not self._reports_left:
            self._runs.models.clear()

    def _tape_update(
        self, call: Call, gradients: Gradients, norms: list[float], saved: SavedState, *done: None
    ) -> None:
        assert call.optimizer is not None
        step = self._step
        step.gradients, gradients.norms, step.has_new_gradients = gradients, norms, False
        if done:
            self._runs.segmenter.report(events.Update())
            step.is_updated = True
            step.restart_tape()
        else:
            self._updates.tape_update(call.optimizer, call.stack, saved)


class RoutineFinder:
    """Tells when the runs have begun to repeat."""

    def __init__(self) -> None:
        self._previous: list[Call] = []
        self._backoff = Backoff()

    def is_due(self, ended: Step) -> bool:
        """Call when a run has ended, and the next begins with the same call as it did."""
        return self._backoff.allows_try() and ended.calls == self._previous and _is_supported(ended.calls)

    def run_ended(self, ended: Step) -> None:
        self._previous = ended.calls if ended.is_routine else []

    def routine_ended(self, routine: Routine) -> None:
        self._backoff.tried(paid_off=routine.has_lasted)

    def forget(self) -> None:
        """Let go of the models that the last run called."""
        self._previous = []


def _is_finite(native: torch.Tensor, totals: Totals, is_op: bool = False) -> bool:
    """False too if finding out would mean a wait for a device, or if the log should not hold an op's result."""
    if is_op and native.numel() > _LARGEST_RESULT:
        return False
    total = total_of(native)
    if isinstance(total, torch.Tensor):
        return False
    totals[id(native)] = total
    return total is None or math.isfinite(total)


def _has_healthy_state(model: Model, start: ModelStart) -> bool:
    """Whether its buffers are finite after a call, which has left no new tensor in it."""
    for buffer, _ in start.buffers:
        if finite_bytes(buffer) is None and not _is_finite(buffer, {}):
            return False
    return not model.stored_since(start)


def _is_supported(calls: list[Call]) -> bool:
    """It must call a model. If it trains, one backward pass must follow, then any clipping, and then one update.

    It may write in place only as it prepares its batch, since a later write may be an update by hand.
    """
    kinds = [call.kind for call in calls if call.kind in (_MODEL, _BACKWARD, _SCALES, _UPDATE, _CLEARS, _WRITES)]
    kinds = list(dropwhile(lambda kind: kind is _WRITES or kind is _CLEARS, kinds))
    if _WRITES in kinds:
        return False
    if _BACKWARD not in kinds:
        return _MODEL in kinds and _SCALES not in kinds and _UPDATE not in kinds
    before, after = kinds[: kinds.index(_BACKWARD)], kinds[kinds.index(_BACKWARD) + 1 :]
    while after and after[-1] is _CLEARS:
        after.pop()
    return {*before, _CLEARS} == {_MODEL, _CLEARS} and after in ([_UPDATE], [_SCALES, _UPDATE])


def _copied_arguments(args: Any, kwargs: Any, skipped: int) -> tuple[Any, Any]:
    """With copies of the lists and dictionaries among them, which the program may change before they are taped."""
    if kwargs and writes_in_place(kwargs):
        raise _Differs
    return (*args[:skipped], *map(_copied, args[skipped:])), _copied(kwargs)


def _copied(argument: Any, depth: int = 0) -> Any:
    kind = type(argument)
    if kind in _UNCHANGING:
        return argument
    if depth > 2 or kind not in (list, tuple, dict):
        raise _Differs
    if _UNCHANGING.issuperset(map(type, argument.values() if kind is dict else argument)):
        return kind(argument)
    if kind is dict:
        return {key: _copied(member, depth + 1) for key, member in argument.items()}
    return kind(_copied(member, depth + 1) for member in argument)
