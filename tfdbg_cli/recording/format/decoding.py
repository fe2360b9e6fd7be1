"""Turns protobuf messages into a run without its values. A message that contradicts itself raises one of MALFORMED."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.format.arrays import numeric_dtype
from tfdbg_cli.trace.model import Alias, Execution, Mark, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Capability, Graph, Run, RunKind, Runtime
from tfdbg_cli.trace.source import Frame, ResolvedStack
from tfdbg_cli.trace.statistics import Statistics

MALFORMED = (IndexError, ValueError, TypeError, OverflowError, RecursionError)

# A later release may add words to these, so each lookup has a default for a word that is not known.
_KINDS = {kind.value: kind for kind in OpKind}
_RUN_KINDS = {kind.value: kind for kind in RunKind}
_TRAINING_PHASES = (Phase.BACKWARD.value, Phase.OPTIMIZER.value)
_PHASES = {phase.value: phase for phase in Phase}
_ROLES = {role.value: role for role in Role}
_MARKS = {str(mark.name).lower(): mark for mark in Mark}

Item = TypeVar("Item")


def by_id(table: Sequence[Item], number: int) -> Item:
    """A row of a table. Ids count from 1."""
    if number < 1:
        raise IndexError(number)
    return table[number - 1]


class DecodedRun:
    """A decoded `run`. `tensors` and `executions` list its objects in the order of the body's tables."""

    def __init__(self, head: pb.RunHead, body: pb.RunBody, rank: int | None) -> None:
        self._nodes = _nodes(body)
        self.tensors = [_tensor(message) for message in body.tensors]
        self.executions = [self._execution(message) for message in body.executions]
        for tensor, message in zip(self.tensors, body.tensors, strict=True):
            self._link(tensor, message)
        graph = Graph([by_id(self._nodes, number) for number in body.graph_node_ids], self._named(body.weights))
        capabilities = Capability.VALUES | Capability.SOURCE
        self.run = Run(
            Runtime(head.runtime, capabilities | Capability.PROFILE if body.HasField("profile") else capabilities),
            json.loads(body.fetches_json or "null"),
            self._named(body.feeds),
            lambda: graph,
            body.is_callable_runner,
            optional(head, "label"),
            number=head.number,
            rank=rank,
            kind=run_kind(head.kind or kind_from_phases(body)),
            step=optional(head, "step"),
            watched=body.watched,
            light=body.light,
            replayed=body.replayed,
            finished=head.finished,
            executions=self.executions[: body.own_executions],
            tensors=self.tensors[: body.own_tensors],
            results=[by_id(self.tensors, number) for number in body.result_ids],
            error=optional(head, "error"),
            strict=body.strict,
            disagreement=optional(body, "disagreement"),
            notices=list(body.notices),
            unseen=list(map(decode_unseen, body.unseen)),
            variables=self._named(body.variables),
            profile=_profile(body.profile) if body.HasField("profile") else None,
        )
        if any(execution.position != position for position, execution in enumerate(self.run.executions)):
            raise ValueError("executions out of order")

    def _named(self, table: Sequence[pb.Named]) -> dict[str, Tensor]:
        return {named.name: by_id(self.tensors, named.tensor_id) for named in table}

    def _execution(self, message: pb.Execution) -> Execution:
        return Execution(
            by_id(self._nodes, message.node_id),
            [by_id(self.tensors, number) for number in message.input_ids],
            [by_id(self.tensors, number) for number in message.output_ids],
            tuple(message.iteration),
            message.position,
            message.run_number,
            optional(message, "rank"),
            optional(message, "error"),
            flops=int(message.flops) if message.HasField("flops") else None,
            step=optional(message, "step"),
        )

    def _link(self, tensor: Tensor, message: pb.Tensor) -> None:
        if message.producer_id:
            tensor.producer = by_id(self.executions, message.producer_id)
        if message.gradient_of_id:
            tensor.gradient_of = by_id(self.tensors, message.gradient_of_id)
        if message.aliases:
            tensor.aliases = [
                Alias(by_id(self.tensors, alias.tensor_id), _index(alias.take), _index(alias.put), alias.exact)
                for alias in message.aliases
            ]


