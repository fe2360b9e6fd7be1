"""What each node cost, averaged over profiled runs. Every view is a way of adding these rows up."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import prod
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tfdbg_cli.analysis.profile.flops import flops_of
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.trace.model import Execution, Node, Phase, Role
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import dense_bytes

Figures = NDArray[np.float64]

RUNTIME_SCOPE = "(runtime)"  # holds the kernels that belong to no node
_MOST_AVERAGED_RUNS = 50
_NOT_PARAMETERS = ("int64", "bool", "string")  # shapes, axes, masks and vocabularies


class Metric(IntEnum):
    """The columns of a table of figures. One more column for each run holds its time, to give the spread."""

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
    kernels: dict[str, str]  # node name to kernel name, for the nodes that were fused
    starts_us: Figures
    timings: Sequence[Timing] = ()  # set if the rows are kernels and not nodes: the first call of each

    @cached_property
    def profiles(self) -> list[Profile]:
        return [run.profile for run in self.runs if run.profile]

    @property
    def wall_us(self) -> float:
        times = [profile.wall_us for profile in self.profiles]
        return float(np.median(times) if self.timings else np.mean(times))


def profiled_runs(shown: Run, kept: Sequence[Run]) -> list[Run]:
    """The runs to average: those that resemble the one shown (or else the last one profiled), without warm-up runs."""
    runs = [run for run in kept[-_MOST_AVERAGED_RUNS:] if run.profile]
    if shown.profile and shown not in runs:
        runs.append(shown)
    if not runs:
        raise Unsupported("No run has been profiled. (run -p profiles one, and run -p -t 10 ten)")
    model = shown if shown.profile else runs[-1]
    alike = [run for run in runs if _signature(run) == _signature(model)]
    return [run for run in alike if run.profile and not run.profile.warm_up] or alike[-1:]


def _signature(run: Run) -> tuple[object, ...]:
    return run.runtime.name, run.rank, run.fetches, list(run.feeds)


@dataclass(frozen=True)
class _RunCosts:
    profile: Profile | None
    nodes: list[Node]
    figures: Figures
    kernels: dict[str, str]
    starts_us: Figures


# A cache, since each click on a profile runs the command again.
_known: WeakKeyDictionary[Run, _RunCosts] = WeakKeyDictionary()


def costs_of(runs: Sequence[Run]) -> Costs:
    """Average the costs over these runs. A node that ran in none of them is left out."""
    for run in runs:
        if run not in _known or _known[run].profile is not run.profile:
            _known[run] = _costs_of_one(run)
    per_run = [_known[run] for run in runs]
    if len(per_run) == 1:
        nodes, places = per_run[0].nodes, [np.arange(len(per_run[0].nodes))]
    else:
        nodes = list({node.name: node for one in per_run for node in one.nodes}.values())
        rows = {node.name: row for row, node in enumerate(nodes)}
        places = [np.array([rows[node.name] for node in one.nodes], np.intp) for one in per_run]
    figures, starts_us = np.zeros((len(nodes), len(Metric) + len(runs))), np.full(len(nodes), np.inf)
    for number, (one, place) in enumerate(zip(per_run, places, strict=True)):
        figures[place, : len(Metric)] += one.figures / len(runs)
        figures[place, len(Metric) + number] = one.figures[:, Metric.MICROS]
        starts_us[place] = one.starts_us
    return Costs(
        runs, nodes, figures, {name: kernel for one in per_run for name, kernel in one.kernels.items()}, starts_us
    )


def _costs_of_one(run: Run) -> _RunCosts:
    """Written column by column, since a Python call for each node and figure would take seconds on a large graph."""
    executions, timings = run.executions, run.profile.timings if run.profile else ()
    rows: dict[str, int] = {}
    homes = np.array([rows.setdefault(execution.node.name, len(rows)) for execution in executions], np.intp)
    nodes, ran = [executions[at].node for at in np.unique(homes, return_index=True)[1].tolist()], len(rows)
    work = {metric: np.bincount(homes, column, len(nodes)) for metric, column in _work(executions).items()}
    flops = work[Metric.FLOPS].tolist()

    timed: list[int] = []
    micros: list[float] = []
    began: list[float] = []
    kernels: dict[str, str] = {}
    for timing in timings:
        if len(timing.nodes) == 1 and (row := rows.get(timing.nodes[0])) is not None:
            timed.append(row)
            micros.append(timing.duration_us)
            began.append(timing.start_us)
            continue
        if owners := [rows[name] for name in timing.nodes if rows.get(name, ran) < ran]:
            kernels |= {nodes[row].name: timing.kernel for row in owners}
            micros += _shares(timing.duration_us, [flops[row] for row in owners])
        else:
            name = f"{RUNTIME_SCOPE}/{timing.kernel}"
            owners = [rows.setdefault(name, len(nodes))]
            nodes += [Node(name, timing.op)] if owners[0] == len(nodes) else []
            micros.append(timing.duration_us)
        timed += owners
        began += [timing.start_us] * len(owners)

    figures, starts_us = np.zeros((len(nodes), len(Metric))), np.full(len(nodes), np.inf)
    for metric, sums in work.items():
        figures[: len(sums), metric] = sums
    figures[:, Metric.MICROS] = np.bincount(np.array(timed, np.intp), micros, len(nodes))
    np.minimum.at(starts_us, np.array(timed, np.intp), began)
    return _RunCosts(run.profile, nodes, figures, kernels, starts_us)


def _shares(micros: float, flops: Sequence[float]) -> list[float]:
    """No profiler sees inside a fused kernel, so its time is shared by arithmetic done, or else evenly."""
    total = sum(flops)
    return [micros * count / total if total else micros / len(flops) for count in flops]


def _work(executions: Sequence[Execution]) -> dict[Metric, Figures]:
    """Every metric but time, for each execution. A weight's parameters count towards the first node that reads it."""
    made, read, params = [0] * len(executions), [0] * len(executions), [0] * len(executions)
    counts: list[int | None] = []
    seen: set[str] = set()
    control, move, weight, forward = OpKind.CONTROL, OpKind.MOVE, Role.WEIGHT, Phase.FORWARD
    for at, execution in enumerate(executions):
        counts.append(flops_of(execution))
        if execution.node.kind is control:  # its body's nodes read and write the data
            continue
        for tensor in execution.outputs:
            made[at] += dense_bytes(tensor.dtype, tensor.shape)
        # A gather or a slice reads only the elements that it returns, however large its source is.
        most_read = made[at] if execution.node.kind is move else sys.maxsize
        for tensor in execution.inputs:
            read[at] += min(dense_bytes(tensor.dtype, tensor.shape), most_read)
            if tensor.role is weight and tensor.name not in seen and execution.node.phase is forward:
                seen.add(tensor.name)
                params[at] += 0 if tensor.dtype in _NOT_PARAMETERS else prod(tensor.shape)
    flops = np.array(counts, np.float64)  # None becomes NaN
    return {
        Metric.COUNT: np.ones(len(executions)),
        Metric.BYTES: np.array(made, np.float64),
        Metric.READ_BYTES: np.array(read, np.float64),
        Metric.PARAMS: np.array(params, np.float64),
        Metric.FLOPS: np.nan_to_num(flops),
        Metric.UNKNOWN_FLOPS: np.isnan(flops).astype(np.float64),
    }
