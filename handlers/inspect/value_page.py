"""The page that shows a value: where it came from, its summary and its elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tfdbg_cli.core.errors import BadArguments, ValueMissing, writing
from tfdbg_cli.core.names import counted, format_index
from tfdbg_cli.handlers.arguments import Selection
from tfdbg_cli.handlers.inspect.elements import Position, grid, plain
from tfdbg_cli.handlers.inspect.numbers import Ranges, is_numeric, sign_counts
from tfdbg_cli.handlers.render.formatting import (
    byte_size,
    health,
    iteration_label,
    marks,
    node_link,
    number,
    source_link,
    statistics_data,
    tensor_label,
    tensor_link,
    tensor_reference,
    type_and_shape,
    value_range,
)
from tfdbg_cli.handlers.render.layout import dim, flowed, spaced, wrapped
from tfdbg_cli.handlers.render.table import Cell
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.statistics import Statistics, measure
from tfdbg_cli.trace.values import Value, dtype_name, in_numpy_dtype, is_sequence, position_of, size_in_bytes

_MOST_UNELIDED = 2000
_MOST_MEASURED_UNASKED = 1_000_000


@dataclass(frozen=True)
class Shown:
    """A value under a title."""

    title: str
    value: Value
    selection: Selection | None = None

    @classmethod
    def of(cls, selection: Selection) -> "Shown":
        return cls(_title(selection), selection.value(), selection)

    @property
    def word(self) -> str | None:
        """What names it in a command, if anything does."""
        part = self.selection
        return tensor_reference(part.tensor, part.run) + part.brackets if part else None

    @cached_property
    def described(self) -> Tensor:
        """Holds the statistics: the tensor itself if it is shown whole, so that they are taken once."""
        if self.selection and self.selection.index is None:
            return self.selection.tensor
        return Tensor.of(self.title, self.value)

    def statistics(self) -> Statistics:
        if self.described.stats is None:
            self.described.stats = measure(self.value)
        return self.described.stats


def _title(selection: Selection) -> str:
    tensor = selection.tensor
    role = f" ({tensor.role})" if tensor.role is not Role.COMPUTED else ""
    return tensor_label(tensor) + selection.brackets + role


def heading(shown: Shown, screen: Screen) -> list[RichLine]:
    """The title, what made the value, and its statistics if they come at once."""
    tensor = shown.described
    if shown.value.size <= _MOST_MEASURED_UNASKED:
        shown.statistics()
    size = dim(byte_size(size_in_bytes(shown.value))) if is_numeric(shown.value) else ""
    noted = marks(shown.selection.tensor) if shown.selection else ""
    lines = flowed([Span(shown.title, Style.TITLE), type_and_shape(tensor), size, noted], screen)
    if shown.selection:
        lines += _provenance(shown.selection, screen)
    first_bad: str | RichLine = ""
    if tensor.stats and tensor.stats.first_nonfinite is not None and shown.value.ndim and is_numeric(shown.value):
        index = format_index(position_of(tensor.stats.first_nonfinite, shown.value.shape))
        at = link(index, f"pt {shown.word} -a --at {index}") if shown.word else index
        first_bad = RichLine(dim("first at "), at)
    return lines + flowed([*_figures(tensor.stats), health(tensor) if tensor.stats else "", first_bad], screen)


def _figures(stats: Statistics | None) -> list[RichLine]:
    if stats is None or stats.min is None or stats.size < 2:
        return []
    figures = {"range": value_range(stats), "mean": number(stats.mean), "std": number(stats.std)}
    return [RichLine(dim(f"{name} "), text) for name, text in figures.items()]


def _provenance(selection: Selection, screen: Screen) -> list[RichLine]:
    tensor = selection.tensor
    room = screen.width - 22 if screen.scrolls else None
    parts: list[Cell] = []
    if selection.index is not None:
        parts.append(
            RichLine(dim("part of "), link(type_and_shape(tensor), f"pt {tensor_reference(tensor, selection.run)}"))
        )
    if made := tensor.producer:
        parts.append(RichLine(dim("from "), node_link(made.node, room), dim(f" ({made.node.op})")))
        parts.append(source_link(frame) if (frame := made.node.location()) else "")
    if tensor.gradient_of:
        parts.append(RichLine(dim("gradient of "), tensor_link(tensor.gradient_of, room)))
    parts.append("" if selection.other_run is None else f"in run #{selection.other_run}")
    parts.append(iteration_label(tensor.iteration))
    found = selection.occurrences()
    if len(found) > 1 and tensor in found:
        place = found.index(tensor)
        steps = [
            (caption, at) for caption, at in (("earlier", place - 1), ("later", place + 1)) if 0 <= at < len(found)
        ]
        links = (
            link(caption, f"pt {tensor_reference(found[at], selection.run)}{selection.brackets}")
            for caption, at in steps
        )
        parts.append(spaced(dim(f"one of {len(found):,} values:"), *links))
    return flowed(parts, screen)


def missing_page(selection: Selection, missing: ValueMissing, screen: Screen) -> Output:
    """The error, then whatever is known without the value."""
    tensor = selection.tensor
    lines = wrapped(str(missing), screen, style=Style.ERROR)
    facts: list[Cell] = [
        Span(_title(Selection(selection.run, tensor)), Style.TITLE),
        type_and_shape(tensor),
        marks(tensor),
    ]
    lines += flowed([*facts, *_figures(tensor.stats), health(tensor)], screen)
    data = {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape), "values": None}
    return Output(lines, data | statistics_data(tensor.stats), ok=False)


def value_page(
    shown: Shown,
    screen: Screen,
    *,
    whole: bool,
    show_all: str,
    ranges: Ranges | None = None,
    summary: bool = False,
    write_path: Path | None = None,
    at: Position | None = None,
) -> Output:
    """`show_all` is the command that shows the same page unelided."""
    value = shown.value
    if ranges and not is_numeric(value):
        raise BadArguments(f"-r highlights numbers, and {shown.title} is of type {dtype_name(value)}.")
    elided = not whole and at is None and _element_count(value) > _MOST_UNELIDED
    top = wrapped(_save(value, write_path), screen, style=Style.GOOD) if write_path else []
    top += heading(shown, screen)
    counts = _counts(shown) if summary else None
    if counts:
        top += [RichLine(), *_summary_lines(counts, shown.statistics(), screen), RichLine()]
    highlighted = ranges.count_in(value) if ranges else None
    if ranges and highlighted is not None:
        share = f" ({highlighted / value.size:.2%})" if value.size else ""
        top += wrapped(f"Highlighted {ranges.text}: {highlighted:,} of {counted(value.size, 'element')}{share}", screen)
    top += flowed(_actions(shown, show_all if elided else None, summary, screen), screen)
    top.append(RichLine())

    def data() -> dict[str, object]:
        return {
            "name": shown.selection.tensor.name if shown.selection else shown.title,
            "dtype": dtype_name(value),
            "shape": list(value.shape),
            "values": None if elided else plain(value),
            **statistics_data(shown.statistics()),
            "marks": marks(shown.selection.tensor).text.split() if shown.selection else [],
            "summary": counts,
            "highlighted": highlighted,
        }

    if is_sequence(value):
        return Output(chain_lines(top, *_items(shown, screen, elided)), data)
    elements = grid(value, screen.width, elided, ranges.hold if ranges else None)
    return Output(
        chain_lines(top, elements.lines),
        data,
        scroll_to=None if at is None else _top_for(len(top) + elements.locate(at), screen),
        locate=lambda index: len(top) + elements.locate(index),
    )


def _top_for(line: int, screen: Screen) -> int:
    return 0 if line < screen.height else line - screen.height // 3


def _actions(shown: Shown, show_all: str | None, summary: bool, screen: Screen) -> list[Span]:
    if not screen.scrolls:
        return [dim(f"Some of {_element_count(shown.value):,} elements; -a shows all.")] if show_all else []
    actions = [link(f"[show all {_element_count(shown.value):,}]", show_all)] if show_all else []
    if shown.word and is_numeric(shown.value) and shown.value.size > 1:
        actions += [] if summary else [link("[summary]", f"pt {shown.word} -s")]
        actions += [link("[plot]", f"plot {shown.word}"), link("[hexdump]", f"x {shown.word}")]
    if shown.selection and not shown.selection.tensor.producer:
        actions.append(link("[readers]", f"lo {quote(shown.selection.tensor.name)} -t"))
    return actions


def _element_count(value: Value) -> int:
    return sum(getattr(item, "size", 1) for item in value) if is_sequence(value) else value.size


def _items(shown: Shown, screen: Screen, elided: bool) -> list[Sequence[RichLine]]:
    """A sequence: each item's summary, then its elements unless there are too many."""
    parts: list[Sequence[RichLine]] = []
    for position, item in enumerate(shown.value[:_MOST_UNELIDED] if elided else shown.value):
        label = f"item {position}"
        if not isinstance(item, np.ndarray):
            parts.append([RichLine(Span(label, Style.BOLD), "  ", repr(item))])
            continue
        tensor = Tensor.of(label, item)
        whole = shown.selection and shown.selection.index is None
        caption = Span(label, Style.BOLD, f"pt {shown.word}[{position}]" if whole else None)
        facts = (type_and_shape(tensor), value_range(tensor.statistics()), health(tensor))
        parts.append([spaced(caption, *facts, gap="  ")])
        if not elided:
            parts.append(grid(item, screen.width, elided=False).lines)
    return parts or [[RichLine(dim("No items."))]]


