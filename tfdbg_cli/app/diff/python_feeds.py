"""Tells one feed from a set of them, in what is given to `diff` and the assertions."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from tfdbg_cli.app.diff.objects import values_by_name
from tfdbg_cli.app.diff.sides import LoadedModel, open_feeds_for
from tfdbg_cli.core.errors import BadArguments, BadInput, TfdbgError
from tfdbg_cli.runtimes.feed_files import FeedFiles
from tfdbg_cli.runtimes.feed_sets import FeedSet, NamedFeed, open_feeds
from tfdbg_cli.runtimes.models import RunnableModel
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value


@dataclass(frozen=True)
class Feeds:
    named: Iterable[tuple[str, object]]  # it may be possible to go through them only once
    total: int | None
    notes: Sequence[str] = ()


def feeds_in(feed: Any, targets: Sequence[object]) -> Feeds | None:
    """The set that `feed` is, or None if it is a single feed. A model among `targets` is a LoadedModel.

    A set is any iterable but a tuple, a dict, a text or an array, or else a path, as for --feed. A list is one feed by
    position, unless it cannot be that.
    """
    models = [target.model for target in targets if isinstance(target, LoadedModel)]
    if isinstance(feed, os.PathLike | str) and models and not _is_text_input(feed, targets):
        files = open_feeds_for(models, [os.fspath(feed)], [])
        return Feeds(((name, read.values) for name, read in files.named()), len(files), files.notes)
    if isinstance(feed, list):
        if not any(_is_many_feeds(feed, target) for target in targets):
            return None
    elif isinstance(feed, tuple | Mapping | str | bytes) or hasattr(feed, "shape") or not _can_iterate(feed):
        return None
    if any(isinstance(target, str | Run) for target in targets):
        raise BadArguments("A script, a recording or a run has its own inputs, so it cannot be given a set of them.")
    try:
        total = len(feed) if isinstance(feed, Sized) else None
    except TypeError:  # a data loader over a stream has the method, but no length
        total = None
    return Feeds(((f"feed[{index}]", item) for index, item in enumerate(feed)), total)


def as_feed_set(model: RunnableModel, feed: object, cleanup: ExitStack) -> FeedSet:
    """For work that goes through the inputs many times. They wait in a temporary file until `cleanup` ends."""
    if isinstance(feed, os.PathLike | str):
        return open_feeds(model, [os.fspath(feed)])
    feeds = feeds_in(feed, [LoadedModel(model.name, model)]) or Feeds([("the feed", feed)], 1)
    file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    spooled: dict[str, tuple[dict[str, Callable[[], Value]], list[str]]] = {}
    for name, item in feeds.named:
        notices: list[str] = []
        try:
            values = model.fit_feed(model.name, values_by_name(model.name, model, item), notices)
        except TfdbgError as error:
            raise BadInput(f"In {name}: {error}") from None
        spooled[name] = {key: _put_aside(value, file) for key, value in values.items()}, notices
    if not spooled:
        raise BadArguments("The set of inputs is empty.")

    def read(wanted: FeedFiles) -> NamedFeed:
        readers, notices = spooled[wanted.name]
        return NamedFeed(wanted.name, {key: reader() for key, reader in readers.items()}, notices)

    return FeedSet([FeedFiles(name, ()) for name in spooled], read)


def _put_aside(value: Value, file: IO[bytes]) -> Callable[[], Value]:
    """Append a value to the file, and return what reads it back. Texts and sequences stay in memory."""
    if value.dtype.hasobject:
        return value.copy
    offset, size, dtype, shape = file.tell(), file.write(value.tobytes()), value.dtype, value.shape

    def read() -> Value:
        file.seek(offset)
        return np.frombuffer(bytearray(file.read(size)), dtype).reshape(shape)

    return read


def _can_iterate(feed: object) -> bool:
    """A map-style data set has no __iter__, but can be gone through by index. A layer is an argument."""
    has_items = isinstance(feed, Iterable) or (isinstance(feed, Sized) and hasattr(feed, "__getitem__"))
    return has_items and not callable(feed)


def _is_text_input(feed: object, targets: Sequence[object]) -> bool:
    inputs = [declared for target in targets if isinstance(target, LoadedModel) for declared in target.model.inputs()]
    takes_text = any(declared.dtype is not None and declared.dtype.kind == "O" for declared in inputs)
    return isinstance(feed, str) and takes_text and not os.path.exists(feed)


def _is_many_feeds(items: list[object], target: object) -> bool:
    """Whether each item is a dict by the target's input names, or there are more items than it takes arguments."""
    if isinstance(target, LoadedModel):
        names: Sequence[str] = target.model.required_inputs()
        if not items and names:
            raise BadArguments("The list of inputs is empty.")
        takes_a_dict = any(declared.kind == "map" for declared in target.model.inputs())
        if items and all(isinstance(item, Mapping) for item in items) and not takes_a_dict:
            return True
        if all(_is_tuple_of_arrays(item, len(names)) for item in items) and len(names) > 1:
            return True
        return len(names) == 1 and len(items) > 1
    try:
        signature = inspect.signature(getattr(target, "forward", None) or getattr(target, "call", target))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    if items and all(isinstance(item, Mapping) and item and set(item) <= set(signature.parameters) for item in items):
        return True
    try:
        signature.bind_partial(*items)
    except TypeError:
        return True
    return False


def _is_tuple_of_arrays(item: object, count: int) -> bool:
    return isinstance(item, tuple) and len(item) == count and all(hasattr(part, "shape") for part in item)
