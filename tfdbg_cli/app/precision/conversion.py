"""`tfdbg_cli.precision`, and the conversion that it shares with the command line."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tfdbg_cli.analysis.precision.error import ErrorFunction, checked, relative_error
from tfdbg_cli.analysis.precision.names import nodes_named
from tfdbg_cli.analysis.precision.outcome import Outcome
from tfdbg_cli.analysis.precision.verification import ReadFeed, convert_within
from tfdbg_cli.app.plugins import DEFAULT_FORMAT, format_of_file, format_of_object
from tfdbg_cli.app.precision.arguments import goal_of, names_to_keep, spooled
from tfdbg_cli.core.errors import BadArguments, writing
from tfdbg_cli.handlers.explain.precision_outcome import outcome_lines
from tfdbg_cli.runtimes.feed_sets import open_feeds
from tfdbg_cli.runtimes.models import ModelFormat, RunnableModel
from tfdbg_cli.shell.output import PLAIN_SCREEN
from tfdbg_cli.trace.conversion import Values

PathLike = str | os.PathLike[str]
_DTYPES = ("float16", "int8")


@dataclass(frozen=True)
class Converted:
    """What `precision` did. `json` is what `tfdbg precision --json` prints, and `str()` gives `text`."""

    verdict: str  # "met" if the model was written, or "missed"
    error: float  # the worst of any input, for the model that was written or else the nearest
    json: dict[str, Any]
    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Converted: {self.verdict}, with an error of {self.error:.3g}>"


@dataclass(frozen=True)
class FeedArguments:
    """The arguments of --feed, as opposed to an iterable of feeds."""

    words: Sequence[str]


def precision(
    dtype: str,
    model: Any,
    feeds: Any,
    *,
    max_error: float | str,
    output: PathLike,
    error: ErrorFunction | None = None,
    keep: PathLike | Iterable[PathLike] = (),
) -> Converted:
    """Write the smallest "float16" or "int8" version of a model that it can find within an error, and verify it.

    `model` is a float32 ONNX model: a path, a ModelProto or a session. `feeds` is an iterable of dicts by input name,
    which is read once, or a folder or a glob. A third of the feeds, or more, are held out of the search.
    `error(expected, actual)` takes the results of the two models on one feed, each a dict by output name; the default
    is the relative root mean square. `keep` has nodes that must stay in float32: names, or files with a JSON list.
    If no model is within `max_error` on every feed, nothing is written and the verdict is "missed".
    """
    given = FeedArguments([os.fspath(feeds)]) if isinstance(feeds, str | os.PathLike) else feeds
    names = [keep] if isinstance(keep, str | os.PathLike) else keep
    outcome = convert(dtype, model, given, max_error, output, error, names)
    text = "\n".join(line.text.rstrip() for line in outcome_lines(outcome, PLAIN_SCREEN))
    return Converted(outcome.verdict, outcome.error, outcome.to_json(), text)


def convert(
    dtype: str,
    target: Any,
    feeds: Any,
    max_error: float | str,
    output: PathLike,
    error: ErrorFunction | None,
    keep: Iterable[PathLike],
) -> Outcome:
    if dtype not in _DTYPES:
        raise BadArguments(f'precision converts to {" or ".join(_DTYPES)}, and not to "{dtype}".')
    goal, names, path = goal_of(max_error, is_relative=error is None), names_to_keep(keep), Path(output)
    if path.is_dir():
        raise BadArguments(f"{path} is a folder. Give the name of the file to write.")
    model_format = _format_of(target)
    model = model_format.load(target)
    with writing(path):  # the model is made beside its place, so that one rename puts it there whole
        staging = TemporaryDirectory(prefix=".tfdbg-", dir=path.parent, ignore_cleanup_errors=True)
    with staging, TemporaryDirectory(prefix="tfdbg-", ignore_cleanup_errors=True) as scratch:
        converter = model_format.converter(model, dtype, Path(scratch))
        notes: list[str] = []
        read, count, feed_files = _open(model, feeds, Path(scratch), notes)
        files = [*converter.companions(path), path]
        _refuse_overwriting(files, [*converter.files, *feed_files])
        kept = nodes_named(names, converter.nodes)
        measure = checked(error) if error else relative_error
        outcome = convert_within(converter, read, count, goal, measure, kept, Path(staging.name, path.name))
        outcome.notes += notes
        if outcome.is_met:
            outcome.output = os.fspath(output)
            with writing(path):
                for file in files:
                    os.replace(Path(staging.name, file.name), file)
    return outcome


def _format_of(target: Any) -> ModelFormat:
    if isinstance(target, str | os.PathLike):
        return format_of_file(os.fspath(target))
    if model_format := format_of_object(target):
        return model_format
    raise BadArguments(f"precision converts {DEFAULT_FORMAT.description}, and not a {type(target).__name__}.")


def _open(model: RunnableModel, feeds: Any, scratch: Path, notes: list[str]) -> tuple[ReadFeed, int, list[Path]]:
    """How to read each feed, how many there are, and their files."""
    if not isinstance(feeds, FeedArguments):
        return *spooled(model, feeds, scratch), []
    opened = open_feeds(model, feeds.words)
    notes += [*opened.notes, *opened[0].notices]

    def read(position: int) -> tuple[str, Values]:
        feed = opened[position]
        return feed.name, feed.values

    return read, len(opened), [Path(feed.name) for feed in opened.files]


def _refuse_overwriting(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    for output in filter(Path.exists, outputs):
        if not output.is_file():
            raise BadArguments(f"{output} is not an ordinary file. Give another name for the new model.")
        for source in filter(Path.exists, inputs):
            if output.samefile(source):
                raise BadArguments(f"Writing {output} would overwrite the input {source}. Give another name.")
