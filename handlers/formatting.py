"""The pieces of text that every screen shares: numbers, shapes, sparklines, marks and links."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import PurePath

import numpy as np

from tfdbg_cli.core.names import format_index
from tfdbg_cli.handlers.table import Column, Row, table
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, cell_width, escape_controls, fit, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Execution, Iteration, Mark, Node, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame
from tfdbg_cli.trace.statistics import Statistics

BARS = "▁▂▃▄▅▆▇█"
SPARKLINE_WIDTH = 8

_LEAF_WIDTH = 14
_MOST_SCOPES = 20
_DTYPE_PREFIX = re.compile(r"^(bf|f|u|i|c)(?:loat|int|nt|omplex)(?=\d)")
_EXPONENT = re.compile(r"e\+?(-?)0*(?=\d)")
_WORD = re.compile(r"([^\W\d_]+)")
_NUMBERED = re.compile(r"(?:^|[.\[]|(?:layer|block)s?_?)\d+\]?$", re.IGNORECASE)
_MARK_STYLES = {
    Mark.INJECTED: Style.WARNING,
    Mark.STALE: Style.WARNING,
    Mark.UNINITIALISED: Style.WARNING,
    Mark.RECOMPUTED: Style.DIM,
}


def number(x: float | None, digits: int = 3) -> str:
    """`612`, `65504`, `0.0132`, `7.1e5`, `-inf`. Integers are exact."""
    if x is None:
        return "-"
    if isinstance(x, int | np.integer):
        return str(int(x))
    x = float(x)
    if 10 ** (digits - 1) <= abs(x) < 1e5:
        return f"{x:.0f}"
    text = f"{x:.{digits}g}"
    if 0 < abs(x) < 1e-3:
        mantissa, exponent = f"{x:.{digits - 1}e}".split("e")
        text = f"{float(mantissa):.{digits}g}e{exponent}"
    return _EXPONENT.sub(r"e\1", text)


def byte_size(n: float) -> str:
    """`96 B`, `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(n) < 1024:
            return f"{number(n)} {unit}"
        n /= 1024
    return f"{number(n)} TiB"


def short_dtype(dtype: str) -> str:
    return _DTYPE_PREFIX.sub(r"\1", dtype)


def type_and_shape(tensor: Tensor) -> str:
    """`f16[6,32]`."""
    return "none" if tensor.dtype == "none" else short_dtype(tensor.dtype) + format_index(tensor.shape)


def value_range(stats: Statistics | None) -> str:
    """`-188 … 171`, of the finite elements; empty if there are none."""
    if stats is None or stats.min is None or stats.max is None:
        return ""
    low, high = (number(end or 0) if abs(end) < 1e9 else number(float(end)) for end in (stats.min, stats.max))
    return low if stats.min == stats.max else f"{low} … {high}"


def sparkline(stats: Statistics | None, width: int = SPARKLINE_WIDTH) -> str:
    """A histogram of a sample of the finite elements, across their whole range; empty if they are all the same."""
    if stats is None or stats.sample is None or stats.min is None or stats.max is None:
        return ""
    unit = float(max(abs(stats.min), abs(stats.max))) or 1.0  # the span of two doubles can overflow
    low, high = stats.min / unit, stats.max / unit
    sample = stats.sample[np.isfinite(stats.sample)].astype(np.float64) / unit
    if not sample.size or not low < high:
        return ""
    bins = np.clip((sample - low) / (high - low) * width, 0, width - 1).astype(np.intp)
    counts = np.bincount(bins, minlength=width).tolist()
    return "".join(BARS[math.ceil(count / max(counts) * (len(BARS) - 1))] for count in counts)


def health(tensor: Tensor, brief: bool = False) -> RichLine:
    """`3 NaN 2 Inf`, or briefly `NaN Inf`; empty unless the tensor is known to hold some."""
    if not tensor.is_nonfinite():
        return RichLine()
    stats = tensor.statistics()
    if stats is None:
        return RichLine(Span("NaN/Inf", Style.ERROR))
    counts = [(stats.nan, "NaN", Style.ERROR), (stats.inf, "Inf" if stats.posinf else "-Inf", Style.WARNING)]
    return spaced(*(Span(word if brief else f"{count:,} {word}", style) for count, word, style in counts if count))


def marks(tensor: Tensor) -> RichLine:
    """Every reason not to take a value for the one that the program computed."""
    return spaced(*(Span(str(mark.name).lower(), _MARK_STYLES[mark]) for mark in tensor.marks))


def spaced(*parts: str | Span | RichLine, gap: str = " ") -> RichLine:
    """The parts that are not empty, with `gap` between them."""
    lines = [line for line in map(RichLine, parts) if line.text]
    return RichLine(*[piece for line in lines for piece in (gap, line)][1:])


def dim(text: str) -> Span:
    return Span(text, Style.DIM)


def shortened(name: str, width: int | None) -> str:
    """A name in at most `width` cells. Scopes lose their letters first, since their numbers tell layers apart."""
    name = escape_controls(name)
    if width is None or cell_width(name) <= width:
        return name
    stem = name.removeprefix("/").removesuffix("_output_0")
    scopes, separator, leaf = stem.rpartition("/" if "/" in name else ".")
    if separator and cell_width(stem) >= width:
        # The scopes' share does not depend on the leaf, so that neighbours are spelt alike.
        scopes = _fewer_scopes(scopes, separator, width - min(width // 3, _LEAF_WIDTH) - 1)
        room = width - cell_width(scopes + separator) - 1
        stem = scopes + separator + (_clipped(leaf, room, 2) or fit(leaf, room).rstrip())
    return stem + "…" if cell_width(stem) < width else fit(name, width).rstrip()


def _fewer_scopes(path: str, separator: str, width: int) -> str:
    """If short words are not enough, outer scopes are left out, those that number a layer last."""
    scopes = path.split(separator)[-_MOST_SCOPES:]
    clipped = _clipped(path, width, 2)
    for position in sorted(range(len(scopes) - 1), key=lambda at: bool(_NUMBERED.search(scopes[at]))):
        if clipped:
            break
        scopes[position] = ""
        kept = (separator.join(run) if named else "…" for named, run in groupby(scopes, key=bool))
        clipped = _clipped("".join(kept), width, 3)
    return clipped or fit(scopes[-1], width).rstrip()


def _clipped(text: str, width: int, fewest_letters: int) -> str | None:
    """With every word cut to the most letters that let the whole fit."""
    words = _WORD.split(text)  # every other one is made of letters
    spare = width - cell_width("".join(words[::2]))
    for letters in (len(text), *range(12, fewest_letters - 1, -1)):
        if cell_width("".join([word[:letters] for word in words[1::2]])) <= spare:
            return "".join(word[:letters] if position % 2 else word for position, word in enumerate(words))
    return None


def iteration_label(iteration: Iteration) -> str:
    """`iteration 3`, `iteration 3,0` in nested loops, and nothing outside a loop."""
    return "iteration " + ",".join(map(str, iteration)) if iteration else ""


def tensor_label(tensor: Tensor, width: int | None = None) -> str:
    """A name, with any iteration and version as they are typed: `state@3`, `weight#1`."""
    suffix = _iteration_suffix(tensor) + (f"#{tensor.version}" if tensor.version else "")
    return shortened(tensor.name, width and max(width - len(suffix), 1)) + suffix


