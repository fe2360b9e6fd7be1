"""Turns the VM's stream of instructions into kernel launches, each with its inputs and outputs."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

import numpy as np
import tvm
from tvm.runtime.vm import VMInstrumentReturnKind
from tvm_ffi import Array, Device, Function

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tvm.kernels import RESHAPE
from tfdbg_cli.trace.values import Value

# What the VM passes to a function, or gets back: a tensor, a number, a shape, a string, or a tuple of these.
VmValue: TypeAlias = Any
Instrument = Callable[..., int | None]  # the VM calls it before and after each instruction
BufferKey = tuple[int, tuple[int, ...]]  # a tensor's address and shape; a reshaped view has its base's address

CONTINUE, SKIP = int(VMInstrumentReturnKind.NO_OP), int(VMInstrumentReturnKind.SKIP_RUN)
_BUILTIN = "vm.builtin."
_ALLOCATE = "vm.builtin.alloc_tensor"
_FREQUENT = frozenset({"vm.builtin.null_value", "vm.builtin.alloc_storage", "vm.builtin.make_tuple"})
_PASSING = frozenset({"vm.builtin.tuple_getitem", "vm.builtin.copy", "vm.builtin.alloc_shape_heap"})
_PRINT = "relax.run.print"
_TENSOR = tvm.runtime.Tensor


class Native(Protocol):
    """The part of `tvm.runtime.Tensor` that the adapter uses."""

    shape: tuple[int, ...]
    dtype: str
    device: Device

    def data_ptr(self) -> int: ...

    def numpy(self) -> Value: ...

    def copyfrom(self, source: Value) -> object: ...

    def __dlpack__(self, /, *, stream: None = None) -> Any: ...


def is_tensor(value: object) -> TypeGuard[Native]:
    return isinstance(value, _TENSOR)


def is_tuple(value: object) -> bool:
    return not isinstance(value, _TENSOR) and isinstance(value, (tuple, list, Array))  # the test for Array is slow


def is_builtin_name(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_BUILTIN)


def leaves(value: VmValue) -> Iterator[VmValue]:
    if is_tuple(value):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: VmValue) -> list[Native]:
    if isinstance(value, _TENSOR):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if value is not None and is_tuple(value) else []


def key_of(tensor: Native) -> BufferKey:
    return tensor.data_ptr(), tuple(tensor.shape)


def view(tensor: Native) -> Value:
    """The tensor's own memory. It is copied only if it is on another device, or in a dtype such as bfloat16."""
    try:
        return np.from_dlpack(tensor)
    except (RuntimeError, BufferError):
        return np.asarray(tensor.numpy())


def read(tensor: Native) -> Value:
    """A copy, since the VM reuses its buffers."""
    return view(tensor).copy()


def write(value: Value, like: Native) -> Native:
    """A new tensor on the device of `like`."""
    tensor: Native = tvm.runtime.tensor(np.asarray(value, order="C"), like.device)
    return tensor


@dataclass(slots=True)
class Launch:
    """One call of a kernel or a builtin."""

    symbol: str
    function: Function
    args: Sequence[VmValue]
    reads: Sequence[int]  # positions in `args`
    writes: Sequence[int]
    outputs: Sequence[Native] = ()  # what it returned, or else the arguments that it wrote
    inputs_before: Sequence[Value] = field(default=(), repr=False)  # its inputs beforehand, if it may write in place
    started: float = 0
    seconds: float = 0

    @property
    def inputs(self) -> list[Native]:
        return [self.args[position] for position in self.reads]


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: Device


class Relaunch:
    """A Compute that launches a kernel again. It holds none of the VM's buffers."""

    def __init__(self, launch: Launch) -> None:
        self.symbol, self._function = launch.symbol, launch.function
        self.reads, self.writes = launch.reads, launch.writes
        self.args: list[VmValue] = [
            _TensorSpec(arg.shape, arg.dtype, arg.device) if is_tensor(arg) else arg for arg in launch.args
        ]

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        given = dict(zip(self.reads, inputs, strict=True))
        args = list(self.args)
        for position, arg in enumerate(args):
            if position in given:
                args[position] = write(given[position], arg)
            elif isinstance(arg, _TensorSpec):
                args[position] = tvm.runtime.empty(arg.shape, arg.dtype, arg.device)
        return list(map(read, tensors_in(self._function(*args)) or [args[at] for at in self.writes]))


class LaunchListener:
    """An instrument that calls `on_launch` after each kernel, and passes everything on to the user's own instrument.

    TVM passes a kernel its outputs as arguments. They are the ones that were allocated and have not been written.

    TVM replaces an exception that an instrument raises, so the one from `on_launch` is kept in `interruption`.
    """

    def __init__(
        self, on_launch: Callable[[Launch], object], user_instrument: Instrument | None, *, is_replay: bool
    ) -> None:
        self._on_launch, self._user_instrument, self._is_replay = on_launch, user_instrument, is_replay
        self._unwritten: set[int] = set()
        self.running: Launch | None = None  # after an error, the launch that raised it
        self.interruption: BaseException | None = None

    def __call__(self, function: Function, symbol: str, before: bool, returned: VmValue, *args: VmValue) -> int:
        action = (
            int(self._user_instrument(function, symbol, before, returned, *args) or CONTINUE)
            if self._user_instrument
            else CONTINUE
        )
        if symbol in _FREQUENT or self.interruption:
            return action
        if symbol == _PRINT:
            return SKIP if self._is_replay else action
        try:
            if symbol == _ALLOCATE:
                if not before:
                    self._unwritten.add(returned.data_ptr())
                return action
            if before:
                self.running = self._start(function, symbol, args)
                self.running.started = time.perf_counter()
            if not before or action == SKIP:
                self._end(returned)
        except BaseException as error:
            self.interruption = error
            # The program's own call goes on unwatched, unless the user has quit.
            if self._is_replay or not isinstance(error, Exception):
                raise
        return action

    def _start(self, function: Function, symbol: str, args: Sequence[VmValue]) -> Launch:
        tensors = [position for position, arg in enumerate(args) if is_tensor(arg)]
        if symbol.startswith(_BUILTIN):
            if "cache" in symbol or "rnn_state" in symbol:
                raise Unsupported(f"{symbol} keeps state, which a replay would change.")
            return Launch(symbol, function, args, tensors, ())
        writes = [position for position in tensors if args[position].data_ptr() in self._unwritten]
        reads = [at for at in tensors if at not in writes]
        launch = Launch(symbol, function, args, reads, writes, [args[at] for at in writes])
        if not writes:
            launch.inputs_before = [read(tensor) for tensor in launch.inputs]
        return launch

    def _end(self, returned: VmValue) -> None:
        launch, self.running = self.running, None
        # A call of another Relax function has already been reported kernel by kernel.
        if launch is None or launch.symbol in _PASSING or launch.symbol.startswith("shape_func"):
            return
        launch.seconds = time.perf_counter() - launch.started
        results = tensors_in(returned)
        if launch.inputs_before and not results:
            pairs = zip(launch.reads, launch.inputs_before, strict=True)
            launch.writes = [at for at, old in pairs if read(launch.args[at]).tobytes() != old.tobytes()]
            launch.outputs = [launch.args[at] for at in launch.writes]
        launch.outputs = results or launch.outputs
        if launch.outputs:
            if launch.symbol != RESHAPE:
                self._unwritten.difference_update(tensor.data_ptr() for tensor in launch.outputs)
            self._on_launch(launch)
