"""Two paired tensors, side by side."""

import numpy as np

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.diff.regions import ErrorSplitter
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted, format_index
from tfdbg_cli.handlers.arguments import find_tensor
from tfdbg_cli.handlers.explain.diff_screen import added_and_inherited, pair_columns, percent
from tfdbg_cli.handlers.inspect.numbers import is_numeric
from tfdbg_cli.handlers.render.formatting import (
    number,
    sparkline,
    tensor_label,
    tensor_reference,
    type_and_shape,
    value_range,
)
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.slices import parse_index, split_slice
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value, position_of, widened

_ROWS_WITHOUT_SCROLLING = 16


def find_pair(comparison: Comparison, text: str) -> tuple[Pair, str | None]:
    """The pair that holds the named tensor or node of either side, and the text of any slice after the name."""
    refusal = None
    for name, inside in dict.fromkeys([(text, None), split_slice(text)]):
        for side in (comparison.subject, comparison.reference):
            try:
                tensor = find_tensor(side.run, name)
            except BadArguments as error:
                refusal = refusal or error
                continue
            if pair := _pair_holding(comparison, tensor):
                return pair, inside
            refusal = BadArguments(f"{tensor.name} has no partner on the other side. (diff -l lists the pairs)")
    raise refusal or BadArguments(f'No tensor "{text}".')


def _pair_holding(comparison: Comparison, tensor: Tensor) -> Pair | None:
    operands = [region.culprit.operand for region in comparison.ranked[:1] if region.culprit.operand]
    pairs, originals = [*comparison.pairs(), *operands], comparison.pairing.originals
    exact = (pair for pair in pairs if tensor in (pair.subject, pair.reference))
    return next(exact, None) or next((pair for pair in pairs if originals[pair.reference] is originals[tensor]), None)


def side_by_side(comparison: Comparison, pair: Pair, inside: str | None, in_order: bool, screen: Screen) -> Output:
    tensors = sorted([(comparison.subject.label, pair.subject), (comparison.reference.label, pair.reference)])
    columns: list[Column[tuple[str, Tensor]]] = [
        Column("", lambda row: Span(row[0], Style.BOLD)),
        Column(
            "", lambda row: tensor_label(row[1]), min_width=20, narrow=lambda row, width: tensor_label(row[1], width)
        ),
        Column("", lambda row: row[1].producer.node.op if row[1].producer else row[1].role.value, optional=True),
        Column("", lambda row: type_and_shape(row[1])),
        Column("", lambda row: value_range(row[1].statistics()), optional=True),
        Column("", lambda row: Span(sparkline(row[1].statistics()), Style.NUMBER)),
    ]
    lines = [*table(tensors, columns, screen, headings=False), *table([pair], pair_columns("")[1:], screen, indent=2)]
    lines += wrapped(_account(comparison, pair), screen, 2)
    data, values = comparison.pair_json(pair), pair.values()
    if values is None or not all(map(is_numeric, values)):
        return Output(lines, data)
    places = _places(pair, values, inside, in_order)
    shown = places if screen.scrolls else places[:_ROWS_WITHOUT_SCROLLING]
    command = f"diff -t {tensor_reference(pair.subject)}{'' if inside is None else f'[{inside}]'}"
    switch = link("[worst first]", command) if in_order else link("[in order]", f"{command} -o")
    count = f"{len(shown):,} of {counted(len(places), 'element')}, {'in order' if in_order else 'the worst first'}"
    lines += pack_lines([dim(count), switch, link("[summary]", "diff")], screen, 2)
    a, b = values if comparison.subject.label == "A" else values[::-1]
    rows = [{"index": position_of(at, a.shape), "A": _item(a, at), "B": _item(b, at)} for at in shown[:100].tolist()]
    return Output(
        chain_lines(lines, table(range(len(shown)), _element_columns(a, b, shown), screen, indent=2)),
        data | {"elements": rows},
    )


def _account(comparison: Comparison, pair: Pair) -> str:
    text = f"Paired by {pair.paired_by}"
    text += (
        f", with the axes of {comparison.reference.label} in the order {pair.layout.axes}" if pair.layout.axes else ""
    )
    text += (
        f", reading {comparison.subject.label}'s integers in steps of {number(pair.layout.scale)}"
        if pair.layout.scale
        else ""
    )
    if not (pair.subject.producer and pair.error) or pair.is_total_mismatch:
        return text + "."
    region = comparison.regions.get(pair) or ErrorSplitter(comparison.pairing).region_of(pair)
    return f"{text}. {added_and_inherited(region)}"


def _places(pair: Pair, values: tuple[Value, Value], inside: str | None, in_order: bool) -> Value:
    places: Value = np.arange(values[0].size).reshape(values[0].shape)
    try:
        places = np.reshape(places if inside is None else places[parse_index(inside)], -1)
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        raise BadArguments(f"[{inside}] does not fit the shape {format_index(values[0].shape)}: {error}.") from None
    if in_order:
        return places
    sizes = pair.between(*values).differences()[places]
    return places[np.argsort(-sizes, kind="stable")]


def _item(value: Value, flat: int) -> float:
    item = widened(np.asarray(value[position_of(flat, value.shape)])).item()
    return abs(item) if isinstance(item, complex) else item


def _element_columns(a: Value, b: Value, places: Value) -> list[Column[int]]:
    def items(row: int) -> tuple[float, float]:
        return _item(a, int(places[row])), _item(b, int(places[row]))

    def relative(row: int) -> str:
        first, second = items(row)
        return "" if first == second else percent(abs(second - first) / max(abs(first), abs(second)))

    return [
        Column("index", lambda row: dim(format_index(position_of(int(places[row]), a.shape)))),
        Column("A", lambda row: number(items(row)[0], 7), right=True),
        Column("B", lambda row: number(items(row)[1], 7), right=True),
        Column("B - A", lambda row: RichLine(Span(number(items(row)[1] - items(row)[0]), Style.NUMBER)), right=True),
        Column("relative", relative, right=True),
    ]
