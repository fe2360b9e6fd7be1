"""Starts and ends a light job's runs, and decides whether each is traced, checked, or reported as suspect."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tfdbg_cli.core.unseen import report_unseen
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.segmenter import Segmenter, Stage
from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.health import HealthMeter
from tfdbg_cli.runtimes.torch.light.checks import ranks
from tfdbg_cli.runtimes.torch.light.checks.edges import Edge, Gradients
from tfdbg_cli.runtimes.torch.light.checks.sightings import Sightings
from tfdbg_cli.runtimes.torch.light.checks.step import Naming, NativeRun, Step
from tfdbg_cli.runtimes.torch.light.internals import scale_of
from tfdbg_cli.runtimes.torch.light.reports.full import FullCapture
from tfdbg_cli.runtimes.torch.light.reports.report import RUINED, BadUpdate, StepReports, Suspect
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.tape.models import Models, Weights
from tfdbg_cli.runtimes.torch.light.tape.replay import Replay
from tfdbg_cli.runtimes.torch.rescue.batch import TorchBatch
from tfdbg_cli.runtimes.torch.rescue.loaders import Loaders
from tfdbg_cli.runtimes.torch.rescue.pending import PendingStep
from tfdbg_cli.runtimes.torch.training.reporter import StepReporter
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.run import Run, RunKind, Runtime

# The norms of the updated weights, still on their device, and the function that judges their values.
LateCheck = tuple[torch.Tensor, Callable[[list[float]], list[BadUpdate]]]

RUNS_BETWEEN_SCANS = 128  # a program may change its models in ways that no hook shows
_MOST_SETUP_RUNS = 10
_SETUP_NOT_TAPED = "it began in the program's set-up"
_NO_AGREEMENT = "its weights are sharded, and the other ranks would not join in"
_RESULT = Callee("return", CallKind.RESULT)


def _ignore(*natives: torch.Tensor) -> None:
    pass


class LightRuns:
    """Holds the open step. Call its methods through `safely`, with the function mode lifted."""

    def __init__(self, runtime: Runtime, attachment: Attachment, in_script: bool) -> None:
        self.segmenter: Segmenter = Segmenter(self._holds_gradients)
        self.full = FullCapture(runtime, attachment.observer, self.segmenter, in_script)
        self.tracer = tracer = self.full.tracer
        self.reporter = StepReporter(tracer.operands, tracer.backward, tracer.results, self.segmenter)
        self.models = Models(tracer.names)
        self.meter = HealthMeter(lambda: [model.module for model in self.models.known.values()])
        self.loaders = Loaders()
        self.reports = StepReports(self.full, self._batch_of)
        self.step = Step()
        self.in_setup = False
        self.optimizers = self.reporter.optimizers
        self.sightings = Sightings()
        self.bad_updates: list[BadUpdate] = []  # found too late for their own run
        self.is_ruined = False  # an update has made a weight non-finite
        self.late_check: LateCheck | None = None
        self._runtime, self._observer, self._in_script = runtime, attachment.observer, in_script
        self._must_replay = False
        self._runs_ended = 0

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some of our own work, hidden from the tracer. If it raises, say so and return None."""
        tracer = self.tracer
        was_busy, tracer.busy = tracer.busy, True
        try:
            return action(*args)
        except Exception as error:
            self._give_up(error)
            return None
        finally:
            tracer.busy = was_busy

    def _give_up(self, error: Exception) -> None:
        step, builder = self.step, self.tracer.builder
        step.tape.lose("tfdbg failed to follow it")
        traced_run = builder.run
        builder.run = run = step.run if step.run and not step.is_reported else Run(self._runtime)
        builder.give_up(error)
        builder.run = traced_run
        if run is not step.run:
            for unseen in run.unseen:
                report_unseen(unseen)

    def _batch_of(self, pending: PendingStep) -> TorchBatch:
        return TorchBatch(pending, self.loaders)

    def begin_setup(self) -> None:
        """Trace every op until the first step, so that a NaN in the data or in a model's tables gets its line."""
        self.in_setup = True
        self.step.tape.lose(_SETUP_NOT_TAPED)
        self.full.turn_on(self.step)

    def start(self, label: str, feeds: Naming = tuple, weights: Naming = tuple, ends_setup: bool = False) -> None:
        """Tell the observer of the open run, if it has not heard of it, and watch it as the observer asks."""
        step, full = self.step, self.full
        if step.is_reported:
            return
        if full.is_on:
            if step.run is None or ends_setup:
                self.tracer.start(label, feeds(), weights())
                if not self._wants_every_op() and (ends_setup or not self.in_setup):
                    self._go_native()
                if ends_setup and self.in_setup:
                    self.in_setup = False
                    step.restart_tape()
        elif step.run is None:
            self.announce(label, feeds, weights, self.segmenter.position)
            self.trace_if_asked()
        elif ends_setup and self.segmenter.stage is Stage.PREPARING:
            step.run.label = label

    def announce(
        self, label: str, feeds: Naming, weights: Naming, position: tuple[RunKind, int | None], repeats: int = 0
    ) -> Run:
        """Make the Run of a step that is not traced, and get the observer's plan for it."""
        step = self.step
        run = step.run = NativeRun(self._runtime, label, feeds, weights)
        (run.kind, run.step), run.repeats = position, repeats
        step.plan = self._observer.run_starting(run)
        run.name_feeds = run.name_weights = tuple
        return run

    def trace_if_asked(self) -> None:
        if self._wants_every_op():
            self._go_full()

    def _wants_every_op(self) -> bool:
        plan = self.step.plan
        return plan.needs_every_op or bool(self.reports.full_steps_left and plan.level)

    def _go_native(self) -> None:
        run = self.tracer.builder.run
        nonfinite = [tensor for tensor in run.graph.weights.values() if tensor.finite is False]
        names = {tensor.name for tensor in nonfinite}
        for model in self.models.known.values():
            self.sightings.nonfinite_state |= {identity for identity, name in model.names.items() if name in names}
        # Only a trace of the first step can tell whether a NaN of the set-up does harm. Its run stays open for that.
        self._must_replay = self.in_setup and self.tracer.results.met_nonfinite
        if not self._must_replay:
            self.full.discard()
        self.full.turn_off()
        run.light = True

    def _go_full(self) -> None:
        """The ops that prepared the batch have run already, so they are traced in a replay."""
        step, full = self.step, self.full
        assert step.run is not None
        step.run.light = False
        self.full.forget_unconsumed()
        full.turn_on(step)
        if step.tape.entries and not step.run.edits:
            with Replay(step, self.weights()) as replay:
                replay.run(full.replay)
                replay.keep = bool(step.run.edits)
                full.adopt(replay.pairs(), only_nonfinite=False)

    def trace_from_here(self) -> None:
        """Building a model has made a NaN or an Inf. Trace the rest of the run, so that it can be followed."""
        if self.step.run is None:
            self.begin_setup()
        else:
            self._go_full()

    def weights(self, optimizer: torch.optim.Optimizer | None = None) -> Weights:
        tape = self.step.tape
        optimizers = [optimizer] if optimizer else [] if tape.models else list(self.optimizers)
        return self.models.weights(tape.models.values(), optimizers, tape.leaves.values())

    def use(self, natives: list[torch.Tensor], stack: RawStack) -> None:
        """Count these tensors among the step's results, in which a NaN is a fault."""
        step = self.step
        entry = step.tape.add(_RESULT, _ignore, natives, {}, stack)
        step.tape.returned(entry, ())
        for native in natives:
            if id(step.tape.source_of(native)) not in step.probed:
                step.probe(Edge.OUTPUT, entry, native)
        if self.full.is_on and step.nonfinite:
            self.tracer.results.use_all(filter(is_readable, natives))

    def measure_gradients(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Take the norms now, if a backward pass has run since they were last taken. It does not wait."""
        step = self.step
        if step.has_new_gradients:
            weights = self.weights(optimizer)
            step.gradients = Gradients(weights.natives, weights.names, len(step.tape.entries))
            step.has_new_gradients = step.gradients_were_edited = False
            step.edited_gradients = None
            if step.scaler and (scale := scale_of(step.scaler)) is not None:
                step.gradients.scale = scale.clone()

    def _holds_gradients(self) -> bool:
        """Whether the next backward pass goes on with this step. It does not if the script saw bad gradients."""
        step, weights = self.step, self.weights()
        if not any(weight.grad is not None for weight in weights.natives):
            return False
        if step.gradients_were_read and all(weight.is_cpu for weight in weights.natives):
            now = Gradients(weights.natives, weights.names, 0)
            (now.norms,) = step.read([now.vector])
            return now.finite
        return True

    def check_before_update(self, optimizer: torch.optim.Optimizer | None, can_hold: bool = True) -> None:
        """The step's one wait. A suspect step is reported here, and the observer may drop it or have it run again."""
        step = self.step
        self.measure_gradients(optimizer)
        if step.is_reported or step.gradients is None or step.gradients.norms is not None:
            return
        weights = self.weights(optimizer)
        if step.gradients_were_edited:
            step.edited_gradients = Gradients(weights.natives, weights.names, len(step.tape.entries))
        step.probe_what_remains(may_wait=True)
        verdict = ranks.share(step, weights, self.full.is_on) if weights.is_sharded else None
        self._read(optimizer, verdict)
        step.overflowed = step.scaler is not None and step.has_nonfinite_gradients and math.isfinite(step.loss() or 0)
        is_spike = step.run is not None and step.plan.suspects is not None and step.plan.suspects(step.run)
        # Values that may be meant can wait for the end of a small model's update, whose ops the replay then covers.
        can_wait = optimizer is not None and weights.is_small and all(probe.may_be_meant for probe in step.nonfinite)
        probes = self.sightings.take_suspects(step) if step.nonfinite and not can_wait else []
        is_bad = bool(probes or self.bad_updates) or (step.has_nonfinite_gradients and not step.overflowed)
        if self.full.is_on and not is_spike:  # the tracer judges the rest at the run's end
            is_bad = any(not probe.may_be_meant for probe in probes) or (is_bad and not probes)
        if verdict and verdict.all_replay and not step.overflowed:
            self._report(Suspect(step, weights, probes, can_hold=can_hold, optimizer=optimizer), ranks_agree=True)
        elif (is_bad or is_spike or self._must_replay) and step.plan.level:
            self._report(Suspect(step, weights, probes, can_hold=can_hold, optimizer=optimizer))

    def _read(self, optimizer: torch.optim.Optimizer | None, verdict: ranks.Verdict | None = None) -> None:
        """Wait for every number that is still on a device, and put the health figures on the run."""
        step, late = self.step, self.late_check
        gradients = [found for found in (step.gradients, step.edited_gradients) if found and found.norms is None]
        first = gradients[0] if gradients and gradients[0] is step.gradients else None
        natives = [found.vector for found in gradients]
        natives += [first.scale] if first and isinstance(first.scale, torch.Tensor) else []
        natives += [late[0]] if late else []
        natives += [verdict.flags] if verdict else []
        values = step.read(natives)
        if verdict:
            verdict.settle(values.pop())
        if late:
            self.late_check = None
            self.bad_updates += late[1](values.pop())
        for found, norms in zip(gradients, values, strict=False):
            found.norms = norms
            step.has_waited |= not found.vector.is_cpu
        if first and first.norms and step.run and step.plan.health:
            first.scale = values[-1][0] if isinstance(first.scale, torch.Tensor) else first.scale
            loss = step.loss()
            step.run.kind, step.run.step = self.segmenter.position
            step.run.health = self.meter.measure(
                first.names,
                first.weights,
                first.norms,
                loss=step.score() if loss is None else loss,
                loss_scale=first.scale,
                optimizers=[optimizer] if optimizer else self.optimizers,
            )

    def report_update(self, optimizer: torch.optim.Optimizer | None, updates: list[BadUpdate]) -> None:
        """An update has made these weights non-finite."""
        step = self.step
        if step.is_reported and step.run and any(result.finite is False for result in step.run.results):
            self.reports.link_weights(step.run, updates)
        elif step.is_reported:
            self.bad_updates += updates
        elif not self.full.is_on and step.plan.level:
            self._report(Suspect(step, self.weights(optimizer), bad_updates=updates))
        self.is_ruined = True

    def report_what_waited(self, optimizer: torch.optim.Optimizer | None) -> None:
        step = self.step
        if (
            not (step.tape.lost or self.full.is_on)
            and step.plan.level
            and (probes := self.sightings.take_suspects(step))
        ):
            self._report(Suspect(step, self.weights(optimizer), probes))

    def _report(self, suspect: Suspect, ranks_agree: bool = False) -> None:
        step = suspect.step
        suspect.earlier_updates, self.bad_updates = self.bad_updates, []
        suspect.no_replay = step.tape.lost
        if suspect.weights.is_sharded and not ranks_agree:
            suspect.no_replay = _NO_AGREEMENT
        elif self.is_ruined and not (ranks_agree or suspect.error or self.sightings.is_due(RUINED)):
            suspect.no_replay = RUINED
        if not (self.full.is_on or self._must_replay):
            self.full.forget_unconsumed()
        if step.run and self._in_script and self.segmenter.is_past_backward:
            step.run.label = "training step"
        self._must_replay = False
        try:
            self.reports.report(suspect)
        finally:
            step.is_reported = True
            step.tape.lose("it has been reported")

    def release_models(self) -> None:
        """The program is making a new model, so it may have dropped an old one, whose memory we must not hold."""
        self.models.clear()
        step = self.step
        if step.tape.models and self.segmenter.stage in (Stage.INFERRED, Stage.UPDATED) and not self.full.is_on:
            if not step.is_reported:
                self._check_at_end(False, None)
            step.restart_tape()

    def check_later_backward(self, step: Step, is_scaled: Callable[[], bool]) -> None:
        """A backward pass has followed a wrapped call. It becomes a run only if it goes wrong.

        `is_scaled` says that the program has a loss scaler, whose gradients overflow on purpose.
        """
        call, step.run, step.is_reported, step.has_new_gradients = step.run, None, False, True
        self.step, step.nonfinite = step, []
        self.segmenter.report(events.Backward())
        try:
            self.measure_gradients()
            assert call is not None and step.gradients is not None
            (step.gradients.norms,) = step.read([step.gradients.vector])
            if step.has_nonfinite_gradients and step.plan.level and not is_scaled():
                self.start(f"backward pass of run #{call.number}")
                self._report(Suspect(step, self.weights(), can_hold=True))
                if step.is_dropped:
                    for weight in self.weights().natives:
                        weight.grad = None
        finally:
            self._open_next(step, True)

    def finish(self, last: bool = False, error: BaseException | None = None) -> None:
        """End the open run, and open the next."""
        if last and self.bad_updates and self.step.is_reported:
            self.finish()  # an update that went wrong after its step was reported needs one more run
        step = self.step
        try:
            if not step.is_reported:
                self._check_at_end(last, error)
            if not step.is_reported:
                self._finish_healthy(last, error)
        finally:
            self._open_next(step, last)

    def _check_at_end(self, last: bool, error: BaseException | None) -> None:
        step = self.step
        if step.has_new_gradients:
            self.measure_gradients()
        if self.full.is_on:
            self._read(None)
            return
        step.probe_what_remains(may_wait=not step.has_waited)
        is_unread = step.gradients is not None and step.gradients.norms is None
        if step.unread or is_unread or (self.late_check and (last or not step.is_updated)):
            self._read(None)
        probes = self.sightings.take_suspects(step) if step.nonfinite else []
        has_raised = isinstance(error, Exception)
        is_bad = probes or self.bad_updates or self._must_replay or (is_unread and step.has_nonfinite_gradients)
        if (is_bad or has_raised) and (step.run is None or step.plan.level):
            can_hold = not (last or step.is_updated)
            self._report(Suspect(step, self.weights(), probes, can_hold=can_hold, last=last, error=error))

    def _finish_healthy(self, last: bool, error: BaseException | None) -> None:
        step, run = self.step, self.step.run
        kind, number = self.segmenter.position
        if run and run.health is None and kind is RunKind.EVALUATION and (score := step.score()) is not None:
            run.health = StepHealth(loss=score)
        if self.full.is_on:
            self.full.finish(last, error, None)
        elif run:
            step.is_reported = True
            run.kind, run.step = kind, number
            if self._in_script and self.segmenter.is_past_backward:
                run.label = "training step"
            self.report_healthy(run)

    def report_healthy(self, run: Run) -> None:
        run.finished = True
        for unseen in self.tracer.builder.run.unseen:  # a CUDA graph has been replayed
            run.missed(unseen)
        self._observer.run_finished(run)

    @property
    def is_calm(self) -> bool:
        """Whether nothing that has gone wrong, or that is being traced, bears on the next run."""
        return not (self.full.is_on or self.is_ruined or self.bad_updates or self.late_check)

    def _open_next(self, ended: Step, last: bool) -> None:
        segmenter, reports = self.segmenter, self.reports
        was_setup = self.in_setup and segmenter.stage is Stage.PREPARING
        segmenter.end_run()
        self._must_replay = False
        self._runs_ended += 1
        self.step = Step()
        if not self._runs_ended % RUNS_BETWEEN_SCANS:
            self.models.clear()
        self.in_setup = was_setup and self._runs_ended < _MOST_SETUP_RUNS
        if reports.full_steps_left and ended.run and not ended.run.light:
            reports.full_steps_left -= 1
        if last or not self._in_script:
            self.full.turn_off()
        elif self.in_setup:
            self.begin_setup()
        elif ended.plan.needs_every_op or reports.full_steps_left:  # so that the next batch's ops are traced too
            self.full.turn_on(self.step)
        elif self.full.is_on:
            self.full.turn_off()
