"""Feeds a virtual machine for `diff`. The table of plug-ins imports this, so it imports TVM only when used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from tfdbg_cli.runtimes.declaration import Arguments, Feeder, in_order

if TYPE_CHECKING:
    from tvm.relax import VirtualMachine
    from tvm.runtime import Tensor

    from tfdbg_cli.trace.values import Value

_ENTRY = "main"


class TvmFeeder(Feeder):
    def to_value(self, native: Tensor) -> Value:
        value: Value = native.numpy()
        return value

    def can_call(self, target: object) -> bool:
        return True

    def call(self, target: VirtualMachine, wrapped: VirtualMachine, feed: Arguments) -> None:
        from tvm.runtime import Tensor

        from tfdbg_cli.runtimes.tvm.internals import parameter_names
        from tfdbg_cli.trace.values import as_value

        names = parameter_names(target.module, _ENTRY)
        items = (
            [feed[name] for name in names] if isinstance(feed, Mapping) and set(names) == set(feed) else in_order(feed)
        )
        call_entry(wrapped, [self.to_value(data) if isinstance(data, Tensor) else as_value(data) for data in items])


def call_entry(machine: VirtualMachine, values: Iterable[Value]) -> object:
    import numpy as np
    import tvm

    return machine[_ENTRY](*(tvm.runtime.tensor(np.asarray(value, order="C")) for value in values))