def decode_unseen(message: pb.Unseen) -> Unseen:
    return Unseen(message.part, message.reason, message.cut_short)


def run_kind(word: str) -> RunKind:
    return _RUN_KINDS.get(word, RunKind.INFERENCE)


def kind_from_phases(body: pb.RunBody) -> RunKind:
    """The kind of a run that was recorded without one. Phases cannot tell evaluation from inference."""
    own_ids = {*body.graph_node_ids, *(execution.node_id for execution in body.executions[: body.own_executions])}
    trains = any(node.phase in _TRAINING_PHASES and number in own_ids for number, node in enumerate(body.nodes, 1))
    return RunKind.TRAINING if trains else RunKind.INFERENCE


def optional(message: Message, field: str) -> Any:
    """The value of an optional field, or None if it is not set."""
    return getattr(message, field) if message.HasField(field) else None


def _index(indices: Sequence[pb.Index]) -> tuple[int | None, ...]:
    return tuple(optional(index, "at") for index in indices)


def _nodes(body: pb.RunBody) -> list[Node]:
    frames = [
        Frame(frame.file, frame.line, frame.function, optional(frame, "first_line"), optional(frame, "code"))
        for frame in body.frames
    ]
    stacks = [ResolvedStack(tuple(by_id(frames, number) for number in stack.frame_ids)) for stack in body.stacks]
    nodes = [
        Node(
            message.name,
            message.op,
            _KINDS.get(message.meaning, OpKind.OTHER),
            tuple(message.inputs),
            tuple(message.outputs),
            _attributes(message.attributes_json),
            tuple(message.axes) if message.has_axes else None,
            phase=_PHASES.get(message.phase, Phase.FORWARD),
            stack=by_id(stacks, message.stack_id) if message.stack_id else None,
            transposed=(message.left_transposed, message.right_transposed),
        )
        for message in body.nodes
    ]
    for node, message in zip(nodes, body.nodes, strict=True):
        if message.forward_id:
            node.forward = by_id(nodes, message.forward_id)
        if number := message.scope_stack_id:
            entries = tuple(zip(by_id(body.stacks, number).scopes, by_id(stacks, number).resolved, strict=True))
            node.scope_entries = partial(list, entries)
    return nodes


def _attributes(text: str) -> Mapping[str, object]:
    return dict(json.loads(text)) if text else {}


def _tensor(message: pb.Tensor) -> Tensor:
    shape = tuple(message.shape)
    tensor = Tensor(
        message.name,
        message.dtype,
        shape,
        _ROLES.get(message.role, Role.COMPUTED),
        slot=message.slot,
        iteration=tuple(message.iteration),
        version=message.version,
        listed=not message.unlisted,
        finite=optional(message, "finite"),
        stats=decode_statistics(message),
    )
    for mark in message.marks:
        tensor.marks |= _MARKS.get(mark, Mark.NONE)
    return tensor


def decode_statistics(tensor: pb.Tensor) -> Statistics | None:
    if not tensor.HasField("statistics"):
        return None
    message = tensor.statistics
    sample_dtype = numeric_dtype(message.sample_dtype)
    return Statistics(
        message.size,
        message.nan,
        message.posinf,
        message.neginf,
        int(message.integer_min) if message.integer_min else optional(message, "min"),
        int(message.integer_max) if message.integer_max else optional(message, "max"),
        optional(message, "mean"),
        optional(message, "std"),
        optional(message, "first_nonfinite"),
        None if sample_dtype is None else np.frombuffer(message.sample, sample_dtype),
    )


def _profile(message: pb.Profile) -> Profile:
    timings = [
        Timing(call.kernel, call.op, tuple(call.nodes), call.start_us, call.duration_us, call.thread, call.dtype)
        for call in message.timings
    ]
    return Profile(message.wall_us, timings, message.method, message.warm_up)
