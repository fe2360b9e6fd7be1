"""The private names that tell of process groups. Where a release has no flight recorder, only the stack tells."""

import json
from typing import Any

import torch
import torch.distributed as dist

SET_DEFAULT_GROUP = "_update_default_pg"  # init_process_group calls it once the ranks have found each other
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # of gloo, and of NCCL


def flight_records(with_entries: bool) -> list[dict[str, Any]]:
    """The dump of each backend's flight recorder. One with entries takes tens of milliseconds."""
    dumps = filter(None, (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS))
    return [json.loads(dump(with_entries, False)) for dump in dumps]


def default_tcp_store() -> Any:
    """None if the ranks found each other in another way, such as through a file."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, torch._C._distributed_c10d.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, torch._C._distributed_c10d.TCPStore) else None


def members_of(group_name: str) -> tuple[int, ...]:
    world = dist.distributed_c10d._world
    groups = [group for group, name in list(world.pg_names.items()) if name == group_name]
    return tuple(world.pg_group_ranks.get(groups[0], ())) if groups else ()
