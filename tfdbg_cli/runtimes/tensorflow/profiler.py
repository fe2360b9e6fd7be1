"""Times a graph's kernels with TensorFlow's own profiler, and maps them back to the graph's nodes."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tensorflow as tf

from tfdbg_cli.runtimes.self_times import self_times
from tfdbg_cli.runtimes.tensorflow.graph.program import Instruction, InstructionKind, Program
from tfdbg_cli.runtimes.tensorflow.internals import (
    XSpace,
)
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
                self._kernels += _kernels_in(XSpace.FromString(path.read_bytes()))

    def of_graph(self, program: Program, warm_up: bool) -> Profile:
        found = {
            name: instruction_named(name, program.by_kernel) for name in {timing.kernel for timing in self._kernels}
        }
        ran = set(found.values())
        producers = {name: instruction for instruction in program.instructions for name in instruction.node.outputs}
        timings = []
        for timing in self._kernels:
            instruction = found[timing.kernel]
            members = [instruction] if instruction else []
            if instruction and "Fused" in timing.op and timing.op != instruction.node.op:
                members = _fused_into(instruction, producers, ran)
            nodes = tuple(member.node.name for member in members)
            timings.append(Timing(timing.kernel, timing.op, nodes, timing.start_us, timing.duration_us, timing.thread))
        return Profile(self._wall_us, timings, _METHOD, warm_up)


def instruction_named(kernel: str, by_kernel: Mapping[str, Instruction]) -> Instruction | None:
    """The instruction that a kernel ran. Inlining and Grappler's rewrites may have added parts to its name."""
    name = _INLINED.sub("", kernel)
    scope, rewritten, rest = name.partition("ArithmeticOptimizer/")
    if rewritten:  # `rest` is the rewrite's name, an underscore, and then the node's name
        names = [scope + rest[place + 1 :] for place, letter in enumerate(rest) if letter == "_"]
    else:
        names = [name, *(name[place + 1 :] for place, letter in enumerate(name) if letter == "/")]
    return next((by_kernel[candidate] for candidate in names if candidate in by_kernel), None)


def failed_kernel(error: Exception) -> str:
    """The name of the kernel that an error blames, or an empty string."""
    named = re.search(r"\{\{node ([^}]+)\}\}|Detected at node '?([^' ]+)", str(error))
    return named[1] or named[2] if named else ""


def _fused_into(
    last: Instruction, producers: Mapping[str, Instruction], ran: set[Instruction | None]
) -> list[Instruction]:
    """The ops of a fused kernel: the last, whose name it takes, and those before that ran no kernel of their own."""
    members = [last]
    while members[0].node.inputs and not members[0].node.op.startswith(("Conv", "MatMul", "Depthwise", "BatchMatMul")):
        producer = producers.get(members[0].node.inputs[0])
        if producer is None or producer in ran or producer.kind is not InstructionKind.PURE or not producer.node.inputs:
            break
        members.insert(0, producer)
    return members


def _kernels_in(space: XSpace) -> Iterator[Timing]:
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
