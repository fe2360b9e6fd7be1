"""Checks and statistics that stay on an accelerator and are read in batches, since each read waits for it."""

import math
from collections.abc import Callable, Sequence

import torch

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.capture.values import lacks_memory
from tfdbg_cli.runtimes.torch.internals import unobserved, unpatched_tolist
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.statistics import Statistics

_MOST_WAITING = 256
_MOST_WAITING_BYTES = 256 << 20

Pair = tuple[Tensor, torch.Tensor | None]  # with its native, if that may be read


def is_on_accelerator(native: torch.Tensor) -> bool:
    return not (native.is_cpu or native.is_meta)


class DeferredChecks:
    """Delays calls to the builder, in order, until their tensors' summaries have been read from the device.

    On the CPU nothing is delayed. Call `flush` before relying on a Tensor's `finite` or `stats`.
    """

    def __init__(self, builder: RunBuilder) -> None:
        self.engaged = False  # whether the program has used an accelerator
        self._builder = builder
        self._waiting: list[tuple[Sequence[Pair], Callable[..., object]]] = []
        self._summaries: dict[torch.device, dict[Tensor, torch.Tensor]] = {}
        self._bytes = 0

    def note_device(self, native: torch.Tensor) -> None:
        self.engaged |= is_on_accelerator(native)

    def submit(self, pairs: Sequence[Pair], then: Callable[..., object]) -> None:
        """Call `then` with the natives, now or later. A native that was overwritten in between is passed as None."""
        self.engaged = self.engaged or any(native is not None and is_on_accelerator(native) for _, native in pairs)
        plan = self._builder.plan
        if not self.engaged or plan.stepping or plan.level is Level.VALUES:
            self.flush()
            then(*[native for _, native in pairs])
            return
        for tensor, native in pairs:
            self._summarise(tensor, native)
        with unobserved():  # holding the program's own tensors would keep their graph, and forbid swapping them
            held = [(tensor, None if native is None else native.detach()) for tensor, native in pairs]
        self._waiting.append((held, then))
        if len(self._waiting) >= _MOST_WAITING or self._bytes >= _MOST_WAITING_BYTES:
            self.flush()

    def _summarise(self, tensor: Tensor, native: torch.Tensor | None) -> None:
        if native is None or tensor.marks or tensor.stats:
            return
        measuring = self._builder.reporting
        summaries = self._summaries.setdefault(native.device, {})
        if tensor in summaries or not (measuring or (tensor.finite is None and native.is_floating_point())):
            return
        if native.layout is not torch.strided or native.is_complex() or native.is_quantized or native.is_nested:
            return
        if not native.numel() or lacks_memory(native):
            return
        with unobserved():
            numbers = native.detach()
            if numbers.itemsize == 1 or (measuring and numbers.dtype not in (torch.float32, torch.float64)):
                numbers = numbers.float()
            # The extremes are finite only if every element is. std_mean uses Welford's stable method.
            moments = torch.std_mean(numbers, correction=0) if measuring else ()
            summaries[tensor] = torch.stack([*torch.aminmax(numbers), *moments])
        self._bytes += native.nbytes

    def flush(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        by_device, self._summaries, self._bytes = self._summaries, {}, 0
        for summaries in filter(None, by_device.values()):
            with unobserved():
                rows = unpatched_tolist(torch.stack(list(summaries.values())))
            for tensor, (low, high, *moments) in zip(summaries, rows, strict=True):
                tensor.finite = math.isfinite(low) and math.isfinite(high)
                if moments and all(map(math.isfinite, moments)):
                    tensor.stats = Statistics(math.prod(tensor.shape), 0, 0, 0, low, high, moments[1], moments[0])
        for pairs, then in waiting:
            then(*[native if _still_holds(tensor) else None for tensor, native in pairs])


def _still_holds(tensor: Tensor) -> bool:
    return not isinstance(tensor, TorchTensor) or tensor.is_current()
