"""The command list_tensors, which lists a run's tensors, filtered, sorted or folded by scope."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict

from tfdbg_cli.core.names import counted, scopes_of
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import FilterName
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import (
    byte_size,
    mark_names,
    notices,
    number,
    statistics_data,
    type_and_shape,
    value_range,
)
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Cell, Column, table
from tfdbg_cli.handlers.render.tensor_columns import condition_column, name_column
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import dense_bytes

SortKey = Literal[
    "timestamp", "tensor_name", "op_type", "dtype", "dump_size", "magnitude", "min", "max", "mean", "std", "nan", "inf"
]
Fold = Literal["first", "full"]

_WIDE_SCREEN = 140
_USUAL_RANGE_WIDTH = len("-0.123 … 0.123")
_NO_SCOPE = "(no scope)"


class _Heading(TypedDict):
    heading: str
    command: str


@dataclass(frozen=True)
class _Query:
    """The command's flags, so that a link can repeat them with one changed."""

    tensor_filter: str | None
    excluded: re.Pattern[str] | None
    names: re.Pattern[str] | None
    ops: re.Pattern[str] | None
    sort_by: SortKey
    reverse: bool
    stored: bool
    fold: Fold | None
    group: str | None

    def command(self, **changes: Any) -> str:
        query = replace(self, **changes)
        values = {
            "-f": query.tensor_filter,
            "-fenn": query.excluded and query.excluded.pattern,
            "-n": query.names and query.names.pattern,
            "-t": query.ops and query.ops.pattern,
            "-s": None if query.sort_by == "timestamp" else query.sort_by,
            "--fold": query.fold,
            "--group": query.group,
        }
        words = [f"{flag} {quote(value)}" for flag, value in values.items() if value is not None]
        words += [flag for flag, is_on in (("-r", query.reverse), ("-a", query.stored)) if is_on]
        return " ".join(["lt", *words])

    def heading(self, text: str, key: SortKey) -> _Heading:
        """A column's heading. A click sorts by it, figures from the largest down; a second click reverses that."""
        if key == self.sort_by:
            return {"heading": text + ("▾" if self.reverse else "▴"), "command": self.command(reverse=not self.reverse)}
        return {"heading": text, "command": self.command(sort_by=key, reverse=key not in ("tensor_name", "op_type"))}


@command(aliases=["lt"])
def list_tensors(
    debugger: Debugger,
    screen: Screen,
    *,
    tensor_filter: Annotated[
        FilterName | None, Flag("-f", help="Only tensors that pass this filter, feeds and weights included.")
    ] = None,
    filter_exclude_node_names: Annotated[
        re.Pattern[str] | None, Flag("-fenn", help="Leave out nodes whose names match.")
    ] = None,
    node_name_filter: Annotated[
        re.Pattern[str] | None, Flag("-n", help="Only where the node's or the tensor's name matches.")
    ] = None,
    op_type_filter: Annotated[re.Pattern[str] | None, Flag("-t", help="Only ops whose type matches.")] = None,
    sort_by: Annotated[
        SortKey, Flag("-s", help="What to sort by; timestamp is the order in which they ran.")
    ] = "timestamp",
    reverse: Annotated[bool, Flag("-r", help="Reverse the order.")] = False,
    all_: Annotated[bool, Flag("-a", help="List feeds and weights too.")] = False,
    fold: Annotated[
        Fold | None, Flag(help="Show one line for each top-level scope, or for each whole scope path.")
    ] = None,
    group: Annotated[str | None, Flag(help="Only the tensors on this line of the folded list.")] = None,
) -> Output:
    """List the tensors that the run has made, each with its op, shape, range and health.

    A pattern is a regular expression, matched from the start of a name. Ranges and counts are exact, and cover the
    finite elements; the sparkline is a histogram of a sample of them.

        lt -f has_inf_or_nan
        lt -t MatMul -s magnitude -r
    """
    run = debugger.run
    query = _Query(
        tensor_filter, filter_exclude_node_names, node_name_filter, op_type_filter, sort_by, reverse, all_, fold, group
    )
    candidates = _candidates(run, all_ or tensor_filter is not None)
    tensors = _sorted(_matching(debugger, candidates, query), query)
    top = [*notices(run, screen), *_overview(run, tensors, len(candidates), query, screen)]
    body: Sequence[RichLine]
    if not tensors:
        body = _empty_list_lines(run, candidates, query, screen)
    elif fold and group is None:
        body = _folded(tensors, fold, query, screen)
    else:
        body = table(tensors, _columns(query, screen), screen)
    return Output(chain_lines(top, body), lambda: [_data(tensor, fold) for tensor in tensors])


