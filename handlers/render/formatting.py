"""The pieces of text that every screen shares: numbers, shapes, sparklines, marks and links."""

import math
import re
from pathlib import PurePath

import numpy as np

from tfdbg_cli.analysis.origin.hidden import hidden_overflow_warning, hidden_overflows
from tfdbg_cli.core.names import format_index
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.layout import spaced, wrapped
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Execution, Iteration, Mark, Node, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame
from tfdbg_cli.trace.statistics import Statistics

BARS = "▁▂▃▄▅▆▇█"
SPARKLINE_WIDTH = 8

_DTYPE_PREFIX = re.compile(r"^(bf|f|u|i|c)(?:loat|int|nt|omplex)(?=\d)")
_EXPONENT = re.compile(r"e\+?(-?)0*(?=\d)")
_MARK_STYLES = {
    Mark.INJECTED: Style.WARNING,
    Mark.STALE: Style.WARNING,
    Mark.UNINITIALISED: Style.WARNING,
    Mark.WIDENED: Style.WARNING,
    Mark.RECOMPUTED: Style.DIM,
    Mark.DEQUANTIZED: Style.DIM,
}


def number(x: float | None, digits: int = 3) -> str:
    """Format a number briefly: `612`, `65504`, `0.0132`, `7.1e5`, `-inf`. Integers are exact."""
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
    """Format a size: `96 B`, `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(n) < 1024:
            return f"{number(n)} {unit}"
        n /= 1024
    return f"{number(n)} TiB"


def short_dtype(dtype: str) -> str:
    return _DTYPE_PREFIX.sub(r"\1", dtype)


def type_and_shape(tensor: Tensor) -> str:
    """A tensor's dtype and shape, as in `f16[6,32]`."""
    return "none" if tensor.dtype == "none" else short_dtype(tensor.dtype) + format_index(tensor.shape)


def value_range(stats: Statistics | None) -> str:
    """The range of the finite elements, as in `-188 … 171`. Empty if there are none."""
    if stats is None or stats.min is None or stats.max is None:
        return ""
    low, high = (number(end or 0) if abs(end) < 1e9 else number(float(end)) for end in (stats.min, stats.max))
    return low if stats.min == stats.max else f"{low} … {high}"


def sparkline(stats: Statistics | None, width: int = SPARKLINE_WIDTH) -> str:
    """A histogram of a sample of the finite elements, across their whole range; empty if they are all the same."""
    if stats is None or stats.sample is None or stats.min is None or stats.max is None:
        return ""
    unit = float(max(abs(stats.min), abs(stats.max))) or 1.0  # scaled down, since max - min can overflow
    low, high = stats.min / unit, stats.max / unit
    sample = stats.sample[np.isfinite(stats.sample)].astype(np.float64) / unit
    if not sample.size or not low < high:
        return ""
    bins = np.clip((sample - low) / (high - low) * width, 0, width - 1).astype(np.intp)
    counts = np.bincount(bins, minlength=width).tolist()
    return "".join(BARS[math.ceil(count / max(counts) * (len(BARS) - 1))] for count in counts)


def health(tensor: Tensor, brief: bool = False) -> RichLine:
    """Count a tensor's non-finite elements, as in `3 NaN 2 Inf`, or `NaN Inf` if brief. Empty if none are known."""
    if not tensor.is_nonfinite():
        return RichLine()
    stats = tensor.statistics()
    if stats is None:
        return RichLine(Span("NaN/Inf", Style.ERROR))
    counts = [(stats.nan, "NaN", Style.ERROR), (stats.inf, "Inf" if stats.posinf else "-Inf", Style.WARNING)]
    return spaced(*(Span(word if brief else f"{count:,} {word}", style) for count, word, style in counts if count))


def marks(tensor: Tensor) -> RichLine:
    """The words, such as `stale` or `injected`, which warn that a value may not be what the program computed."""
    return spaced(*(Span(str(mark.name).lower(), _MARK_STYLES[mark]) for mark in tensor.marks))


def mark_names(tensor: Tensor) -> list[str]:
    """The same marks, for JSON."""
    return [str(mark.name).lower() for mark in tensor.marks]


def iteration_label(iteration: Iteration) -> str:
    """`iteration 3`, `iteration 3,0` in nested loops, and nothing outside a loop."""
    return "iteration " + ",".join(map(str, iteration)) if iteration else ""


def tensor_label(tensor: Tensor, width: int | None = None) -> str:
    """A name, with any iteration and version as they are typed: `state@3`, `weight#1`."""
    suffix = _iteration_suffix(tensor) + (f"#{tensor.version}" if tensor.version else "")
    return shortened(tensor.name, width and max(width - len(suffix), 1)) + suffix


def tensor_reference(tensor: Tensor, seen_in: Run | Execution | None = None) -> str:
    """The argument that names exactly this value in a command, whichever run is shown when the command runs.

    A feed or a weight has no producer to give its run. It is taken to belong to `seen_in`, or else to the shown run.
    """
    qualifiers = ""
    if owner := tensor.producer or seen_in:
        qualifiers = f"@run{owner.number if isinstance(owner, Run) else owner.run_number}"
        qualifiers += "" if owner.rank is None else f"@rank{owner.rank}"
    return f"{quote(tensor.name)}{qualifiers}{_iteration_suffix(tensor)}#{tensor.version}"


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


def notices(run: Run, screen: Screen) -> list[RichLine]:
    hidden = hidden_overflows(run)[:1]
    if hidden and any(result.is_nonfinite() for result in run.results):
        hidden = []  # the overflow may be the very cause, and `why` tells of any other
    texts = [*map(hidden_overflow_warning, hidden), *run.caveats]
    return [line for text in texts for line in wrapped(text, screen, style=Style.WARNING)]


def statistics_data(stats: Statistics | None) -> dict[str, float | None]:
    """The statistics for JSON. Every field is null if they were not taken."""
    return {name: getattr(stats, name, None) for name in ("min", "max", "mean", "std", "nan", "inf")}
