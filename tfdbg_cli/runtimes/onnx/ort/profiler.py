"""Times a call with ONNX Runtime's own profiler, in a twin of the program's session."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tfdbg_cli.runtimes.onnx.ort.fusion import KernelMap
from tfdbg_cli.runtimes.onnx.ort.host import OrtHost
from tfdbg_cli.runtimes.onnx.ort.optimized import saving_session
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED
from tfdbg_cli.runtimes.onnx.ort.values import run_values
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.values import Value

Event = Mapping[str, Any]

# The first call plans its memory and the second allocates it. A slow model is spared the wait.
_WARM_UP_CALLS = 2
_MOST_WARM_UP_SECONDS = 5.0
_KERNEL_SUFFIX = "_kernel_time"


def profile(host: OrtHost, names: Sequence[str], feed: Mapping[str, Value]) -> Profile:
    program = host.engine.program
    with saving_session(host, program.model.whole(), enable_profiling=True) as (session, path):
        try:
            deadline = time.monotonic() + _MOST_WARM_UP_SECONDS
            for _ in range(_WARM_UP_CALLS):
                if time.monotonic() < deadline:
                    run_values(session, names, feed)
            run_values(session, names, feed)
        finally:
            log = Path(session.end_profiling())
        events = json.loads(log.read_bytes(), strict=False)
        kernels = KernelMap(program, onnx.load(path, load_external_data=False).graph)
    call = [event for event in events if event["name"] == "model_run"][-1]
    timed = [event for event in events if event["name"].endswith(_KERNEL_SUFFIX) and event["ts"] >= call["ts"]]
    timings = []
    for event, own_time in _with_own_times(timed):
        name, op = event["name"].removesuffix(_KERNEL_SUFFIX), event["args"]["op_name"]
        timings.append(Timing(name, op, kernels.nodes_of(name, op), event["ts"] - call["ts"], own_time, event["tid"]))
    fused = host.session.get_session_options().graph_optimization_level != UNOPTIMIZED
    return Profile(call["dur"], timings, f"ONNX Runtime's profiler, on the {'' if fused else 'un'}optimised graph")


def _with_own_times(events: Sequence[Event]) -> list[tuple[Event, float]]:
    """In order of starting. A branch or a loop is timed with its body, whose kernels are also listed.

    Times are whole microseconds, so neighbours seem to overlap, and nesting cannot be told from the times alone.
    """
    own_times = [float(event["dur"]) for event in events]
    finished: dict[int, list[Event]] = {}
    for position, event in enumerate(events):  # the log is in order of finishing
        earlier = finished.setdefault(event["tid"], [])
        if event["args"]["op_name"] in _WITH_BODIES:
            while earlier and earlier[-1]["ts"] >= event["ts"]:
                own_times[position] -= earlier.pop()["dur"]
        earlier.append(event)
    return sorted(zip(events, (max(each, 0) for each in own_times), strict=True), key=lambda pair: pair[0]["ts"])


_WITH_BODIES = ("If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
