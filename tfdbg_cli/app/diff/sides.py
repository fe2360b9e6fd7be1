"""Gets the runs to compare from a model, a script or a recording."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tfdbg_cli.analysis.diff.search import BUDGET
from tfdbg_cli.app.diff.results import run_of_saved_outputs, saved_outputs_at
from tfdbg_cli.app.plugins import format_of_file, formats, variants
from tfdbg_cli.app.targets import TargetKind, call_model, kind_of
from tfdbg_cli.core.errors import BadInput, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.feed_files import is_saved_output
from tfdbg_cli.runtimes.feed_sets import FeedSet, open_feeds
from tfdbg_cli.runtimes.models import OpenedModel, RunnableModel, Variant
from tfdbg_cli.trace.checkpoints import is_checkpoint_path
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

_OUTPUT_TAIL = 15  # lines of a failed script's output


class Collector:
    """An observer that keeps every run, with all its values."""

    def __init__(self, statistics: bool = True) -> None:
        """With `statistics` false, a tensor's statistics are computed only if a screen asks for them."""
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
class SideRuns:
    """The runs of one side of a comparison, in order. There is at least one."""

    description: str
    runs: Sequence[Run]
    is_model: bool = False  # whether tfdbg ran it by itself, and so may run it again in another way
    unseen: Sequence[Unseen] = ()  # what a recording as a whole lacks

    @property
    def feed(self) -> dict[str, Value]:
        """The feed of the last run that had one."""
        run = self.last_fed
        return {name: tensor.value() for name, tensor in run.feeds.items()}

    @property
    def last_fed(self) -> Run:
        return next((run for run in reversed(self.runs) if run.feeds), self.runs[-1])


@dataclass(frozen=True)
class LoadedModel:
    """A side that is ready to run on any number of feeds."""

    description: str
    model: RunnableModel


@dataclass
class SavedOutputs:
    """A side that gives, for each feed in turn, the results that were saved for it."""

    location: str
    files: Sequence[Sequence[Path]]
    used: int = 0

    @property
    def has_inputs(self) -> bool:
        """Whether it is a folder of ONNX test data, which keeps the inputs beside the outputs."""
        return is_saved_output(self.files[0][0]) and Path(self.location).is_dir()

    def next_side(self) -> SideRuns:
        if self.used == len(self.files):
            raise BadInput(
                f"{self.location} has the outputs of only {counted(self.used, 'input')}, and there are more."
            )
        files, self.used = self.files[self.used], self.used + 1
        return SideRuns(str(files[0] if len(files) == 1 else files[0].parent), [run_of_saved_outputs(files)])

    def check_count(self, inputs: int) -> None:
        if inputs != len(self.files):
            raise BadInput(
                f"{self.location} has the outputs of {counted(len(self.files), 'input')}, and the other side has "
                f"{inputs:,}. They are paired in order, so give as many of each."
            )


def saved_outputs(target: str) -> SavedOutputs | None:
    """None for any other kind of side. A single .safetensors file is read as a checkpoint, which serves as well."""
    if "://" in target or words_of(target) != [target] or (Path(target) / "saved_model.pb").exists():
        return None
    if Path(target).exists() and is_checkpoint_path(Path(target)):
        return None
    files = saved_outputs_at(target)
    return SavedOutputs(target, files) if files else None


def open_feeds_for(models: Sequence[RunnableModel], arguments: Sequence[str], shapes: Sequence[str]) -> FeedSet:
    """The feeds that --feed and --shape describe. The files may use the names of either model."""
    refusals = []
    for model in models:
        try:
            return open_feeds(model, arguments, shapes)
        except BadInput as error:
            refusals.append(error)
    raise refusals[0]


