"""Joins the ranks of a job: what a collective gave one rank came from what the others sent."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.decoding import by_id
from tfdbg_cli.recording.format.layout import RunFile
from tfdbg_cli.recording.reader import LazyAliases, RankReader
from tfdbg_cli.trace.model import Alias, Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind

# Once every rank sends NaN, reading them all would add nothing but time.
_MOST_SENDERS = 8


class _Sender(NamedTuple):
    reader: RankReader
    file: RunFile
    execution_id: int


def link_collectives(readers: Sequence[RankReader], reader: RankReader, executions: Sequence[Execution]) -> None:
    """Alias the output of each collective among these executions to the tensors that the ranks sent.

    Only non-finite elements are followed across ranks, so only non-finite outputs are linked.
    """
    if reader.header.world_size == 1 or reader.rank is None:
        return
    for execution in executions:
        if execution.node.kind is not OpKind.COLLECTIVE:
            continue
        for tensor in execution.outputs:
            if not tensor.aliases and tensor.is_nonfinite():
                tensor.aliases = LazyAliases(partial(_senders, readers, reader, execution, tensor))


def _entry_of(execution: Execution, reader: RankReader) -> pb.Collective | None:
    """A collective's entry in the head of its run. None if that run is no longer in the recording."""
    with suppress(KeyError, BadInput):
        entries = reader.head(reader.files[execution.run_number]).collectives
        return next((entry for entry in entries if entry.execution_id == execution.position + 1), None)
    return None


def _senders(readers: Sequence[RankReader], own: RankReader, execution: Execution, received: Tensor) -> list[Alias]:
    """Aliases to the non-finite tensors that were sent. If there are none, the collective itself overflowed."""
    if (collective := _entry_of(execution, own)) is None:
        return []
    senders: list[_Sender] = []
    absent = set(range(min(own.header.world_size, len(readers) + _MOST_SENDERS))) - {reader.rank for reader in readers}
    missing = [str(rank) for rank in sorted(absent)]
    for reader in readers:
        try:
            found = _find(reader, collective, execution.run_number)
        except BadInput:
            found = None
        if found is None:
            missing.append(str(reader.rank))
        elif found[1].sent_nonfinite:
            senders.append(_Sender(reader, found[0], found[1].execution_id))
    if missing and not senders and not collective.group:
        name = f"what rank {' or '.join(missing[:_MOST_SENDERS])} sent (not recorded)"
        return [Alias(Tensor(name, received.dtype, received.shape, finite=False), exact=False)]
    # The rank that went wrong earliest comes first. In a tie, the receiving rank does.
    senders.sort(key=lambda sender: (_first_fault(sender.reader), sender.reader is not own))
    return [
        alias
        for reader, file, number in senders[:_MOST_SENDERS]
        for alias in _sent(by_id(reader.run(file).executions, number), received)
    ]


def _first_fault(reader: RankReader) -> int:
    return next((file.number for file in reader.files.values() if file.is_fault), max(reader.files) + 1)


def _sent(execution: Execution, received: Tensor) -> list[Alias]:
    pairwise = len(execution.inputs) == len(execution.outputs) > received.slot
    sent = [execution.inputs[received.slot]] if pairwise else execution.inputs
    in_place = pairwise and sent[0].shape == received.shape and "alltoall" not in execution.node.op.replace("_", "")
    return [Alias(tensor, exact=in_place) for tensor in sent if tensor.is_nonfinite()]


def _find(reader: RankReader, wanted: pb.Collective, likely_run: int) -> tuple[RunFile, pb.Collective] | None:
    """The same collective in another rank's runs, searching forwards and then backwards from `likely_run`.

    Ranks number their runs alike unless one makes more of them, as when only rank 0 evaluates.
    """
    files = list(reader.files.values())
    if not files:
        return None
    start = min(bisect_left(files, (likely_run,)), len(files) - 1)
    for direction, beyond in ((1, len(files)), (-1, -1)):
        for position in range(start, beyond, direction):
            joined = [entry for entry in reader.head(files[position]).collectives if entry.group == wanted.group]
            if match := next((entry for entry in joined if entry.sequence == wanted.sequence), None):
                return files[position], match
            if joined and (joined[0].sequence - wanted.sequence) * direction > 0:  # the search has passed it
                break
    return None
