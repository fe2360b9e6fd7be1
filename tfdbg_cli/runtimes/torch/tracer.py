"""One thread's view of a program: its runs, and the backward passes and updates that shape them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.segmenter import Segmenter, Stage
from tfdbg_cli.runtimes.torch.capture.blame import Blame
from tfdbg_cli.runtimes.torch.capture.names import ModuleNames, NamedNatives, is_readable
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.ops import Op
from tfdbg_cli.runtimes.torch.capture.reader import TorchReader
from tfdbg_cli.runtimes.torch.capture.special import current_rank
from tfdbg_cli.runtimes.torch.deferral.backlog import Backlog
from tfdbg_cli.runtimes.torch.deferral.op_log import OpLog
from tfdbg_cli.runtimes.torch.deferral.pattern import READ_OUT, Event, RunPattern
from tfdbg_cli.runtimes.torch.internals import is_profiler_enabled
from tfdbg_cli.runtimes.torch.profiler import Profiler
from tfdbg_cli.runtimes.torch.training.backward import BackwardTracer
from tfdbg_cli.runtimes.torch.training.figures import StepFigures
from tfdbg_cli.runtimes.torch.training.optimizer_step import OptimizerStep
from tfdbg_cli.runtimes.torch.training.reporter import StepReporter
from tfdbg_cli.runtimes.torch.training.results import Results
from tfdbg_cli.runtimes.torch.training.sites import CallSites
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.model import Role
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS
from tfdbg_cli.trace.run import RunKind, Runtime

OpHandler = Callable[[Op, Sequence[Any], Mapping[str, Any], FrameType | None], Any]

_NONFINITE_LOSS_NOTICE = "The loss went bad outside the wrapped call, before backward() began."
_LATER_BACKWARD_NOTICE = (
    "Forward ops outside the wrapped call, such as the loss's, were not seen, so their gradients have the line of "
    "backward(). To see them, wrap the training step, or run the script under tfdbg."
)


class Listener(Protocol):
    """Hears what the tracer hears, for an audit. Its own ops are not traced."""

    def op_starting(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> None: ...

    def model_called(self, module: torch.nn.Module, name: str) -> None: ...

    def backward_starting(self, roots: Sequence[torch.Tensor]) -> None: ...

    def backward_ended(self) -> None: ...

    def optimizer_starts(self, optimizer: torch.optim.Optimizer) -> None: ...


class ThreadTracer:
    """Holds all that one thread's hooks share, and starts and finishes its runs.

    In a script, runs end where the segmenter says. For a wrapped call, the wrapper calls `start` and `finish`.
    A hook calls any method that looks at tensors through `safely`, so that our ops are not traced and our bugs do not
    reach the program.
    """

    def __init__(
        self,
        runtime: Runtime,
        observer: Observer,
        in_script: bool,
        notices: Sequence[str] = (),
        segmenter: Segmenter | None = None,
        may_defer: bool = False,
    ) -> None:
        """With `may_defer`, a run that the observer wants only for its faults is traced through the Backlog."""
        self._may_defer = may_defer
        self.in_script = in_script
        self.segmenter: Segmenter = segmenter or Segmenter(lambda: self.reporter.holds_gradients())
        reader = TorchReader()
        self.builder = RunBuilder(runtime, observer, reader, self.segmenter, device_reader=reader)
        self.optimizer_step = OptimizerStep()
        self.operands = Operands(self.builder, self.optimizer_step)
        self.backlog = Backlog(self.operands)
        self.op_log = OpLog(self.backlog, self.operands.storages)
        self.pattern = RunPattern() if may_defer else None
        self.catch_up: Callable[[], None] | None = None  # set while repeated runs go by unheard
        self.results = Results(self.operands, self.backlog, lambda: self.module_depth > 0)
        self.backward = BackwardTracer(self.operands)
        self.reporter: StepReporter = StepReporter(self.operands, self.backward, self.results)
        self.blame = Blame(self.operands, self.backward, self.results)
        self.names = ModuleNames()
        self.figures = StepFigures(self.operands, self.backlog, self.names)
        self.sites = CallSites()
        self.profiler: Profiler | None = None
        self.listener: Listener | None = None
        self.busy = False  # while true, the hooks ignore what they see
        self.module_depth: int = 0
        self.backward_depth = 0
        self._notices = list(notices)  # for every run
        self.has_models = False  # whether the program has made a module with weights
        self._runs_finished = 0
        self._later_backward: str | None = None  # the label of a backward pass that came after its wrapped call

    def set_busy(self, busy: bool) -> None:
        self.busy = busy

    def while_busy(self, handle: OpHandler, op: Op, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        """Like `safely`, for the handler of an op: that also runs the op, whose exceptions must reach the program."""
        since = time.perf_counter() if self.profiler else 0.0
        self.busy = True
        try:
            return handle(op, args, kwargs, caller)
        finally:
            self.busy = False
            if since and self.profiler:
                self.profiler.spent(since)

    def safely(self, action: Callable[..., object], *args: Any) -> Any:
        """Do some of our own work, hidden from the hooks. If it raises, give up on the run and return None."""
        was_busy, self.busy = self.busy, True
        profiler, since = self.profiler, time.perf_counter()
        try:
            if self.catch_up:
                self.catch_up()
            return action(*args)
        except Exception as error:
            self.builder.give_up(error)
            return None
        finally:
            self.busy = was_busy
            if profiler and profiler is self.profiler and not was_busy:
                profiler.spent(since)

    def stop_repeating(self) -> None:
        """Call before the tracer hears of anything other than through `safely`."""
        if self.catch_up:
            self.safely(lambda: None)

    def model_made(self) -> None:
        self.has_models = True

    def find_models_and_optimizers(self) -> None:
        """Look in the program's variables: a debug() block may begin after the model and its optimizer were made."""
        kinds = {type(variable) for variables in user_variables() for variable in variables.values()}
        self.has_models = any(issubclass(kind, torch.nn.Module) for kind in kinds)
        self.reporter.find_optimizers()

    def start(self, label: str, feeds: NamedNatives = (), weights: NamedNatives = ()) -> None:
        """Start the open run. If it has started already, it only takes the weights, or a first call's feeds too."""
        builder, operands = self.builder, self.operands
        stored = {operands.declare(native, name, Role.WEIGHT): native for name, native in weights}
        if builder.started and self.segmenter.stage is not Stage.PREPARING:
            return
        stored |= {operands.declare(native, name, Role.FEED): native for name, native in feeds}
        if builder.started:
            builder.run.label = label
            return
        builder.run.rank = current_rank()
        builder.run.notices += self._notices
        for tensor in stored:
            tensor.write = tensor.overwrite
        builder.start(label, stored)
        self.backlog.is_open = self._may_defer and builder.plan.faults_only and self.needs_only_faults()
        self.op_log.begin_run()
        if builder.plan.profile:
            if is_profiler_enabled():
                builder.run.notice("This run was not profiled: the program is using torch's profiler itself.")
            else:
                self.profiler = Profiler(warm_up=not self._runs_finished)

    def begin_later_backward(self, label: str, stepping: bool) -> None:
        """It becomes a run only if the user steps through it or it goes wrong, so that call k stays run k."""
        self._later_backward = label
        self.builder.run.notice(_LATER_BACKWARD_NOTICE)
        if stepping:
            self.start(label)

    def finish(self, last: bool = False, error: BaseException | None = None) -> None:
        """End the open run. `last` says that no ops follow, and `error` is the exception that ended it, if any."""
        builder, run = self.builder, self.builder.run
        links, was_uneventful, ops = {}, False, self.segmenter.ops
        try:
            if self.profiler:
                profiler, self.profiler = self.profiler, None
                run.profile = profiler.finish()
            if self.backlog.is_open and (error or self._needs_trace()):
                self.backlog.close()
            was_uneventful = self.backlog.is_open and builder.watching and builder.plan.counts_repeats
            if isinstance(error, Exception):
                self.blame.explain(error)
            raised = isinstance(error, Exception)
            self.reporter.run_ending()
            self.results.use_replaced(self.all_weights())
            self.results.end_run(self.in_script, last, raised)
            self.figures.end_run(awaits_backward=not self.in_script and builder.watching)
            if not builder.started and self._is_worth_a_run(last):
                self.start(self._later_backward or "top-level code")
            if self.in_script and self.segmenter.stage in (Stage.BACKWARD, Stage.UPDATED):
                run.label = "training step"
        except Exception as own_error:
            builder.give_up(own_error)
        try:
            run.fetches = [tensor.name for tensor in run.results[:1]] or None
            self._runs_finished += builder.started
            watched = builder.watching
            links = builder.finish(self.operands.storages.nonfinite())
            if not watched:
                self.operands.storages.drop_links()
            if not self.in_script and run.kind is RunKind.TRAINING:
                step_is_open = self.segmenter.position[1] != run.step
                self.reporter.expect_update(self.all_weights() if step_is_open else ())
        finally:
            self.operands.storages.end_run(links)
            self.backlog.drop(outlived_by=self.backward.end_run())
            self.op_log.end_run(ops)
            if self.pattern:
                self.pattern.run_ended(run, was_uneventful)
            self.sites.end_run()
            self.blame.end_run()
            self._later_backward = None

    def _needs_trace(self) -> bool:
        """Whether the ops that were put off are needed after all, now that their run is over."""
        if self.results.needs_trace() or self.operands.storages.nonfinite():
            return True
        return self.op_log.awaits_backward(self.backward.differentiated)

    def _is_worth_a_run(self, last: bool) -> bool:
        """For ops that no run has claimed. After the last step they mostly print results, which needs no new stop."""
        run = self.builder.run
        if run.error or any(tensor.finite is False for tensor in run.results):
            return True
        if self._later_backward:
            return False
        if not (last and self._runs_finished):
            return bool(run.executions)
        return any(execution.node.kind in LINEAR_KINDS for execution in run.executions)

    def all_weights(self) -> Iterator[torch.Tensor]:
        for root in list(self.names.roots.values()):
            yield from (native for _, native in self.names.scan_weights(root))
        yield from self.backward.leaves.values()

    def before_top_level_op(self, event: events.TopLevelOp, reads_tensors: bool) -> None:
        """In a script, for an op outside any module, backward pass and optimizer."""
        if not self.optimizer_step.in_closure and self.segmenter.ends_run(event):
            self.finish()
        # Once there is a model, the run starts at its call, whose arguments are then the feeds.
        if reads_tensors and not (self.builder.started or self.has_models):
            self.start("top-level code")
        self.segmenter.report(event)

    def read_out(self, native: torch.Tensor) -> None:
        """The program has turned a tensor into Python numbers or text."""
        if not self.optimizer_step.is_updating:
            if not self.module_depth:
                if self.pattern:
                    self.pattern.hear(Event(READ_OUT, None, torch.is_grad_enabled()))
                self.segmenter.report(events.ValueRead())
                self.figures.value_read(native)
            if is_readable(native) and (native.is_floating_point() or native.is_complex()):
                self.results.use_all([native])

    @contextmanager
    def backward_pass(self, roots: Sequence[object], creates_graph: bool) -> Iterator[None]:
        outermost = not self.backward_depth
        if outermost:
            self.safely(self._before_backward, roots, creates_graph)
        self.backward_depth += 1
        try:
            # On an accelerator, autograd would otherwise call us from its own threads.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.backward_depth -= 1
            self.backward.end()
        if outermost:
            self.safely(self.use_gradients)
            if not (creates_graph or self.module_depth):
                self.safely(self.figures.backward_ended, roots, self.backward.leaves.values())
                if self.listener:
                    self.safely(self.listener.backward_ended)

    def _before_backward(self, roots: Sequence[object], creates_graph: bool) -> None:
        # Under create_graph=True the gradient feeds a later loss, as in a gradient penalty, so this is still forward.
        if not (creates_graph or self.module_depth):
            self.segmenter.report(events.Backward())
            if self.listener:
                self.listener.backward_starting(list(filter(is_readable, roots)))
        if self.builder.started:
            self.builder.run.place_in_job(*self.segmenter.position)
        elif not self._later_backward:
            self.start("training step")
        self.backward.begin(creates_graph)
        if creates_graph:  # its ops need their nodes at once, since a later pass will differentiate them
            self.backlog.close()
        if self.builder.watching:
            for root in filter(is_readable, roots):
                self.results.use_loss(root)
        if self._later_backward and self.results.any_nonfinite():
            self.builder.run.notice(_NONFINITE_LOSS_NOTICE)

    def use_gradients(self) -> None:
        if not self.builder.watching:
            return
        for leaf in self.backward.leaves.values():
            if is_readable(leaf.grad):
                self.backlog.put_off(partial(self._use_gradient, id(leaf)), leaf.grad, leaf)

    def _use_gradient(self, weight_id: int, gradient: torch.Tensor, weight: torch.Tensor) -> None:
        self.backward.tag(self.results.use_gradient(weight_id, gradient), weight)

    def gradients_returned(self, inputs: Sequence[object], gradients: Sequence[object]) -> None:
        """For `autograd.grad`, which returns the gradients where `backward` stores them."""
        if not self.builder.watching:
            return
        self.backlog.catch_up()
        for source, gradient in zip(inputs, gradients, strict=False):
            if is_readable(source) and is_readable(gradient):
                tensor = self.operands.tensor(gradient) if self.module_depth else self.results.use(gradient)
                self.backward.tag(tensor, source)

    def optimizer_starts(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if has_closure and self.in_script and not self.optimizer_step.in_closure:
            event = events.ClosureStep(id(optimizer))
            if self.segmenter.ends_run(event):
                self.finish()
            self.segmenter.report(event)
        self.reporter.optimizer_starts(optimizer)
        if not self.builder.started:
            self.start("training step")
        if self.segmenter.stage is not Stage.UPDATED and self.results.met_nonfinite:
            self.use_gradients()
        self.figures.optimizer_starts(optimizer)
        if self.listener:
            self.listener.optimizer_starts(optimizer)
        self.optimizer_step.begin(optimizer)

    def optimizer_ends(self) -> None:
        self.optimizer_step.end()
        self.segmenter.report(events.Update())

    def needs_only_faults(self) -> bool:
        """Whether nobody will ask about ops that go well."""
        plan = self.builder.plan
        return not (self.builder.reporting or plan.strict or plan.profile)