def _candidates(run: Run, stored: bool) -> list[Tensor]:
    made = [tensor for tensor in run.tensors or run.results if tensor.listed]
    return [*run.stored(), *made] if stored else made


def _op(tensor: Tensor) -> str:
    if tensor.producer:
        return tensor.producer.node.op
    if tensor.role is Role.COMPUTED:
        if not tensor.aliases:
            return "result"  # of a run whose nodes were not watched
        return "argument" if tensor.iteration else "alias"  # an argument is what a loop passes to its body
    return str(tensor.role)


def _node_name(tensor: Tensor) -> str:
    return tensor.producer.node.name if tensor.producer else tensor.name


def _scope(tensor: Tensor, fold: Fold) -> str:
    scopes = scopes_of(tensor.name) or scopes_of(_node_name(tensor))
    return "/".join(scopes[:1] if fold == "first" else scopes) or _NO_SCOPE


def _matching(debugger: Debugger, tensors: list[Tensor], query: _Query) -> list[Tensor]:
    if ops := query.ops:
        tensors = [tensor for tensor in tensors if ops.match(_op(tensor))]
    if names := query.names:
        tensors = [tensor for tensor in tensors if names.match(tensor.name) or names.match(_node_name(tensor))]
    if excluded := query.excluded:
        tensors = [tensor for tensor in tensors if not excluded.match(_node_name(tensor))]
    if query.group is not None:
        tensors = [tensor for tensor in tensors if _scope(tensor, query.fold or "first") == query.group]
    if query.tensor_filter is None:
        return tensors
    passing = []
    for done, tensor in enumerate(tensors):
        report_progress("Filtering", done, len(tensors))
        if debugger.passes(query.tensor_filter, tensor):
            passing.append(tensor)
    return passing


def _sorted(tensors: list[Tensor], query: _Query) -> list[Tensor]:
    """Sort the tensors. Those that lack the figure to sort by come last, in either direction."""
    if query.sort_by == "timestamp":
        return tensors[::-1] if query.reverse else tensors
    key = _SORT_KEYS.get(query.sort_by) or (lambda tensor: getattr(tensor.statistics(), query.sort_by, None))
    keys: list[Any] = list(map(key, tensors))
    known = [position for position, found in enumerate(keys) if found is not None]
    known.sort(key=keys.__getitem__, reverse=query.reverse)
    unknown = [tensor for tensor, found in zip(tensors, keys, strict=True) if found is None]
    return [tensors[position] for position in known] + unknown


def _bytes(tensor: Tensor) -> int:
    return dense_bytes(tensor.dtype, tensor.shape)


_SORT_KEYS: dict[str, Callable[[Tensor], object]] = {
    "tensor_name": lambda tensor: tensor.name,
    "op_type": _op,
    "dtype": lambda tensor: tensor.dtype,
    "dump_size": _bytes,
    "magnitude": lambda tensor: (stats := tensor.statistics()) and stats.absmax,
    "nan": lambda tensor: (stats := tensor.statistics()) and (stats.nan, stats.inf),
}


def _nonfinite_count(tensors: Sequence[Tensor]) -> int:
    # There may be 100,000 tensors, so rule out the finite ones without the cost of a method call for each.
    suspects = [
        tensor
        for tensor in tensors
        if ((stats.nan or stats.posinf or stats.neginf) if (stats := tensor.stats) else not tensor.finite)
    ]
    return sum(tensor.is_nonfinite() for tensor in suspects)


def _overview(run: Run, tensors: list[Tensor], total: int, query: _Query, screen: Screen) -> list[RichLine]:
    count = counted(total, "tensor") if len(tensors) == total else f"{len(tensors):,} of {counted(total, 'tensor')}"
    count += f" pass {query.tensor_filter}" if query.tensor_filter else ""
    count += f" in {query.group}" if query.group is not None else ""
    parts: list[Cell] = [Span(count + ("" if run.finished or not run.tensors else " so far"), Style.TITLE)]
    if not query.tensor_filter and (nonfinite := _nonfinite_count(tensors)):
        parts.append(link(f"{nonfinite:,} with NaN or Inf", query.command(tensor_filter="has_inf_or_nan"), Style.ERROR))
    if not query.stored and not query.tensor_filter and total < len(run.tensors):
        parts.append(dim(f"{len(run.tensors) - total:,} not watched"))
    if not query.stored and not query.tensor_filter and (run.feeds or run.graph.weights):
        parts.append(
            link("[feeds and weights]", query.command(stored=True))
            if screen.scrolls
            else dim("-a adds feeds and weights")
        )
    if screen.scrolls and tensors:
        if query.fold is None:
            parts.append(link("[fold]", query.command(fold="first", group=None)))
        else:
            if query.fold == "first":
                parts.append(link("[fold by full scope]", query.command(fold="full", group=None)))
            parts.append(link("[unfold]", query.command(fold=None, group=None)))
    return pack_lines(parts, screen)


