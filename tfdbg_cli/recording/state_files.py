"""Stores and reads where each rank is, so that a hang can be explained after the job is gone."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace

from tfdbg_cli.core.collective import Collective
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.decoding import optional
from tfdbg_cli.recording.format.encoding import valid_utf8
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.recording.rank_state import Activity, RankState
from tfdbg_cli.recording.reader import RankReader
from tfdbg_cli.trace.source import Frame

SECONDS_BETWEEN_STATES = 5.0  # a rank also writes its state whenever it stalls or goes on
_READS_AT_ONCE = 32  # in a bucket, each read is a round trip


def seal_state(state: RankState) -> bytes:
    return layout.seal(state_message(state))


def state_message(state: RankState) -> pb.RankState:
    message = pb.RankState(rank=state.rank, world_size=state.world_size, step=state.step, activity=state.activity.value)
    message.stalled, message.time = state.stalled, state.time
    if frame := state.frame:
        message.file, message.line, message.function = valid_utf8(frame.file), frame.line, valid_utf8(frame.function)
        if frame.code:
            message.code = valid_utf8(frame.code)
    if state.collective:
        message.collective.CopyFrom(pb.PendingCollective(**asdict(state.collective)))
    return message


def _read_state(folder: Folder) -> RankState:
    """Raises BadInput if the file is missing or damaged."""
    return state_from(
        layout.parse(pb.RankState, layout.unseal(folder, layout.STATE_FILE).head, folder, layout.STATE_FILE)
    )


def state_from(message: pb.RankState) -> RankState:
    frame = collective = None
    if message.HasField("file"):
        frame = Frame(message.file, message.line, message.function, code=optional(message, "code"))
    if message.HasField("collective"):
        call = message.collective
        sequence = optional(call, "sequence")
        collective = Collective(call.name, tuple(call.members), call.group, sequence, call.operands, call.repeats)
    activity = next((known for known in Activity if known == message.activity), Activity.RUNNING)
    step = optional(message, "step")
    return RankState(message.rank, message.world_size, step, frame, collective, activity, message.stalled, message.time)


def recorded_states(readers: Sequence[RankReader]) -> list[RankState]:
    """Each rank's last state, by rank. One that is much older than the newest is marked as silent."""
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        states = sorted(filter(None, pool.map(_state_of, readers)), key=lambda state: state.rank)
    newest = max((state.time for state in states), default=0.0)
    return [
        replace(state, silent=newest - state.time)
        if state.activity is Activity.RUNNING and state.time and newest - state.time > 1.5 * SECONDS_BETWEEN_STATES
        else state
        for state in states
    ]


def _state_of(reader: RankReader) -> RankState | None:
    with suppress(BadInput):
        return _read_state(reader.folder)
    with suppress(BadInput, ValueError):  # it never wrote a state, but its last run tells how far it got
        step = optional(reader.head(reader.files[max(reader.files)]), "step")
        activity = Activity.RUNNING
        if ending := reader.ending:
            activity = Activity.FAILED if ending.status else Activity.ENDED
        return RankState(reader.rank or 0, reader.header.world_size, step, activity=activity)
    return None
