"""Turns the VM's stream of instructions into kernel launches, each with its inputs and outputs."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm.runtime.vm import VMInstrumentReturnKind
from tvm_ffi import Array

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tvm.kernels import RESHAPE
from tfdbg_cli.trace.values import Value

Instrument = Callable[..., Any]
Place = tuple[int, tuple[int, ...]]  # an address and a shape: a reshaped view shares the first

GO_ON, SKIP = int(VMInstrumentReturnKind.NO_OP), int(VMInstrumentReturnKind.SKIP_RUN)
_BUILTIN = "vm.builtin."
_ALLOCATE = "vm.builtin.alloc_tensor"
_FREQUENT = frozenset({"vm.builtin.null_value", "vm.builtin.alloc_storage", "vm.builtin.make_tuple"})
_PASSING = frozenset({"vm.builtin.tuple_getitem", "vm.builtin.copy", "vm.builtin.alloc_shape_heap"})
_PRINT = "relax.run.print"
_TENSOR = tvm.runtime.Tensor


def is_tensor(value: Any) -> bool:
    return isinstance(value, _TENSOR)


def is_tuple(value: Any) -> bool:
    return not isinstance(value, _TENSOR) and isinstance(value, (tuple, list, Array))  # the last is slow to ask


def is_builtin_name(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_BUILTIN)


def leaves(value: Any) -> Iterator[Any]:
    if is_tuple(value):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, _TENSOR):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if value is not None and is_tuple(value) else []


def place_of(tensor: Any) -> Place:
    return tensor.data_ptr(), tuple(tensor.shape)


def view(tensor: Any) -> Value:
    """A copy where numpy cannot see the tensor in place: on another device, or in a dtype such as bfloat16."""
    try:
        return np.from_dlpack(tensor)
    except (RuntimeError, BufferError):
        return np.asarray(tensor.numpy())


def read(tensor: Any) -> Value:
    """A copy, since the VM uses its buffers again."""
    return view(tensor).copy()


def write(value: Value, like: Any) -> Any:
    return tvm.runtime.tensor(np.asarray(value, order="C"), like.device)


@dataclass(slots=True)
class Launch:
    symbol: str
    function: Any
    args: Sequence[Any]
    reads: Sequence[int]  # positions in `args`
    writes: Sequence[int]
    outputs: Sequence[Any] = ()  # what it returned, or else the arguments that it wrote
    unchanged: Sequence[Value] = field(default=(), repr=False)  # its inputs beforehand, if it may write in place
    started: float = 0
    seconds: float = 0

    @property
    def inputs(self) -> list[Any]:
        return [self.args[position] for position in self.reads]


class _Blank(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: Any


class Relaunch:
    """A launch as a Compute. It holds none of the VM's buffers."""

    def __init__(self, launch: Launch) -> None:
        self.symbol, self._function = launch.symbol, launch.function
        self.reads, self.writes = launch.reads, launch.writes
        self.args = [_Blank(a.shape, a.dtype, a.device) if is_tensor(a) else a for a in launch.args]

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        given = dict(zip(self.reads, inputs, strict=True))
        args = list(self.args)
        for position, arg in enumerate(args):
            if position in given:
                args[position] = write(given[position], arg)
            elif isinstance(arg, _Blank):
                args[position] = tvm.runtime.empty(arg.shape, arg.dtype, arg.device)
        return list(map(read, tensors_in(self._function(*args)) or [args[at] for at in self.writes]))


class Listener:
    """An instrument. A kernel's outputs are those of its arguments that were allocated and not yet written.

    TVM turns an exception from an instrument into its own, so one from `on_launch` is kept in `interruption`.
    """

    def __init__(self, on_launch: Callable[[Launch], object], users: Instrument | None, *, is_replay: bool) -> None:
        self._on_launch, self._users, self._is_replay = on_launch, users, is_replay
        self._blank: set[int] = set()
        self.running: Launch | None = None  # after an error, the launch that raised it
        self.interruption: BaseException | None = None

    def __call__(self, function: Any, symbol: str, before: bool, returned: Any, *args: Any) -> int:
        action = int(self._users(function, symbol, before, returned, *args) or GO_ON) if self._users else GO_ON
        if symbol in _FREQUENT or self.interruption:
            return action
        if symbol == _PRINT:
            return SKIP if self._is_replay else action
        try:
            if symbol == _ALLOCATE:
                if not before:
                    self._blank.add(returned.data_ptr())
                return action
            if before:
                self.running = self._start(function, symbol, args)
                self.running.started = time.perf_counter()
            if not before or action == SKIP:
                self._end(returned)
        except BaseException as error:
            self.interruption = error
            # The program's own call goes on without us, unless the user has ended it.
            if self._is_replay or not isinstance(error, Exception):
                raise
        return action

    def _start(self, function: Any, symbol: str, args: Sequence[Any]) -> Launch:
        tensors = [position for position, arg in enumerate(args) if is_tensor(arg)]
        if symbol.startswith(_BUILTIN):
            if "cache" in symbol or "rnn_state" in symbol:
                raise Unsupported(f"{symbol} keeps state, which a replay would change.")
            return Launch(symbol, function, args, tensors, ())
        writes = [position for position in tensors if args[position].data_ptr() in self._blank]
        reads = [at for at in tensors if at not in writes]
        launch = Launch(symbol, function, args, reads, writes, [args[at] for at in writes])
        if not writes:
            launch.unchanged = [read(tensor) for tensor in launch.inputs]
        return launch

    def _end(self, returned: Any) -> None:
        launch, self.running = self.running, None
        # A call of another Relax function has already been reported kernel by kernel.
        if launch is None or launch.symbol in _PASSING or launch.symbol.startswith("shape_func"):
            return
        launch.seconds = time.perf_counter() - launch.started
        results = tensors_in(returned)
        if launch.unchanged and not results:
            pairs = zip(launch.reads, launch.unchanged, strict=True)
            launch.writes = [at for at, old in pairs if read(launch.args[at]).tobytes() != old.tobytes()]
            launch.outputs = [launch.args[at] for at in launch.writes]
        launch.outputs = results or launch.outputs
        if launch.outputs:
            if launch.symbol != RESHAPE:
                self._blank.difference_update(tensor.data_ptr() for tensor in launch.outputs)
            self._on_launch(launch)
