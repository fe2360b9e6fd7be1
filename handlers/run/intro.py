"""The title of a run, and the screen that introduces it."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from tfdbg_cli.core.names import counted
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.handlers.render.formatting import health, notices, type_and_shape, value_range
from tfdbg_cli.handlers.render.layout import dim, spaced
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.shell.user_text import RichTextLines
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run

# A feed's key is a name, or a framework's object that has one, such as a TensorFlow placeholder.
_FeedKey = TypeVar("_FeedKey")

_RUNNER = "runner from make_callable()"
_WIDEST_ALIGNED_NAME = 32
# Each entry has the link's text, the command that a click runs, and what it does.
_RESUME_COMMANDS = (
    ("run", "run", "run it, then browse every tensor"),
    ("step", "step", "go node by node"),
    ("run -n", "run -n", "run it unwatched, and stop before the next"),
    ("run -t T", "run -t 10", "run T times, and inspect only the last run"),
    ("run -f FILTER", "run -f has_inf_or_nan", "run until a tensor matches a filter"),
    ("run -p", "run -p", "profile it"),
)


def get_run_short_description(
    run_call_count: int, fetches: object, feed_dict: Mapping[_FeedKey, object] | None, is_callable_runner: bool = False
) -> str:
    """A run's title, such as `run #3: 1 output (logits); 2 inputs`. Fetches of None stand for all outputs."""
    outputs = "all outputs" if fetches is None else name_or_count(flat_names(fetches), "output")
    parts = [outputs, name_or_count(_feed_names(feed_dict), "input")]
    if is_callable_runner:
        parts.insert(0, _RUNNER)
    return f"run #{run_call_count}: {'; '.join(parts)}"


def get_run_start_intro(
    run_call_count: int,
    fetches: object,
    feed_dict: Mapping[_FeedKey, object] | None,
    tensor_filters: Iterable[str] | None,
    is_callable_runner: bool = False,
) -> RichTextLines:
    """The screen shown before a run: what it takes and gives, and what to type next."""
    outputs = ["(all)"] if fetches is None else flat_names(fetches)
    lines = [*_call_lines(run_call_count, outputs, feed_dict, is_callable_runner), *_resume_lines(tensor_filters or ())]
    return RichTextLines(lines, menu=Menu(MenuItem(name, name) for name in ("run", "step", "help", "exit")))


def introduction(run: Run, fetches: object, filters: Iterable[str], live: bool, screen: Screen) -> list[RichLine]:
    """The same screen for a run that the debugger holds. What to type next are listed only if the program is `live`."""
    outputs = flat_names(fetches) or ([] if run.finished else ["(not known until it has run)"])
    call = _call_lines(run.number, outputs, run.feeds, run.is_callable_runner)
    return [*notices(run, screen), *call, *(_resume_lines(filters) if live else [])]


def _call_lines(
    number: int, outputs: list[str], feed_dict: Mapping[_FeedKey, object] | None, is_runner: bool
) -> list[RichLine]:
    names = _feed_names(feed_dict)
    width = min(max(map(cell_width, names), default=0), _WIDEST_ALIGNED_NAME)
    values = feed_dict.values() if feed_dict else ()
    feeds = [_feed_line(name, value, width) for name, value in zip(names, values, strict=True)]
    return [
        RichLine(Span(f"Run #{number}" + (f", of a {_RUNNER}" if is_runner else ""), Style.TITLE)),
        _heading("Outputs"),
        *([RichLine("  ", name) for name in outputs] or [_none("outputs")]),
        _heading("Feeds"),
        *(feeds or [_none("feeds")]),
    ]


def _resume_lines(filter_names: Iterable[str]) -> list[RichLine]:
    filters = [RichLine("  ", link(name, f"run -f {quote(name)}")) for name in filter_names]
    return [
        RichLine(),
        _heading("What to type next"),
        *(
            RichLine("  ", link(text, command), " " * (15 - len(text)), dim(purpose))
            for text, command, purpose in _RESUME_COMMANDS
        ),
        _heading("Filters"),
        *(filters or [_none("filters")]),
    ]


def flat_names(nested: object) -> list[str]:
    return [str(getattr(leaf, "name", leaf)) for leaf in leaves(nested)]


def name_or_count(names: list[str], noun: str) -> str:
    return counted(len(names), noun) + (f" ({names[0]})" if len(names) == 1 else "")


def _feed_names(feed_dict: Mapping[_FeedKey, object] | None) -> list[str]:
    return [str(getattr(key, "name", key)) for key in feed_dict or ()]


def _feed_line(name: str, value: object, width: int) -> RichLine:
    line = RichLine("  ", link(name, f"pf {quote(name)}"))
    if isinstance(value, Tensor):
        about = spaced(dim(type_and_shape(value)), dim(value_range(value.statistics())), health(value), gap="  ")
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        about = RichLine(dim(f"{value.dtype}[{','.join(map(str, value.shape))}]"))
    else:
        return line
    return RichLine(line, " " * (max(width - cell_width(name), 0) + 2), about)


def _heading(text: str) -> RichLine:
    return RichLine(Span(text, Style.BOLD))


def _none(what: str) -> RichLine:
    return RichLine(dim(f"  (no {what})"))
