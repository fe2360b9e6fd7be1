"""Shows a suspect step to the observer: as a traced replay if it can, and else as its non-finite tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tfdbg_cli.core.samples import HeldBatch
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.runtimes.torch.capture.names import is_readable, variable_name
from tfdbg_cli.runtimes.torch.capture.operands import constant
from tfdbg_cli.runtimes.torch.capture.values import DTYPE_NAMES, to_value
from tfdbg_cli.runtimes.torch.light.checks.edges import LOCAL_EDGES, Edge, Probe
from tfdbg_cli.runtimes.torch.light.checks.step import Step
from tfdbg_cli.runtimes.torch.light.internals import local_part, overflow_flags
from tfdbg_cli.runtimes.torch.light.reports.full import FullCapture
from tfdbg_cli.runtimes.torch.light.reports.recompute import only_weight_of
from tfdbg_cli.runtimes.torch.light.tape.calls import CallKind
from tfdbg_cli.runtimes.torch.light.tape.models import Weights
from tfdbg_cli.runtimes.torch.light.tape.replay import Replay
from tfdbg_cli.runtimes.torch.light.tape.state import random_state, set_random_state
from tfdbg_cli.runtimes.torch.light.tape.tape import thaw
from tfdbg_cli.runtimes.torch.rescue.pending import PendingStep
from tfdbg_cli.runtimes.torch.rescue.replicas import Replicas
from tfdbg_cli.trace.control import Level, Plan, Rewind
from tfdbg_cli.trace.health import total_norm
from tfdbg_cli.trace.model import Execution, Mark, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.run import Capability, Run

FULL_STEPS_AFTER_NO_REPLAY = 5
REPLAY_NOTICE = (
    "This is a replay: the step ran natively, and was then run again op by op. Any print in the model ran twice."
)
RUINED = "its weights were non-finite before it began"
_MATCHES = "The replay matches the real step exactly."
_MATCHES_LOCALLY = "The replay has the real step's outputs and loss. Gradients, which ranks share, were not compared."
_RETRY_NOTICE = "This is a retry: the program goes on with its values and gradients."
_RECOMPUTED_NOTICE = (
    "The update of {} was recomputed, from its gradient and from the weight and optimizer state that the real update "
    "left. The same elements came out non-finite, but the finite values are not those of the real update."
)
_COMPILED = " Compiled code is replayed op by op, which rounds differently and draws other random numbers."
_REPLAY_PLAN = Plan(Level.VALUES, budget=256 << 20)
_RETRY_PLAN = Plan(Level.VALUES, stepping=True)
_LARGEST_KEPT_VALUE = 64 << 20


@dataclass
class BadUpdate:
    """A weight that an update made non-finite."""

    name: str
    weight: torch.Tensor
    op: str
    stack: RawStack
    step: int | None
    learning_rate: float | None = None
    stand_in: torch.optim.Optimizer | None = None  # its `step` makes this update again, on a copy


@dataclass
class Suspect:
    """A step that is to be reported, and why."""

    step: Step
    weights: Weights
    probes: Sequence[Probe] = ()  # the non-finite ones
    bad_updates: Sequence[BadUpdate] = ()
    earlier_updates: Sequence[BadUpdate] = ()  # those of earlier steps
    no_replay: str | None = None  # why there can be none
    can_hold: bool = False  # its update is still to come
    optimizer: torch.optim.Optimizer | None = None  # which is about to make it
    last: bool = False
    error: BaseException | None = None

    @property
    def replicas(self) -> Replicas:
        return Replicas(self.step.tape, self.weights)


class StepReports:
    def __init__(self, full: FullCapture, batch_of: Callable[[PendingStep], HeldBatch | None]) -> None:
        self.full_steps_left = 0  # to be watched in full, after a step that could not be replayed
        self._full, self._tracer = full, full.tracer
        self._batch_of = batch_of
        self._earlier_weights: list[Tensor] = []  # results of the run in hand, which an earlier update made

    def report(self, suspect: Suspect) -> None:
        """Finish the step's run. The observer may pause, and may drop the step or have it run again."""
        step, full = suspect.step, self._full
        pending = self._hold(suspect)
        was_traced, is_retry = full.is_on, False
        runtime = self._tracer.builder.runtime
        if step.run is None and not was_traced:
            self._tracer.builder.run.light = True
        try:
            while True:
                try:
                    if was_traced and not is_retry:
                        self._finish(suspect, None)
                    elif suspect.bad_updates and suspect.bad_updates[0].stand_in:
                        self._recompute(suspect, suspect.bad_updates[0])
                    elif suspect.no_replay:
                        full.turn_on(step)
                        self._finish(suspect, None)
                    else:
                        self._replay(suspect, pending, is_retry)
                    break
                except Rewind:
                    is_retry = True
                    self._empty(step)
        finally:
            full.turn_off()
            if step.run:
                step.run.pending, step.run.batch, step.run.runtime = None, None, runtime
        if pending and pending.is_dropped:
            pending.undo_step()
            step.is_dropped = True
            if step.run and step.run.health:
                step.run.health.skipped = True

    def _hold(self, suspect: Suspect) -> PendingStep | None:
        run, tape = suspect.step.run, suspect.step.tape
        if run is None or not suspect.can_hold:
            return None
        obstacle = suspect.no_replay or suspect.replicas.retry_obstacle()
        refusal = obstacle and f"This step cannot be run again: {obstacle}."
        pending = PendingStep(suspect.step, suspect.weights, refusal, suspect.replicas.share_update)
        run.pending, run.batch = pending, None if tape.lost else self._batch_of(pending)
        if not pending.retry_refusal:
            run.runtime = replace(run.runtime, capabilities=run.runtime.capabilities | Capability.REVERSE)
        return pending

    def _empty(self, step: Step) -> None:
        if self._tracer.builder.started:
            self._full.discard()
        self._full.forget_unconsumed()  # or a NaN that the last pass left behind would count against this one
        if step.run:
            step.run.truncate(0)
            outdated = REPLAY_NOTICE, _MATCHES, _MATCHES_LOCALLY
            step.run.notices = [notice for notice in step.run.notices if notice not in outdated]

    def _replay(self, suspect: Suspect, pending: PendingStep | None, is_retry: bool) -> None:
        step, full = suspect.step, self._full
        with Replay(step, suspect.weights) as replay:
            full.turn_on(step, _RETRY_PLAN if is_retry else _REPLAY_PLAN)
            run = self._tracer.builder.run
            run.replayed, health = True, run.health
            self._add_earlier_updates(suspect, run)
            if is_retry or not self._tracer.in_script:
                self._declare_start(suspect)
            if pending and is_retry:
                run.notice(_RETRY_NOTICE)
                if pending.on_restart:
                    pending.on_restart()
            try:
                if pending:
                    pending.is_replaying = True
                if pending and is_retry and pending.is_shared:
                    self._retry_together(suspect, replay, pending)
                else:
                    replay.run(full.replay)
            finally:
                if pending:
                    pending.is_replaying = False
            run.health = health  # the tracer has measured the replay's
            _add_random_state(run, step)
            if is_retry:
                self._keep(suspect, replay, run)
            else:
                self._compare(suspect, replay, run)
            self._tracer.figures.replay_ended(replay.pairs())
            full.adopt(replay.pairs(), only_nonfinite=not is_retry)
            replay.release_values()
            self._finish(suspect, replay, is_retry)

    def _retry_together(self, suspect: Suspect, replay: Replay, pending: PendingStep) -> None:
        backward, outcomes = suspect.step.tape.last(CallKind.BACKWARD), []
        assert backward is not None

        def average() -> None:
            arguments = replay.failure is not None, pending.before_sharing
            outcomes.append(self._full.call_now(backward.stack, suspect.replicas.average, arguments, {}))

        replay.run(self._full.replay, after_backward=average)
        if not outcomes:  # the others must not be left to wait
            average()
        if not all(outcomes):
            replay.failure = replay.failure or "it failed on another rank"

    def _recompute(self, suspect: Suspect, update: BadUpdate) -> None:
        """Trace the update of one weight's copy, in place of a replay."""
        stand_in, update.stand_in = update.stand_in, None
        assert stand_in is not None
        step, full, copy = suspect.step, self._full, only_weight_of(stand_in)
        states = random_state()
        full.turn_on(step, _REPLAY_PLAN)
        run = self._tracer.builder.run
        health = run.health
        stored = {"": copy, ".grad": copy.grad} | {f".{key}": member for key, member in stand_in.state[copy].items()}
        full.declare((), [(update.name + suffix, native) for suffix, native in stored.items() if is_readable(native)])
        full.call_now(update.stack, stand_in.step, (), {})
        set_random_state(states)
        for tensor in (*run.tensors, *run.stored()):
            tensor.marks |= Mark.RECOMPUTED
        run.health = health
        run.notice(_RECOMPUTED_NOTICE.format(update.name))
        self._finish(suspect, None)
        self.link_weights(run, suspect.bad_updates)

    def _declare_start(self, suspect: Suspect) -> None:
        """Add the weights, and the arguments that were made before the step, so that they can be seen and edited."""
        tape, names = suspect.step.tape, self._tracer.names
        weights = [pair for model in tape.models.values() for pair in names.scan_weights(names.root(model.module))]
        feeds = suspect.step.name_feeds()
        first = next((entry for entry in tape.entries if entry.callee.kind is CallKind.MODEL), None)
        if first and first.model and not feeds:
            args, kwargs = thaw((first.args, first.kwargs), lambda x: x if isinstance(x, torch.Tensor) else None)
            feeds = first.named_arguments(args, kwargs)
        self._full.declare(feeds, weights)

    def _compare(self, suspect: Suspect, replay: Replay, run: Run) -> None:
        run.notice(REPLAY_NOTICE)
        tape = suspect.step.tape
        if replay.failure:
            run.disagreement = f"The replay stopped early: {replay.failure}."
        elif difference := replay.difference(is_alone=not suspect.replicas.communicate):
            run.disagreement = (
                f"The replay differs from the real step: {difference}.{_COMPILED * tape.has_compiled_code}"
            )
        elif replay.totals or replay.gradients:
            run.notice(_MATCHES_LOCALLY if suspect.replicas.communicate else _MATCHES)

    def _keep(self, suspect: Suspect, replay: Replay, run: Run) -> None:
        if replay.failure:
            run.disagreement = f"The retry stopped early, so the program keeps its first pass: {replay.failure}."
            return
        replay.keep = True
        step, gradients = suspect.step, replay.gradients
        if run.health and gradients and gradients.norms:
            scale = float(step.gradients.scale) if step.gradients else 1.0
            norms = [norm / scale for norm in gradients.norms]
            losses = [total for probe, total in replay.totals.items() if probe.edge is Edge.LOSS]
            run.health.names, run.health.grad_norms, run.health.grad_norm = gradients.names, norms, total_norm(norms)
            run.health.loss = sum(losses) if losses else None
        if step.scaler and gradients:
            for flag in overflow_flags(step.scaler):
                flag.fill_(not gradients.finite)

    def _finish(self, suspect: Suspect, replay: Replay | None, is_retry: bool = False) -> None:
        tracer, step = self._tracer, suspect.step
        if step.run is None and (suspect.earlier_updates or not all(probe.may_be_meant for probe in suspect.probes)):
            tracer.start("top-level code")
        health = step.run and step.run.health
        if replay is None:
            self._add_earlier_updates(suspect, tracer.builder.run)
        if suspect.optimizer is not None:  # what counts is the gradient that the optimizer gets
            tracer.safely(tracer.use_gradients)
        if suspect.weights.is_sharded and _has_own_fault(suspect, tracer.builder.run):  # the tracer sees only parts
            parts = [local_part(weight.grad) for weight in suspect.weights.natives if weight.grad is not None]
            tracer.safely(tracer.results.use_all, parts)

        def before_report(run: Run) -> None:
            run.health = health or run.health
            if replay and suspect.weights.is_sharded and not _has_own_fault(suspect, run):
                # The tracer loses the gradients in FSDP's buffers, and would blame the op that next reads them.
                run.results = [result for result in run.results if result.finite is not False]
            run.results += self._earlier_weights
            if not (is_retry and replay and replay.keep) and run.light:
                self._add_unexplained(suspect, replay, run)

        self._full.finish(suspect.last, suspect.error, before_report)

    def _add_unexplained(self, suspect: Suspect, replay: Replay | None, run: Run) -> None:
        """What was non-finite in the real step must not pass as healthy because the replay lacks it."""
        if run.error or any(result.is_nonfinite() for result in run.results):
            return
        if suspect.bad_updates:
            run.results.append(_add_update(run, suspect.bad_updates[0]))
            return
        step = suspect.step
        probes = [probe for probe in suspect.probes if probe.edge is not Edge.BATCH]  # alone, that is no fault
        missed = [probe for probe in probes if not replay or math.isfinite(replay.totals.get(probe, 0.0))]
        if step.has_nonfinite_gradients and suspect.replicas.communicate:
            missed = [probe for probe in missed if probe.edge in LOCAL_EDGES]
        found = [_tensor_of(probe, suspect) for probe in missed if not probe.may_be_meant]
        found = list({tensor.name: tensor for tensor in found}.values())
        is_reproduced = replay is not None and replay.gradients is not None and not replay.gradients.finite
        is_reproduced &= not suspect.weights.is_sharded
        if not found and step.has_nonfinite_gradients and not (is_reproduced or step.overflowed):
            found = list(_nonfinite_gradients(step))[:1]
            if replay and not replay.failure and not run.disagreement and suspect.replicas.communicate:
                backward = step.tape.last(CallKind.BACKWARD)
                node = Node("backward/all_reduce", "all_reduce", OpKind.COLLECTIVE, phase=Phase.BACKWARD)
                node.stack = backward.stack if backward else None
                run.add(Execution(node, [], found))
                run.results += found
                return
        if found and suspect.no_replay != RUINED:
            batch = [probe for probe in suspect.probes if probe.edge is Edge.BATCH]
            found[:0] = [_tensor_of(probe, suspect) for probe in batch if math.isnan(probe.total)]
        run.results += found
        if suspect.no_replay:
            run.notice(f"This step ran natively, and was not replayed: {suspect.no_replay}.")
        if (found or missed) and not suspect.last and suspect.no_replay != RUINED:
            self.full_steps_left = FULL_STEPS_AFTER_NO_REPLAY
            run.notice(f"The next {FULL_STEPS_AFTER_NO_REPLAY} steps will be watched in full.")

    def _add_earlier_updates(self, suspect: Suspect, run: Run) -> None:
        """Let the ops that read a weight trace it back to an update that was checked only after its run had ended."""
        updates = suspect.earlier_updates
        self._earlier_weights = [_add_update(run, update) for update in updates[:1]]
        for update in updates:
            self._link(update.weight, self._earlier_weights[0], exact=update is updates[0])

    def _link(self, weight: torch.Tensor, source: Tensor, exact: bool = False) -> None:
        if is_readable(weight):
            storage, layout = self._tracer.operands.storages.locate(weight)
            storage.links = {layout: NonfiniteLink(source, exact)}

    def link_weights(self, run: Run, updates: Sequence[BadUpdate]) -> None:
        """The step has been reported, and its bad update made. Let later runs trace the weights back to it."""
        results = {result.name: result for result in run.results if result.finite is False}
        for update in updates:
            own = results.get(update.name) or results.get(f"{update.name}.grad")
            self._link(update.weight, own or next(iter(results.values())))


