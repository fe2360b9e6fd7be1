"""Feeds a module or a function for `diff`. The table of plug-ins imports this, so it imports torch only when used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfdbg_cli.runtimes.declaration import Feeder

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import torch

    from tfdbg_cli.trace.values import Value


class TorchFeeder(Feeder):
    def to_value(self, native: torch.Tensor) -> Value:
        from tfdbg_cli.runtimes.torch.capture.values import to_value

        return to_value(native.detach())

    def uncompiled(self, target: object) -> object:
        from tfdbg_cli.runtimes.torch.internals import uncompiled

        return uncompiled(target)

    def randomness_restored(self) -> AbstractContextManager[None]:
        from tfdbg_cli.runtimes.torch.compiled.snapshot import randomness_restored

        return randomness_restored()

    def to_argument(self, data: object, target: object) -> object:
        """A tensor is copied, since the target may write to it. A module gets floats in the dtype of its weights."""
        import numpy as np
        import torch

        from tfdbg_cli.runtimes.torch.capture.values import to_native
        from tfdbg_cli.trace.values import as_value

        if isinstance(data, np.ndarray):
            data = to_native(as_value(data))
        if not isinstance(data, torch.Tensor):
            return data
        weights = list(target.parameters()) if isinstance(target, torch.nn.Module) else []
        dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
        dtype = dtypes.pop() if len(dtypes) == 1 and data.is_floating_point() else data.dtype
        copy = data.detach().to(weights[0].device if weights else data.device, dtype, copy=True)
        return copy.requires_grad_(data.requires_grad)
