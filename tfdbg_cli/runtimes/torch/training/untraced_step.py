"""Runs a small model's update without tracing it, when only faults matter.

Such an update is many tiny ops, and tracing them costs more than copying all that they can change. If the update
raises or leaves a non-finite value, the copy is put back, and the caller runs it again with tracing.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tfdbg_cli.runtimes.torch.capture.reader import may_be_nonfinite
from tfdbg_cli.runtimes.torch.capture.values import address_of
from tfdbg_cli.runtimes.torch.internals import DispatchMode, active_mode_count, schema_of, without_dispatch_modes

_MOST_BYTES = 1 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float64)


def try_untraced_step(update: Callable[..., None], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the update was made and left everything finite. If not, nothing has changed."""
    regions, total = [], 0
    for written in (args[0], *args[2:]):
        if type(written) is not list:
            continue
        for native in written:
            is_plain = type(native) in _PLAIN and native.layout is torch.strided
            if not (is_plain and native.dtype in _DTYPES and native.is_cpu and native.is_contiguous()):
                return False
            regions.append((address := address_of(native), size := native.nbytes, native.itemsize))
            total += size
            if total > _MOST_BYTES or (size and not address):
                return False
    if active_mode_count() != 1 or torch.is_grad_enabled():  # another mode, or autograd, must see the ops
        return False
    saved = [ctypes.string_at(address, size) for address, size, _ in regions]
    try:
        with without_dispatch_modes():
            update(*args, **kwargs)
        if not any(may_be_nonfinite(*region) for region in regions):
            return True
    except Exception:  # the watched update will raise it again
        pass
    for (address, size, _), content in zip(regions, saved, strict=True):
        ctypes.memmove(address, content, size)
    return False


def op_names(update: Callable[..., None], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """The short names of the ops that an untraced update ran. It runs again, on a single element for each tensor."""
    names: list[str] = []

    class Listing(DispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(schema_of(func).name.partition("::")[2].strip("_"))
            return func(*args, **(kwargs or {}))

    stand_ins = [
        [torch.ones((), dtype=native.dtype, device="cpu") for native in argument]
        if type(argument) is list
        else argument
        for argument in args
    ]
    with Listing():
        update(*stand_ins, **kwargs)
    return names