def words_of(target: str, separator: str = os.sep) -> list[str]:
    """A path as it stands, or else a script followed by its arguments."""
    if "://" in target or Path(target).exists():
        return [target]
    lexer = shlex.shlex(target, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = lexer.escape.replace(separator, "")  # on Windows, a backslash is part of a path
    try:
        words = list(lexer)
    except ValueError as error:
        raise BadInput(f"{target} cannot be split into a script and its arguments: {error}.") from None
    return words if words and words[0].lower().endswith((".py", ".pyw")) else [target]


def kind_of_side(target: str) -> TargetKind:
    return kind_of(words_of(target)[0])


def read_recording(location: str) -> SideRuns:
    from tfdbg_cli.recording.opening import open_recording

    recording = open_recording(location)
    unseen = list(recording.first_shown.unseen)
    if recording.crash:
        unseen.append(Unseen("the rest of a job", f"The job of {location} crashed: {recording.crash}", cut_short=True))
    return SideRuns(location, recording.runs, unseen=unseen)


def record_script(target: str, cleanup: ExitStack, optimize: bool = True) -> SideRuns:
    """Each script gets its own process, since two in one would share their modules, seeds and defaults."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tfdbg-"))) / "recording"
    options = ["-o", str(folder), "--budget", str(BUDGET), *([] if optimize else ["--no-optimize"])]
    command = [sys.executable, "-m", "tfdbg_cli", "record", *options, *words_of(target)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    try:
        recorded = read_recording(str(folder))
    except BadInput:
        recorded = SideRuns(target, [])
    runs = recorded.runs
    if done.returncode and not (runs and runs[-1].error):
        tail = [line for line in done.stdout.splitlines() if not line.startswith("tfdbg: rec")][-_OUTPUT_TAIL:]
        raise BadInput("\n".join([f"{target} ended with status {done.returncode}, outside any op:", *tail]))
    if not runs:
        raise BadInput(f"{target} made no run on a runtime that tfdbg knows, so there is nothing to compare.")
    return SideRuns(target, runs, unseen=[] if done.returncode else recorded.unseen)


def run_model(
    description: str, model: RunnableModel, feed: Mapping[str, Value], notices: Sequence[str] = ()
) -> SideRuns:
    """Run a model once, on a feed that may have been made for the other side."""
    collector, all_notices = Collector(model.needs_statistics), list(notices)
    fitted = model.fit_feed(description, feed, all_notices)
    program_exit = call_model(OpenedModel(model, fitted, all_notices), collector)
    if program_exit.exception and not collector.runs:
        raise program_exit.exception
    return SideRuns(description + model.label_suffix, collector.runs, is_model=True)


def live_model(run: Run) -> OpenedModel | None:
    """The model and the feed of a run that tfdbg can make again by itself."""
    return next(filter(None, (model_format.model_of(run) for model_format in formats())), None)


def counterpart(run: Run, what: str) -> Run:
    """The run that `diff WHAT` at the prompt compares with: a recording's, or a model's on the same feed."""
    feed = {name: tensor.value() for name, tensor in run.feeds.items()} if not Path(what).is_dir() else {}
    if named := [variant for variant in variants() if variant.name == what]:
        return _run_variant(run, named, feed).runs[-1]
    if saved := saved_outputs(what):
        saved.check_count(1)
        return saved.next_side().runs[0]
    kind = kind_of(what)
    if kind is TargetKind.SCRIPT:
        raise Unsupported(f"A script cannot be run from the prompt. Record it first: tfdbg record -o DIR {what}")
    if kind is TargetKind.MODEL:
        return run_model(what, format_of_file(what).load(what), feed).runs[-1]
    from tfdbg_cli.recording.runs import counterpart_in

    runs = read_recording(what).runs
    return counterpart_in(runs, run) or runs[-1]


def _run_variant(run: Run, named: Sequence[Variant], feed: Mapping[str, Value]) -> SideRuns:
    """Several formats may each have a variant of the same name."""
    for variant in named:
        if opened := variant.format.model_of(run):
            return run_model(opened.model.name, variant.load(opened.model, True), feed)
    needed = " or ".join(variant.format.description for variant in named)
    raise Unsupported(f"diff {named[0].name} needs a live run of {needed}. Give a run's number or a path.")