def tensor_reference(tensor: Tensor, seen_in: Run | Execution | None = None) -> str:
    """The word that names exactly this value in a command, whichever run is shown.

    A feed or a weight does not know its run: it is that of `seen_in`, or else the one that is shown.
    """
    place = ""
    if home := tensor.producer or seen_in:
        place = f"@run{home.number if isinstance(home, Run) else home.run_number}"
        place += "" if home.rank is None else f"@rank{home.rank}"
    return f"{quote(tensor.name)}{place}{_iteration_suffix(tensor)}#{tensor.version}"


def _iteration_suffix(tensor: Tensor) -> str:
    return "@" + ",".join(map(str, tensor.iteration)) if tensor.iteration else ""


def tensor_link(
    tensor: Tensor, width: int | None = None, style: Style = Style.PLAIN, seen_in: Execution | None = None
) -> Span:
    return link(tensor_label(tensor, width), f"pt {tensor_reference(tensor, seen_in)}", style)


def node_link(node: Node, width: int | None = None, style: Style = Style.PLAIN) -> Span:
    return link(shortened(node.name, width), f"ni {quote(node.name)}", style)


def source_link(frame: Frame) -> Span:
    """`model.py:41 in Block.forward`."""
    text = f"{PurePath(frame.file).name}:{frame.line}" + (f" in {frame.function}" if frame.function else "")
    return link(text, f"ps {quote(frame.file)} -b {frame.line}")


