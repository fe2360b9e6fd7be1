"""What the command line can be pointed at: the demo, a model, a script or a recording."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from tfdbg_cli.app.cli.progress import progress_on_stderr
from tfdbg_cli.app.launcher.script import ProgramExit, run_script, run_worker
from tfdbg_cli.app.plugins import DEFAULT_FORMAT, declared_format, format_of_file, formats, open_demo
from tfdbg_cli.app.ranks.following import following_ranks
from tfdbg_cli.app.ranks.gate import as_rank
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.script_files import is_script
from tfdbg_cli.app.unsafe_formats import refuse_if_unsafe
from tfdbg_cli.core.errors import BadInput, TfdbgError
from tfdbg_cli.core.progress import progress_step
from tfdbg_cli.runtimes.adapter import Attachment, optimization_allowed
from tfdbg_cli.runtimes.feed_files import names_a_set
from tfdbg_cli.runtimes.feed_sets import FeedSet, open_feeds
from tfdbg_cli.runtimes.models import OpenedModel, RunnableModel
from tfdbg_cli.trace.checkpoints import is_checkpoint_path
from tfdbg_cli.trace.control import Observer

# Files that people give by mistake, and what to do instead.
_NOT_TARGETS = {
    (".gguf", ".keras"): (
        f"is not {DEFAULT_FORMAT.description}. Give the script that loads it, "
        f"or export it to {DEFAULT_FORMAT.suffixes[0]}."
    ),
    (".tflite", ".engine", ".plan", ".trt", ".mlmodel", ".pte", ".msgpack"): (
        f"is a kind of model that tfdbg does not open. Give {DEFAULT_FORMAT.description}, or the script that made it."
    ),
    (".sh", ".bash", ".sbatch", ".slurm"): 'is a shell script. In it, put "tfdbg" in the place of "python".',
    (".npy", ".npz"): "holds tensors, not a model. Give the model, and this file after --feed.",
    (".ipynb",): "is a notebook. In it, use tfdbg_cli.wrap(...) or: with tfdbg_cli.debug():",
}


class TargetKind(Enum):
    MODEL = auto()
    SCRIPT = auto()
    RECORDING = auto()  # or a checkpoint, which opens as a recording of one run


def kind_of(target: str | None, is_module: bool = False) -> TargetKind:
    """No target means the demo. A file that is not Python is taken for a model, whose reader says what is wrong."""
    if is_module:
        return TargetKind.SCRIPT
    if target is None:
        return TargetKind.MODEL
    path = Path(target)
    if "://" in target:
        return TargetKind.RECORDING
    if not path.exists():
        raise BadInput(f"{target} does not exist. {_what_to_give()}")
    if declared_format(target) is None:
        refuse_if_unsafe(path)
    if path.is_dir() or is_checkpoint_path(path):
        return TargetKind.RECORDING
    for suffixes, advice in _NOT_TARGETS.items():
        if path.suffix.lower() in suffixes and declared_format(target) is None:
            raise BadInput(f"{target} {advice}")
    return TargetKind.SCRIPT if is_script(target) else TargetKind.MODEL


def _what_to_give() -> str:
    known = ", ".join(suffix for model_format in formats() for suffix in model_format.suffixes)
    return f"Give a model ({known}), a script (.py), a checkpoint (.safetensors) or a recording's folder."


def target_kind(arguments: Namespace) -> TargetKind:
    """As `kind_of`, and raises BadInput for flags that this kind of target would ignore."""
    if getattr(arguments, "worker", None):
        return TargetKind.SCRIPT
    kind = kind_of(arguments.target, arguments.module)
    if (arguments.feed or arguments.shape) and (kind is not TargetKind.MODEL or arguments.target is None):
        raise BadInput("--feed and --shape are for a model file; a script, a recording and the demo have their inputs.")
    return kind


@dataclass(frozen=True)
class ModelWithFeeds:
    """A model, and a set of more than one input for it."""

    model: RunnableModel
    feeds: FeedSet

    def call_on_each(self, observer: Observer, goes_on: Callable[[], bool] = lambda: True) -> ProgramExit:
        """Make a run for each input, even after one has raised. Returns the outcome of the first that did."""
        outcome = ProgramExit()
        for index, feed in enumerate(self.feeds):
            notices = [f"Input {index + 1:,} of {len(self.feeds):,} is {feed.name}.", *feed.notices, *self.feeds.notes]
            with progress_step("Running the inputs", index, len(self.feeds)):
                latest = call_model(OpenedModel(self.model, feed.values, notices), observer)
            outcome = outcome if outcome.status else latest
            if not goes_on():
                break
        return outcome


def open_model_target(arguments: Namespace) -> OpenedModel | ModelWithFeeds:
    if arguments.target is None:
        return open_demo()
    path = Path(arguments.target)
    try:
        if names_a_set(arguments.feed):
            return _with_feeds(format_of_file(arguments.target).load(path, optimizes(arguments)), arguments)
        return format_of_file(arguments.target).open(path, arguments.feed, arguments.shape, optimizes(arguments))
    except BadInput as error:
        # A model may have any name, so the file was tried. If it is the file that was refused, its kind is the mistake.
        if declared_format(arguments.target) or path.name not in str(error):
            raise
        raise BadInput(f"{path} is not a kind of file that tfdbg opens. {_what_to_give()} ({error})") from None


def _with_feeds(model: RunnableModel, arguments: Namespace) -> OpenedModel | ModelWithFeeds:
    with progress_on_stderr():
        feeds = open_feeds(model, arguments.feed, arguments.shape)
    if len(feeds) > 1:
        return ModelWithFeeds(model, feeds)
    [feed] = feeds
    return OpenedModel(model, feed.values, [*feed.notices, *feeds.notes])


def run_target(arguments: Namespace, attachment: Attachment) -> ProgramExit:
    """Run a script, or a model on its inputs. An exception that a model raises is kept in its run, not printed."""
    kind = target_kind(arguments)
    if kind is TargetKind.RECORDING:
        raise BadInput(f"{arguments.target} is a folder or a checkpoint, and only a model or a script can be run.")
    if kind is TargetKind.SCRIPT:
        return _run_program(arguments, attachment)
    opened = open_model_target(arguments)
    if isinstance(opened, OpenedModel):
        return call_model(opened, attachment.observer)
    with progress_on_stderr():
        return opened.call_on_each(attachment.observer)


def _run_program(arguments: Namespace, attachment: Attachment) -> ProgramExit:
    job = current_job()
    if job is None:
        return run_script(arguments.target, arguments.arguments, attachment, arguments.module)
    if arguments.worker:
        outcome = run_worker(arguments.worker, as_rank(job, attachment))
    else:
        with following_ranks(job, arguments):
            outcome = run_script(arguments.target, arguments.arguments, as_rank(job, attachment), arguments.module)
    job.program_ended(outcome.status, outcome.exception)
    return outcome


def call_model(model: OpenedModel, observer: Observer) -> ProgramExit:
    try:
        model.call(observer)
    except TfdbgError:
        raise
    except Exception as error:
        return ProgramExit(1, error)
    return ProgramExit()


def unattended(arguments: Namespace, observer: Observer) -> Attachment:
    """An attachment with no prompt, as for `check` and `record`."""
    return Attachment(observer, optimizes(arguments), light=arguments.light)


def optimizes(arguments: Namespace) -> bool:
    return not arguments.no_optimize and optimization_allowed()
