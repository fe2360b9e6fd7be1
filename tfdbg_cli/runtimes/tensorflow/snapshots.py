"""Reads many variables at once: before a function's call for its replay, and after the call to check them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals, kernels
from tfdbg_cli.runtimes.tensorflow.internals import EagerTensor, Handle
from tfdbg_cli.trace.values import Value, all_finite

_MOST_SMALL_BYTES = 4 << 20
_LARGEST_JOINED = 32 << 10  # bytes; copying such variables into one array is faster than checking each
_epoch = object()  # replaced whenever a variable may have been written


def variables_may_have_changed() -> None:
    """Call after any op or function that could have written a variable, on any thread."""
    global _epoch
    _epoch = object()


class BatchReader:
    """Reads the same variables again and again, in one call: an optimizer has hundreds, and each op has its cost.

    If they are small and on this machine's CPU, it keeps what it read until any may have changed. So in a training
    loop, the read that checks one step is also the next step's snapshot.
    """

    def __init__(self, dtypes: Sequence[int]) -> None:
        self.dtypes = dtypes
        self._attrs = "N", len(dtypes), "dtypes", dtypes
        self.are_small: bool | None = None
        self._is_joined: list[bool] = []
        self._others: list[int] = []
        self._latest: tuple[object, list[EagerTensor]] = None, []

    def __call__(self, handles: Sequence[Handle]) -> list[EagerTensor]:
        if self.are_small:
            epoch, natives = self._latest
            if epoch is not _epoch:
                epoch = _epoch
                natives = internals.execute_op(internals.READ_VARIABLES, handles, self._attrs, len(handles))
                self._latest = epoch, natives
            return natives
        natives = internals.execute_op(self._reader.name, handles, (), len(handles))
        if self.are_small is None:
            self.are_small = all(map(_is_on_host, handles)) and sum(map(_bytes_of, natives)) <= _MOST_SMALL_BYTES
            self._is_joined = [one.dtype is tf.float32 and _bytes_of(one) <= _LARGEST_JOINED for one in natives]
            self._others = [place for place, is_joined in enumerate(self._is_joined) if not is_joined]
        return natives

    def keep(self, natives: list[EagerTensor]) -> None:
        """Take what a function has just read as its last op, in place of a read of our own."""
        self._latest = _epoch, natives

    def are_surely_finite(self, handles: Sequence[Handle]) -> bool:
        """Finite elements can overflow the sum that this goes by, so false means only that they must be looked at."""
        if not self.are_small:
            return math.isfinite(internals.numpy_view(internals.execute_op(self._summer.name, handles, (), 1)[0]))
        natives = self(handles)
        joined = np.frombuffer(b"".join(compress(natives, self._is_joined)), np.float32)
        others = (kernels.to_value(natives[place]) for place in self._others)
        return math.isfinite(np.vdot(joined, joined)) and all(map(all_finite, others))

    @cached_property
    def _reader(self) -> tf.types.experimental.ConcreteFunction:
        return self._traced(self._read)

    @cached_property
    def _summer(self) -> tf.types.experimental.ConcreteFunction:
        def total(*handles: tf.Tensor) -> tf.Tensor:
            inexact = [value for value in self._read(*handles) if value.dtype.is_floating or value.dtype.is_complex]
            floats = [value if value.dtype == tf.float32 else tf.cast(tf.abs(value), tf.float32) for value in inexact]
            return tf.add_n([tf.constant(0.0), *map(tf.nn.l2_loss, floats)])

        return self._traced(total)

    def _read(self, *handles: tf.Tensor) -> list[tf.Tensor]:
        pairs = zip(handles, self.dtypes, strict=True)
        return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in pairs]

    def _traced(self, function: Callable[..., object]) -> tf.types.experimental.ConcreteFunction:
        handles = [tf.TensorSpec((), tf.resource)] * len(self.dtypes)
        return tf.function(function, autograph=False).get_concrete_function(*handles)


class Snapshot(Mapping[str, Value]):
    """Variables' values by name. Each is turned into numpy's form only if it is read, which few are."""

    def __init__(self, names: Sequence[str], natives: Sequence[EagerTensor]) -> None:
        self._natives = dict(zip(names, natives, strict=True))

    def __getitem__(self, name: str) -> Value:
        return kernels.to_value(self._natives[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._natives)

    def __len__(self) -> int:
        return len(self._natives)


def _is_on_host(handle: Handle) -> bool:
    device = tf.DeviceSpec.from_string(handle.device)
    return bool(device.job == "localhost" and device.device_type == "CPU" and not device.device_index)


def _bytes_of(native: EagerTensor) -> int:
    return internals.size_of(native) * int(native.dtype.size)
