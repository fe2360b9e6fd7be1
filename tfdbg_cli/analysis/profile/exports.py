"""A report as JSON, a protobuf tree, a Chrome trace or a pprof profile."""

import gzip
import json
from collections.abc import Iterator

import numpy as np

from tfdbg_cli.analysis.profile.costs import Figures, Metric
from tfdbg_cli.analysis.profile.report import Report, known_flops, spread_us
from tfdbg_cli.analysis.profile.views import ROOT
from tfdbg_cli.core.protos import pprof_pb2, profile_pb2
from tfdbg_cli.trace.source import Frame

# Protobuf parsers refuse 100 levels, and a graph's data flow is often deeper. Rows below this are listed flat.
DEEPEST_NESTING = 90


def _nested_rows(report: Report, row: int, depth: int) -> Iterator[tuple[int, bool]]:
    """The rows to nest under one, and whether each keeps its own children."""
    pending = report.children(row)[::-1]
    while pending:
        child = pending.pop()
        yield child, depth < DEEPEST_NESTING
        if depth >= DEEPEST_NESTING:
            pending += report.children(child)[::-1]


def as_json(report: Report, row: int = ROOT, depth: int = 0, nests: bool = True) -> dict[str, object]:
    tree, own = report.tree, report.own[row]
    total = report.total[row] if nests else own
    node, frame = tree.node(row), tree.frames.get(row)
    found: dict[str, object] = {
        "name": tree.names[row],
        "count": _whole((own if node else total)[Metric.COUNT]),
        "self_us": float(own[Metric.MICROS]),
        "total_us": float(total[Metric.MICROS]),
        "spread_us": spread_us(total),
        "flops": known_flops(total),
        "unknown_flops": round(total[Metric.UNKNOWN_FLOPS]),
        "params": round(total[Metric.PARAMS]),
        "bytes": round(total[Metric.BYTES]),
    }
    if node:
        found["op"] = node.op
    elif not tree.has_node_rows:
        found["nodes"] = [tree.costs.nodes[member].name for member in report.members(row)]
    if node and tree.costs.timings:
        kernel = tree.costs.timings[tree.members(row)[0]]
        found |= {"nodes": list(kernel.nodes), "dtype": kernel.dtype or None}
    if frame:
        found |= {"file": frame.file, "line": frame.line, "function": frame.function, "first_line": frame.first_line}
    if row == ROOT:
        found |= {"wall_us": tree.costs.wall_us, "runs": [run.number for run in tree.costs.runs]}
    below = _nested_rows(report, row, depth) if nests else ()
    return found | {"children": [as_json(report, child, depth + 1, keeps) for child, keeps in below]}


def _whole(count: float) -> float:
    return round(count) if np.isclose(count, round(count)) else float(count)


def json_file(report: Report) -> bytes:
    return json.dumps(as_json(report)).encode()


def proto_file(report: Report) -> bytes:
    tree = report.tree

    def fill(
        message: profile_pb2.GraphNodeProto | profile_pb2.MultiGraphNodeProto, row: int, depth: int, nests: bool
    ) -> None:
        message.name = tree.names[row]
        message.own.CopyFrom(_cost(report.own[row]))
        message.total.CopyFrom(_cost((report.total if nests else report.own)[row]))
        if isinstance(message, profile_pb2.MultiGraphNodeProto):
            for member in report.members(row):
                counted, cost = tree.costs.nodes[member], _cost(tree.costs.figures[member])
                message.graph_nodes.add(name=counted.name, op=counted.op, own=cost, total=cost)
            if frame := tree.frames.get(row):
                message.file, message.line, message.function = frame.file, frame.line, frame.function
                message.function_first_line = frame.first_line or 0
        elif node := tree.node(row):
            message.op = node.op
        if nests:
            for child, keeps in _nested_rows(report, row, depth):
                fill(message.children.add(), child, depth + 1, keeps)

    root = profile_pb2.GraphNodeProto() if tree.has_node_rows else profile_pb2.MultiGraphNodeProto()
    fill(root, ROOT, 0, nests=True)
    return root.SerializeToString()


def _cost(figures: Figures) -> profile_pb2.ProfileCost:
    return profile_pb2.ProfileCost(
        micros=figures[Metric.MICROS],
        count=figures[Metric.COUNT],
        output_bytes=round(figures[Metric.BYTES]),
        parameters=round(figures[Metric.PARAMS]),
        float_ops=known_flops(figures),
        nodes_of_unknown_float_ops=round(figures[Metric.UNKNOWN_FLOPS]),
    )


def chrome_trace(report: Report) -> bytes:
    """Every kernel call as it was timed, with a process for each run."""
    events: list[dict[str, object]] = []
    for run, profile in zip(report.tree.costs.runs, report.tree.costs.profiles, strict=True):
        events.append({"ph": "M", "name": "process_name", "pid": run.number, "args": {"name": f"run #{run.number}"}})
        events += (
            {
                "ph": "X",
                "name": timing.nodes[0] if len(timing.nodes) == 1 else timing.kernel,
                "cat": timing.op,
                "ts": timing.start_us,
                "dur": timing.duration_us,
                "pid": run.number,
                "tid": timing.thread,
                "args": {"kernel": timing.kernel, "nodes": timing.nodes},
            }
            for timing in sorted(profile.timings, key=lambda timing: timing.start_us)
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()


_PPROF_VALUES = (
    ("time", "nanoseconds", Metric.MICROS, 1000),
    ("output", "bytes", Metric.BYTES, 1),
    ("parameters", "count", Metric.PARAMS, 1),
    ("flops", "count", Metric.FLOPS, 1),
)


def pprof_file(report: Report) -> bytes:
    """A sample for each node, whose stack is the path to it in the view."""
    tree = report.tree
    profile = pprof_pb2.Profile(duration_nanos=round(tree.costs.wall_us * 1000))
    strings = {"": 0}
    locations: dict[Frame, int] = {}

    def text(string: str) -> int:
        return strings.setdefault(string, len(strings))

    def location(frame: Frame) -> int:
        if frame not in locations:
            number = locations[frame] = len(locations) + 1
            name, file = text(frame.function or frame.file), text(frame.file)
            profile.function.add(id=number, name=name, filename=file, start_line=frame.first_line)
            profile.location.add(id=number).line.add(function_id=number, line=frame.line)
        return locations[frame]

    for kind, unit, _, _ in _PPROF_VALUES:
        profile.sample_type.add(type=text(kind), unit=text(unit))
    profile.default_sample_type = text("time")
    for member in np.flatnonzero(report.counted).tolist():
        row = tree.homes[member]
        stack = [] if tree.has_node_rows else [location(Frame("", 0, tree.costs.nodes[member].name))]
        while row != ROOT and len(stack) < DEEPEST_NESTING:
            stack.append(location(tree.frames.get(row) or Frame("", 0, tree.names[row])))
            row = tree.parents[row]
        values = [round(tree.costs.figures[member, metric] * scale) for _, _, metric, scale in _PPROF_VALUES]
        profile.sample.add(location_id=stack, value=values)
    profile.string_table.extend(strings)
    return gzip.compress(profile.SerializeToString())
