"""The ways to arrange a profile as a tree: by scope, by data flow, by call stack, by op type and by kernel."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Literal

import numpy as np

from tfdbg_cli.analysis.profile.costs import Costs, Figures
from tfdbg_cli.analysis.profile.kernels import kernel_costs
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.source import Frame, is_user_file, program_frames

View = Literal["scope", "graph", "code", "op", "kernel"]
ROOT = 0


@dataclass
class Tree:
    """A row is an index into these lists, and a parent's index is less than its children's.

    Plain lists, in place of an object for each row, keep a tree of 100,000 rows quick to build.
    """

    view: View
    costs: Costs
    names: list[str] = field(default_factory=lambda: ["(total)"])
    parents: list[int] = field(default_factory=lambda: [ROOT])
    homes: list[int] = field(default_factory=list)  # for each of the costs' nodes, the row that counts it
    frames: dict[int, Frame] = field(default_factory=dict)

    @property
    def has_node_rows(self) -> bool:
        return self.view in ("scope", "graph", "kernel")

    def add(self, name: str, parent: int) -> int:
        self.names.append(name)
        self.parents.append(parent)
        return len(self.names) - 1

    @cached_property
    def _members(self) -> Callable[[int], list[int]]:
        return grouped(self.homes, len(self.names))

    def members(self, row: int) -> list[int]:
        """The nodes that count directly in a row, as indexes into `costs.nodes`."""
        return self._members(row)

    def node(self, row: int) -> Node | None:
        members = self.members(row) if self.has_node_rows else []
        return self.costs.nodes[members[0]] if members else None

    def users_row(self, row: int) -> int:
        """The nearest row, from this one upwards, that is a line of the user's code. If there is none, this row."""
        above = row
        while above != ROOT and not (above in self.frames and is_user_file(self.frames[above].file)):
            above = self.parents[above]
        return above or row

    def own_figures(self, counted: Figures) -> Figures:
        """`counted` has a row for each node, with zeros for those that do not count."""
        homes = np.array(self.homes, np.intp)
        return np.stack([np.bincount(homes, column, len(self.names)) for column in counted.T], axis=1).astype(float)

    def totals(self, own: Figures) -> Figures:
        """Sum each row's subtree. Data flow can be 100,000 levels deep, so each pass doubles the levels summed."""
        above_root = len(self.parents)
        ancestors = np.array([above_root, *self.parents[1:], above_root])
        total = own.T.copy()
        columns = [column for column in total if column.any()]
        while ancestors.min() < above_root:
            for column in columns:
                column += np.bincount(ancestors[:-1], column, above_root + 1)[:-1]
            ancestors = ancestors[ancestors]
        return total.T


def grouped(keys: Sequence[int], count: int) -> Callable[[int], list[int]]:
    """A function that gives the positions in `keys` that hold a key. Negative keys are left out."""
    array = np.array(keys, np.intp)
    order = np.argsort(array, kind="stable")
    bounds = np.searchsorted(array[order], np.arange(count + 1))
    return lambda key: list(order[bounds[key] : bounds[key + 1]].tolist())


def build_tree(view: View, costs: Costs) -> Tree:
    tree = Tree(view, kernel_costs(costs) if view == "kernel" else costs)
    {"scope": _by_scope, "graph": _by_data_flow, "code": _by_code, "op": _by_op, "kernel": _by_kernel}[view](tree)
    return tree


def _by_scope(tree: Tree) -> None:
    """Nests nodes by the slashes in their names. A loop's row is both a node and the scope of its body."""
    paths = [node.name for node in tree.costs.nodes]
    levels = []  # the nodes' scopes, those scopes' scopes, and so on
    scopes = paths
    while scopes := [scope for scope in dict.fromkeys([path.rpartition("/")[0] for path in scopes]) if scope]:
        levels += scopes
    # A scope's name is shorter than those inside it, so parents come first.
    rows = dict(zip(["", *sorted(dict.fromkeys(levels), key=len)], itertools.count()))
    tree.homes = [rows.setdefault(path, len(rows)) for path in paths]
    tree.names += list(rows)[1:]
    tree.parents += [rows[path.rpartition("/")[0]] for path in tree.names[1:]]


def _by_data_flow(tree: Tree) -> None:
    """Each node hangs under the last of its readers, so that a shared ancestor is counted once."""
    rows: dict[str, int] = {}
    readers: dict[str, int] = {}
    for run in tree.costs.runs:
        for execution in reversed(run.executions):
            name = execution.node.name
            if (row := rows.setdefault(name, len(rows) + 1)) == len(tree.parents):
                tree.parents.append(readers.pop(name, ROOT))
            pending: list[Tensor] = [*execution.inputs]
            for tensor in execution.outputs:
                if tensor.aliases:
                    pending += tensor.sources()
            for tensor in pending:
                if tensor.producer:
                    readers.setdefault(tensor.producer.node.name, row)
                elif tensor.aliases:
                    pending += tensor.sources()
    tree.names += rows
    tree.homes = [rows.get(node.name) or tree.add(node.name, ROOT) for node in tree.costs.nodes]


def _by_code(tree: Tree) -> None:
    rows: dict[int, dict[Frame | str, int]] = defaultdict(dict)

    def child(parent: int, key: Frame | str) -> int:
        if (row := rows[parent].get(key)) is None:
            row = rows[parent][key] = tree.add(key if isinstance(key, str) else _frame_name(key), parent)
            if isinstance(key, Frame):
                tree.frames[row] = key
        return row

    for node in tree.costs.nodes:
        row = ROOT
        for frame in program_frames(node.frames()):
            row = child(row, frame)
        if row == ROOT:
            row = child(ROOT, "(no source)")
        tree.homes.append(child(row, "(backward)") if node.forward else row)


def _frame_name(frame: Frame) -> str:
    start = f" (from line {frame.first_line})" if frame.first_line and frame.function != "<module>" else ""
    return f"{PurePath(frame.file).name}:{frame.line} {frame.function}{start}".rstrip()


def _by_op(tree: Tree) -> None:
    rows = {op: tree.add(op, ROOT) for op in dict.fromkeys(node.op for node in tree.costs.nodes)}
    tree.homes = [rows[node.op] for node in tree.costs.nodes]


def _by_kernel(tree: Tree) -> None:
    tree.homes = [tree.add(kernel.name, ROOT) for kernel in tree.costs.nodes]
