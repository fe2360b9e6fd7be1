"""A tensor as a heat map and a histogram, beside its statistics."""

from itertools import groupby

import numpy as np

from tfdbg_cli.handlers.inspect.heat_map import color_at, pooled
from tfdbg_cli.handlers.inspect.numbers import is_numeric
from tfdbg_cli.handlers.inspect.plot import histogram
from tfdbg_cli.handlers.render.formatting import health, marks, number, type_and_shape
from tfdbg_cli.handlers.render.layout import dim, spaced
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.pieces import HeatMap, Histogram, Shape, TensorCard
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value

_COLUMNS, _ROWS, _BINS = 64, 32, 48
_RAMP = ["#{:02x}{:02x}{:02x}".format(*color_at(level)) for level in np.linspace(0, 1, 24).tolist()]
_SPECIAL = (("NaN", "#ff2d55", np.isnan), ("Inf", "#ff9500", np.isposinf), ("-Inf", "#d9b8ff", np.isneginf))


def tensor_card(label: str, tensor: Tensor, disclosure: Disclosure) -> TensorCard:
    name, value, stats = disclosure.name_of(tensor), tensor.value_or_none(), tensor.statistics()
    figures = ""
    if disclosure.values and stats and stats.min is not None:
        figures = f"{number(stats.min, 5)}"
        if stats.min != stats.max:
            figures += f" to {number(stats.max, 5)}, mean {number(stats.mean)}, std {number(stats.std)}"
    facts = spaced(type_and_shape(tensor), dim(figures), health(tensor), marks(tensor), gap="  ")
    if value is None:
        return TensorCard(label, name, facts, absence="Its value was not kept.")
    if not (disclosure.values and stats and is_numeric(value) and value.size > 1):
        return TensorCard(label, name, facts)
    has_spread = stats.min is not None and stats.max is not None and stats.min < stats.max
    bars = _histogram(value, stats.min or 0, stats.max or 0) if has_spread else None
    return TensorCard(label, name, facts, _heat_map(value), bars)


def _histogram(value: Value, low: float, high: float) -> Histogram:
    edges, counts = histogram(value, low, high, _BINS)
    return Histogram([count / max(counts) for count in counts], (number(edges[0]), number(edges[-1])), max(counts))


def _heat_map(value: Value) -> HeatMap:
    cells = pooled(value, _COLUMNS, _ROWS)
    finite = np.isfinite(cells.values)
    shades = np.round(np.where(finite, cells.levels, 0) * (len(_RAMP) - 1)).astype(int)
    colors = np.array(_RAMP)[shades]
    for _, color, test in _SPECIAL:
        colors[test(cells.values)] = color
    # One path for each colour, and one box for each run of it in a row, keep the page small.
    paths: dict[str, str] = {}
    for row, length in enumerate(cells.lengths):
        column = 0
        for color, same in groupby(colors[row, :length].tolist()):
            width = len(list(same))
            paths[color] = paths.get(color, "") + f"M{column} {row}h{width}v1h-{width}z"
            column += width
    return HeatMap(
        columns=max(cells.lengths),
        rows=len(cells.lengths),
        shapes=[Shape(path, color) for color, path in paths.items()],
        ramp=_RAMP,
        ends=cells.scale and (number(cells.scale[0]), number(cells.scale[1])),
        special=[(name, color) for name, color, _ in _SPECIAL if color in paths],
        note=cells.meaning,
    )
