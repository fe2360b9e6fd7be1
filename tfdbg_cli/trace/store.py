"""Keeps the newest values within a byte budget."""

from collections import OrderedDict

from tfdbg_cli.trace.model import Mark, Tensor
from tfdbg_cli.trace.values import Value, size_in_bytes

# A value this small costs no more than the Tensor that describes it.
_ALWAYS_KEPT_BYTES = 512


class ValueStore:
    """Decides which of a run's tensors keep their values in memory. The values themselves are in
    `Tensor.cached_value`."""

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self.used = 0
        self._sizes: OrderedDict[Tensor, int] = OrderedDict()

    def keep(self, tensor: Tensor, value: Value) -> None:
        """Hold a value until newer ones need the room."""
        tensor.cached_value = value
        size = size_in_bytes(value)
        if size <= _ALWAYS_KEPT_BYTES:
            return
        self.used += size - self._sizes.pop(tensor, 0)
        self._sizes[tensor] = size
        self.shrink_to(self.budget)

    def shrink_to(self, budget: int) -> None:
        """Drop the oldest values until the rest fit. An injected value stays, since nothing could recompute it."""
        while self.used > budget:
            tensor, size = self._sizes.popitem(last=False)
            self.used -= size
            if Mark.INJECTED not in tensor.marks:
                tensor.cached_value = None
