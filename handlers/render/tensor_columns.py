"""The columns that every table of tensors shares."""

from collections.abc import Callable, Sequence

from tfdbg_cli.handlers.render.formatting import (
    SPARKLINE_WIDTH,
    health,
    marks,
    sparkline,
    tensor_label,
    tensor_link,
    tensor_reference,
    type_and_shape,
    value_range,
)
from tfdbg_cli.handlers.render.layout import dim, spaced
from tfdbg_cli.handlers.render.table import Column, Row, table
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.model import Execution, Mark, Tensor


def name_column(
    tensor_of: Callable[[Row], Tensor], heading: str = "", command: str | None = None, seen_in: Execution | None = None
) -> Column[Row]:
    return Column(
        heading,
        lambda row: tensor_link(tensor_of(row), seen_in=seen_in),
        command=command,
        min_width=22,
        narrow=lambda row, width: tensor_link(tensor_of(row), width, seen_in=seen_in),
        measure=lambda row: cell_width(tensor_label(tensor_of(row))),
    )


def condition_column(
    tensor_of: Callable[[Row], Tensor], heading: str = "", command: str | None = None, seen_in: Execution | None = None
) -> Column[Row]:
    """The sparkline, health and marks, for the end of a row. If they do not all fit, the sparkline is left out."""
    return Column(
        heading,
        lambda row: _condition(tensor_of(row), seen_in),
        command=command,
        min_width=SPARKLINE_WIDTH,
        narrow=lambda row, width: _brief_condition(tensor_of(row), width, seen_in),
        measure=lambda row: _condition_width(tensor_of(row)),
    )


def _condition_width(tensor: Tensor) -> int:
    """The cell's width, found without taking statistics, since that may need a replay."""
    if not tensor.marks and (tensor.stats is None or tensor.stats.finite):
        return SPARKLINE_WIDTH
    notes = _notes(tensor) if tensor.stats else marks(tensor)
    return SPARKLINE_WIDTH + 1 + len(notes)


def _notes(tensor: Tensor) -> RichLine:
    return spaced(health(tensor), marks(tensor))


def _sparkline_link(tensor: Tensor, seen_in: Execution | None) -> Span:
    return link(sparkline(tensor.statistics()), f"plot {tensor_reference(tensor, seen_in)}", Style.NUMBER)


def _condition(tensor: Tensor, seen_in: Execution | None) -> RichLine:
    spark = _sparkline_link(tensor, seen_in)
    notes = _notes(tensor) if tensor.stats else spaced(_notes(tensor), dim("not kept"))
    return spaced(spark, notes)


def _brief_condition(tensor: Tensor, width: int, seen_in: Execution | None) -> RichLine:
    if not health(tensor).text and tensor.marks in Mark.RECOMPUTED and tensor.stats:
        return RichLine(_sparkline_link(tensor, seen_in))
    notes = _notes(tensor)
    return notes if len(notes) <= width else spaced(health(tensor, brief=True), marks(tensor))


def tensor_rows(labelled: Sequence[tuple[str, Tensor]], screen: Screen, indent: int = 2) -> list[RichLine]:
    """Aligned one-line summaries: label, name, dtype and shape, range, sparkline, health and marks."""
    # Where the rows are a node's inputs and then its outputs, a feed among them belongs to that node's run.
    last = labelled[-1][1].producer if labelled else None
    seen_in = last if last and labelled[0][1] in last.inputs else None
    columns: list[Column[tuple[str, Tensor]]] = [
        Column("", lambda row: dim(row[0])),
        name_column(lambda row: row[1], seen_in=seen_in),
        Column("", lambda row: type_and_shape(row[1])),
        Column("", lambda row: value_range(row[1].statistics()), optional=True),
        condition_column(lambda row: row[1], seen_in=seen_in),
    ]
    return list(table(labelled, columns, screen, headings=False, indent=indent))