def _add_update(run: Run, update: BadUpdate) -> Tensor:
    """An execution that stands for a whole update, whose ops were not seen. Returns the weight that it made."""
    weight = _tensor(update.name, update.weight, Role.WEIGHT)
    weight.version = 1
    node = Node(f"{update.op}/update of {update.name}", update.op, phase=Phase.OPTIMIZER, stack=update.stack)
    rate = update.learning_rate
    execution = Execution(node, [] if rate is None else [replace(constant(rate), name="learning rate")], [weight])
    run.add(execution)
    execution.step = update.step
    run.notice(
        f"The update of step {update.step} made {update.name} non-finite. Its ops were not seen: "
        "to see them, watch that step in full, or run without --light."
    )
    return weight


def _has_own_fault(suspect: Suspect, run: Run) -> bool:
    """Whether this rank's forward pass was non-finite, or an op of its backward pass made a NaN or an Inf."""
    return any(probe.edge in LOCAL_EDGES for probe in suspect.probes) or any(
        execution.node.phase is Phase.BACKWARD
        and execution.node.forward is not None
        and execution.node.kind not in (OpKind.COLLECTIVE, OpKind.UNINITIALISED, *MOVING_KINDS)
        and any(tensor.finite is False for tensor in execution.outputs)
        and all(tensor.finite for tensor in execution.inputs)
        for execution in run.executions
    )


