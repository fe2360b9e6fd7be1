"""Applies the user's filters and sort order to a view."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfdbg_cli.analysis.profile.costs import Figures, Metric
from tfdbg_cli.analysis.profile.views import ROOT, Tree, grouped

Patterns = Sequence[re.Pattern[str]]
_HIDDEN = -1


@dataclass(frozen=True)
class Options:
    """A pattern must match the whole of a name."""

    account: Patterns = ()  # the op types that count; none means all
    account_shown_only: bool = False
    max_depth: int | None = None
    minimums: Mapping[Metric, float] = field(default_factory=dict)
    start: Patterns = ()  # show only what lies under such a row
    trim: Patterns = ()  # show nothing under such a row
    show: Patterns = ()
    hide: Patterns = ()
    order: Metric | None = Metric.MICROS  # None is by name
    order_by_self: bool = False


def _any_match(patterns: Patterns, text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in patterns)


class Report:
    """The rows of a tree to show, with their figures.

    A hidden row's children take its place. It still counts in its parent's total, unless `account_shown_only` is set.
    """

    def __init__(self, tree: Tree, options: Options) -> None:
        self.tree, self.options = tree, options
        costs = tree.costs
        counts = {op: not options.account or _any_match(options.account, op) for op in {n.op for n in costs.nodes}}
        self.counted = np.array([counts[node.op] for node in costs.nodes], bool)
        self.own: Figures = tree.own_figures(costs.figures * self.counted[:, None])
        self.total = tree.totals(self.own)
        parents = self._shown_parents()
        if options.account_shown_only:
            self.counted &= np.array(parents)[tree.homes] != _HIDDEN
            self.own = tree.own_figures(costs.figures * self.counted[:, None])
            self.total = tree.totals(self.own)
        self.shown = np.array(parents) != _HIDDEN
        self._children = grouped(parents, len(parents))

    def children(self, row: int) -> list[int]:
        rows, order = self._children(row), self.options.order
        if order is None:
            return sorted(rows, key=self.tree.names.__getitem__)
        figures = self.own if self.options.order_by_self else self.total
        return [rows[place] for place in np.argsort(-figures[rows, order], kind="stable").tolist()]

    def members(self, row: int) -> list[int]:
        return [member for member in self.tree.members(row) if self.counted[member]]

    def _shown_parents(self) -> list[int]:
        """For each row, the nearest one above it that is shown."""
        options, tree = self.options, self.tree
        passes = np.asarray(self.total[:, : len(Metric)].any(axis=1))
        for metric, least in options.minimums.items():
            passes &= self.total[:, metric] >= least
        if not (options.start or options.trim or options.show or options.hide) and options.max_depth is None:
            # A row that fails a threshold has no child that passes it.
            return [_HIDDEN, *np.where(passes, tree.parents, _HIDDEN)[1:].tolist()]
        count = len(tree.names)
        shown_parents, nearest_shown, depths = [_HIDDEN] * count, [ROOT] * count, [0] * count
        started, trimmed = [not options.start] * count, [False] * count
        for row, (name, parent, passed) in enumerate(zip(tree.names, tree.parents, list(passes), strict=True)):
            if row == ROOT:
                continue
            started[row] = started[parent] or _any_match(options.start, name)
            trimmed[row] = trimmed[parent] or _any_match(options.trim, name)
            wanted = (not options.show or _any_match(options.show, name)) and not _any_match(options.hide, name)
            in_reach = options.max_depth is None or depths[parent] < options.max_depth
            shown = passed and started[row] and wanted and in_reach and not trimmed[parent]
            nearest_shown[row], depths[row] = (
                (row, depths[parent] + 1) if shown else (nearest_shown[parent], depths[parent])
            )
            shown_parents[row] = nearest_shown[parent] if shown else _HIDDEN
        return shown_parents


def known_flops(figures: Figures) -> int | None:
    """None, not 0, where all that might have counted is unknown."""
    return None if figures[Metric.UNKNOWN_FLOPS] and not figures[Metric.FLOPS] else round(figures[Metric.FLOPS])


def spread_us(figures: Figures) -> float | None:
    """The standard deviation of a row's time over the runs."""
    times = figures[len(Metric) :]
    return float(times.std(ddof=1)) if len(times) > 1 else None


@dataclass(frozen=True)
class Change:
    name: str
    before_us: float
    after_us: float


def changes(before: Report, after: Report) -> list[Change]:
    """Rows' own times, paired by name, the largest change first."""
    times: dict[str, list[float]] = {}
    for side, report in enumerate((before, after)):
        for row in np.flatnonzero(report.shown & (report.own[:, Metric.MICROS] > 0)).tolist():
            times.setdefault(report.tree.names[row], [0.0, 0.0])[side] += float(report.own[row, Metric.MICROS])
    found = [Change(name, *pair) for name, pair in times.items()]
    return sorted(found, key=lambda change: -abs(change.after_us - change.before_us))
