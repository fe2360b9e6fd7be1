"""Times a call with ONNX Runtime's own profiler, in a clone of the program's session."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

import onnx
from onnxruntime import InferenceSession

from tfdbg_cli.runtimes.onnx.ort.fusion import KernelMap
from tfdbg_cli.runtimes.onnx.ort.optimized import saving_session
from tfdbg_cli.runtimes.onnx.ort.session import SessionCloner
from tfdbg_cli.runtimes.onnx.ort.values import run_values
from tfdbg_cli.runtimes.onnx.replay.program import Program
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.values import Value

# The first call plans its memory and the second allocates it. A slow model gets fewer warm-up calls.
_WARM_UP_CALLS = 2
_MOST_WARM_UP_SECONDS = 5.0
_KERNEL_SUFFIX = "_kernel_time"
_ASYNCHRONOUS = ("CUDA", "ROCM", "Tensorrt", "NvTensorRT", "MIGraphX", "Dml", "WebGpu")  # prefixes of providers
_QUANTISED = ("int8", "uint8", "int4", "uint4", "float8")
_WITH_BODIES = ("If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


class Event(TypedDict):
    """One entry of the profiler's log. Times are in microseconds."""

    cat: str
    name: str
    ts: int
    dur: int
    tid: int
    args: Mapping[str, Any]


def profile(cloner: SessionCloner, program: Program, names: Sequence[str], feed: Mapping[str, Value]) -> Profile:
    with ExitStack() as cleanup:
        session, graph = _profiling_session(cloner, program, cleanup)
        try:
            deadline = time.monotonic() + _MOST_WARM_UP_SECONDS
            for _ in range(_WARM_UP_CALLS):
                if time.monotonic() < deadline:
                    run_values(session, names, feed)
            run_values(session, names, feed)
        finally:
            log = Path(session.end_profiling())
        events = json.loads(log.read_bytes(), strict=False)
    kernels = KernelMap(program, graph)
    call = [event for event in events if event["name"] == "model_run"][-1]
    timed = [event for event in events if event["name"].endswith(_KERNEL_SUFFIX) and event["ts"] >= call["ts"]]
    on_device = _device_times(events, call["ts"])
    weight_dtypes = _weight_dtypes(graph)
    timings = []
    for event, host_time in _with_own_times(timed):
        own_time = on_device.get(event["name"], host_time)
        name, op = event["name"].removesuffix(_KERNEL_SUFFIX), event["args"]["op_name"]
        start, dtype = event["ts"] - call["ts"], _dtype(event, weight_dtypes.get(name, ()))
        timings.append(Timing(name, op, kernels.nodes_of(name, op), start, own_time, event["tid"], dtype))
    fused = cloner.optimizes()
    source = f"ONNX Runtime's profiler, on the {'' if fused else 'un'}optimised graph"
    launched = (event for event in timed if event["args"].get("provider", "").startswith(_ASYNCHRONOUS))
    if any(event["name"] not in on_device for event in launched):
        source += "; for a GPU kernel it gives only the time to launch it, not to run it"
    return Profile(call["dur"], timings, source)


def _profiling_session(
    cloner: SessionCloner, program: Program, cleanup: ExitStack
) -> tuple[InferenceSession, onnx.GraphProto]:
    """The session, and the graph that names its kernels."""
    model = program.model.whole()
    try:
        session, path = cleanup.enter_context(saving_session(cloner, model, enable_profiling=True))
    except Exception:  # a graph with nodes that a provider has compiled, as TensorRT and Core ML do, cannot be saved
        prefix = str(Path(cleanup.enter_context(TemporaryDirectory(prefix="tfdbg-")), "profile"))
        session = cloner.clone(model.SerializeToString(), enable_profiling=True, profile_file_prefix=prefix)
        return session, program.model.proto.graph
    return session, onnx.load(path, load_external_data=False).graph


def _weight_dtypes(graph: onnx.GraphProto) -> dict[str, list[str]]:
    """By kernel. The profiler's log leaves out the weights that a kernel has packed for itself."""
    dtypes = {weight.name: onnx.TensorProto.DataType.Name(weight.data_type).lower() for weight in graph.initializer}
    return {node.name: [dtypes[name] for name in node.input if name in dtypes] for node in graph.node}


def _dtype(event: Event, weight_dtypes: Sequence[str]) -> str:
    """What a kernel computes in: that of a quantised input if it has one, and otherwise that of its first float."""
    logged = [dtype.lower() for typed_shape in event["args"].get("input_type_shape", ()) for dtype in typed_shape]
    quantised = [dtype for dtype in (*weight_dtypes, *logged) if dtype.startswith(_QUANTISED)]
    floats = [dtype for dtype in logged if "float" in dtype or dtype == "double"]
    dtype = next(iter(quantised or floats or logged), "")
    return {"float": "float32", "double": "float64"}.get(dtype, dtype)


def _device_times(events: Sequence[Event], start: int) -> dict[str, float]:
    """The time on the GPU for one run of each node, by its event's name. Only a build with GPU profiling logs it."""
    totals: Counter[str] = Counter()
    runs = Counter(event["name"] for event in events if event["ts"] >= start)
    for event in events:
        if event["cat"] == "Kernel" and event["ts"] >= start:
            totals[event["args"].get("parent_name", "")] += event["dur"]
    return {name: total / runs[name] for name, total in totals.items() if runs[name]}


def _with_own_times(events: Sequence[Event]) -> list[tuple[Event, float]]:
    """The events in order of starting, each with its time less that of the kernels in its body.

    Times are whole microseconds, so neighbours can seem to overlap. The op therefore decides which events have a body.
    """
    own_times = [float(event["dur"]) for event in events]
    finished: dict[int, list[Event]] = {}
    for position, event in enumerate(events):  # the log is in order of finishing
        earlier = finished.setdefault(event["tid"], [])
        if event["args"]["op_name"] in _WITH_BODIES:
            while earlier and earlier[-1]["ts"] >= event["ts"]:
                own_times[position] -= earlier.pop()["dur"]
        earlier.append(event)
    return sorted(zip(events, (max(own, 0) for own in own_times), strict=True), key=lambda pair: pair[0]["ts"])
