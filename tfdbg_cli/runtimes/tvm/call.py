"""One call of a Relax function."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from tvm_ffi import Array

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.tvm.export import export
from tfdbg_cli.runtimes.tvm.kernel_graph import CallCursor, Edge, KernelGraph
from tfdbg_cli.runtimes.tvm.kernels import RESHAPE
from tfdbg_cli.runtimes.tvm.launches import (
    Launch,
    LaunchListener,
    Native,
    Relaunch,
    VmValue,
    is_tensor,
    is_tuple,
    read,
    tensors_in,
    view,
    write,
)
from tfdbg_cli.runtimes.tvm.machine import MachineState
from tfdbg_cli.trace.model import Mark, Node, Role, Tensor
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Capability, Runtime
from tfdbg_cli.trace.values import Value

RUNTIME = Runtime("tvm", GRAPH_CAPABILITIES | Capability.PROFILE | Capability.EXPORT, export)

_VALUE_BUDGET = 512 << 20
_TIMING = (
    "A clock around each kernel in one more call, and the total from a call with no instrument; TVM has no profiler"
)


class VmCall(GraphCall[VmValue]):
    """Watches the program's own call where it can, so that nothing runs twice. Stepping and edits need a replay."""

    runtime = RUNTIME

    def __init__(
        self, machine: MachineState, name: str, args: Sequence[VmValue], invoke: Callable[[], VmValue]
    ) -> None:
        self.machine, self._name, self._args, self._invoke = machine, name, args, invoke
        self._tensors = tensors_in(args)
        self._feeds = dict(zip(machine.feed_names(name, args), map(read, self._tensors), strict=True))
        self._key = name, *((value.shape, value.dtype) for value in self._feeds.values())
        self._outcome: tuple[VmValue, Exception | None] | None = None
        self._latest: VmValue = None  # its structure is what `package` rebuilds
        self._traced = False
        self.label = name
        known = machine.kernel_graphs.get(self._key)
        self.fetches = list(known.output_names) if known else [f"the result of {name}"]

    def feeds(self) -> Mapping[str, Value]:
        return self._feeds

    def nodes(self) -> Sequence[Node]:
        return [kernel.node for kernel in self._kernel_graph.kernels.values()]

    def weights(self) -> Mapping[str, Value]:
        return {edge.name: edge.weight for edge in self._kernel_graph.weights.values() if edge.weight is not None}

    def run(self) -> VmValue:
        if self._outcome is None:
            self._own_call()
        assert self._outcome is not None
        result, error = self._outcome
        if error:
            raise error
        return result

    def outputs(self, result: VmValue) -> Mapping[str, Value]:
        values = list(map(view, tensors_in(result)))
        known = self.machine.kernel_graphs.get(self._key)
        names = known.output_names if known and len(known.output_names) == len(values) else None
        return dict(zip(names or (f"output/{position}" for position in range(len(values))), values, strict=True))

    def package(self, outputs: Mapping[str, Value]) -> VmValue:
        return _with_tensors(self._latest, iter(outputs.values()))

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        kernel_graph, plan, run = self._kernel_graph, tracer.plan, tracer.run
        is_first, self._traced = not self._traced, True
        is_own = is_first and self._outcome is None and not (plan.stepping or run.edits)
        if is_first and plan.budget is None:
            # The budget is large, because recomputing a dropped value means running the function up to its kernel.
            run.store.budget, tracer.defer_statistics = _VALUE_BUDGET, kernel_graph.bytes <= _VALUE_BUDGET
        run.fetches = list(kernel_graph.output_names) or run.fetches
        args = self._args if is_own else self._arguments([tracer.stored(name).value() for name in self._feeds])
        reporter = _Reporter(kernel_graph, tracer, tensors_in(args))
        result, error, failed = self._listen(reporter.report, None if is_own else args)
        for text in kernel_graph.notices:
            run.notice(text)
        if error:
            reporter.report_failure(failed, error)
        tensors = [reporter.tensor_of(tensor) for tensor in tensors_in(result)]
        return dict(zip(kernel_graph.output_names, tensors, strict=True))

    def profile(self) -> Profile:
        function = self.machine.function(self._name)
        args = self._arguments(list(self._feeds.values()))
        cursor = CallCursor(self._kernel_graph, tensors_in(args))
        timings: list[Timing] = []

        def note(launch: Launch) -> None:
            kernel = cursor.kernel_of(launch)
            cursor.store(launch, kernel)
            node = kernel.node
            timings.append(Timing(launch.symbol, node.op, (node.name,), launch.started * 1e6, launch.seconds * 1e6))

        self._listen(note, args)
        args = self._arguments(list(self._feeds.values()))
        with self.machine.instrumented(None):
            start = time.perf_counter()
            function(*args)
            wall_us = (time.perf_counter() - start) * 1e6
        return Profile(max(wall_us, sum(timing.duration_us for timing in timings)), timings, _TIMING)

    @cached_property
    def _kernel_graph(self) -> KernelGraph:
        if self._key in self.machine.kernel_graphs:
            return self.machine.kernel_graphs[self._key]
        # Only a call reveals the kernels. Use the program's own call, unless that has been made already.
        kernel_graph = KernelGraph(list(self._feeds))
        if not self.machine.is_probed:
            self._own_call()
        args = None if self._outcome is None else self._arguments(list(self._feeds.values()))
        cursor = CallCursor(kernel_graph, self._tensors if args is None else tensors_in(args))
        result, error, failed = self._listen(lambda launch: cursor.store(launch, cursor.kernel_of(launch)), args)
        if failed:
            cursor.kernel_of(failed)
        graphs = self.machine.graphs([value.shape for value in self._feeds.values()])
        kernel_graph.name([cursor.edge_of(tensor) for tensor in tensors_in(result)], graphs)
        if not error:
            self.machine.remember(self._key, kernel_graph)
        return kernel_graph

    def _arguments(self, values: Sequence[Value]) -> Sequence[VmValue]:
        """The call's arguments, with new tensors that hold these values, since a kernel may write in place."""
        return list(_with_tensors(tuple(self._args), iter(values)))

    def _own_call(self) -> None:
        try:
            with self.machine.probing():
                self._outcome = self._invoke(), None
        except Exception as error:
            self._outcome = None, error

    def _listen(
        self, on_launch: Callable[[Launch], object], args: Sequence[VmValue] | None
    ) -> tuple[VmValue, Exception | None, Launch | None]:
        """Replay the call on `args`; if that is None, make the program's own call.

        Returns the result, the error, and the launch that raised the error.
        """
        machine = self.machine
        listener = LaunchListener(
            on_launch, machine.user_instrument if args is None else None, is_replay=args is not None
        )
        result: VmValue = None
        error: Exception | None = None
        with machine.instrumented(listener):
            if args is None:
                self._own_call()
                assert self._outcome is not None
                result, error = self._outcome
            else:
                try:
                    result = machine.function(self._name)(*args)
                except Exception as raised:
                    error = raised
        if listener.interruption:
            raise listener.interruption
        self._latest = self._latest if error else result
        return result, error, listener.running


