"""Gets the runs to compare from a model, a script or a recording."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tfdbg_cli.analysis.diff.search import BUDGET
from tfdbg_cli.app.plugins import DebugGraphDecoratorRegistry
from tfdbg_cli.app.targets import TargetKind, call_model, kind_of
from tfdbg_cli.core.errors import BadInput, Unsupported
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.host import ONNX_RUNTIME, Host
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

_OUTPUT_TAIL = 15  # lines of a failed script's output


class Collector:
    """An observer that keeps every run, with all its values."""

    def __init__(self, statistics: bool = True) -> None:
        """Without statistics, they are taken only of the tensors that a screen shows."""
        self.runs: list[Run] = []
        self._plan = Plan(Level.VALUES, budget=BUDGET, selects=None if statistics else lambda node, tensor: False)

    def run_starting(self, run: Run) -> Plan:
        self.runs.append(run)
        run.number = len(self.runs)
        return self._plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        pass


@dataclass
class Taken:
    """One side of a comparison."""

    description: str
    runs: Sequence[Run]
    host: Host | None = None  # of an ONNX model, which can be run again

    @property
    def feed(self) -> dict[str, Value]:
        """That of the last run that had one."""
        run = self.last_fed
        return {name: tensor.value() for name, tensor in run.feeds.items()}

    @property
    def last_fed(self) -> Run:
        return next((run for run in reversed(self.runs) if run.feeds), self.runs[-1])


def words_of(target: str) -> list[str]:
    """A path as it stands, or else a script followed by its arguments."""
    if "://" in target or Path(target).exists():
        return [target]
    try:
        words = shlex.split(target)
    except ValueError as error:
        raise BadInput(f"{target} cannot be split into a script and its arguments: {error}.") from None
    return words if words and words[0].lower().endswith((".py", ".pyw")) else [target]


def kind_of_side(target: str) -> TargetKind:
    return kind_of(words_of(target)[0])


def take_recording(location: str) -> Taken:
    from tfdbg_cli.recording.opening import open_recording

    return Taken(location, open_recording(location).runs)


def take_script(target: str, cleanup: ExitStack, optimize: bool = True) -> Taken:
    """In a process of its own, since two scripts in one would share their modules, seeds and defaults."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tfdbg-"))) / "recording"
    options = ["-o", str(folder), "--budget", str(BUDGET), *([] if optimize else ["--no-optimize"])]
    command = [sys.executable, "-m", "tfdbg_cli", "record", *options, *words_of(target)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    try:
        runs = take_recording(str(folder)).runs
    except BadInput:
        runs = []
    if done.returncode and not (runs and runs[-1].error):
        tail = [line for line in done.stdout.splitlines() if not line.startswith("tfdbg: rec")][-_OUTPUT_TAIL:]
        raise BadInput("\n".join([f"{target} ended with status {done.returncode}, outside any op:", *tail]))
    if not runs:
        raise BadInput(f"{target} made no run on a runtime that tfdbg knows, so there is nothing to compare.")
    return Taken(target, runs)


def host_of(source: ModelSource, optimize: bool = True, reference: bool = False) -> Host:
    from tfdbg_cli.runtimes.onnx.files import open_host
    from tfdbg_cli.runtimes.onnx.model.loading import Model

    model = Model(source)
    model.check_external_data()
    return open_host(model, optimize, reference)


def take_model(description: str, host: Host, feed: Mapping[str, Value], notices: Sequence[str] = ()) -> Taken:
    from tfdbg_cli.runtimes.onnx.feeds.fitting import fitted_feed
    from tfdbg_cli.runtimes.onnx.files import OpenedModel

    collector, said = Collector(statistics=False), list(notices)
    call_model(OpenedModel(host, fitted_feed(description, host, feed, said), said), collector)
    return Taken(description, collector.runs, host)


def take_optimised(description: str, host: Any, feed: Mapping[str, Value]) -> Taken:
    """Watches the graph that ONNX Runtime's optimiser made, since a trace of the model would not show its fusions."""
    from tfdbg_cli.runtimes.onnx.ort.optimized import optimized_host

    with optimized_host(host) as optimised:
        return take_model(f"{description}, optimised", optimised, feed)


def take_compiled(description: str, host: Host, feed: Mapping[str, Value]) -> Taken:
    if not find_spec("tvm"):
        raise Unsupported('TVM is not installed. In a checkout of tfdbg, run: pip install ".[tvm]"')
    from onnx.external_data_helper import load_external_data_for_model

    from tfdbg_cli.runtimes import tvm_build
    from tfdbg_cli.runtimes.onnx.feeds.fitting import fitted_feed

    collector, model = Collector(), host.engine.model
    whole, feed = model.whole(), fitted_feed(description, host, feed, [])
    load_external_data_for_model(whole, str(model.source.folder))
    with DebugGraphDecoratorRegistry.create_decorator(None, "tvm").install(Attachment(collector)):
        machine = tvm_build.build(whole, feed)
        tvm_build.call(machine, [feed[name] for name, each in host.engine.inputs.items() if each.required])
    return Taken(f"{description}, compiled", collector.runs)


def counterpart(run: Run, what: str) -> Run:
    """For `diff` at the prompt: a recording's run, or a model's on the same feed."""
    feed = {name: tensor.value() for name, tensor in run.feeds.items()} if not Path(what).is_dir() else {}
    if what in ("optimized", "unoptimized", "reference", "tvm"):
        return _variant(run, what, feed).runs[-1]
    kind = kind_of(what)
    if kind is TargetKind.SCRIPT:
        raise Unsupported(f"A script cannot be run from the prompt. Record it first: tfdbg record -o DIR {what}")
    if kind is TargetKind.MODEL:
        return take_model(what, host_of(ModelSource(what)), feed).runs[-1]
    from tfdbg_cli.recording.runs import find_run

    runs = take_recording(what).runs
    return find_run(runs, run.number, run.rank) or runs[-1]


def _variant(run: Run, what: str, feed: Mapping[str, Value]) -> Taken:
    if not isinstance(run.subject, OnnxCall):
        raise Unsupported(f"diff {what} needs a live run of an ONNX model. Give a run's number or a path.")
    host = run.subject.host
    source = host.engine.model.source
    if what == "tvm":
        return take_compiled(source.name, host, feed)
    if what == "optimized":
        return take_optimised(source.name, host if host.runtime is ONNX_RUNTIME else host_of(source), feed)
    return take_model(source.name, host_of(source, optimize=False, reference=what == "reference"), feed)
