"""Joins the ranks of a job: what a collective gave one rank came from what the others sent."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.decoding import by_id
from tfdbg_cli.recording.format.layout import RunFile
from tfdbg_cli.recording.part import LazyAliases, Part
from tfdbg_cli.trace.model import Alias, Execution, Tensor
from tfdbg_cli.trace.op_kind import OpKind

# Once every rank sends NaN, reading them all would add nothing but time.
_MOST_SENDERS = 8


def link_collectives(parts: Sequence[Part], part: Part, executions: Sequence[Execution]) -> None:
    """For a run's executions, and those of earlier runs that its file repeats.

    Only bad elements are traced across ranks, so only a tensor that holds some is linked.
    """
    for execution in executions if part.header.world_size > 1 else ():
        for tensor in execution.outputs if execution.node.kind is OpKind.COLLECTIVE else ():
            if not tensor.aliases and tensor.is_nonfinite():
                tensor.aliases = LazyAliases(partial(_senders, parts, part, execution, tensor))


def _entry_of(execution: Execution, part: Part) -> pb.Collective | None:
    """None if its run is no longer in the recording."""
    with suppress(KeyError, BadInput):
        entries = part.head(part.files[execution.run_number]).collectives
        return next((each for each in entries if each.execution_id == execution.position + 1), None)
    return None


def _senders(parts: Sequence[Part], own: Part, execution: Execution, received: Tensor) -> list[Alias]:
    """None if every rank sent finite numbers: then the collective itself overflowed."""
    if (collective := _entry_of(execution, own)) is None:
        return []
    senders: list[tuple[bool, int, Part, RunFile, int]] = []
    absent = set(range(min(own.header.world_size, len(parts) + _MOST_SENDERS))) - {part.rank for part in parts}
    missing = [str(rank) for rank in sorted(absent)]
    for part in parts:
        try:
            found = _find(part, collective, execution.run_number)
        except BadInput:
            found = None
        if found is None:
            missing.append(str(part.rank))
        elif found[1].sent_nonfinite:
            senders.append((part is not own, _first_fault(part), part, found[0], found[1].execution_id))
    if missing and not senders and not collective.group:
        name = f"what rank {' or '.join(missing[:_MOST_SENDERS])} sent (not recorded)"
        return [Alias(Tensor(name, received.dtype, received.shape, finite=False), exact=False)]
    senders.sort(key=lambda sender: (sender[1], sender[0]))
    return [
        alias
        for _, _, part, file, number in senders[:_MOST_SENDERS]
        for alias in _sent(by_id(part.run(file).executions, number), received)
    ]


def _first_fault(part: Part) -> int:
    return next((file.number for file in part.files.values() if file.is_fault), max(part.files) + 1)


def _sent(execution: Execution, received: Tensor) -> list[Alias]:
    pairwise = len(execution.inputs) == len(execution.outputs) > received.slot
    sent = [execution.inputs[received.slot]] if pairwise else execution.inputs
    in_place = pairwise and sent[0].shape == received.shape and "alltoall" not in execution.node.op.replace("_", "")
    return [Alias(tensor, exact=in_place) for tensor in sent if tensor.is_nonfinite()]


def _find(part: Part, wanted: pb.Collective, likely_run: int) -> tuple[RunFile, pb.Collective] | None:
    """Ranks number their runs alike unless one does more, as when only the first evaluates: so start there."""
    files = list(part.files.values())
    start = min(bisect_left(files, (likely_run,)), len(files) - 1)
    for step, beyond in ((1, len(files)), (-1, -1)):
        for position in range(start, beyond, step) if files else ():
            joined = [each for each in part.head(files[position]).collectives if each.group == wanted.group]
            if match := next((each for each in joined if each.sequence == wanted.sequence), None):
                return files[position], match
            if joined and (joined[0].sequence - wanted.sequence) * step > 0:
                break
    return None
