"""Turns the costs of a graph's nodes into those of the kernels that really ran."""

from dataclasses import replace

import numpy as np

from tfdbg_cli.analysis.profile.costs import Costs, Metric
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.profile import Timing
from tfdbg_cli.trace.run import Run


def kernel_costs(costs: Costs) -> Costs:
    """A row for each kernel, with its median time over the runs.

    A node that became several kernels counts its bytes and FLOPs towards the slowest of them.
    """
    calls = [(column, timing) for column, profile in enumerate(costs.profiles) for timing in profile.timings]
    firsts = {(timing.kernel, timing.nodes): timing for _, timing in reversed(calls)}
    timings = _with_dtypes(sorted(firsts.values(), key=lambda timing: timing.start_us), costs.runs[-1])
    rows = {(timing.kernel, timing.nodes): row for row, timing in enumerate(timings)}
    figures = np.zeros((len(timings), costs.figures.shape[1]))
    for column, timing in calls:
        row = rows[timing.kernel, timing.nodes]
        figures[row, len(Metric) + column] += timing.duration_us
        figures[row, Metric.COUNT] += 1 / len(costs.runs)
    figures[:, Metric.MICROS] = np.median(figures[:, len(Metric) :], axis=1)

    unclaimed = {node.name: row for row, node in enumerate(costs.nodes)}
    for row in np.argsort(-figures[:, Metric.MICROS], kind="stable").tolist():
        claimed = [unclaimed.pop(name) for name in timings[row].nodes if name in unclaimed]
        figures[row, Metric.BYTES : len(Metric)] = costs.figures[claimed, Metric.BYTES : len(Metric)].sum(axis=0)
    stand_ins = [Node(timing.kernel, timing.op) for timing in timings]
    starts_us = np.array([timing.start_us for timing in timings])
    return Costs(costs.runs, stand_ins, figures, {}, starts_us, timings)


def _with_dtypes(timings: list[Timing], run: Run) -> list[Timing]:
    """If the profiler does not say what a kernel computes in, the dtype of its last node's result stands for that."""
    made = {execution.node.name: execution.outputs[0].dtype for execution in run.executions if execution.outputs}
    return [
        timing if timing.dtype or not timing.nodes else replace(timing, dtype=made.get(timing.nodes[-1], ""))
        for timing in timings
    ]


def kernels_of(node: Node, run: Run) -> list[Timing]:
    """The kernels that computed a node. Only a profiled run knows them."""
    timings = run.profile.timings if run.profile else ()
    return list({timing.kernel: timing for timing in timings if node.name in timing.nodes}.values())
