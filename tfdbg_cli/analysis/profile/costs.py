"""What each node cost, averaged over profiled runs. Every view is a way of adding these rows up."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray

from tfdbg_cli.analysis.profile.flops import flops_of
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.trace.meaning import Meaning
from tfdbg_cli.trace.model import Execution, Node, Phase, Role
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import dense_bytes

Figures = NDArray[np.float64]

RUNTIME_SCOPE = "(runtime)"  # holds the kernels that belong to no node
_MOST_AVERAGED_RUNS = 50
_NOT_PARAMETERS = ("int64", "bool", "string")  # shapes, axes, masks and vocabularies


class Metric(IntEnum):
    """The columns of a table of figures. Each run's time follows them, for the spread."""

    MICROS = 0
    COUNT = 1
    BYTES = 2
    READ_BYTES = 3
    PARAMS = 4
    FLOPS = 5
    UNKNOWN_FLOPS = 6  # a count of nodes


@dataclass(frozen=True)
class Costs:
    runs: Sequence[Run]
    nodes: Sequence[Node]  # in running order
    figures: Figures  # a row for each node
    kernels: dict[int, str]  # by row, of nodes that share a fused kernel
    starts_us: Sequence[float]

    @cached_property
    def profiles(self) -> list[Profile]:
        return [run.profile for run in self.runs if run.profile]

    @property
    def wall_us(self) -> float:
        return float(np.mean([profile.wall_us for profile in self.profiles]))


def profiled_runs(shown: Run, kept: Sequence[Run]) -> list[Run]:
    """The runs to average: those like the one shown, or else like the last profiled, less the warm-up."""
    runs = [run for run in kept[-_MOST_AVERAGED_RUNS:] if run.profile]
    if shown.profile and shown not in runs:
        runs.append(shown)
    if not runs:
        raise Unsupported("No run has been profiled. (run -p profiles one, and run -p -t 10 ten)")
    model = shown if shown.profile else runs[-1]
    alike = [run for run in runs if _kind(run) == _kind(model)]
    return [run for run in alike if run.profile and not run.profile.warm_up] or alike[-1:]


def _kind(run: Run) -> tuple[object, ...]:
    return run.runtime.name, run.rank, run.fetches, list(run.feeds)


def costs_of(runs: Sequence[Run]) -> Costs:
    """A node that did not run in any of them is left out."""
    rows: dict[str, int] = {}
    nodes: list[Node] = []
    kernels: dict[int, str] = {}
    starts: dict[int, float] = {}

    def row_of(node: Node) -> int:
        row = rows.setdefault(node.name, len(nodes))
        if row == len(nodes):
            nodes.append(node)
        return row

    tables = []
    for run in runs:
        work_rows = [row_of(execution.node) for execution in run.executions]
        seen: set[str] = set()
        work = np.array([_work(execution, seen) for execution in run.executions], np.float64).reshape(-1, len(Metric))
        flops = np.bincount(work_rows, work[:, Metric.FLOPS], len(nodes)).tolist() if work_rows else []
        timed_rows, micros = [], []
        for timing in run.profile.timings if run.profile else ():
            owners = [row for name in timing.nodes if (row := rows.get(name)) is not None]
            if not owners:
                owners = [row_of(Node(f"{RUNTIME_SCOPE}/{timing.kernel}", timing.op))]
            timed_rows += owners
            starts.setdefault(owners[0], timing.start_us)
            if len(owners) == 1:
                micros.append(timing.duration_us)
            else:
                micros += _shares(timing.duration_us, [flops[row] if row < len(flops) else 0 for row in owners])
                kernels |= dict.fromkeys(owners, timing.kernel)
                starts |= {row: timing.start_us for row in owners if row not in starts}
        tables.append((work_rows, work, timed_rows, micros))

    figures = np.zeros((len(nodes), len(Metric) + len(runs)))
    for number, (work_rows, work, timed_rows, micros) in enumerate(tables):
        for metric in Metric:
            figures[:, metric] += _sums(work_rows, work[:, metric], len(nodes)) / len(runs)
        figures[:, len(Metric) + number] = _sums(timed_rows, micros, len(nodes))
    figures[:, Metric.MICROS] = figures[:, len(Metric) :].mean(axis=1)
    return Costs(runs, nodes, figures, kernels, [starts.get(row, np.inf) for row in range(len(nodes))])


def _sums(rows: Sequence[int], amounts: Sequence[float] | Figures, length: int) -> Figures:
    return np.bincount(np.asarray(rows, np.intp), amounts, length).astype(np.float64)


def _shares(micros: float, flops: Sequence[float]) -> list[float]:
    """No profiler sees inside a fused kernel, so its time is shared by arithmetic done, or else evenly."""
    total = sum(flops)
    return [micros * each / total if total else micros / len(flops) for each in flops]


def _work(execution: Execution, seen_weights: set[str]) -> tuple[int, ...]:
    """In the order of Metric. A weight belongs to its first reader."""
    node = execution.node
    if node.meaning is Meaning.CONTROL:  # its body's nodes read and write the data
        return 0, 1, 0, 0, 0, 0, 0
    made = read = params = 0
    for tensor in execution.outputs:
        made += dense_bytes(tensor.dtype, tensor.shape)
    for tensor in execution.inputs:
        read += dense_bytes(tensor.dtype, tensor.shape)
        if tensor.role is Role.WEIGHT and tensor.name not in seen_weights and node.phase is Phase.FORWARD:
            seen_weights.add(tensor.name)
            params += 0 if tensor.dtype in _NOT_PARAMETERS else prod(tensor.shape)
    flops = flops_of(execution)
    return 0, 1, made, read, params, flops or 0, flops is None
