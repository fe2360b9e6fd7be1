"""Copies and checks the same small tensors at every step. On the CPU it reads their bytes, which is faster than ops."""

from collections import defaultdict
from operator import attrgetter

import torch

from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.capture.values import address_of, bytes_at

_address, _size = torch.Tensor.data_ptr, attrgetter("nbytes")
_LARGEST_SCAN = 1 << 17  # bytes; beyond this, a sum of each tensor is faster


def _has_plain_bytes(native: torch.Tensor) -> bool:
    is_dense = is_readable(native) and native.is_cpu and native.layout is torch.strided and native.is_contiguous()
    return is_dense and not (native.is_neg() or native.is_conj()) and bool(address_of(native))


def _bytes_of(native: torch.Tensor) -> memoryview:
    """It is valid only while the tensor keeps its address."""
    return memoryview(bytes_at(native.data_ptr())).cast("B")[: native.nbytes]


class Memory:
    """The bytes of some float32 tensors. It holds nothing if they are not all small, contiguous and on the CPU."""

    def __init__(self, natives: list[torch.Tensor]) -> None:
        can_scan = all(native.dtype is torch.float32 and _has_plain_bytes(native) for native in natives)
        self._natives = natives if can_scan and sum(map(_size, natives)) <= _LARGEST_SCAN else []
        self._held = [native.detach() for native in self._natives]  # so that no other tensor gets their addresses
        self._places = self._present_places()
        self._bytes = list(map(_bytes_of, self._natives))

    def _present_places(self) -> list[int]:
        return [*map(_address, self._natives), *map(_size, self._natives)]

    def is_current(self) -> bool:
        """False if a tensor has moved to other memory, as `to` and `weight.data = ...` make it do."""
        return self._places == self._present_places()

    def is_plainly_finite(self) -> bool:
        """Ask `is_current` first. The top byte of a NaN or an Inf is all ones but for the sign."""
        tops = b"".join(self._bytes)[3::4]
        return bool(tops) and 0x7F not in tops and 0xFF not in tops


class Copies:
    """`pairs` has each tensor with its copy. On a device, the contiguous ones of one dtype take a single op."""

    def __init__(self, natives: list[torch.Tensor]) -> None:
        self.natives = natives
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._held = [native.detach() for native in natives]  # so that no other tensor gets their addresses
        self._addresses = list(map(_address, natives))
        self._bytes: list[tuple[memoryview, memoryview]] = []
        self._joined: list[tuple[list[torch.Tensor], torch.Tensor]] = []  # flat views, and one copy of them all
        self._separate: list[tuple[torch.Tensor, torch.Tensor]] = []
        groups: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
        for native, source in zip(natives, self._held, strict=True):
            if native.is_contiguous() and not native.is_cpu:
                groups[native.dtype, native.device].append(native)
                continue
            copy = source.clone()
            self.pairs.append((native, copy))
            if _has_plain_bytes(native):
                self._bytes.append((_bytes_of(source), _bytes_of(copy)))
            else:
                self._separate.append((source, copy))
        for group in groups.values():
            views = [native.detach().view(-1) for native in group]
            joined = torch.cat(views)
            self._joined.append((views, joined))
            parts = joined.split([len(view) for view in views])
            self.pairs += [(native, part.view(native.shape)) for native, part in zip(group, parts, strict=True)]

    def refresh(self) -> bool:
        """Copy them again. Returns False if one has moved to other memory, as `to` and `weight.data = ...` do."""
        if self._addresses != list(map(_address, self.natives)):
            return False
        for source_bytes, copied_bytes in self._bytes:
            copied_bytes[:] = source_bytes
        for views, joined in self._joined:
            torch.cat(views, out=joined)
        for source, copy in self._separate:
            copy.copy_(source)
        return True
