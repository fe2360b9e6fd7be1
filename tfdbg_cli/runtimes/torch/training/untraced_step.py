"""A small model's update is many tiny ops, and watching each costs more than copying all that they can change.

So when only faults matter, the update runs unwatched. If it goes wrong it is undone, and made again under watch.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tfdbg_cli.runtimes.torch.capture.reader import may_be_nonfinite
from tfdbg_cli.runtimes.torch.capture.values import address_of

# Each has a function `_single_tensor_NAME` that takes lists: the weights, their gradients, and its state.
OPTIMIZERS = ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")
_MOST_BYTES = 1 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float64)


def try_untraced_step(update: Callable[..., None], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the update was made and left everything finite. If not, nothing has changed."""
    places, total = [], 0
    for written in (args[0], *args[2:]):
        if type(written) is not list:
            continue
        for native in written:
            is_plain = type(native) in _PLAIN and native.layout is torch.strided
            if not (is_plain and native.dtype in _DTYPES and native.is_cpu and native.is_contiguous()):
                return False
            places.append((address := address_of(native), size := native.nbytes, native.itemsize))
            total += size
            if total > _MOST_BYTES or (size and not address):
                return False
    if torch._C._len_torch_dispatch_stack() != 1 or torch.is_grad_enabled():  # someone else is watching too
        return False
    saved = [ctypes.string_at(address, size) for address, size, _ in places]
    try:
        with torch._C._DisableTorchDispatch():
            update(*args, **kwargs)
        if not any(may_be_nonfinite(*place) for place in places):
            return True
    except Exception:  # the watched update will raise it again
        pass
    for (address, size, _), content in zip(places, saved, strict=True):
        ctypes.memmove(address, content, size)
    return False
