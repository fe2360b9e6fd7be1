"""The page that shows a value: where it came from, its summary and its elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tfdbg_cli.core.errors import BadArguments, ValueMissing
from tfdbg_cli.core.names import counted, format_index
from tfdbg_cli.handlers.arguments import Selection
from tfdbg_cli.handlers.inspect.elements import Position, grid, json_values
from tfdbg_cli.handlers.inspect.numbers import Ranges, is_numeric, sign_counts
from tfdbg_cli.handlers.inspect.value_file import save_value
from tfdbg_cli.handlers.render.formatting import (
    byte_size,
    health,
    iteration_label,
    mark_names,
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
from tfdbg_cli.handlers.render.layout import dim, pack_lines, spaced, wrapped
from tfdbg_cli.handlers.render.table import Cell
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.statistics import Statistics, measure
from tfdbg_cli.trace.values import Value, dtype_name, is_sequence, position_of, size_in_bytes

_MOST_UNELIDED = 2000
_MOST_MEASURED_UNASKED = 1_000_000


@dataclass(frozen=True)
class TitledValue:
    """A value to show, with its title. It has a selection if it came from a tensor, and none if `eval` computed it."""

    title: str
    value: Value
    selection: Selection | None = None

    @classmethod
    def of(cls, selection: Selection) -> "TitledValue":
        return cls(_title(selection), selection.value(), selection)

    @property
    def reference(self) -> str | None:
        """The argument that names this value in a command. None for the result of an expression."""
        part = self.selection
        return tensor_reference(part.tensor, part.run) + part.brackets if part else None

    @cached_property
    def measured_tensor(self) -> Tensor:
        """The tensor that holds the statistics. For a whole tensor it is the run's own, so they are taken only once."""
        if self.selection and self.selection.index is None:
            return self.selection.tensor
        return Tensor.of(self.title, self.value)

    def statistics(self) -> Statistics:
        if self.measured_tensor.stats is None:
            self.measured_tensor.stats = measure(self.value)
        return self.measured_tensor.stats


def _title(selection: Selection) -> str:
    tensor = selection.tensor
    role = f" ({tensor.role})" if tensor.role is not Role.COMPUTED else ""
    return tensor_label(tensor) + selection.brackets + role


def heading(titled: TitledValue, screen: Screen) -> list[RichLine]:
    """The title and the origin of a value, with its statistics if they are known or quick to take."""
    tensor = titled.measured_tensor
    if titled.value.size <= _MOST_MEASURED_UNASKED:
        titled.statistics()
    size = dim(byte_size(size_in_bytes(titled.value))) if is_numeric(titled.value) else ""
    warnings = marks(titled.selection.tensor) if titled.selection else ""
    lines = pack_lines([Span(titled.title, Style.TITLE), type_and_shape(tensor), size, warnings], screen)
    if titled.selection:
        lines += _provenance(titled.selection, screen)
    first_nonfinite: str | RichLine = ""
    if tensor.stats and tensor.stats.first_nonfinite is not None and titled.value.ndim and is_numeric(titled.value):
        index = format_index(position_of(tensor.stats.first_nonfinite, titled.value.shape))
        at = link(index, f"pt {titled.reference} -a --at {index}") if titled.reference else index
        first_nonfinite = RichLine(dim("first at "), at)
    return lines + pack_lines(
        [*_figures(tensor.stats), health(tensor) if tensor.stats else "", first_nonfinite], screen
    )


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
    if producer := tensor.producer:
        parts.append(RichLine(dim("from "), node_link(producer.node, room), dim(f" ({producer.node.op})")))
        parts.append(source_link(frame) if (frame := producer.node.location()) else "")
    if tensor.gradient_of:
        parts.append(RichLine(dim("gradient of "), tensor_link(tensor.gradient_of, room)))
    parts.append("" if selection.other_run is None else f"in run #{selection.other_run}")
    parts.append(iteration_label(tensor.iteration))
    found = selection.occurrences()
    if len(found) > 1 and tensor in found:
        position = found.index(tensor)
        steps = [
            (caption, at)
            for caption, at in (("earlier", position - 1), ("later", position + 1))
            if 0 <= at < len(found)
        ]
        links = (
            link(caption, f"pt {tensor_reference(found[at], selection.run)}{selection.brackets}")
            for caption, at in steps
        )
        parts.append(spaced(dim(f"one of {len(found):,} values:"), *links))
    return pack_lines(parts, screen)


def missing_page(selection: Selection, missing: ValueMissing, screen: Screen) -> Output:
    """The page for a tensor whose value is not kept: the reason, then whatever is known without the value."""
    tensor = selection.tensor
    lines = wrapped(str(missing), screen, style=Style.ERROR)
    facts: list[Cell] = [
        Span(_title(Selection(selection.run, tensor)), Style.TITLE),
        type_and_shape(tensor),
        marks(tensor),
    ]
    lines += pack_lines([*facts, *_figures(tensor.stats), health(tensor)], screen)
    data = {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape), "values": None}
    return Output(lines, data | statistics_data(tensor.stats), ok=False)


