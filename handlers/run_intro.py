"""The title of a run, and the screen that introduces it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfdbg_cli.core.names import counted
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine, RichTextLines, Span, Style, link
from tfdbg_cli.shell.tokens import quote

_RUNNER = "runner from make_callable()"
_WAYS_ON = (
    ("run", "run", "run it, then browse every tensor"),
    ("step", "step", "go node by node"),
    ("run -n", "run -n", "run it unwatched, and stop before the next"),
    ("run -t T", "run -t 10", "let T-1 runs by unwatched, then stop after one"),
    ("run -f FILTER", "run -f has_inf_or_nan", "go on until a tensor passes a filter"),
    ("run -p", "run -p", "profile it"),
)


def get_run_short_description(
    run_call_count: int, fetches: Any, feed_dict: Mapping[Any, Any] | None, is_callable_runner: bool = False
) -> str:
    """A run's title, such as `run #3: 1 output (logits); 2 inputs`. Fetches of None stand for all outputs."""
    outputs = "all outputs" if fetches is None else name_or_count(list(flat_names(fetches)), "output")
    parts = [*([_RUNNER] if is_callable_runner else []), outputs, name_or_count(_feed_names(feed_dict), "input")]
    return f"run #{run_call_count}: {'; '.join(parts)}"


def get_run_start_intro(
    run_call_count: int,
    fetches: Any,
    feed_dict: Mapping[Any, Any] | None,
    tensor_filters: Iterable[str] | None,
    is_callable_runner: bool = False,
) -> RichTextLines:
    """The screen shown before a run: what it takes and gives, and the ways to go on."""
    outputs = ["(all)"] if fetches is None else list(flat_names(fetches))
    feeds = [_feed_line(name, value) for name, value in zip(_feed_names(feed_dict), _values(feed_dict), strict=True)]
    filters = [RichLine("  ", link(name, f"run -f {quote(name)}")) for name in tensor_filters or ()]
    lines = [
        RichLine(Span(f"Run #{run_call_count}" + (f", of a {_RUNNER}" if is_callable_runner else ""), Style.TITLE)),
        _heading("Outputs"),
        *([RichLine("  ", name) for name in outputs] or [_none("outputs")]),
        _heading("Feeds"),
        *(feeds or [_none("feeds")]),
        _heading("Ways to go on"),
        *(
            RichLine("  ", link(text, command), " " * (15 - len(text)), Span(purpose, Style.DIM))
            for text, command, purpose in _WAYS_ON
        ),
        _heading("Filters"),
        *(filters or [_none("filters")]),
    ]
    return RichTextLines(lines, menu=Menu(MenuItem(name, name) for name in ("run", "step", "help", "exit")))


def flat_names(nested: Any) -> Iterator[str]:
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from flat_names(item)
    else:
        yield str(getattr(nested, "name", nested))


def name_or_count(names: list[str], noun: str) -> str:
    return counted(len(names), noun) + (f" ({names[0]})" if len(names) == 1 else "")


def _feed_names(feed_dict: Mapping[Any, Any] | None) -> list[str]:
    return [str(getattr(key, "name", key)) for key in feed_dict or ()]


def _values(feed_dict: Mapping[Any, Any] | None) -> list[Any]:
    return list(feed_dict.values()) if feed_dict else []


def _feed_line(name: str, value: Any) -> RichLine:
    line = RichLine("  ", link(name, f"pf {quote(name)}"))
    if not (hasattr(value, "dtype") and hasattr(value, "shape")):
        return line
    return line + Span(f"  {value.dtype}[{','.join(map(str, value.shape))}]", Style.DIM)


def _heading(text: str) -> RichLine:
    return RichLine(Span(text, Style.BOLD))


def _none(what: str) -> RichLine:
    return RichLine(Span(f"  (no {what})", Style.DIM))