class _Reporter:
    """Tells a tracer of each launch, and carries the user's edits into the VM's buffers."""

    def __init__(self, kernel_graph: KernelGraph, tracer: Tracer, feeds: Sequence[Native]) -> None:
        self._tracer, self._cursor = tracer, CallCursor(kernel_graph, feeds)
        self._tensors = {edge: tracer.stored(edge.name) for edge in kernel_graph.feeds}

    def tensor_of(self, native: Native) -> Tensor:
        return self._tensor(self._cursor.edge_of(native))

    def report(self, launch: Launch) -> None:
        tracer, kernel = self._tracer, self._cursor.kernel_of(launch)
        inputs = list(map(self._tensor, kernel.inputs))
        compute, is_view = Relaunch(launch), launch.symbol == RESHAPE
        edited = any(map(_is_edited, kernel.inputs, inputs))
        if is_view:
            values: Sequence[Value] = [inputs[0].value().reshape(tuple(launch.outputs[0].shape))]
        else:
            values = compute([tensor.value() for tensor in inputs]) if edited else list(map(read, launch.outputs))
        outputs = tracer.execute(kernel.node, inputs, compute, values=values)
        for native, tensor in zip(launch.outputs, outputs, strict=True):
            if is_view and edited:  # not written back: it shares its input's buffer, which others may still read
                tensor.marks |= Mark.INJECTED
            elif not is_view and (edited or Mark.INJECTED in tensor.marks):
                native.copyfrom(np.asarray(tensor.value(), order="C"))
        for edge in self._cursor.store(launch, kernel):
            tracer.release(self._tensors[edge])
        self._tensors.update(zip(kernel.outputs, outputs, strict=True))

    def report_failure(self, launch: Launch | None, error: Exception) -> None:
        def fail(inputs: Sequence[Value]) -> Sequence[Value]:
            raise error

        if launch is None:
            raise Unsupported(f"the VM refused the call: {describe_exception(error)}")
        kernel = self._cursor.kernel_of(launch)
        self._tracer.execute(kernel.node, list(map(self._tensor, kernel.inputs)), fail)

    def _tensor(self, edge: Edge) -> Tensor:
        if edge not in self._tensors:
            assert edge.weight is not None
            weights = self._tracer.run.graph.weights  # a branch not taken before may bring new ones
            self._tensors[edge] = weights.setdefault(edge.name, Tensor.of(edge.name, edge.weight, Role.WEIGHT))
        return self._tensors[edge]


def _is_edited(edge: Edge, tensor: Tensor) -> bool:
    """Whether the tensor may differ from what the VM's buffer holds."""
    return Mark.INJECTED in tensor.marks or (edge.weight is not None and tensor.cached_value is not edge.weight)


def _with_tensors(structure: VmValue, values: Iterator[Value]) -> VmValue:
    if is_tuple(structure):
        items = [_with_tensors(item, values) for item in structure]
        return Array(items) if isinstance(structure, Array) else tuple(items)
    return write(next(values), structure) if is_tensor(structure) else structure
