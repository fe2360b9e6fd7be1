"""Turns a run into protobuf messages, without its values."""

import json
import linecache
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.format.arrays import little_endian_bytes
from tfdbg_cli.trace.model import Alias, Execution, Mark, Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame, Stack
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import dtype_name

# The most history that one run's file holds. Beyond it, a tensor points into the earlier run's own file.
_MOST_TENSORS_OF_OTHER_RUNS = 500_000

Item = TypeVar("Item", bound=Hashable)


class _Table(Generic[Item]):
    """Numbers things from 1, in the order in which they are first asked for."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.ids: dict[Item, int] = {}

    def id_of(self, item: Item | None) -> int:
        if item is None:
            return 0
        if (found := self.ids.get(item)) is None:
            self.items.append(item)
            found = self.ids[item] = len(self.items)
        return found


class EncodedRun:
    """A run encoded as `body`. `tensors` and `executions` give the id that each of the run's objects has in it.

    With `history`, the body also holds the tensors and executions of earlier runs that this run's were computed from.
    """

    def __init__(self, run: Run, *, history: bool) -> None:
        self.tensors = _Table[Tensor]()
        self.executions = _Table[Execution]()
        self.body = pb.RunBody(
            own_executions=len(run.executions),
            fetches_json=_json(run.fetches),
            is_callable_runner=run.is_callable_runner,
            watched=run.watched,
            light=run.light,
            replayed=run.replayed,
            unseen=map(encode_unseen, run.unseen),
            strict=run.strict,
            disagreement=run.disagreement and valid_utf8(run.disagreement),
            notices=map(valid_utf8, run.notices),
            profile=_profile(run.profile) if run.profile else None,
        )
        self._run = run
        self._nodes = _Table[Node]()
        self._frames = _Table[Frame]()
        self._stack_ids: dict[Hashable, int] = {}
        self._add_run(history)

    def _add_run(self, history: bool) -> None:
        run, body = self._run, self.body
        for execution in run.executions:
            self.executions.id_of(execution)
        for tensor in run.tensors:
            self.tensors.id_of(tensor)
        body.own_tensors = len(self.tensors.items)
        body.graph_node_ids.extend(map(self._nodes.id_of, run.graph.nodes))
        body.result_ids.extend(map(self.tensors.id_of, run.results))
        for table, stored in ((body.feeds, run.feeds), (body.weights, run.graph.weights)):
            for name, tensor in stored.items():
                table.add(name=valid_utf8(name), tensor_id=self.tensors.id_of(tensor))
        limit = body.own_tensors + _MOST_TENSORS_OF_OTHER_RUNS if history else 0
        # Writing an execution gives ids to its tensors, and writing a tensor gives one to its producer.
        while len(body.executions) < len(self.executions.items) or len(body.tensors) < len(self.tensors.items):
            for execution in self.executions.items[len(body.executions) :]:
                self._add_execution(execution)
            for tensor in self.tensors.items[len(body.tensors) :]:
                self._add_tensor(tensor, follow=len(self.tensors.items) < limit)
        for name, tensor in run.variables.items():
            if tensor in self.tensors.ids:
                body.variables.add(name=valid_utf8(name), tensor_id=self.tensors.ids[tensor])
        for node in self._nodes.items:  # a backward op adds its forward op to this list
            self._add_node(node)
        for frame in self._frames.items:
            code = frame.code if frame.code is not None else _line_of(frame, run)
            body.frames.add(
                file=valid_utf8(frame.file),
                line=frame.line,
                function=valid_utf8(frame.function),
                first_line=frame.first_line,
                code=code and valid_utf8(code),
            )

    def _add_execution(self, execution: Execution) -> None:
        self.body.executions.add(
            node_id=self._nodes.id_of(execution.node),
            input_ids=map(self.tensors.id_of, execution.inputs),
            output_ids=map(self.tensors.id_of, execution.outputs),
            iteration=execution.iteration or None,
            position=execution.position,
            run_number=execution.run_number,
            rank=execution.rank,
            error=execution.error and valid_utf8(execution.error),
            flops=execution.flops,
            step=execution.step,
        )

    def _add_tensor(self, tensor: Tensor, follow: bool) -> None:
        message = self.body.tensors.add(
            name=valid_utf8(tensor.name),
            dtype=tensor.dtype,
            shape=tensor.shape,
            role=tensor.role.value,
            slot=tensor.slot,
            iteration=tensor.iteration or None,
            version=tensor.version,
            finite=tensor.finite,
            unlisted=not tensor.listed,
        )
        if tensor.marks is not Mark.NONE:
            message.marks.extend(str(mark.name).lower() for mark in tensor.marks)
        if tensor.stats is not None:
            _set_statistics(message.statistics, tensor.stats)
        producer = tensor.producer
        if producer and not (follow or producer in self.executions.ids or producer.run_number == self._run.number):
            message.made_in.run_number, message.made_in.position = producer.run_number, producer.position
            return
        message.producer_id = self.executions.id_of(producer)
        if tensor.gradient_of:
            message.gradient_of_id = self.tensors.id_of(tensor.gradient_of)
        for alias in tensor.aliases:
            self._add_alias(message, alias)

    def _add_alias(self, message: pb.Tensor, alias: Alias) -> None:
        message.aliases.add(
            tensor_id=self.tensors.id_of(alias.tensor),
            take=[pb.Index(at=at) for at in alias.take],
            put=[pb.Index(at=at) for at in alias.put],
            exact=alias.exact,
        )

    def _add_node(self, node: Node) -> None:
        self.body.nodes.add(
            name=valid_utf8(node.name),
            op=valid_utf8(node.op),
            meaning=node.kind.value,
            inputs=map(valid_utf8, node.inputs) if node.inputs else None,
            outputs=map(valid_utf8, node.outputs) if node.outputs else None,
            attributes_json=_json(attributes) if (attributes := dict(node.attributes)) else None,
            has_axes=node.axes is not None,
            axes=node.axes,
            left_transposed=node.transposed[0],
            right_transposed=node.transposed[1],
            phase=node.phase.value,
            stack_id=0 if node.stack is None else self._stack_id(node.stack),
            forward_id=self._nodes.id_of(node.forward),
            scope_stack_id=self._scope_stack_id(node.scope_entries()) if node.scope_entries else 0,
        )

    def _stack_id(self, stack: Stack) -> int:
        key = stack.site() if isinstance(stack, RawStack) else id(stack)
        return self._stack_ids.get(key) or self._add_stack(key, stack.frames())

    def _scope_stack_id(self, entries: Sequence[tuple[str, Frame]]) -> int:
        key = ("scopes", *entries)
        return self._stack_ids.get(key) or self._add_stack(
            key, [frame for _, frame in entries], [valid_utf8(scope) for scope, _ in entries]
        )

    def _add_stack(self, key: Hashable, frames: Sequence[Frame], scopes: Sequence[str] = ()) -> int:
        self.body.stacks.add(frame_ids=map(self._frames.id_of, frames), scopes=scopes)
        self._stack_ids[key] = len(self.body.stacks)
        return len(self.body.stacks)


def encode_unseen(unseen: Unseen) -> pb.Unseen:
    return pb.Unseen(part=valid_utf8(unseen.part), reason=valid_utf8(unseen.reason), cut_short=unseen.cut_short)


def valid_utf8(text: str) -> str:
    """Escape the lone surrogates that a file's name can hold, which protobuf refuses."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def source_lines(file: str, run: Run) -> Sequence[str]:
    """A file's lines, but only for Python source: a model's stacks may name any file, and recordings get shared."""
    if file in run.sources:
        return run.sources[file]
    is_python = file.endswith(".py") or file in linecache.cache
    return linecache.getlines(file) if is_python else ()