def _empty_list_lines(run: Run, candidates: list[Tensor], query: _Query, screen: Screen) -> list[RichLine]:
    if not candidates and not run.finished:
        return [RichLine("Nothing has run yet: ", link("run", "run"), " or ", link("step", "step"), " first.")]
    names = query.names
    if names and not names.pattern.startswith("(?") and any(names.search(tensor.name) for tensor in candidates):
        anywhere = query.command(names=re.compile(f".*(?:{names.pattern})"))
        return [RichLine("A pattern is matched from the start of a name. Try ", link(anywhere, anywhere))]
    return [] if run.watched else wrapped("This run was not watched.", screen)


def _columns(query: _Query, screen: Screen) -> list[Column[Tensor]]:
    def op(tensor: Tensor, width: int | None = None) -> Span:
        text = _op(tensor) if width is None else _op(tensor).rpartition(".")[2]  # without its namespace
        return link(text, f"ni {quote(_node_name(tensor))}", Style.KEYWORD)

    def figure(name: Literal["mean", "std"]) -> Column[Tensor]:
        return Column(
            **query.heading(name, name),
            cell=lambda tensor: number(getattr(tensor.statistics(), name, None)),
            right=True,
            optional=True,
            measure=lambda tensor: len("-0.00123"),
        )

    size: Column[Tensor] = Column(
        **query.heading("size", "dump_size"), cell=lambda tensor: byte_size(_bytes(tensor)), right=True, optional=True
    )
    return [
        name_column(lambda tensor: tensor, **query.heading("tensor", "tensor_name")),
        Column(
            **query.heading("op", "op_type"), cell=op, min_width=7, narrow=op, measure=lambda tensor: len(_op(tensor))
        ),
        Column(
            **query.heading("shape", "dump_size"),
            cell=type_and_shape,
            measure=lambda tensor: len(type_and_shape(tensor)),
        ),
        Column(
            **query.heading("range", "magnitude"),
            cell=lambda tensor: value_range(tensor.statistics()),
            optional=True,
            measure=lambda tensor: len(value_range(tensor.stats)) if tensor.stats else _USUAL_RANGE_WIDTH,
        ),
        *([figure("mean"), figure("std"), size] if screen.width >= _WIDE_SCREEN else []),
        condition_column(lambda tensor: tensor, **query.heading("sampled", "nan")),
    ]


def _folded(tensors: list[Tensor], fold: Fold, query: _Query, screen: Screen) -> Sequence[RichLine]:
    groups: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(_scope(tensor, fold), []).append(tensor)

    def name(scope: str, width: int | None = None) -> Span:
        return link(shortened(scope, width), query.command(group=scope))

    def overall_range(scope: str) -> str:
        known = [stats for tensor in groups[scope] if (stats := tensor.statistics())]
        ends = [end for stats in known for end in (stats.min, stats.max) if end is not None]
        return value_range(Statistics(0, min=min(ends), max=max(ends))) if ends else ""

    def nonfinite_link(scope: str) -> Span:
        count = _nonfinite_count(groups[scope])
        only_nonfinite = query.command(group=scope, tensor_filter="has_inf_or_nan")
        return link(f"{count:,}", only_nonfinite, Style.ERROR) if count else dim("0")

    columns: list[Column[str]] = [
        Column("scope", name, min_width=20, narrow=name),
        Column("tensors", lambda scope: f"{len(groups[scope]):,}", right=True),
        Column("size", lambda scope: byte_size(sum(map(_bytes, groups[scope]))), right=True, optional=True),
        Column("range", overall_range, optional=True),
        Column("NaN or Inf", nonfinite_link, right=True),
    ]
    return table(list(groups), columns, screen)


def _data(tensor: Tensor, fold: Fold | None) -> dict[str, object]:
    return {
        "name": tensor.name,
        "op": _op(tensor),
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        **statistics_data(tensor.statistics()),
        "node": tensor.producer.node.name if tensor.producer else None,
        "iteration": list(tensor.iteration),
        "version": tensor.version,
        "marks": mark_names(tensor),
        **({"scope": _scope(tensor, fold)} if fold else {}),
    }


COMMANDS = [list_tensors]
