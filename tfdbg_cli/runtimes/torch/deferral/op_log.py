"""Puts off small ops by holding their tensors, which costs a third of what it does to describe them.

The program's results do not change. It uses more memory, and autograd copies a held gradient into `grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tfdbg_cli.runtimes.backoff import Backoff
from tfdbg_cli.runtimes.eager.evidence import CAN_WRAP_ROUND
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.storage import StandIn, StorageTable, storage_address
from tfdbg_cli.runtimes.torch.capture.values import CAN_BE_NAN, MEMORY
from tfdbg_cli.runtimes.torch.deferral.backlog import Backlog, Maker
from tfdbg_cli.runtimes.torch.training.backward import forward_number
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.raw_stack import RawStack

_FEWEST_OPS = 200  # a shorter run gains nothing, since its ops still need much of the Backlog's work
_LARGEST_OUTPUT = 16 << 10  # bytes
_MOST_HELD_BYTES = 64 << 20
_TOP_BYTES = {dtype: dtype.itemsize for dtype in (torch.float32, torch.float64, torch.bfloat16)}
_TENSOR = torch.Tensor
# The derivative of such an op may pass its gradient on with no op, and so seem never to have run.
_PASSES_GRADIENT_ON = frozenset({OpKind.ADD, OpKind.SUBTRACT, OpKind.CAST})


class LoggedOp(NamedTuple):
    op: Op
    args: Sequence[Any]
    returned: Any
    source: Any  # a forward op's stack, or a backward op's autograd node
    context: Any  # a forward op's scopes, or the stack of the call of `backward`
    numbers: range | None  # of the autograd nodes that a forward op made; None for a backward op


_FIELDS, _SOURCE, _NUMBERS = 6, 3, 5  # how many a LoggedOp has, and the places of two


class Outputs:
    """Checks what logged ops make, and knows which tensors those are. That lasts only while a log holds them."""

    def __init__(self) -> None:
        self.makers: dict[int, Maker] = {}  # by the address of each new storage, and by the identity of each view
        self._writable: set[int] = set()
        self._bytes = 0

    def clear(self) -> None:
        self.makers, self._writable, self._bytes = {}, set(), 0

    def seal(self) -> None:
        """Let no logged op write to what has been made so far."""
        self._writable.clear()

    def may_be_written(self, native: Any) -> bool:
        """A write to any other tensor has effects that outlast the run, so it cannot be left out of the trace."""
        return type(native) is _TENSOR and storage_address(native) in self._writable

    def admit(self, op: Op, returned: Any, maker: Maker) -> bool:
        """Whether what the op made is small, on the CPU, and plainly finite."""
        if type(returned) is not _TENSOR:
            natives = tensors_in(returned)
            return bool(natives) and all(type(one) is _TENSOR and self.admit(op, one, maker) for one in natives)
        if op.returns_views:
            self.makers[id(returned)] = maker
            return True
        dtype = returned.dtype
        width = _TOP_BYTES.get(dtype)
        if not (returned.is_cpu and (width or not (dtype in CAN_BE_NAN or _may_wrap_round(op, dtype)))):
            return False
        try:
            if returned.is_contiguous() and not op.writes:
                address, size = returned.data_ptr(), returned.nbytes
            else:
                storage = returned.untyped_storage()
                address, size = storage.data_ptr(), storage.nbytes()
        except RuntimeError:  # it is sparse, or has no memory
            return False
        self._bytes += 0 if op.writes else size
        if not address or size > _LARGEST_OUTPUT or self._bytes > _MOST_HELD_BYTES:
            return False
        if width:
            tops = MEMORY[address + width - 1 : address + size : width]  # as in `may_be_nonfinite`
            if 0x7F in tops or 0xFF in tops:
                return False
        self.makers[address] = maker
        self._writable.add(address)
        return True


def _may_wrap_round(op: Op, dtype: torch.dtype) -> bool:
    """If so, its operands must be kept as evidence."""
    return op.kind in CAN_WRAP_ROUND and dtype is not torch.bool and op.kernel not in ("argmax", "argmin")


def logged_with_stand_ins(nested: Any, makers: dict[int, Maker], storages: StorageTable) -> Any:
    """With a StandIn for each tensor in memory that a logged op made. It was finite then, but may not be now."""
    if isinstance(nested, _TENSOR):
        return StandIn(*storages.peek(nested)) if storage_address(nested) in makers else nested
    if type(nested) in (list, tuple):
        return [logged_with_stand_ins(item, makers, storages) for item in nested]
    return nested


class OpLog:
    """The run's logged ops. They wait in the Backlog, each unbroken stretch of them as one note.

    Their nodes are made late too, and nodes are named in order. So while the log is on, an op inside a module or a
    derivative that cannot be logged must `stop` it first.
    """

    def __init__(self, backlog: Backlog, storages: StorageTable) -> None:
        self.is_on = False
        self.outputs = Outputs()
        self.add_to_trace: Callable[[LoggedOp, dict[int, Maker]], None] = lambda *_: None  # the mode sets it
        self._backlog, self._storages = backlog, storages
        self._items: list[Any] = []  # the fields of every LoggedOp, flat so that the garbage collector has less to scan
        self._note: object = None
        self._stretch = [0, 0]  # where the newest begins and ends among the items
        self._backoff = Backoff()
        self._ops_of_last_run = 0

    def begin_run(self) -> None:
        self.is_on = self._backlog.is_open and self._ops_of_last_run >= _FEWEST_OPS and self._backoff.allows_try()
        if self.is_on:
            self._storages.logged = self.outputs.makers

    def add(self, *fields: Any) -> None:
        """Log an op that `outputs` has admitted, given the fields of a LoggedOp."""
        notes, items = self._backlog.notes, self._items
        if not notes or notes[-1] is not self._note:
            stretch = self._stretch = [len(items), 0]
            notes.append(note := [lambda: self._trace(*stretch)])
            self._note = note
        items += fields
        self._stretch[1] = len(items)

    def stop(self) -> None:
        """Add the logged ops to the trace, and log no more in this run."""
        if self._items:
            self._backlog.catch_up()
        self._turn_off(paid_off=False)

    def _trace(self, start: int, end: int) -> None:
        self._turn_off(paid_off=False)
        for index in range(start, end, _FIELDS):
            self.add_to_trace(LoggedOp(*self._items[index : index + _FIELDS]), self.outputs.makers)
        if end == len(self._items):
            self._forget()

    def awaits_backward(self, differentiated: set[int]) -> bool:
        """Whether a later run may yet differentiate a logged op. `differentiated` covers the other backward ops."""
        nodes = {id(source): source for source in self._items[_SOURCE::_FIELDS] if type(source) is not RawStack}
        done = differentiated | set(map(forward_number, nodes.values()))
        for op, numbers in zip(self._items[::_FIELDS], self._items[_NUMBERS::_FIELDS], strict=True):
            if numbers and done.isdisjoint(numbers) and op.kind not in _PASSES_GRADIENT_ON:
                return True
        return False

    def end_run(self, ops: int) -> None:
        self._ops_of_last_run = ops
        self._turn_off(paid_off=True)
        self._forget()

    def _turn_off(self, paid_off: bool) -> None:
        if self.is_on:
            self.is_on = False
            self._backoff.tried(paid_off)

    def _forget(self) -> None:
        self._items, self._note = [], None
        self.outputs.clear()