def _line_of(frame: Frame, run: Run) -> str | None:
    lines = source_lines(frame.file, run)
    return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else None


_JSON = json.JSONEncoder(default=str, separators=(",", ":"), skipkeys=True)
_json = _JSON.encode


def _set_statistics(message: pb.Statistics, stats: Statistics) -> None:
    message.size = stats.size
    if not stats.finite:
        message.nan, message.posinf, message.neginf = stats.nan, stats.posinf, stats.neginf
    if stats.first_nonfinite is not None:
        message.first_nonfinite = stats.first_nonfinite
    if stats.min is not None and stats.max is not None:
        message.min, message.max = stats.min, stats.max
        if isinstance(stats.min, int):
            message.integer_min, message.integer_max = str(int(stats.min)), str(int(stats.max))
    if stats.mean is not None:
        message.mean = stats.mean
    if stats.std is not None:
        message.std = stats.std
    if stats.sample is not None:
        message.sample, message.sample_dtype = bytes(little_endian_bytes(stats.sample)), dtype_name(stats.sample)


def _profile(profile: Profile) -> pb.Profile:
    message = pb.Profile(wall_us=profile.wall_us, method=valid_utf8(profile.method), warm_up=profile.warm_up)
    for timing in profile.timings:
        message.timings.add(
            kernel=valid_utf8(timing.kernel),
            op=valid_utf8(timing.op),
            nodes=map(valid_utf8, timing.nodes),
            start_us=timing.start_us,
            duration_us=timing.duration_us,
            thread=timing.thread,
            dtype=valid_utf8(timing.dtype),
        )
    return message
