"""The folders that TensorFlow's tfdbg v1 dumps, as runs. No TensorFlow is needed."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

from tfdbg_cli.core.errors import BadInput, ValueMissing
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.core.protos import tensorflow_dump_pb2 as pb
from tfdbg_cli.recording.debug_ops import IDENTITY, NAN_COUNT, NUMERIC_SUMMARY
from tfdbg_cli.recording.evidence import has_nan_or_error
from tfdbg_cli.recording.format.decoding import MALFORMED
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.recording.format.layout import Damaged, parse
from tfdbg_cli.recording.runs import Runs
from tfdbg_cli.recording.tfdbg_v1.events import describe_from_summary, read_dumped_value, read_event
from tfdbg_cli.recording.tfdbg_v1.graph import UPDATE_OP, DumpedGraph, tensor_name
from tfdbg_cli.trace.model import Execution, Node, Phase, Role, Tensor
from tfdbg_cli.trace.run import Capability, Graph, Run, RunKind, Runtime
from tfdbg_cli.trace.statistics import measure
from tfdbg_cli.trace.values import Value, dtype_name

_RUNTIME = Runtime("tensorflow", Capability.VALUES)
_RUN_FOLDER = re.compile(r"run_(\d+)_(\d+)")
_METADATA = re.compile(r"_tfdbg_core_metadata_(?:sessionrun\d+_)?(\d+)(?:-\d+)?")
_TENSOR = re.compile(r"(.+)_(\d+)_(Debug[A-Za-z0-9]+)_(\d+)(?:-(\d+))?")
_GRAPH, _DEVICE = "_tfdbg_graph_", "_tfdbg_device_"

_Time = tuple[int, int]  # microseconds, and a counter that orders the files of the same microsecond


class _Dump(NamedTuple):
    time: _Time
    tensor: str
    debug_op: str
    folder: Folder
    file: str


class _Call(NamedTuple):
    """One `Session.run`. Several may share a folder, and are then told apart by their times."""

    folder: Folder
    metadata: str | None
    start: int
    end: float


def is_dump(folder: Folder, names: list[str]) -> bool:
    first_run = next(filter(_RUN_FOLDER.fullmatch, names), None)
    return any(name.startswith("_tfdbg_") for name in (folder.child(first_run).names() if first_run else names))


class DumpedRuns(Runs):
    def __init__(self, folder: Folder, names: list[str]) -> None:
        runs = sorted(filter(None, map(_RUN_FOLDER.fullmatch, names)), key=lambda run: (int(run[1]), int(run[2])))
        run_folders = [folder.child(run[0]) for run in runs] or [folder]
        self._calls = [call for run_folder in run_folders for call in _calls(run_folder)]
        self._read = lru_cache(maxsize=8)(self._build)

    def __len__(self) -> int:
        return len(self._calls)

    def at(self, position: int) -> Run:
        return self._read(position)

    def identity(self, position: int) -> tuple[int, int | None]:
        return position + 1, None

    def first_shown(self) -> Run:
        """The first faulty run, or else the last that has tensors. A dump marks no fault, so each is read in turn."""
        last = None
        for run in self:
            if has_nan_or_error(run):
                return run
            last = run if run.tensors else last
        if last is None:
            raise BadInput(f"{self._calls[0].folder.location} holds no dumped tensor.")
        return last

    def _build(self, position: int) -> Run:
        call = self._calls[position]
        try:
            return _Builder(call, position + 1).run
        except (*MALFORMED, KeyError):
            raise Damaged(call.folder, "the dump", "contradicts itself") from None


def _calls(folder: Folder) -> list[_Call]:
    found = sorted((int(match[1]), match[0]) for match in filter(None, map(_METADATA.fullmatch, folder.names())))
    ends = [*(start for start, _ in found[1:]), float("inf")]
    calls = [_Call(folder, name, start, end) for (start, name), end in zip(found, ends, strict=False)]
    return calls or [_Call(folder, None, 0, ends[0])]


def _files(folder: Folder, scope: str = "") -> Iterator[tuple[Folder, str, str]]:
    """Each graph and tensor file, with the scopes that its folders stand for."""
    try:
        names = folder.names()
    except NotADirectoryError:
        return
    for name in names:
        if name.startswith(_GRAPH) or _TENSOR.fullmatch(name):
            yield folder, name, scope
        elif name.startswith(_DEVICE) or not name.startswith("_tfdbg_"):
            yield from _files(folder.child(name), "" if name.startswith(_DEVICE) else f"{scope}{name}/")


class _Builder:
    """Builds one run from a call's files. A dump holds only tensors, so executions are worked out from their times."""

    def __init__(self, call: _Call, number: int) -> None:
        self._graph = Graph()
        self.run = Run(_RUNTIME, load_graph=lambda: self._graph, number=number, watched=True, finished=True)
        self._metadata = json.loads(read_event(call.folder, call.metadata).log_message.message) if call.metadata else {}
        self._made: dict[str, list[tuple[_Time, Tensor]]] = defaultdict(list)
        self._merged: dict[tuple[str, ...], list[tuple[_Time, Tensor]]] = {}
        self._not_dumped: dict[str, Tensor] = {}
        self._dumped = DumpedGraph(self._read_files(call))
        self._add_executions()
        self._add_results()
        if any(execution.node.phase is not Phase.FORWARD for execution in self.run.executions):
            self.run.kind = RunKind.TRAINING

    def _read_files(self, call: _Call) -> list[pb.Graph]:
        graphs, dumps = [], []
        for folder, name, scope in _files(call.folder):
            if match := _TENSOR.fullmatch(name):
                if call.start <= int(match[4]) < call.end:
                    time, tensor = (int(match[4]), int(match[5] or 0)), tensor_name(f"{scope}{match[1]}:{match[2]}")
                    dumps.append(_Dump(time, tensor, match[3], folder, name))
            else:
                graph = parse(pb.Graph, read_event(folder, name).graph_def, folder, name)
                graphs.append((int(name.rpartition("_")[2].partition("-")[0]), graph))
        counts: dict[tuple[str, str], int] = defaultdict(int)
        for done, dump in enumerate(sorted(dumps, key=lambda dump: dump.time)):
            report_progress("Reading the dump", done, len(dumps))
            made, repeat = self._made[dump.tensor], counts[dump.tensor, dump.debug_op]
            counts[dump.tensor, dump.debug_op] += 1
            if repeat == len(made):
                made.append((dump.time, Tensor(dump.tensor, "unknown", ())))
            self._describe(made[repeat][1], dump)
        # A graph is dumped once, before its first run.
        end = max((dump.time[0] for dump in dumps), default=call.end)
        return [graph for time, graph in sorted(graphs, key=itemgetter(0)) if time <= end]

    def _describe(self, tensor: Tensor, dump: _Dump) -> None:
        try:
            value = read_dumped_value(dump.folder, dump.file)
        except Damaged as error:
            self.run.notice(str(error))
            return
        if value is None:
            return
        if dump.debug_op == IDENTITY:
            tensor.dtype, tensor.shape, tensor.stats = dtype_name(value), value.shape, measure(value)
            tensor.load = partial(_load, dump)
        elif dump.debug_op == NUMERIC_SUMMARY and tensor.load is None:
            describe_from_summary(tensor, value)
        elif dump.debug_op == NAN_COUNT and tensor.stats is None and value.any():
            tensor.dtype, tensor.finite = "float", False

    def _add_executions(self) -> None:
        run, fed = self.run, {tensor_name(name) for name in self._metadata.get("input_names", ())}
        repeats: dict[tuple[str, int], list[tuple[_Time, Tensor]]] = defaultdict(list)
        for name, made in self._made.items():
            node_name = name.rpartition(":")[0]
            node = self._dumped.nodes.get(node_name)
            if name in fed:
                made[0][1].role, run.feeds[name] = Role.FEED, made[0][1]
            elif node and node.op in ("Variable", "VariableV2"):
                made[0][1].role, self._graph.weights[name] = Role.WEIGHT, made[0][1]
            elif not (node and node.op == "VarHandleOp") and not node_name.startswith("_"):
                # Each time that a Switch runs, it gives only one of its outputs.
                every = self._in_order([f"{node_name}:0", f"{node_name}:1"]) if node and node.op == "Switch" else made
                for repeat, (time, tensor) in enumerate(every):
                    if tensor.name == name:
                        tensor.iteration = (repeat,) if len(every) > 1 else ()
                        repeats[node_name, repeat].append((time, tensor))
        for (name, repeat), made in sorted(repeats.items(), key=lambda entry: min(time for time, _ in entry[1])):
            node = self._dumped.nodes.setdefault(name, Node(name, "Unknown"))
            outputs = sorted((tensor for _, tensor in made), key=lambda tensor: int(tensor.name.rpartition(":")[2]))
            node.outputs = sorted({*node.outputs, *(tensor.name for tensor in outputs)})
            iteration = outputs[0].iteration
            inputs = self._inputs(node, repeat if iteration else None, made[0][0], outputs[0])
            run.add(Execution(node, inputs, outputs, iteration))
        executed = [execution.node for execution in run.executions]
        self._graph.nodes = list(dict.fromkeys([*executed, *self._dumped.nodes.values()]))
        if self._not_dumped:
            run.notice(
                f"The dump lacks {counted(len(self._not_dumped), 'tensor')} that dumped nodes read, "
                "so a fault may have begun earlier than it seems to."
            )

    def _inputs(self, node: Node, repeat: int | None, time: _Time, output: Tensor) -> Sequence[Tensor]:
        if node.op == "ReadVariableOp":
            weight = Tensor(
                node.inputs[0], output.dtype, output.shape, Role.WEIGHT, stats=output.stats, load=output.load
            )
            weight.finite = output.finite
            return [self._graph.weights.setdefault(weight.name, weight)]
        if node.op == "Merge":  # passes on whichever input came
            return [tensor for _, tensor in self._in_order(node.inputs)[repeat or 0 :][:1]]
        return [self._input(name, repeat, time) for name in node.inputs]

    def _in_order(self, names: Sequence[str]) -> list[tuple[_Time, Tensor]]:
        if (key := tuple(names)) not in self._merged:
            timed = (entry for name in names for entry in self._made.get(name, ()))
            self._merged[key] = sorted(timed, key=itemgetter(0))
        return self._merged[key]

    def _input(self, name: str, repeat: int | None, time: _Time) -> Tensor:
        if made := self._made.get(name):
            latest = max(bisect_right(made, time, key=itemgetter(0)) - 1, 0)
            # Iterations overlap, so the latest value may already be a later iteration's.
            return made[latest if repeat is None else min(repeat, latest)][1]
        if (constant := self._dumped.constant(name)) is not None:
            return Tensor.of(name, constant, Role.CONSTANT)
        return self._not_dumped.setdefault(name, Tensor(name, "unknown", ()))

    def _add_results(self) -> None:
        run = self.run
        fetched = [tensor_name(name) for name in self._metadata.get("output_names", ())]
        run.fetches = [*fetched, *map(str, self._metadata.get("target_nodes", ()))]
        updates = [node for node in self._dumped.nodes.values() if UPDATE_OP.match(node.op)]
        names = [*fetched, *(name for node in updates for name in node.outputs or node.inputs)]
        run.results = [self._made[name][-1][1] for name in dict.fromkeys(names) if name in self._made]
        if not run.results or any(name not in self._made for name in fetched):
            read = {tensor for execution in run.executions for tensor in execution.inputs}
            run.results += [tensor for tensor in run.tensors if tensor not in read and tensor not in run.results]


def _load(dump: _Dump, tensor: Tensor) -> Value:
    try:
        value = read_dumped_value(dump.folder, dump.file)
    except (OSError, Damaged):
        value = None
    if value is None:
        raise ValueMissing(f"The value of {tensor.name} is no longer in {dump.folder.location}.")
    return value
