"""ONNX models: the cost of watching, stepping, checking and profiling, and the backend cases that pass."""

import contextlib
import io
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import tfdbg_cli
from benchmarks.harness import TFDBG, Figure, Latest, process_cost, ratios
from tests.real_models import minilm, minilm_feed
from tests.runtimes.onnx.backend_cases import all_cases, stepper_failure
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan

POLYGRAPHY = (sys.executable, str(Path(sysconfig.get_path("scripts"), "polygraphy")))
ONE_RUN = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
if sys.argv[3:]:
    import tfdbg_cli
    session = tfdbg_cli.wrap(session, ui="batch", commands=sys.argv[3:])
session.run(None, dict(numpy.load(sys.argv[2])))
# Not ru_maxrss, which starts from the size of the parent process.
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


class StepTimer(Latest):
    def run_starting(self, run):
        self.times = []
        return super().run_starting(run)

    def node_finished(self, run, execution):
        self.times.append(time.perf_counter())


def measure():
    yield from in_process()
    with tempfile.TemporaryDirectory() as folder:
        yield from whole_processes(Path(folder))
    yield backend_cases()


def new_session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(minilm(), options)


def observed(session, observer):
    return create_decorator(None).decorate(session, Attachment(observer))


def in_process():
    session, feed = new_session(), minilm_feed(8)
    contenders = {
        "watched": observed(session, Latest(Plan(Level.VALUES))),
        "fault": tfdbg_cli.wrap(session, stop="fault", ui="batch", commands=[]),
        "strict": tfdbg_cli.wrap(session, stop="fault", strict=True, ui="batch", commands=[]),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        contenders["strict"].run(None, feed)  # its first call is replayed, and its second makes the probes
        runs = {name: lambda contender=contender: contender.run(None, feed) for name, contender in contenders.items()}
        cost = ratios(lambda: session.run(None, feed), runs, rounds=15)
    yield Figure("MiniLM 8x128, watched with statistics", cost["watched"], "x plain", at_most=3.5)
    yield Figure('MiniLM 8x128, stop="fault"', cost["fault"], "x plain", at_most=1.03)
    yield Figure("MiniLM 8x128, strict", cost["strict"], "x plain", at_most=1.10)

    timer = StepTimer(Plan(Level.VALUES, stepping=True))
    stepped = observed(session, timer)
    for _ in range(2):
        stepped.run(None, minilm_feed(1))
    yield Figure("MiniLM 1x128, median step", float(np.median(np.diff(timer.times))) * 1e3, "ms", at_most=0.2)

    profiler = Latest(Plan(Level.STATISTICS, profile=True))
    profiled = observed(session, profiler)
    slowdowns, shares = [], []
    for _ in range(5):
        profiled.run(None, feed)
        profile = profiler.run.profile
        start = time.perf_counter()
        session.run(None, feed)
        slowdowns.append(profile.wall_us / 1e6 / (time.perf_counter() - start))
        shares.append(sum(timing.duration_us for timing in profile.timings if timing.nodes) / profile.wall_us)
    yield Figure("MiniLM 8x128, the profiled call", statistics.median(slowdowns), "x plain", at_most=1.15)
    yield Figure("MiniLM 8x128, time mapped to nodes", 100 * statistics.median(shares), "%", at_least=90)


def whole_processes(folder):
    from polygraphy.json import save_json

    feed = minilm_feed(8)
    np.savez(folder / "feed.npz", **feed)
    save_json([feed], str(folder / "feed.json"))
    one_run = [sys.executable, "-c", ONE_RUN, str(minilm()), str(folder / "feed.npz")]
    plain, watched = (int(subprocess.check_output([*one_run, *more]).split()[-1]) for more in ([], ["run", "lt"]))
    yield Figure("MiniLM 8x128, watched, peak memory", watched / plain, "x plain", at_most=2)

    faulty = str(plant_nan(folder / "faulty.onnx"))
    ours = process_cost([*TFDBG, "check", faulty, "--feed", str(folder / "feed.npz")])
    validate = ["--onnxrt", "--onnx-outputs", "mark", "all", "--validate", "--load-inputs", str(folder / "feed.json")]
    theirs = process_cost([*POLYGRAPHY, "run", faulty, *validate])
    assert ours.status == theirs.status == 1
    yield Figure(
        "MiniLM 8x128 with a NaN, check", theirs.seconds / ours.seconds, "x faster than Polygraphy", at_least=4
    )


def plant_nan(path):
    model = onnx.load(minilm())
    reader = next(node for node in model.graph.node if "layer.3/intermediate" in node.name and node.op_type == "MatMul")
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == reader.input[1])
    value = numpy_helper.to_array(weight).copy()
    value[5, 7] = np.nan
    weight.CopyFrom(numpy_helper.from_array(value, weight.name))
    onnx.save(model, path)
    return path


def backend_cases():
    failures = {case.name: failure for case in all_cases() if (failure := stepper_failure(case)) is not None}
    for name, failure in failures.items():
        if failure:
            print(f"{name}: {failure[:200]}", file=sys.stderr)
    share = 100 * list(failures.values()).count("") / len(failures)
    return Figure(f"Of {len(failures):,} backend cases that ONNX Runtime passes, stepped", share, "%", at_least=99.5)
