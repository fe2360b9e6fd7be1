"""Tensor filters, called as TensorFlow's tfdbg called them: `tensor_filter(datum, tensor) -> bool`."""

import time
from collections.abc import Callable

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value, all_finite, read_only, size_in_bytes

TensorFilter = Callable[["Datum", Value], object]


class Datum:
    """Describes the tensor that a filter is given."""

    debug_op = "DebugIdentity"
    device_name = "/job:localhost/replica:0/task:0/device:CPU:0"
    file_path = None  # values are not dumped to files

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.tensor_name = tensor.name
        self.node_name = tensor.producer.node.name if tensor.producer else tensor.name
        self.op_type = tensor.producer.node.op if tensor.producer else None
        self.output_slot = tensor.slot
        self.watch_key = f"{self.node_name}:{self.output_slot}:{self.debug_op}"
        self.timestamp = time.time_ns() // 1000

    @property
    def dump_size_bytes(self) -> int:
        return size_in_bytes(self.get_tensor())

    def get_tensor(self) -> Value:
        """The value, which is read-only because the program may still use it."""
        return read_only(self._tensor.value())


def has_inf_or_nan(datum: Datum | None, tensor: Value | None) -> bool:
    """The built-in filter. It is also true of a deliberate mask, which `why` can tell from a fault."""
    return tensor is not None and not all_finite(tensor)


def apply_filter(tensor_filter: TensorFilter, tensor: Tensor) -> bool:
    if tensor_filter is has_inf_or_nan:
        return tensor.is_nonfinite()  # this needs only the statistics, so it works if the value was not kept
    datum = Datum(tensor)
    return bool(tensor_filter(datum, datum.get_tensor()))