def _counts(shown: Shown) -> dict[str, int]:
    value = shown.value
    if not is_numeric(value):
        raise BadArguments(f"-s summarises numbers, and {shown.title} is of type {dtype_name(value)}.")
    stats, signs = shown.statistics(), sign_counts(value)
    if value.dtype == bool:
        return {"false": signs["zero"], "true": signs["positive"], "total": value.size}
    return {"nan": stats.nan, "-inf": stats.neginf, **signs, "+inf": stats.posinf, "total": value.size}


def _summary_lines(counts: dict[str, int], stats: Statistics, screen: Screen) -> list[RichLine]:
    styles = {"nan": Style.ERROR, "-inf": Style.WARNING, "+inf": Style.WARNING}
    tallies = [
        RichLine(dim(f"{name} "), Span(f"{count:,}", styles.get(name, Style.PLAIN) if count else Style.PLAIN))
        for name, count in counts.items()
    ]
    moments = {"min": stats.min, "max": stats.max, "mean": stats.mean, "std": stats.std}
    figures = [RichLine(dim(f"{name} "), number(figure, 7)) for name, figure in moments.items() if figure is not None]
    title = RichLine(Span("Numeric summary", Style.BOLD), dim("  min, max, mean and std cover the finite elements"))
    return [title, *flowed(tallies, screen, indent=2), *flowed(figures, screen, indent=2)]


def _save(value: Value, path: Path) -> str:
    """Write a file that numpy loads without unpickling, and say what is in it."""
    items = [np.asarray(item) for item in value] if is_sequence(value) else [value]
    arrays = [_storable(item) for item in items]
    with writing(path), path.open("wb") as file:
        if is_sequence(value):
            np.savez(file, *arrays)
            return f"Saved {counted(len(arrays), 'item')} to {path}, as an .npz archive."
        np.save(file, arrays[0], allow_pickle=False)
    if is_numeric(value) and arrays[0].dtype != value.dtype:
        return f"Saved to {path} as {arrays[0].dtype}, which holds every value: .npy has no {value.dtype}."
    return f"Saved to {path}."


def _storable(value: Value) -> Value:
    if is_numeric(value):
        return in_numpy_dtype(value)
    items = value.reshape(-1).tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise BadArguments("Only numbers and strings can be saved: anything else would need a pickle.")
    return np.array(items).reshape(value.shape)