def _tensor(name: str, native: torch.Tensor, role: Role) -> Tensor:
    native = local_part(native)
    tensor = Tensor(name, DTYPE_NAMES[native.dtype], tuple(native.shape), role, finite=False)
    if is_readable(native) and native.numel() * native.element_size() <= _LARGEST_KEPT_VALUE:
        tensor.cached_value = to_value(native)
    return tensor


def _tensor_of(probe: Probe, suspect: Suspect) -> Tensor:
    native = probe.native()
    known = (model.names.get(id(native)) for model in suspect.step.tape.models.values())
    name = next(filter(None, known), None) or (native is not None and variable_name(native)) or probe.short_name()
    if native is not None and not local_part(native).isfinite().all():
        return _tensor(name, native, Role.COMPUTED)
    # The program has let go of it, or written over it. Its sum is all that is left.
    return _tensor(f"{name}.sum" if probe.shape else name, torch.tensor(probe.total), Role.COMPUTED)


def _nonfinite_gradients(step: Step) -> Iterator[Tensor]:
    gradients = step.edited_gradients or step.gradients
    if gradients is not None:
        for name, weight, norm in zip(gradients.names, gradients.weights, gradients.norms or (), strict=False):
            if not math.isfinite(norm):
                if weight.grad is not None and not local_part(weight.grad).isfinite().all():
                    yield _tensor(f"{name}.grad", weight.grad, Role.GRADIENT)
                else:
                    yield Tensor(
                        f"{name}.grad", DTYPE_NAMES[weight.dtype], (*weight.shape,), Role.GRADIENT, finite=False
                    )


def _add_random_state(run: Run, step: Step) -> None:
    """As feeds, which a recording keeps."""
    states = next((entry.random for entry in step.tape.entries if entry.random), [])
    for generator, state in states:
        name = f"random_state/{generator.device}"
        run.feeds.setdefault(name, Tensor.of(name, to_value(state), Role.FEED))