def name_column(
    tensor_of: Callable[[Row], Tensor], heading: str = "", command: str | None = None, seen_in: Execution | None = None
) -> Column[Row]:
    return Column(
        heading,
        lambda row: tensor_link(tensor_of(row), seen_in=seen_in),
        command=command,
        least=22,
        narrow=lambda row, width: tensor_link(tensor_of(row), width, seen_in=seen_in),
        measure=lambda row: cell_width(tensor_label(tensor_of(row))),
    )


def condition_column(
    tensor_of: Callable[[Row], Tensor], heading: str = "", command: str | None = None, seen_in: Execution | None = None
) -> Column[Row]:
    """The sparkline, health and marks, for the end of a row. Where they do not all fit, bad news comes first."""
    return Column(
        heading,
        lambda row: _condition(tensor_of(row), seen_in),
        command=command,
        least=SPARKLINE_WIDTH,
        narrow=lambda row, width: _brief_condition(tensor_of(row), width, seen_in),
        measure=lambda row: _condition_width(tensor_of(row)),
    )


def _condition_width(tensor: Tensor) -> int:
    """Found without taking statistics, which may need a replay."""
    if not tensor.marks and (tensor.stats is None or tensor.stats.finite):
        return SPARKLINE_WIDTH
    notes = _notes(tensor) if tensor.stats else marks(tensor)
    return SPARKLINE_WIDTH + 1 + len(notes)


def _notes(tensor: Tensor) -> RichLine:
    return spaced(health(tensor), marks(tensor))


def _spark(tensor: Tensor, seen_in: Execution | None) -> Span:
    return link(sparkline(tensor.statistics()), f"plot {tensor_reference(tensor, seen_in)}", Style.NUMBER)


def _condition(tensor: Tensor, seen_in: Execution | None) -> RichLine:
    spark = _spark(tensor, seen_in)
    notes = _notes(tensor) if tensor.stats else spaced(_notes(tensor), dim("not kept"))
    return spaced(spark, notes)


def _brief_condition(tensor: Tensor, width: int, seen_in: Execution | None) -> RichLine:
    if not health(tensor).text and tensor.marks in Mark.RECOMPUTED and tensor.stats:
        return RichLine(_spark(tensor, seen_in))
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


def wrapped(text: str, screen: Screen, indent: int = 0, style: Style = Style.PLAIN) -> list[RichLine]:
    """Prose laid out to the screen's width. A long name is never split."""
    width = max(screen.width - indent, 20)
    return [
        RichLine(" " * indent, Span(line, style))
        for paragraph in text.splitlines()
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False) or [""]
    ]


def flowed(parts: Sequence[str | Span | RichLine], screen: Screen, indent: int = 0, gap: str = "  ") -> list[RichLine]:
    """Short pieces, such as links, side by side on as few lines as hold them."""
    rows: list[list[RichLine]] = []
    used = 0
    for part in (line for line in map(RichLine, parts) if line.text):
        used += len(gap) + cell_width(part.text)
        if not rows or used > screen.width:
            rows.append([])
            used = indent + cell_width(part.text)
        rows[-1].append(part)
    return [RichLine(" " * indent, spaced(*row, gap=gap)) for row in rows]


def notices(run: Run, screen: Screen) -> list[RichLine]:
    """What the user must know before trusting this run's values."""
    texts = [*run.notices, *([run.disagreement] if run.disagreement else [])]
    return [line for text in texts for line in wrapped(text, screen, style=Style.WARNING)]


def statistics_data(stats: Statistics | None) -> dict[str, float | None]:
    """For JSON. All are null if the statistics were not taken."""
    return {name: getattr(stats, name, None) for name in ("min", "max", "mean", "std", "nan", "inf")}
