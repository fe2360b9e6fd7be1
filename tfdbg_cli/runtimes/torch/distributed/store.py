"""Lends tfdbg a connection of its own to the TCPStore through which a job's ranks have found each other."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch.distributed as dist

from tfdbg_cli.core.collective import Store
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.runtimes.torch.distributed import internals

_PREFIX = "tfdbg/1/"  # the number changes with the format of the posts
_CONNECT_SECONDS = 10


def share_store(undo: ExitStack, share: Callable[[Store | None], None]) -> None:
    def before_rendezvous(original: Function) -> Function:
        def rendezvous(*args: Any, **kwargs: Any) -> Any:
            share(None)
            return original(*args, **kwargs)

        return rendezvous

    def after_set_up(original: Function) -> Function:
        def set_default_group(group: dist.ProcessGroup | None) -> None:
            original(group)
            if group and (store := internals.default_tcp_store()) is not None:
                share(_TorchStore(store, group.rank(), group.size()))

        return set_default_group

    patch_function(undo, dist.distributed_c10d, "rendezvous", before_rendezvous)
    patch_function(undo, dist.distributed_c10d, internals.SET_DEFAULT_GROUP, after_set_up)


class _TorchStore:
    """`core.collective.Store` states the contract."""

    def __init__(self, programs_store: Any, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        # Without torchrun, rank 0 is the server. This keeps it up after destroy_process_group, for the job's answer.
        self._programs_store = programs_store

    @cached_property
    def _client(self) -> Any:
        """The program's own connection is busy for as long as the program waits for a key."""
        host, port = self._programs_store.host, self._programs_store.port
        timeout = timedelta(seconds=_CONNECT_SECONDS)
        return type(self._programs_store)(host, port, timeout=timeout, wait_for_workers=False)

    def set(self, key: str, value: str) -> None:
        self._client.set(_PREFIX + key, value)

    def append(self, key: str, value: str) -> None:
        self._client.append(_PREFIX + key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._client.add(_PREFIX + key, amount))

    def get_many(self, keys: list[str]) -> list[bytes]:
        return list(self._client.multi_get([_PREFIX + key for key in keys])) if keys else []
