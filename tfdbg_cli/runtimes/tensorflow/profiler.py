"""Times from TensorFlow's own tracing, and FLOPs from its own counters."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.profiler.internal import flops_registry  # noqa: F401  (registers the counters)
from tensorflow.python.util import deprecation
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tfdbg_cli.runtimes.self_times import self_times
from tfdbg_cli.runtimes.tensorflow.graph.program import Kind, Program, Step
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.profile import Profile, Timing

_METHOD = "TensorFlow's profiler, on the program's own call"
_INLINED = re.compile(r"/_\d+(?=/)")


class KernelTrace:
    """Traces the kernels that run inside the block. Entering gives None if the program is using the profiler."""

    def __enter__(self) -> "KernelTrace | None":
        self._folder = TemporaryDirectory(prefix="tfdbg-")
        self._kernels: list[Timing] = []
        self._tracing = False
        with suppress(tf.errors.AlreadyExistsError):
            tf.profiler.experimental.start(self._folder.name)
            self._tracing = True
        self._start = time.perf_counter()
        return self if self._tracing else None

    def __exit__(self, *exception: object) -> None:
        self._wall_us = (time.perf_counter() - self._start) * 1e6
        with self._folder:
            if self._tracing:
                tf.profiler.experimental.stop()
            for path in Path(self._folder.name).rglob("*.xplane.pb"):
                self._kernels += _kernels_in(xplane_pb2.XSpace.FromString(path.read_bytes()))

    def of_graph(self, program: Program, warm_up: bool) -> Profile:
        found = {name: step_named(name, program.by_kernel) for name in {each.kernel for each in self._kernels}}
        ran = set(found.values())
        makers = {name: step for step in program.steps for name in step.node.outputs}
        timings = []
        for each in self._kernels:
            step = found[each.kernel]
            members = [step] if step else []
            if step and "Fused" in each.op and each.op != step.node.op:
                members = _fused_into(step, makers, ran)
            nodes = tuple(member.node.name for member in members)
            timings.append(Timing(each.kernel, each.op, nodes, each.start_us, each.duration_us, each.thread))
        return Profile(self._wall_us, timings, _METHOD, warm_up)


def step_named(kernel: str, by_kernel: Mapping[str, Step]) -> Step | None:
    """The step behind a kernel, whose name may have gained scopes from inlining, or a rewrite's marks."""
    name = _INLINED.sub("", kernel)
    scope, rewritten, rest = name.partition("ArithmeticOptimizer/")
    if rewritten:  # the rewrite's name, an underscore, and then the node's
        names = [scope + rest[place + 1 :] for place, letter in enumerate(rest) if letter == "_"]
    else:
        names = [name, *(name[place + 1 :] for place, letter in enumerate(name) if letter == "/")]
    return next((by_kernel[each] for each in names if each in by_kernel), None)


def failed_kernel(error: Exception) -> str:
    named = re.search(r"\{\{node ([^}]+)\}\}|Detected at node '?([^' ]+)", str(error))
    return named[1] or named[2] if named else ""


def count_flops(executions: Sequence[Execution]) -> None:
    """The counters read static shapes from a graph, so each is shown one that has the shapes of this execution."""
    for execution in executions:
        definition = tf.compat.v1.NodeDef(name="op", op=execution.node.op)
        shapes = {f"op:{slot}": tensor.shape for slot, tensor in enumerate(execution.outputs)}
        for slot, tensor in enumerate(execution.inputs):
            definition.input.append(f"input{slot}:0")
            shapes[f"input{slot}:0"] = tensor.shape
        for name, value in execution.node.attributes.items():
            if isinstance(value, bool):
                definition.attr[name].b = value
            elif name == "data_format":
                definition.attr[name].s = tf.compat.as_bytes(value)
            elif name in ("ksize", "strides"):
                definition.attr[name].list.i.extend(value)
        # A counter may not know this form of its op.
        with suppress(KeyError, ValueError, IndexError), deprecation.silence():
            execution.flops = ops.get_stats_for_node_def(_Shapes(shapes), definition, "flops").value


class _Shapes:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes

    def get_tensor_by_name(self, name: str) -> Any:
        shape = tf.TensorShape(self._shapes[name])
        return SimpleNamespace(get_shape=lambda: shape, shape=shape)


def _fused_into(last: Step, makers: Mapping[str, Step], ran: set[Step | None]) -> list[Step]:
    """A fused kernel takes the name of its last op. The others are those before it that ran no kernel."""
    members = [last]
    while members[0].node.inputs and not members[0].node.op.startswith(("Conv", "MatMul", "Depthwise", "BatchMatMul")):
        maker = makers.get(members[0].node.inputs[0])
        if maker is None or maker in ran or maker.kind is not Kind.PURE or not maker.node.inputs:
            break
        members.insert(0, maker)
    return members


def _kernels_in(space: Any) -> Iterator[Timing]:
    for plane in space.planes:
        for thread, line in enumerate(plane.lines):
            spans = []
            for event in line.events:
                described = plane.event_metadata[event.metadata_id]
                op = described.display_name
                if op and described.name.endswith(f":{op}") and not op.startswith("Iterator:"):
                    start = line.timestamp_ns / 1e3 + event.offset_ps / 1e6
                    kernel = described.name.removesuffix(f":{op}")
                    spans.append(Timing(kernel, op, (), start, event.duration_ps / 1e6, thread))
            yield from self_times(spans)
