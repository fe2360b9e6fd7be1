"""Receives one thread's eager ops, reports them to the segmenter, and says what each run's results are.

A run is a training step: the ops that prepare a batch, a tape, its gradients, the update, and whatever follows until
the program prepares the next batch. Set-up joins the first step. The ops between calls of graphs make no run unless the
program reads a NaN from them, so that the k-th step is run k however it is written.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported, causes, describe_exception
from tfdbg_cli.runtimes.eager.builder import RunBuilder, eager_runtime
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.runtimes.steps.events import (
    Backward,
    OptimizerSeen,
    TapeOpened,
    TopLevelOp,
    Update,
    VariableWritten,
)
from tfdbg_cli.runtimes.steps.segmenter import Stage
from tfdbg_cli.runtimes.tensorflow import internals, kernels, variables
from tfdbg_cli.runtimes.tensorflow.eager.inlining import call_inline
from tfdbg_cli.runtimes.tensorflow.eager.ops import READER, EagerOps, phase_for
from tfdbg_cli.runtimes.tensorflow.eager.results import excuse_skipped_step, module_outputs, unread
from tfdbg_cli.runtimes.tensorflow.flops import count_flops
from tfdbg_cli.runtimes.tensorflow.graph.call import RUNTIME
from tfdbg_cli.runtimes.tensorflow.graph.taps import Invoke
from tfdbg_cli.runtimes.tensorflow.graph.tracer import GraphTracer
from tfdbg_cli.runtimes.tensorflow.graph.training import update_count
from tfdbg_cli.runtimes.tensorflow.internals import (
    AtomicFunction,
    Attrs,
    EagerTensor,
    Handle,
    dtype_enum,
)
from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.model import Execution, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.ops.tensorflow import op_kind_of
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.run import RunKind
from tfdbg_cli.trace.values import is_inexact

EAGER_RUNTIME = eager_runtime(RUNTIME)

_COMPUTING = (ELEMENTWISE_KINDS - {OpKind.CAST}) | {
    *(OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE, OpKind.MATMUL, OpKind.CONVOLUTION)
}
Execute = Callable[[Sequence[EagerTensor]], list[EagerTensor] | None]  # runs the op on these inputs
_TIMED = "The time of each eager op's call into TensorFlow"


@dataclass
class _OpenRun:
    """What has been gathered for the open run."""

    results: set[Tensor] = field(default_factory=set)
    timings: list[Timing] = field(default_factory=list)
    raised: Exception | None = None  # by the latest op that failed


class ThreadTracer:
    """Traces the eager code of the thread that made it. The hooks call it with that thread unwatched.

    Each op runs exactly once, and its exception passes through. If tracing an op fails, the run gets a notice and the
    program goes on. The owner must call `end`, since no later op will end the last run.
    """

    def __init__(self, graphs: GraphTracer) -> None:
        self._segmenter = graphs.segmenter
        self.builder = RunBuilder(EAGER_RUNTIME, graphs.observer, READER, self._segmenter)
        self.ops = EagerOps(self.builder, graphs)
        self.forward: Node | None = None  # the op whose gradient is being taken
        self.last_node: Node | None = None
        self.requested_name: Sequence[object] = (None, None)  # the next op's type, and the name that the program gave
        self._graphs, self._figures = graphs, graphs.figures
        self._open = _OpenRun()
        self._call_label: str | None = None  # of the wrapped function that is running
        self._taped_runs = 0
        self._backward_depth = 0  # how many calls of `tape.gradient` are in progress
        self._has_run = False
        self._has_read_update_count = False

    @property
    def in_call(self) -> bool:
        """Whether a wrapped function is running. Only its return, or `tfdbg_cli.step()`, ends its run."""
        return self._call_label is not None

    @property
    def in_step(self) -> bool:
        """Whether a graph that is called now is a part of the open run, whatever the segmenter would say."""
        return bool(self.in_call or self._backward_depth or internals.is_tape_recording())

    @property
    def only_feeds_graphs(self) -> bool:
        """Whether every step so far has been a call of a graph, and no eager run is open."""
        return bool(self._graphs.runs) and not (self._taped_runs or self.builder.started or self.in_call)

    def op(
        self,
        op: str,
        natives: Sequence[EagerTensor],
        attrs: Attrs,
        caller: FrameType,
        execute: Execute,
    ) -> list[EagerTensor] | None:
        """Run one eager op by calling `execute`, and add it to the open run. Returns its outputs."""
        results = self._trace_op(op, natives, attrs, caller, execute)
        if self._figures.awaits_rate:
            self._measure(self._figures.op_ran, op, natives, results or ())
        return results

    def _trace_op(
        self, op: str, natives: Sequence[EagerTensor], attrs: Attrs, caller: FrameType, execute: Execute
    ) -> list[EagerTensor] | None:
        builder, ops = self.builder, self.ops
        self.last_node = None
        if op == "DestroyResourceOp":  # the garbage collector runs it, at any moment
            return execute(natives)
        stack = capture_stack(caller)
        self._report_op(op, natives, stack)
        execution = None
        try:
            natives = [ops.current(native) for native in natives]
            if builder.watching and self._is_traced(op, natives):
                inputs, values = ops.operands(op, natives)
                execution = Execution(ops.node(self._name_for(op), op, attrs, values, stack, self.forward), inputs)
                execution.node.phase = self._phase(inputs, stack)
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            pass  # a variable that has no value yet
        except Exception as error:
            builder.give_up(error)
        if execution is None:
            return execute(natives)
        start = time.perf_counter()
        try:
            results = execute(natives)
        except Exception as error:
            self._open.raised = error
            ops.add_failure(execution, values, error)
            raise
        if builder.plan.profile:
            name, took = execution.node.name, time.perf_counter() - start
            self._open.timings.append(Timing(name, op, (name,), start * 1e6, took * 1e6))
        try:
            if not any(dtype_enum(native) in kernels.OPAQUE_TYPES for native in results or ()):
                ops.add(execution, attrs, natives, values, results)
                self.last_node = execution.node
        except Exception as error:
            builder.give_up(error)
        return results

    def function(
        self,
        function: AtomicFunction,
        natives: Sequence[EagerTensor],
        caller: FrameType,
        invoker: Callable[[Sequence[EagerTensor]], Invoke],
    ) -> list[EagerTensor]:
        """Call a `tf.function`: inside the open run if it is a part of that step, and otherwise as a run of its own."""
        builder, segmenter = self.builder, self._segmenter
        natives = [self.ops.current(native) for native in natives]
        invoke = invoker(natives)
        in_step = self.in_step
        if not in_step and (segmenter.is_past_update or not builder.started or builder.full):
            prelude = self.end_before_graph_call()
            return self._graphs.drive(self._graphs.function_call(function, natives, invoke), prelude)
        if not builder.started:
            self._start(self._call_label or "eager ops")
        name = internals.function_label(function)
        node = builder.node(name, "StatefulPartitionedCall", OpKind.OTHER, capture_stack(caller))
        call = self._graphs.function_call(function, natives, invoke, f"{node.name}/")
        if not self._backward_depth:
            segmenter.report(call.step_event(sees_later_updates=False))
        call.begin(builder.run, builder.plan if builder.watching else Plan())
        call.position = segmenter.position
        try:
            results = call_inline(call, node, builder, self.ops) if builder.watching else call.run()
        except Exception as error:
            self._open.raised = error
            raise
        health = self._measure(call.health, results)
        builder.run.health = builder.run.health or health
        if builder.plan.profile:
            with suppress(Unsupported):
                self._open.timings += call.profile().timings
        if not in_step and not segmenter.has_tape:  # set-up has started the run, and this call is the first step
            builder.run.label = name
            self._add_results(results)
            self.close()
        elif not in_step:
            with suppress(Unsupported):
                if call.program().written:
                    segmenter.report(VariableWritten())
        return results

    def end_before_graph_call(self) -> Sequence[Execution]:
        """End the open run. If it never started, returns its ops, which prepared the graph's call."""
        if self.in_call:
            return ()
        executions = () if self.builder.started else self.builder.run.executions
        if self.builder.started or executions:
            self.close()
        return executions

    def tape_opens(self, caller: FrameType) -> None:
        if self.in_step:
            return
        event = TapeOpened(capture_stack(caller).site())
        if self._segmenter.ends_run(event):
            self.close()
        if not self._segmenter.has_tape:
            self._segmenter.report(event)
            self._taped_runs += 1
            self.builder.run.label = f"training step {self._taped_runs}"
            if not self.builder.started:
                self._start(self.builder.run.label)

    @contextmanager
    def differentiating(self, targets: Sequence[EagerTensor]) -> Iterator[None]:
        self._add_results(targets)
        self._segmenter.report(Backward())
        self._backward_depth += 1
        try:
            yield
        finally:
            self._backward_depth -= 1

    def differentiated(
        self,
        targets: Sequence[EagerTensor],
        sources: Sequence[EagerTensor],
        gradients: Sequence[EagerTensor | tf.IndexedSlices | None],
    ) -> None:
        run = self.builder.run
        run.health = self._measure(self._figures.of_tape, targets, sources, gradients, run.health)
        for source, gradient in zip(sources, gradients, strict=True):
            native = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            if isinstance(tensor := self.ops.identities.get(native), Tensor) and tensor.producer:
                known = self.ops.identities.get(source)
                tensor.role, tensor.gradient_of = Role.GRADIENT, known if isinstance(known, Tensor) else None
                self._add_results([native])

    def read(self, native: EagerTensor) -> EagerTensor:
        """Note that the program reads a tensor's numbers into Python. Returns the tensor to read them from."""
        native = self.ops.current(native)
        if not self._backward_depth and self.ops.identities.get(native) is not None:
            self._add_results([native])
            if self.ops.nonfinite and self._is_implicit() and self._has_nonfinite_result():
                self.close()
        return native

    def begin_call(self, label: str, arguments: Mapping[str, EagerTensor]) -> None:
        """Start the run of a wrapped function, whose tensor arguments are given by name."""
        self.end_before_graph_call()
        self._call_label = label
        feeds = {self.ops.tensor_of(native, name, Role.FEED): native for name, native in arguments.items()}
        self._start(label, feeds)

    def end_call(self, returned: Sequence[EagerTensor]) -> None:
        self._add_results(returned)
        tensors = map(self.ops.identities.get, returned)
        self.builder.run.fetches = [tensor.name for tensor in tensors if isinstance(tensor, Tensor)]
        self.close()

    def end(self, error: BaseException | None) -> None:
        """Finish the last run. `error` is the exception that ended the program or the wrapped call, if any."""
        builder = self.builder
        if error is not None and self._open.raised in causes(error):
            builder.run.fail(error)
        elif self._is_implicit() and not builder.run.results:
            builder.run.results += unread([tensor for _, tensor in self.ops.nonfinite], builder.run.executions)
        is_only_work = builder.run.executions and not (self._has_run or self._graphs.runs)
        if not builder.started and (is_only_work or builder.run.error or self._has_nonfinite_result()):
            self._start("eager ops")
        self.close()

    def end_step(self) -> None:
        """The program has called `tfdbg_cli.step()`. The segmenter hears of that by itself, just afterwards."""
        if self._segmenter.position[0] is RunKind.INFERENCE:  # the program trains in some way that needs no tape
            self._segmenter.report(Update())
        self._finish_run()

    def close(self) -> None:
        """End the open run, and with it any call of a wrapped function."""
        try:
            self._finish_run()
        finally:
            self._call_label = None

    def _finish_run(self) -> None:
        builder, ops, gathered = self.builder, self.ops, self._open
        run, nonfinite = builder.run, ops.nonfinite
        if nonfinite:
            outputs = module_outputs([tensor for _, tensor in nonfinite], run.executions)
            run.results += [tensor for tensor in outputs if tensor not in run.results and not self.in_call]
        if not builder.started and self._has_nonfinite_result():
            self._start("eager ops")
        if self._segmenter.is_past_update:
            self._measure(self._figures.updated)
        excuse_skipped_step(run.results, run.executions)
        run.results += [tensor for tensor in ops.updated.values() if tensor not in gathered.results]
        if builder.started and builder.plan.profile:
            count_flops(run.executions)
            spent = sum(timing.duration_us for timing in gathered.timings)
            run.profile = Profile(spent, gathered.timings, _TIMED, warm_up=not self._has_run)
        self._has_run |= builder.started
        self._open = _OpenRun()
        ops.renew()
        ops.identities.finish(builder)
        for native, tensor in nonfinite:
            if isinstance(link := ops.identities.get(native()), NonfiniteLink) and tensor.cached_value is not None:
                self._graphs.lineage.remember(tensor.name, tensor.cached_value, link)

    def _report_op(self, op: str, natives: Sequence[EagerTensor], stack: RawStack) -> None:
        """Tell the segmenter of an op that is about to run, and end or start a run if the op calls for it."""
        builder, segmenter = self.builder, self._segmenter
        if self._backward_depth:
            return
        if self.in_call:
            if not builder.started:  # `tfdbg_cli.step()` has ended the call's last run
                self._start(self._call_label or "eager ops")
        elif segmenter.stage is not Stage.FORWARD:
            event = TopLevelOp(stack.site(), run_is_full=builder.full)
            if segmenter.ends_run(event):
                self.close()
            segmenter.report(event)
            if not (builder.started or self._taped_runs or self._graphs.runs) and _begins_work(op, natives, stack):
                self._start("eager ops")
        if variables.writes_variable(op):
            segmenter.report(VariableWritten())
            if not self._has_read_update_count and segmenter.position[0] is RunKind.TRAINING:
                self._report_update_count(natives[0])

    def _report_update_count(self, handle: Handle) -> None:
        """If the variable is an optimizer's count, which a checkpoint may have restored, steps go on from it."""
        with suppress(Exception):  # the variable may have no value yet, and the program's op must still run
            if internals.UPDATE_COUNTER.fullmatch(internals.variable_name(handle) or ""):
                count = kernels.to_value(variables.read(handle, internals.variable_dtype(handle)))
                self._segmenter.report(OptimizerSeen(update_count([count])))
                self._has_read_update_count = True

    def _measure(self, action: Callable[..., StepHealth | None], *arguments: object) -> StepHealth | None:
        """Work on the health figures, whose failure must not reach the program."""
        try:
            return action(*arguments)
        except Exception as error:
            self.builder.run.notice(f"This run's health figures could not be measured: {describe_exception(error)}")
            return None

    def _name_for(self, op: str) -> str:
        named, name = self.requested_name
        return name.strip("/") or op if named == op and isinstance(name, str) else op

    def _start(self, label: str, feeds: Mapping[Tensor, EagerTensor] | None = None) -> None:
        self.builder.run.notices += self._graphs.notices
        self.builder.start(label, feeds)

    def _is_traced(self, op: str, natives: Sequence[EagerTensor]) -> bool:
        """Whether an op belongs in the trace.

        Ops on iterators and tables do not, so what they give is shown as a feed. Nor does a variable's first
        assignment, which is shown as a weight, unless it is an update or stores a non-finite value that we saw being
        made.
        """
        if not variables.uses_variable(op):
            return all(dtype_enum(native) not in kernels.OPAQUE_TYPES for native in natives)
        if op not in variables.OVERWRITERS or self.ops.identities.get(natives[0]) is not None:
            return True
        source = self.ops.identities.get(natives[1])
        is_nonfinite = isinstance(source, NonfiniteLink) or (source and source.producer and source.finite is False)
        return bool(is_nonfinite or self._segmenter.is_past_backward)

    def _phase(self, inputs: Sequence[Tensor], stack: RawStack) -> Phase:
        if self._backward_depth:
            return Phase.BACKWARD
        is_after = self._segmenter.is_past_backward and not internals.is_tape_recording()
        return phase_for(inputs, stack) if is_after else Phase.FORWARD

    def _add_results(self, natives: Sequence[EagerTensor]) -> None:
        if not self.builder.watching:
            return
        for native in map(self.ops.current, natives):
            tensor = self.ops.tensor_of(native)
            if tensor not in self._open.results and tensor.role is not Role.CONSTANT:
                self._open.results.add(tensor)
                self.builder.result(tensor, native)

    def _is_implicit(self) -> bool:
        """Whether the open run has neither a tape nor a wrapped call to say where it ends."""
        return not (self._segmenter.has_tape or self.in_call)

    def _has_nonfinite_result(self) -> bool:
        return any(tensor.finite is False for tensor in (*self.builder.run.results, *self.ops.updated.values()))


def _begins_work(op: str, natives: Sequence[EagerTensor], stack: RawStack) -> bool:
    """Whether the op does arithmetic on floats, other than to draw a variable's first value."""
    if op_kind_of(op) not in _COMPUTING or not any(is_inexact(native.dtype.name) for native in natives):
        return False
    return not any(code.co_name in internals.INITIALIZING_FUNCTIONS for code in stack[::2])
