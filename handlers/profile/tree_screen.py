"""A profile as a tree whose rows fold."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from tfdbg_cli.analysis.profile.costs import RUNTIME_SCOPE, Metric
from tfdbg_cli.analysis.profile.report import Report
from tfdbg_cli.analysis.profile.views import ROOT
from tfdbg_cli.handlers.profile.text import FIGURE_COLUMNS, duration, share_bar, summary, view_links
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import node_link, source_link, type_and_shape
from tfdbg_cli.handlers.render.layout import pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.shell.widths import fit
from tfdbg_cli.trace.source import is_user_file

_DEEPEST_INDENT = 8
_SLOWEST_SHOWN = 3
_SLOWEST_WIDTH = 38  # the minimum width of one entry in the "Slowest" line, with its time
_SORTABLE = ("bytes", "params", "float_ops", "occurrence")


@dataclass(frozen=True)
class TreeScreen:
    """Draws a report as a tree. A `row` is an index into the report's tree; the table's rows are (row, depth).

    It keeps no state between clicks: a click runs the same command again with one more `--toggle ROW`.
    """

    report: Report
    screen: Screen
    typed: str  # the command line as it was typed; each link is this with one more flag
    columns: Sequence[str]
    toggled: Sequence[int]

    def output(self) -> tuple[Sequence[RichLine], int | None]:
        """The lines, and the one to scroll to."""
        report = self.report
        unfolded = self._unfolded()
        rows: list[tuple[int, int]] = []
        pending = [(ROOT, 0)]
        while pending:
            row, depth = pending.pop()
            rows.append((row, depth))
            if row in unfolded:
                pending += [(child, depth + 1) for child in reversed(self._children(row))]
        costs, view = report.tree.costs, report.tree.view
        head = [*summary(costs, self.screen), *self._slowest(), *view_links(costs.runs[-1], view, self.screen)]
        if view == "code" and not report.tree.frames:
            head += wrapped("These nodes carry no source lines. The scope view has their names.", self.screen)
        just_toggled = [row for row in self.toggled[-1:] if self.typed.endswith(f"--toggle {row}")]
        clicked = next((at for at, (row, _) in enumerate(rows) if row in just_toggled), 0) + len(head)
        scroll_to = clicked - 3 if clicked > self.screen.height - 5 else None
        return chain_lines(head, table(rows, self._columns(unfolded), self.screen)), scroll_to

    def _children(self, row: int) -> list[int]:
        """The rows to show under this one. Library frames that only pass a call on, such as __call__, are skipped."""
        children, pending = [], self.report.children(row)[::-1]
        while pending:
            child = pending.pop()
            if self._passes_call_on(child):
                pending += reversed(self.report.children(child))
            else:
                children.append(child)
        return children

    def _passes_call_on(self, row: int) -> bool:
        frames = self.report.tree.frames
        if row not in frames or is_user_file(frames[row].file) or self.report.tree.members(row):
            return False
        below = self.report.children(row)
        return len(below) == 1 or any(child in frames and is_user_file(frames[child].file) for child in below)

    def _unfolded(self) -> set[int]:
        """The rows that are open. With no depth asked for, the slowest rows are opened until the screen is full."""
        report = self.report
        if report.options.max_depth is not None:
            unfolded = set(range(len(report.tree.names)))
        else:
            unfolded, room, heaviest = set(), self.screen.height - 10, [(0.0, ROOT)]
            while heaviest and room > 0:
                row = heapq.heappop(heaviest)[1]
                unfolded.add(row)
                children = self._children(row)
                # The top level takes none of the room, so its fastest rows may fall off the screen.
                if row != ROOT and (len(children) > 1 or report.tree.view == "graph"):
                    room -= len(children)
                for child in children[: self.screen.height]:
                    heapq.heappush(heaviest, (-report.total[child, Metric.MICROS], child))
        for row in self.toggled:
            unfolded ^= {row}
        return unfolded

    def _slowest(self) -> list[RichLine]:
        report = self.report
        own = report.own[:, Metric.MICROS] * report.shown
        if report.tree.frames:  # a library's time counts for the line that called it
            own = np.bincount([report.tree.users_row(row) for row in range(len(own))], own)
        count, width = _SLOWEST_SHOWN, None
        if self.screen.scrolls:
            count = min(max(self.screen.width // _SLOWEST_WIDTH, 1), count)
            width = max((self.screen.width - len("Slowest:")) // count - len("   99.9 ms"), 12)
        rows = [row for row in np.argsort(-own)[:count].tolist() if own[row]]
        parts = [
            RichLine(self._link(row, self._label(row, report.tree.names[row], width)), f" {duration(own[row])}")
            for row in rows
        ]
        return pack_lines([Span("Slowest:", Style.BOLD), *parts], self.screen) if rows else []

    def _label(self, row: int, name: str, width: int | None) -> str:
        frame = self.report.tree.frames.get(row)
        if frame is None or width is None or len(name) <= width:
            return shortened(name, width)
        place = f"{PurePath(frame.file).name}:{frame.line}"
        labels = (f"{place} {frame.function}", f"{place} {frame.function.rpartition('.')[2]}")
        return next((label for label in labels if len(label) <= width), fit(place, width)).rstrip()

    def _link(self, row: int, text: str) -> Span:
        tree = self.report.tree
        if row in tree.frames:
            return Span(text, command=source_link(tree.frames[row]).command)
        if (node := tree.node(row)) and not node.name.startswith(RUNTIME_SCOPE):
            return Span(text, command=node_link(node).command)
        if tree.view == "op" and row != ROOT:
            return link(text, f"list_profile -t {quote(re.escape(tree.names[row]) + '$')}")
        return Span(text, command=f"{self.typed} --toggle {row}" if self.report.children(row) else None)

    def _name(self, row: int, depth: int, unfolded: set[int], width: int | None = None) -> RichLine:
        tree = self.report.tree
        name = tree.names[row]
        if tree.view == "scope" and row != ROOT and self.report.shown[tree.parents[row]]:
            name = name.removeprefix(tree.names[tree.parents[row]] + "/")
        indent = " " * min(depth, _DEEPEST_INDENT)
        has_children = self.report.children(row)
        fold = link("▾" if row in unfolded else "▸", f"{self.typed} --toggle {row}") if has_children else " "
        return RichLine(indent, fold, " ", self._link(row, self._label(row, name, width and width - len(indent) - 2)))

    def _columns(self, unfolded: set[int]) -> list[Column[tuple[int, int]]]:
        report = self.report
        whole = report.total[ROOT, Metric.MICROS]

        def order(key: str) -> str:
            return f"{self.typed} -order_by {key}"

        def figure(name: str) -> Column[tuple[int, int]]:
            heading, cell = FIGURE_COLUMNS[name]
            sort = order(name) if name in _SORTABLE else None
            return Column(heading, lambda row: cell(report.total[row[0]]), right=True, command=sort, optional=True)

        def own_time(row: int) -> str:
            return duration(report.own[row, Metric.MICROS]) if report.tree.members(row) else ""

        times: list[Column[tuple[int, int]]] = [
            Column("total", lambda row: duration(report.total[row[0], Metric.MICROS]), True, order("micros")),
            Column("share", lambda row: share_bar(report.total[row[0], Metric.MICROS], whole)),
            Column("self", lambda row: own_time(row[0]), True, order("self")),
        ]
        details: dict[str, Column[tuple[int, int]]] = {
            "op_types": Column("op", lambda row: node.op if (node := report.tree.node(row[0])) else "", optional=True),
            "input_shapes": Column("inputs", lambda row: self._input_shapes(row[0]), min_width=12),
        }
        return [
            Column(
                "name",
                lambda row: self._name(*row, unfolded),
                command=order("name"),
                min_width=40 if report.tree.view in ("graph", "code") else 28,  # these two indent deeply
                narrow=lambda row, width: self._name(*row, unfolded, width),
            ),
            *(times if "micros" in self.columns else ()),
            *(details.get(name) or figure(name) for name in self.columns if name != "micros"),
        ]

    def _input_shapes(self, row: int) -> str:
        node = self.report.tree.node(row)
        executions = self.report.tree.costs.runs[-1].executions_of(node) if node else []
        return " ".join(map(type_and_shape, executions[-1].inputs)) if executions else ""
