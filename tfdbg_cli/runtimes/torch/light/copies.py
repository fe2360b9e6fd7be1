"""Copies the same small tensors at every step, with as few ops as it can."""

from collections import defaultdict

import torch

_data_ptr = torch.Tensor.data_ptr


class Copies:
    """`pairs` has each tensor with its copy. The contiguous ones of one dtype and device are copied by one `cat`."""

    def __init__(self, natives: list[torch.Tensor]) -> None:
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._natives = natives
        self._addresses = list(map(_data_ptr, natives))
        self._joined: list[tuple[list[torch.Tensor], torch.Tensor]] = []  # flat views, and one copy of them all
        self._separate: list[tuple[torch.Tensor, torch.Tensor]] = []
        groups: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
        for native in natives:
            if native.is_contiguous():
                groups[native.dtype, native.device].append(native)
            else:
                copy = native.detach().clone()
                self._separate.append((native.detach(), copy))
                self.pairs.append((native, copy))
        for group in groups.values():
            views = [native.detach().view(-1) for native in group]
            joined = torch.cat(views)
            self._joined.append((views, joined))
            parts = joined.split([len(view) for view in views])
            self.pairs += [(native, part.view(native.shape)) for native, part in zip(group, parts, strict=True)]

    def refresh(self) -> bool:
        """Copy them again. Returns False if one has moved to other memory, as `to` and `weight.data = ...` do."""
        # The views keep the old memory alive, so no new tensor can have its address.
        if self._addresses != list(map(_data_ptr, self._natives)):
            return False
        for views, joined in self._joined:
            torch.cat(views, out=joined)
        for source, copy in self._separate:
            copy.copy_(source)
        return True
