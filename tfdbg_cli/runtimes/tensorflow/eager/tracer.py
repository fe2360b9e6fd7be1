"""Cuts one thread's eager ops into runs, and says what each run's results are.

A run is a training step: the ops that prepare a batch, a tape, its gradients, the update, and whatever follows until
the program prepares the next batch. Set-up joins the first step. Between calls of graphs, ops make no run unless the
program reads a NaN from them, so that the k-th step is run k however it is written.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from tfdbg_cli.core.errors import Unsupported, causes
from tfdbg_cli.runtimes.eager.builder import RunBuilder, eager_runtime
from tfdbg_cli.runtimes.links import Link
from tfdbg_cli.runtimes.tensorflow import kernels, variables
from tfdbg_cli.runtimes.tensorflow.eager.inlining import call_inline
from tfdbg_cli.runtimes.tensorflow.eager.ops import READER, EagerOps, phase_for
from tfdbg_cli.runtimes.tensorflow.eager.results import excuse_skipped_step, module_outputs, unread
from tfdbg_cli.runtimes.tensorflow.graph.call import RUNTIME
from tfdbg_cli.runtimes.tensorflow.graph.function_call import Invoke, name_of
from tfdbg_cli.runtimes.tensorflow.graph.graphs import Graphs
from tfdbg_cli.runtimes.tensorflow.profiler import count_flops
from tfdbg_cli.trace.model import Execution, Node, Phase, Role, Tensor
from tfdbg_cli.trace.op_kind import ELEMENTWISE_KINDS, OpKind
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.tensorflow_ops import op_kind_of
from tfdbg_cli.trace.values import is_inexact

EAGER_RUNTIME = eager_runtime(RUNTIME)

_COMPUTING = (ELEMENTWISE_KINDS - {OpKind.CAST}) | {
    *(OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE, OpKind.MATMUL, OpKind.CONVOLUTION)
}
_SET_UP = frozenset(
    {"random_uniform", "random_normal", "truncated_normal", "build_wrapper", "add_weight", "_variable_call"}
    | {"stateless_random_uniform", "stateless_random_normal", "stateless_truncated_normal"}
)
_TIMED = "The time of each eager op's call into TensorFlow"


@dataclass
class _Progress:
    """How far the open run has got."""

    is_call: bool = False  # of a wrapped function: nothing but its return ends it
    tape_site: tuple[int, ...] | None = None
    preparation: set[tuple[int, ...]] = field(default_factory=set)  # the sites of the ops before the tape
    differentiated: bool = False
    updated: bool = False
    results: set[Tensor] = field(default_factory=set)
    timings: list[Timing] = field(default_factory=list)
    raised: Exception | None = None  # by the latest op that failed


class ThreadTracer:
    def __init__(self, graphs: Graphs) -> None:
        self.builder = RunBuilder(EAGER_RUNTIME, graphs.observer, READER)
        self.ops = EagerOps(self.builder, graphs)
        self.forward: Node | None = None  # the op whose gradient is being taken
        self.last_node: Node | None = None
        self.naming: Sequence[Any] = (None, None)  # an op that is about to run, and the name that the program gave it
        self._graphs = graphs
        self._progress = _Progress()
        self._steps = 0
        self._gradients = 0  # being taken now
        self._ran = False

    def op(self, op: str, natives: Sequence[Any], attrs: Any, execute: Callable[[Sequence[Any]], Any]) -> Any:
        builder, ops = self.builder, self.ops
        self.last_node = None
        if op == "DestroyResourceOp":  # whenever the garbage collector pleases
            return execute(natives)
        stack = capture_stack(sys._getframe(2))
        self._place(op, natives, stack)
        execution = None
        try:
            natives = [ops.current(each) for each in natives]
            if builder.watching and self._is_recorded(op, natives):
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
            self._progress.raised = error
            ops.add_failure(execution, values, error)
            raise
        if builder.plan.profile:
            name, took = execution.node.name, time.perf_counter() - start
            self._progress.timings.append(Timing(name, op, (name,), start * 1e6, took * 1e6))
        try:
            if not any(each._datatype_enum() in kernels.OPAQUE_TYPES for each in results or ()):
                ops.add(execution, attrs, natives, values, results)
                self.last_node = execution.node
        except Exception as error:
            builder.give_up(error)
        return results

    def function(self, function: Any, natives: Sequence[Any], invoker: Callable[[Sequence[Any]], Invoke]) -> list[Any]:
        builder, progress = self.builder, self._progress
        natives = [self.ops.current(each) for each in natives]
        invoke = invoker(natives)
        in_step = self.in_step
        if not in_step and (progress.updated or not builder.started or builder.full):
            prelude = self.make_way()
            return self._graphs.drive(self._graphs.function_call(function, natives, invoke), prelude)
        if not builder.started:
            self._start("eager ops")
        name = name_of(function)
        node = builder.node(name, "StatefulPartitionedCall", OpKind.OTHER, capture_stack(sys._getframe(2)))
        call = self._graphs.function_call(function, natives, invoke, f"{node.name}/")
        try:
            results = call_inline(call, node, builder, self.ops) if builder.watching else call.run()
        except Exception as error:
            progress.raised = error
            raise
        if builder.plan.profile:
            with suppress(Unsupported):
                progress.timings += call.profile().timings
        if not in_step and progress.tape_site is None:  # set-up that began to compute, and now the first step
            builder.run.label = name
            self._use(results)
            self.close()
        elif not in_step and progress.differentiated:
            with suppress(Unsupported):
                progress.updated = bool(call.program().written)
        return results

    def make_way(self) -> Sequence[Execution]:
        """Before a graph's run. Returns the ops that led up to it and made no run of their own."""
        if self._progress.is_call:
            return ()
        executions = () if self.builder.started else self.builder.run.executions
        if self.builder.started or executions:
            self.close()
        return executions

    def tape_opens(self) -> None:
        progress, site = self._progress, capture_stack(sys._getframe(2)).site()
        if self.in_step:
            return
        if progress.differentiated and (progress.updated or site == progress.tape_site):
            self.close()
        if self._progress.tape_site is None:
            self._progress.tape_site = site
            self._steps += 1
            self.builder.run.label = f"training step {self._steps}"
            if not self.builder.started:
                self._start(self.builder.run.label)

    @contextmanager
    def differentiating(self, targets: Sequence[Any]) -> Iterator[None]:
        self._use(targets)
        self._progress.differentiated = True
        self._gradients += 1
        try:
            yield
        finally:
            self._gradients -= 1

    def differentiated(self, sources: Sequence[Any], gradients: Sequence[Any]) -> None:
        for source, gradient in zip(sources, gradients, strict=True):
            native = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            if isinstance(tensor := self.ops.identities.get(native), Tensor) and tensor.producer:
                of = self.ops.identities.get(source)
                tensor.role, tensor.gradient_of = Role.GRADIENT, of if isinstance(of, Tensor) else None
                self._use([native])

    def read(self, native: Any) -> Any:
        """The program takes a tensor's numbers into Python. Returns the tensor to take them from."""
        native = self.ops.current(native)
        if not self._gradients and self.ops.identities.get(native) is not None:
            self._use([native])
            if self.ops.spoiled and self._is_implicit() and self._is_spoiled():
                self.close()
        return native

    def begin_call(self, label: str, arguments: Mapping[str, Any]) -> None:
        """Start the run of a wrapped function, whose tensor arguments are given by name."""
        self.make_way()
        self._progress.is_call = True
        feeds = {self.ops.tensor_of(native, name, Role.FEED): native for name, native in arguments.items()}
        self._start(label, feeds)

    def end_call(self, returned: Sequence[Any]) -> None:
        self._use(returned)
        tensors = map(self.ops.identities.get, returned)
        self.builder.run.fetches = [each.name for each in tensors if isinstance(each, Tensor)]
        self.close()

    @property
    def in_step(self) -> bool:
        return bool(self._progress.is_call or self._gradients or record.could_possibly_record())

    def end(self, error: BaseException | None) -> None:
        """The program, or the wrapped call, is over: `error` is what ended it."""
        builder = self.builder
        if error is not None and self._progress.raised in causes(error):
            builder.run.fail(error)
        elif self._is_implicit() and not builder.run.results:
            builder.run.results += unread([tensor for _, tensor in self.ops.spoiled], builder.run.executions)
        is_news = builder.run.executions and not (self._ran or self._graphs.runs)
        if not builder.started and (is_news or builder.run.error or self._is_spoiled()):
            self._start("eager ops")
        self.close()

    def close(self) -> None:
        builder, ops, progress = self.builder, self.ops, self._progress
        run, spoiled = builder.run, ops.spoiled
        if spoiled:
            outputs = module_outputs([tensor for _, tensor in spoiled], run.executions)
            run.results += [tensor for tensor in outputs if tensor not in run.results and not progress.is_call]
        if not builder.started and self._is_spoiled():
            self._start("eager ops")
        excuse_skipped_step(run.results, run.executions)
        run.results += [tensor for tensor in ops.updated.values() if tensor not in progress.results]
        if builder.started and builder.plan.profile:
            count_flops(run.executions)
            spent = sum(each.duration_us for each in progress.timings)
            run.profile = Profile(spent, progress.timings, _TIMED, warm_up=not self._ran)
        self._ran |= builder.started
        self._progress = _Progress()
        ops.renew()
        ops.identities.finish(builder)
        for native, tensor in spoiled:
            if isinstance(link := ops.identities.get(native()), Link) and tensor.held is not None:
                self._graphs.lineage.remember(tensor.name, tensor.held, link)

    def _place(self, op: str, natives: Sequence[Any], stack: RawStack) -> None:
        """End or start a run, if this op calls for it."""
        progress, builder = self._progress, self.builder
        if progress.is_call or self._gradients:
            return
        prepares_next = progress.differentiated and stack.site() in progress.preparation
        if prepares_next or (builder.full and (progress.tape_site is None or progress.updated)):
            self.close()
        progress = self._progress
        if progress.tape_site is not None:
            progress.updated |= progress.differentiated and variables.writes_variable(op)
            return
        progress.preparation.add(stack.site())
        if not (builder.started or self._steps or self._graphs.runs) and _begins_work(op, natives, stack):
            self._start("eager ops")

    def _name_for(self, op: str) -> str:
        named, name = self.naming
        return name.strip("/") or op if named == op and isinstance(name, str) else op

    def _start(self, label: str, feeds: Mapping[Tensor, Any] | None = None) -> None:
        self.builder.run.notices += self._graphs.notices
        self.builder.start(label, feeds)

    def _is_recorded(self, op: str, natives: Sequence[Any]) -> bool:
        """What an iterator gives is a feed, and what a variable starts with is a weight."""
        if not variables.uses_variable(op):
            return all(each._datatype_enum() not in kernels.OPAQUE_TYPES for each in natives)
        if op not in variables.OVERWRITERS or self.ops.identities.get(natives[0]) is not None:
            return True
        source = self.ops.identities.get(natives[1])
        is_spoiled = isinstance(source, Link) or (source and source.producer and source.finite is False)
        return bool(is_spoiled or self._progress.differentiated)

    def _phase(self, inputs: Sequence[Tensor], stack: RawStack) -> Phase:
        if self._gradients:
            return Phase.BACKWARD
        is_after = self._progress.differentiated and not record.could_possibly_record()
        return phase_for(inputs, stack) if is_after else Phase.FORWARD

    def _use(self, natives: Sequence[Any]) -> None:
        for native in map(self.ops.current, natives if self.builder.watching else ()):
            tensor = self.ops.tensor_of(native)
            if tensor not in self._progress.results and tensor.role is not Role.CONSTANT:
                self._progress.results.add(tensor)
                self.builder.result(tensor, native)

    def _is_implicit(self) -> bool:
        return self._progress.tape_site is None and not self._progress.is_call

    def _is_spoiled(self) -> bool:
        return any(tensor.finite is False for tensor in (*self.builder.run.results, *self.ops.updated.values()))


def _begins_work(op: str, natives: Sequence[Any], stack: RawStack) -> bool:
    """Arithmetic on floats, unless it only draws a variable's first value."""
    if op_kind_of(op) not in _COMPUTING or not any(is_inexact(each.dtype.name) for each in natives):
        return False
    return not any(code.co_name in _SET_UP for code in stack[::2])
