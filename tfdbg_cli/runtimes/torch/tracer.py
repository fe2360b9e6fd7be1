"""One thread's view of a program: its runs, and the module calls, backward passes and updates that shape them."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tfdbg_cli.core.errors import causes, describe_exception
from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.torch.capture.devices import Checks
from tfdbg_cli.runtimes.torch.capture.failures import refusal_behind
from tfdbg_cli.runtimes.torch.capture.names import Names, Root, is_readable, named_arguments, named_tensors
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.reader import TorchReader
from tfdbg_cli.runtimes.torch.capture.special import current_rank
from tfdbg_cli.runtimes.torch.profiler import Profiler
from tfdbg_cli.runtimes.torch.training.backward import Backward
from tfdbg_cli.runtimes.torch.training.results import Results
from tfdbg_cli.runtimes.torch.training.sites import Sites
from tfdbg_cli.runtimes.torch.training.steps import Stage, Steps
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.model import Execution, Node, Phase, Role
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.run import Runtime

Named = Sequence[tuple[str, torch.Tensor]]

_ANOMALY = re.compile(r"Function '.*' returned nan values")
_BAD_LOSS_NOTICE = "The loss went bad outside the wrapped call, before backward() began."
_FOLLOWING_NOTICE = (
    "Forward ops outside the wrapped call, such as the loss's, were not seen, so their gradients have the line of "
    "backward(). To see them, wrap the training step, or run the script under tfdbg."
)


class ThreadTracer:
    """In a script it finds the runs itself; for a wrapped call, the wrapper starts and finishes them."""

    def __init__(self, runtime: Runtime, observer: Observer, in_script: bool) -> None:
        self.in_script = in_script
        self.builder = RunBuilder(runtime, observer, TorchReader())
        self.operands = Operands(self.builder, Checks(self.builder))
        self.results = Results(self.operands)
        self.backward = Backward(self.operands)
        self.steps = Steps(self._is_accumulating)
        self.names = Names()
        self.sites = Sites()
        self.profiler: Profiler | None = None
        self.notices: list[str] = []  # for every run from now on
        self.busy = False  # while true, ops are our own, or a forked child's
        self.has_models = False  # whether the program has made a module with weights
        self.depth = 0  # of module calls
        self.in_backward = 0
        self.optimizer_stack: RawStack | None = None  # where the optimizer that is stepping was called
        self.in_closure = False
        self.cleared_gradients = False
        self.failure: Execution | None = None
        self._failed_scopes: tuple[int, str] | None = None  # an exception's identity, and where it was raised
        self._finished = 0
        self._following: str | None = None  # the label of a backward pass that came after its wrapped call

    def safely(self, action: Callable[..., object], *args: Any) -> Any:
        """Do some of our own work: unseen by the dispatch mode, and no danger to the program. None if it fails."""
        was_busy, self.busy = self.busy, True
        profiler, since = self.profiler, time.perf_counter()
        try:
            return action(*args)
        except Exception as error:
            self.builder.give_up(error)
            return None
        finally:
            self.busy = was_busy
            if profiler and profiler is self.profiler and not was_busy:
                profiler.spent(since)

    def start(self, label: str, feeds: Named = (), weights: Named = ()) -> None:
        builder, operands = self.builder, self.operands
        stored = {operands.declare(native, name, Role.WEIGHT): native for name, native in weights}
        if builder.started and self.steps.stage is not Stage.OPENING:
            return
        stored |= {operands.declare(native, name, Role.FEED): native for name, native in feeds}
        if builder.started:
            builder.run.label = label
            return
        if operands.checks.engaged:
            operands.checks.submit(list(stored.items()), lambda *natives: None)
        operands.checks.flush()
        builder.run.rank = current_rank()
        builder.run.notices += self.notices
        for tensor in stored:
            tensor.write = tensor.overwrite
        builder.start(label, stored)
        if builder.plan.profile:
            if torch.autograd._profiler_enabled():
                builder.run.notice("This run was not profiled: the program is using torch's profiler itself.")
            else:
                self.profiler = Profiler(warm_up=not self._finished)

    def follow(self, label: str, stepping: bool) -> None:
        """So that call k stays run k, a later backward pass is a run only if it is stepped through, or goes wrong."""
        self._following = label
        self.builder.run.notice(_FOLLOWING_NOTICE)
        if stepping:
            self.start(label)

    def finish(self, last: bool = False, error: BaseException | None = None) -> None:
        builder, run, steps = self.builder, self.builder.run, self.steps
        links = {}
        try:
            if self.profiler:
                profiler, self.profiler = self.profiler, None
                run.profile = profiler.finish()
            if isinstance(error, Exception):
                self._blame(error)
            raised = isinstance(error, Exception)
            self.results.use_replaced(self._all_weights())
            self.results.settle(self.in_script, last, raised)
            if not builder.started and self._is_worth_a_run(last):
                self.start(self._following or "top-level code")
            if self.in_script and steps.stage in (Stage.BACKWARD, Stage.UPDATED):
                run.label = "training step"
        except Exception as ours:
            builder.give_up(ours)
        try:
            run.fetches = [tensor.name for tensor in run.results[:1]] or None
            self._finished += builder.started
            watched = builder.watching
            links = builder.finish(self.operands.storages.nonfinite())
            if not watched:
                self.operands.storages.drop_links()
        finally:
            self.operands.storages.end_run(links)
            self.backward.end_run()
            self.sites.end_run()
            steps.renew()
            self.failure, self._following, self.cleared_gradients = None, None, False

    def _is_worth_a_run(self, last: bool) -> bool:
        """What follows the last step is mostly a look at its results, and no reason to stop the user again."""
        run = self.builder.run
        if run.error or any(tensor.finite is False for tensor in run.results):
            return True
        if self._following:
            return False
        if not (last and self._finished):
            return bool(run.executions)
        return any(each.node.kind in (OpKind.MATMUL, OpKind.CONVOLUTION) for each in run.executions)

    def _all_weights(self) -> Iterator[torch.Tensor]:
        for root in list(self.names.roots.values()):
            yield from (native for _, native in self.names.survey(root))
        yield from self.backward.leaves.values()

    def _blame(self, error: Exception) -> None:
        builder = self.builder
        if self.failure and any(describe_exception(each) == self.failure.error for each in causes(error)):
            builder.run.fail(error)
        elif _ANOMALY.match(str(error)) and self.results.use_last_bad():
            builder.run.notice(f"torch's anomaly detection then raised: {error}")
        elif (refusal := refusal_behind(error)) and (rejected := refusal.rejected_nans()):
            self.use(rejected)
            builder.run.notice(f"{refusal.op} then rejected the NaN, and raised {type(error).__name__}.")
        elif refusal:
            scopes = self._failed_scopes[1] if self._failed_scopes and self._failed_scopes[0] == id(error) else ""
            in_backward = refusal.op == "backward"
            known = not in_backward and hasattr(torch.ops.aten, refusal.op)
            node = Node(builder.unique(scopes + refusal.op), "aten." * known + refusal.op, stack=refusal.stack)
            node.phase = Phase.BACKWARD if in_backward else Phase.FORWARD
            if refusal.grad_node:
                node = self.backward.refusing(refusal.grad_node)
            inputs = [self.operands.tensor(native) for native in refusal.operands]
            self.operands.checks.flush()
            builder.add(Execution(node, inputs, error=describe_exception(error)), refusal.operands, [])
            builder.run.fail(error)
        elif builder.started:
            builder.run.notice(f"The program raised {describe_exception(error)}")
        self._failed_scopes = None

    def _is_accumulating(self) -> bool:
        kept = any(leaf.grad is not None for leaf in self.backward.leaves.values())
        return kept and not self.cleared_gradients and not self.results.any_bad()

    def call_module(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        outermost = not (self.depth or self.in_backward)
        root, counts = (outermost and self.safely(self._before_outermost, module, args, kwargs)) or (None, True)
        scoped = self.names.enter(module, root, offset=3)
        self.depth += counts
        self.results.inside_module = self.depth > 0
        try:
            result = call(module, *args, **kwargs)
        except Exception as error:
            if not self._failed_scopes or self._failed_scopes[0] != id(error):
                self._failed_scopes = id(error), thread_scopes.prefix
            raise
        finally:
            self.depth -= counts
            self.results.inside_module = self.depth > 0
            self.names.leave(scoped)
        if root and self.in_script:
            self.safely(self._after_outermost, result, counts)
        return result

    def _before_outermost(self, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Root | None, bool]:
        """The module's root, and whether the call counts: a loss or a transform is part of the code around it."""
        stack = capture_stack()
        site = stack.site()
        if self.sites.is_setup(site, stack):  # a constructor that tries a layer out
            return None, False
        root = self.names.root(module)
        weights = self.names.survey(root) if root.name else []
        if any(type(native) is not torch.Tensor for _, native in weights):  # parameters, not only buffers
            self.has_models = True
        elif self.has_models and root.name:
            for name, native in weights:
                self.operands.name(native, name, Role.WEIGHT)
            return root, False
        if not self.in_closure:
            self.optimizer_stack = self.operands.optimizer = None  # if its step raised
        if not self.in_script:
            for name, native in weights if self.builder.watching else ():
                self.operands.declare(native, name, Role.WEIGHT)
            return root, True
        steps, feeds = self.steps, named_arguments(module.forward, args, kwargs)
        takes_graph = any(native.grad_fn for _, native in feeds)
        records_graph = torch.is_grad_enabled() or _is_inside_function()
        if not self.in_closure and steps.ends_at_module(id(module), site, takes_graph, records_graph):
            self.finish()
        training = steps.trains and records_graph and module.training
        self.start("training step" if training else f"{root.name}()", feeds, weights)
        steps.saw_module(id(module), site)
        return root, True

    def _after_outermost(self, result: object, counts: bool) -> None:
        outputs = [native for _, native in named_tensors("output", result)]
        self.use(outputs)
        self.results.use_replaced(self._all_weights())
        if counts and not self.in_closure:
            self.steps.module_returned(any(native.requires_grad for native in outputs) or _is_inside_function())
            if self.steps.stage is Stage.RESTING and self.results.any_bad():
                self.finish()

    def use(self, natives: Sequence[torch.Tensor]) -> None:
        for native in natives if self.builder.watching else ():
            self.results.use(native)

    def read_out(self, native: torch.Tensor) -> None:
        """The program has turned a tensor into Python numbers or text."""
        if self.optimizer_stack is None or self.in_closure:
            self.steps.read_out |= not self.depth
            if is_readable(native) and (native.is_floating_point() or native.is_complex()):
                self.use([native])

    @contextmanager
    def backward_pass(self, roots: Sequence[Any], creates_graph: bool) -> Iterator[None]:
        outermost = not self.in_backward
        if outermost:
            self.safely(self._before_backward, roots, creates_graph)
        self.in_backward += 1
        try:
            # On an accelerator, autograd would otherwise call us from its own threads.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.in_backward -= 1
            self.backward.end()
        if outermost:
            self.safely(self._use_gradients)

    def _before_backward(self, roots: Sequence[Any], creates_graph: bool) -> None:
        if not (self.builder.started or self._following):
            self.start("training step")
        self.backward.begin(creates_graph)
        # With a graph of its own, a gradient is an ingredient of the loss.
        if not (creates_graph or self.depth):
            self.steps.trains, self.steps.stage, self.cleared_gradients = True, Stage.BACKWARD, False
        for root in roots if self.builder.watching else ():
            if is_readable(root):
                self.results.use_loss(root)
        if self._following and self.results.any_bad():
            self.builder.run.notice(_BAD_LOSS_NOTICE)

    def _use_gradients(self) -> None:
        for leaf in self.backward.leaves.values() if self.builder.watching else ():
            if is_readable(leaf.grad):
                self.backward.tag(self.results.use_gradient(leaf, leaf.grad), leaf)

    def gradients_returned(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        for source, gradient in zip(inputs, gradients, strict=False) if self.builder.watching else ():
            if is_readable(source) and is_readable(gradient):
                tensor = self.operands.tensor(gradient) if self.depth else self.results.use(gradient)
                self.backward.tag(tensor, source)

    def optimizer_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.builder.started:
            self.start("training step")
        if self.steps.stage is not Stage.UPDATED and self.results.tainted:
            self._use_gradients()
        self.optimizer_stack, self.operands.optimizer = capture_stack(), optimizer

    def needs_only_faults(self) -> bool:
        """Whether nobody will ask about ops that go well."""
        plan = self.builder.plan
        return not (self.builder.reporting or plan.strict or plan.profile)

    def optimizer_ends(self) -> None:
        self.optimizer_stack = self.operands.optimizer = None
        self.steps.stage = Stage.UPDATED


def _is_inside_function() -> bool:
    """A custom Function, such as a reentrant checkpoint, runs with gradients off and is differentiated all the same."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
