"""Finds the collective that a rank waits in. It hooks no collective, so it costs the program's thread nothing."""

import re
import traceback
from dataclasses import replace
from types import FrameType
from typing import Any

import torch.distributed as dist

from tfdbg_cli.core.collective import Collective
from tfdbg_cli.core.names import format_index
from tfdbg_cli.runtimes.torch.distributed import internals
from tfdbg_cli.runtimes.torch.distributed.store import share_store

# The collectives whose operands must have the same shape and dtype on every rank.
_SYMMETRIC = ("all_reduce", "broadcast", "reduce")
# Calls that wait for other ranks, and that the flight recorder may not list.
_BLOCKING = (
    *_SYMMETRIC,
    *("send", "recv", "barrier", "monitored_barrier", "init_process_group", "new_group", "gather", "scatter"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single"),
)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Timed out waiting \d+ms for (recv|send)|Read error \[")


class TorchCollectives:
    """`runtimes.declaration.Collectives` states the contract of each method."""

    share_store = staticmethod(share_store)

    def __init__(self) -> None:
        self._cached: tuple[object, Collective | None] | None = None

    def place(self) -> tuple[int, int] | None:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None

    def started(self) -> object:
        return [[status["last_enqueued_collective"] for status in groups.values()] for groups in _statuses()]

    def waited_in(self, frame: FrameType) -> Collective | None:
        statuses = _statuses()
        if self._cached is None or self._cached[0] != statuses:
            every = [status for groups in statuses for status in groups.values()]
            is_idle = all(status["last_enqueued_collective"] == status["last_completed_collective"] for status in every)
            self._cached = statuses, None if is_idle else _oldest_pending()
        return self._cached[1] or _called_in(frame)

    def failed_in(self, error: BaseException) -> Collective | None:
        if not (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))):
            return None
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        called, entries = _called_in(innermost), _entries()
        if not entries or (called and called.name != _call_of(entries[-1]).name):
            return called
        return _described(entries[-1], entries)


def _statuses() -> list[dict[str, dict[str, str]]]:
    return [record.get("pg_status", {}) for record in internals.flight_records(with_entries=False)]


def _entries() -> list[dict[str, Any]]:
    """The recent collectives, oldest first."""
    records = internals.flight_records(with_entries=True)
    return [entry for record in records for entry in record.get("entries", ()) if not entry["is_p2p"]]


def _oldest_pending() -> Collective | None:
    entries = _entries()
    pending = next((entry for entry in entries if not entry["retired"] and entry["state"] != "completed"), None)
    return _described(pending, entries) if pending else None


def _described(entry: dict[str, Any], entries: list[dict[str, Any]]) -> Collective:
    call, group = _call_of(entry), entry["process_group"][0]
    repeats = sum(_call_of(other) == call for other in entries)
    members = internals.members_of(group)
    return replace(call, members=members, group=group, sequence=entry["collective_seq_id"], repeats=repeats)


def _call_of(entry: dict[str, Any]) -> Collective:
    name = entry["profiling_name"].partition(":")[2].replace("all_reduce_barrier", "barrier")  # as NCCL names it
    if name not in _SYMMETRIC:
        return Collective(name)
    operands = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    return Collective(name, operands=", ".join(f"{dtype}{format_index(shape)}" for dtype, shape in operands))


def _called_in(innermost: FrameType) -> Collective | None:
    for frame, _ in traceback.walk_stack(innermost):
        name = frame.f_code.co_name
        if name in _BLOCKING and frame.f_globals is vars(dist.distributed_c10d):
            arguments = frame.f_locals
            peer = arguments.get({"send": "dst", "recv": "src"}.get(name, ""))
            if isinstance(peer, int):
                return Collective(name, (peer,))
            group = arguments.get("group")
            return Collective(name, internals.members_of(group.group_name) if group else ())
    return None