def value_page(
    titled: TitledValue,
    screen: Screen,
    *,
    whole: bool,
    show_all: str,
    ranges: Ranges | None = None,
    summary: bool = False,
    write_path: Path | None = None,
    at: Position | None = None,
) -> Output:
    """The page for a value. A large one is elided unless `whole`; `show_all` is the command that then shows it all."""
    value = titled.value
    if ranges and not is_numeric(value):
        raise BadArguments(f"-r highlights numbers, and {titled.title} is of type {dtype_name(value)}.")
    elided = not whole and at is None and _element_count(value) > _MOST_UNELIDED
    top = wrapped(save_value(value, write_path), screen, style=Style.GOOD) if write_path else []
    top += heading(titled, screen)
    counts = _counts(titled) if summary else None
    if counts:
        top += [RichLine(), *_summary_lines(counts, titled.statistics(), screen), RichLine()]
    highlighted = ranges.count_in(value) if ranges else None
    if ranges and highlighted is not None:
        share = f" ({highlighted / value.size:.2%})" if value.size else ""
        top += wrapped(f"Highlighted {ranges.text}: {highlighted:,} of {counted(value.size, 'element')}{share}", screen)
    top += pack_lines(_actions(titled, show_all if elided else None, summary, screen), screen)
    top.append(RichLine())

    def data() -> dict[str, object]:
        return {
            "name": titled.selection.tensor.name if titled.selection else titled.title,
            "dtype": dtype_name(value),
            "shape": list(value.shape),
            "values": None if elided else json_values(value),
            **statistics_data(titled.statistics()),
            "marks": mark_names(titled.selection.tensor) if titled.selection else [],
            "summary": counts,
            "highlighted": highlighted,
        }

    if is_sequence(value):
        return Output(chain_lines(top, *_sequence_lines(titled, screen, elided)), data)
    elements = grid(value, screen.width, elided, ranges.contains if ranges else None)
    return Output(
        chain_lines(top, elements.lines),
        data,
        scroll_to=None if at is None else _scroll_position(len(top) + elements.locate(at), screen),
        locate=lambda index: len(top) + elements.locate(index),
    )


def _scroll_position(line: int, screen: Screen) -> int:
    return 0 if line < screen.height else line - screen.height // 3


def _actions(titled: TitledValue, show_all: str | None, summary: bool, screen: Screen) -> list[Span]:
    if not screen.scrolls:
        return [dim(f"Some of {_element_count(titled.value):,} elements; -a shows all.")] if show_all else []
    actions = [link(f"[show all {_element_count(titled.value):,}]", show_all)] if show_all else []
    if titled.reference and is_numeric(titled.value) and titled.value.size > 1:
        if not summary:
            actions.append(link("[summary]", f"pt {titled.reference} -s"))
        actions += [link("[plot]", f"plot {titled.reference}"), link("[hexdump]", f"x {titled.reference}")]
    if titled.selection and not titled.selection.tensor.producer:
        actions.append(link("[readers]", f"lo {quote(titled.selection.tensor.name)} -t"))
    return actions


def _element_count(value: Value) -> int:
    return sum(getattr(item, "size", 1) for item in value) if is_sequence(value) else value.size


def _sequence_lines(titled: TitledValue, screen: Screen, elided: bool) -> list[Sequence[RichLine]]:
    """For each item of a sequence, its summary, then its elements unless the page is elided."""
    parts: list[Sequence[RichLine]] = []
    for position, item in enumerate(titled.value[:_MOST_UNELIDED] if elided else titled.value):
        label = f"item {position}"
        if not isinstance(item, np.ndarray):
            parts.append([RichLine(Span(label, Style.BOLD), "  ", repr(item))])
            continue
        tensor = Tensor.of(label, item)
        whole = titled.selection and titled.selection.index is None
        caption = Span(label, Style.BOLD, f"pt {titled.reference}[{position}]" if whole else None)
        facts = (type_and_shape(tensor), value_range(tensor.statistics()), health(tensor))
        parts.append([spaced(caption, *facts, gap="  ")])
        if not elided:
            parts.append(grid(item, screen.width, elided=False).lines)
    return parts or [[RichLine(dim("No items."))]]


def _counts(titled: TitledValue) -> dict[str, int]:
    value = titled.value
    if not is_numeric(value):
        raise BadArguments(f"-s summarises numbers, and {titled.title} is of type {dtype_name(value)}.")
    stats, signs = titled.statistics(), sign_counts(value)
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
    return [title, *pack_lines(tallies, screen, indent=2), *pack_lines(figures, screen, indent=2)]
