"""A set of inputs for one model. Only the feed that is in use is in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.runtimes.feed_files import FeedFiles, feed_files
from tfdbg_cli.runtimes.models import RunnableModel
from tfdbg_cli.trace.values import Value


@dataclass(frozen=True)
class NamedFeed:
    name: str  # its file or folder, for messages
    values: dict[str, Value]  # by input name
    notices: list[str]  # what the user should know about it, such as a cast


@dataclass(frozen=True)
class FeedSet(Sequence[NamedFeed]):
    """A sequence that reads a feed each time that it is asked for one. A slice of it is a FeedSet too."""

    files: Sequence[FeedFiles]
    read: Callable[[FeedFiles], NamedFeed]
    notes: Sequence[str] = ()  # about the set as a whole, such as the files that were left out

    def __len__(self) -> int:
        return len(self.files)

    @overload
    def __getitem__(self, index: int) -> NamedFeed: ...
    @overload
    def __getitem__(self, index: slice) -> "FeedSet": ...
    def __getitem__(self, index: int | slice) -> "NamedFeed | FeedSet":
        if isinstance(index, slice):
            return FeedSet(self.files[index], self.read, self.notes)
        return self.read(self.files[index])

    def __iter__(self) -> Iterator[NamedFeed]:
        return map(self.read, self.files)

    def named(self) -> Iterator[tuple[str, NamedFeed]]:
        return ((feed.name, feed) for feed in self)

    def subset(self, positions: Sequence[int]) -> "FeedSet":
        return FeedSet([self.files[position] for position in positions], self.read, self.notes)


def open_feeds(model: RunnableModel, arguments: Sequence[str], shapes: Sequence[str] = ()) -> FeedSet:
    """The feeds that the arguments of --feed and --shape describe. With no argument, there is one made-up feed.

    Every file is read once now, so that a bad one raises BadInput before any long work is done.
    """
    notes: list[str] = []
    files = feed_files(arguments, model.required_inputs(), notes)

    def given(feed: FeedFiles, notices: list[str]) -> dict[str, Value]:
        try:
            return model.read_feed(feed.arguments, notices)
        except BadInput as error:
            if len(files) == 1 or feed.name in str(error):
                raise
            raise BadInput(f"In {feed.name}: {error}") from None

    def read(feed: FeedFiles) -> NamedFeed:
        notices: list[str] = []
        return NamedFeed(feed.name, model.complete_feed(given(feed, notices), shapes, notices), notices)

    names: list[set[str]] = []
    for done, feed in enumerate(files):
        report_progress("Reading the inputs", done, len(files))
        names.append(set(given(feed, [])))
    _refuse_incomplete(files, names, model.required_inputs())
    return FeedSet(files, read, notes)


def _refuse_incomplete(files: Sequence[FeedFiles], names: Sequence[set[str]], required: Sequence[str]) -> None:
    """An input that no feed has is made up. One that only some of them lack was lost by mistake."""
    for name in required:
        having = [feed for feed, held in zip(files, names, strict=True) if name in held]
        lacking = [feed for feed, held in zip(files, names, strict=True) if name not in held]
        if having and lacking:
            raise BadInput(f'{lacking[0].name} has no "{name}", which {having[0].name} has. Save it again with it.')
