"""One call of a Relax function."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tvm_ffi import Array

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.tvm.export import export
from tfdbg_cli.runtimes.tvm.kernels import RESHAPE
from tfdbg_cli.runtimes.tvm.launches import (
    Launch,
    Listener,
    Relaunch,
    is_tensor,
    is_tuple,
    read,
    tensors_in,
    view,
    write,
)
from tfdbg_cli.runtimes.tvm.layout import Layout, Walk, Wire
from tfdbg_cli.runtimes.tvm.machine import Machine
from tfdbg_cli.trace.model import Mark, Node, Role, Tensor
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Capability, Runtime
from tfdbg_cli.trace.values import Value

RUNTIME = Runtime("tvm", GRAPH_CAPABILITIES | Capability.PROFILE | Capability.EXPORT, export)

_VALUE_BUDGET = 512 << 20
_TIMING = (
    "A clock around each kernel in one more call, and the total from a call with no instrument; TVM has no profiler"
)


class VmCall(GraphCall[Any]):
    """Where it can, the pass that is watched is the program's own call, so that nothing runs twice."""

    runtime = RUNTIME

    def __init__(self, machine: Machine, name: str, args: Sequence[Any], invoke: Callable[[], Any]) -> None:
        self.machine, self._name, self._args, self._invoke = machine, name, args, invoke
        self._tensors = tensors_in(args)
        self._feeds = dict(zip(machine.feed_names(name, args), map(read, self._tensors), strict=True))
        self._key = name, *((value.shape, value.dtype) for value in self._feeds.values())
        self._outcome: tuple[Any, Exception | None] | None = None
        self._latest: Any = None  # a result of any pass, for its structure
        self._traced = False
        self.label = name
        known = machine.layouts.get(self._key)
        self.fetches = list(known.output_names) if known else [f"the result of {name}"]

    def feeds(self) -> Mapping[str, Value]:
        return self._feeds

    def nodes(self) -> Sequence[Node]:
        return [kernel.node for kernel in self._layout.kernels.values()]

    def weights(self) -> Mapping[str, Value]:
        return {wire.name: wire.weight for wire in self._layout.weights.values() if wire.weight is not None}

    def run(self) -> Any:
        if self._outcome is None:
            self._own_call()
        assert self._outcome is not None
        result, error = self._outcome
        if error:
            raise error
        return result

    def outputs(self, result: Any) -> Mapping[str, Value]:
        values = list(map(view, tensors_in(result)))
        known = self.machine.layouts.get(self._key)
        names = known.output_names if known and len(known.output_names) == len(values) else None
        return dict(zip(names or (f"output/{position}" for position in range(len(values))), values, strict=True))

    def package(self, outputs: Mapping[str, Value]) -> Any:
        return _with_tensors(self._latest, iter(outputs.values()))

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        layout, plan, run = self._layout, tracer.plan, tracer.run
        is_first, self._traced = not self._traced, True
        is_own = is_first and self._outcome is None and not (plan.stepping or run.edits)
        if is_first and plan.budget is None:
            # A kernel's output that the store drops could be had again only by running the function up to it.
            run.store.budget, tracer.defer_statistics = _VALUE_BUDGET, layout.bytes <= _VALUE_BUDGET
        run.fetches = list(layout.output_names) or run.fetches
        args = self._args if is_own else self._arguments([tracer.stored(name).value() for name in self._feeds])
        reporter = _Reporter(layout, tracer, tensors_in(args))
        result, error, failed = self._listen(reporter.report, None if is_own else args)
        for text in layout.notices:
            run.notice(text)
        if error:
            reporter.report_failure(failed, error)
        tensors = [reporter.tensor_of(tensor) for tensor in tensors_in(result)]
        return dict(zip(layout.output_names, tensors, strict=True))

    def profile(self) -> Profile:
        function = self.machine.function(self._name)
        args = self._arguments(list(self._feeds.values()))
        walk = Walk(self._layout, tensors_in(args))
        timings: list[Timing] = []

        def note(launch: Launch) -> None:
            kernel = walk.kernel_of(launch)
            walk.store(launch, kernel)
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
    def _layout(self) -> Layout:
        if self._key in self.machine.layouts:
            return self.machine.layouts[self._key]
        # The kernels are known only from a call: the program's own if that is still to come.
        layout = Layout(list(self._feeds))
        if not self.machine.is_probed:
            self._own_call()
        args = None if self._outcome is None else self._arguments(list(self._feeds.values()))
        walk = Walk(layout, self._tensors if args is None else tensors_in(args))
        result, error, failed = self._listen(lambda launch: walk.store(launch, walk.kernel_of(launch)), args)
        if failed:
            walk.kernel_of(failed)
        graphs = self.machine.graphs([value.shape for value in self._feeds.values()])
        layout.name([walk.wire_of(tensor) for tensor in tensors_in(result)], graphs)
        if not error:
            self.machine.remember(self._key, layout)
        return layout

    def _arguments(self, values: Sequence[Value]) -> Sequence[Any]:
        """On copies, since a kernel may write in place."""
        return list(_with_tensors(tuple(self._args), iter(values)))

    def _own_call(self) -> None:
        try:
            with self.machine.probing():
                self._outcome = self._invoke(), None
        except Exception as error:
            self._outcome = None, error

    def _listen(
        self, on_launch: Callable[[Launch], object], args: Sequence[Any] | None
    ) -> tuple[Any, Exception | None, Launch | None]:
        """Replay on `args`, or with None make the program's own call. Returns the result, or what failed."""
        machine = self.machine
        listener = Listener(on_launch, machine.users_instrument if args is None else None, is_replay=args is not None)
        result: Any = None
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

    def __init__(self, layout: Layout, tracer: Tracer, feeds: Sequence[Any]) -> None:
        self._tracer, self._walk = tracer, Walk(layout, feeds)
        self._tensors = {wire: tracer.stored(wire.name) for wire in layout.feeds}

    def tensor_of(self, native: Any) -> Tensor:
        return self._tensor(self._walk.wire_of(native))

    def report(self, launch: Launch) -> None:
        tracer, kernel = self._tracer, self._walk.kernel_of(launch)
        inputs = list(map(self._tensor, kernel.inputs))
        compute, is_view = Relaunch(launch), launch.symbol == RESHAPE
        edited = any(map(_is_edited, kernel.inputs, inputs))
        if is_view:
            values: Sequence[Value] = [inputs[0].value().reshape(tuple(launch.outputs[0].shape))]
        else:
            values = compute([each.value() for each in inputs]) if edited else list(map(read, launch.outputs))
        outputs = tracer.execute(kernel.node, inputs, compute, values=values)
        for native, tensor in zip(launch.outputs, outputs, strict=True):
            if is_view and edited:  # its buffer is its input's, which others may still read
                tensor.marks |= Mark.INJECTED
            elif not is_view and (edited or Mark.INJECTED in tensor.marks):
                native.copyfrom(np.asarray(tensor.value(), order="C"))
        for wire in self._walk.store(launch, kernel):
            tracer.release(self._tensors[wire])
        self._tensors.update(zip(kernel.outputs, outputs, strict=True))

    def report_failure(self, launch: Launch | None, error: Exception) -> None:
        def fail(inputs: Sequence[Value]) -> Sequence[Value]:
            raise error

        if launch is None:
            raise Unsupported(f"the VM refused the call: {describe_exception(error)}")
        kernel = self._walk.kernel_of(launch)
        self._tracer.execute(kernel.node, list(map(self._tensor, kernel.inputs)), fail)

    def _tensor(self, wire: Wire) -> Tensor:
        if wire not in self._tensors:
            assert wire.weight is not None
            weights = self._tracer.run.graph.weights  # a branch not taken before may bring new ones
            self._tensors[wire] = weights.setdefault(wire.name, Tensor.of(wire.name, wire.weight, Role.WEIGHT))
        return self._tensors[wire]


def _is_edited(wire: Wire, tensor: Tensor) -> bool:
    """Whether the VM's buffer may hold something else."""
    return Mark.INJECTED in tensor.marks or (wire.weight is not None and tensor.held is not wire.weight)


def _with_tensors(structure: Any, values: Iterator[Value]) -> Any:
    if is_tuple(structure):
        items = [_with_tensors(item, values) for item in structure]
        return Array(items) if isinstance(structure, Array) else tuple(items)
    return write(next(values), structure) if is_tensor(structure) else structure
