"""Puts off tracing the ops that go well, with a note for each of where its tensors lie.

At the first op that needs more, `catch_up` passes the notes through the usual capture, with a StandIn for each native.
If the run ends first, the notes are dropped.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tfdbg_cli.runtimes.eager.evidence import CAN_WRAP_ROUND, INTEGER_DTYPES
from tfdbg_cli.runtimes.torch.capture.executions import cannot_overflow, has_wide_range, outline
from tfdbg_cli.runtimes.torch.capture.operands import LARGE_BUFFER, Operands
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.reader import scan_of
from tfdbg_cli.runtimes.torch.capture.special import pieces_of
from tfdbg_cli.runtimes.torch.capture.storage import Layout, StandIn, StorageState, storage_address
from tfdbg_cli.runtimes.torch.capture.values import CAN_BE_NAN, DTYPE_NAMES, bytes_at
from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.ops.kinds import OpKind

# A function, and then its arguments. A tensor takes two items, its StorageState and its _Form, so that a note keeps
# no memory alive, and is only one object for the garbage collector to scan.
Note = list[Any]

_TENSOR, _PARAMETER = torch.Tensor, torch.nn.Parameter
_SETTINGS = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_MOST_FORMS = 4096


@dataclass(frozen=True, slots=True)
class Maker:
    """What must be known at once about the op that made a tensor."""

    phase: Phase | None  # None if the tensor is in the trace already
    is_top_level: bool = False  # if so, the program may yet turn the tensor into a weight


_TRACED, _TRACED_TOP_LEVEL = Maker(None), Maker(None, True)


class _Form:
    """A layout, and how to check a tensor that has it. There is one for each layout, so it hashes by identity."""

    __slots__ = ("can_be_nan", "is_integer", "layout", "scan")

    def __init__(self, layout: Layout) -> None:
        self.layout, self.scan = layout, scan_of(layout)
        self.can_be_nan, self.is_integer = layout[3] in CAN_BE_NAN, DTYPE_NAMES[layout[3]] in INTEGER_DTYPES


class _Unusual(Exception):
    """The op in hand must be traced at once."""


class Backlog:
    """One thread's notes. Call `begin` before an op runs and `end` after it.

    While a note names a storage, its `pending` lists the tensors in it that are known to be finite, and
    `StorageTable.locate` catches up before it lets anyone look at that storage.
    """

    def __init__(self, operands: Operands) -> None:
        self.is_open = False  # whether ops may be put off
        self._operands, self._storages = operands, operands.storages
        self._finite = operands.builder.reader.finite
        self.notes: list[Note] = []
        self._pending: list[StorageState] = []
        self._written: dict[int, StorageState] = {}  # by their own identity
        self._forms: dict[object, _Form] = {}
        self._root: tuple[StorageState, _Form] | None = None  # the newest square root
        operands.storages.catch_up = self.catch_up

    def begin(self, note: Note, op: Op, args: Sequence[Any]) -> Note | None:
        """Add the op's arguments to its note. None if the op cannot be put off, as when one is not finite."""
        notes = self.notes
        try:
            self._add_arguments(note, args, op, args)
        except (_Unusual, RuntimeError):  # a sparse or nested tensor has no strides to ask for
            return None
        if op.picks_part and args[0].numel() >= LARGE_BUFFER and (op.writes or self._storages.peek(args[0])[0].current):
            return None  # capture knows how to leave the rest of a large buffer unread
        return note if notes is self.notes else None  # naming an operand may have made us catch up

    def _add_arguments(self, note: Note, arguments: Iterable[Any], op: Op | None, args: Sequence[Any]) -> None:
        for argument in arguments:
            kind = type(argument)
            if kind is _TENSOR or kind is _PARAMETER:
                storage = self._storages.by_identity.get(id(argument.untyped_storage()))
                form = self._forms.get((argument.shape, argument.stride(), argument.storage_offset(), argument.dtype))
                maker = storage and storage.pending and storage.pending.get(form)
                if not maker or maker.is_top_level:
                    storage, form = self._admit(argument, op, args)
                note += storage, form
            elif kind in _SETTINGS or (kind is list and argument and type(argument[0]) is int):
                note.append(argument)
            elif kind is list or kind is tuple:
                note.append([])
                self._add_arguments(note[-1], argument, op, args)
            elif isinstance(argument, torch.Tensor | complex) or (kind is float and not math.isfinite(argument)):
                raise _Unusual
            else:
                note.append(argument)

    def _locate(self, native: torch.Tensor) -> tuple[StorageState, _Form]:
        key = native.shape, native.stride(), native.storage_offset(), native.dtype
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = _Form(self._storages.peek(native)[1])
        untyped = native.untyped_storage()
        return self._storages.by_identity.get(id(untyped)) or self._storages.add(untyped), form

    def _admit(self, native: torch.Tensor, op: Op | None, args: Sequence[Any]) -> tuple[StorageState, _Form]:
        """Make sure that an operand is finite and needs no special care. `op` is None for a call of `put_off`."""
        storage, form = self._locate(native)
        if storage.links or storage.allocation or storage.is_read_in_part or not native.is_cpu:
            raise _Unusual
        if op and op.unread and not _is_among(native, args, op.reads):
            return storage, form
        maker = (storage.pending and storage.pending.get(form)) or self._find_in_log(native)
        maker = maker or self._find_in_trace(native, storage, form, op)
        if op and maker.is_top_level and native.requires_grad:
            if native.is_leaf:
                raise _Unusual  # it is named after the program's variable, which only now can be found
            self.notes.append([_rule_out_weight, storage, form])
            maker = Maker(maker.phase)
        self._list(storage)[form] = maker
        return storage, form

    def _find_in_log(self, native: torch.Tensor) -> Maker | None:
        logged = self._storages.logged
        maker: Maker | None = logged.get(storage_address(native)) if logged else None
        if maker is None and id(native) in logged:
            raise _Unusual  # it is a view of a stored tensor, which nobody has looked at
        return maker

    def _find_in_trace(self, native: torch.Tensor, storage: StorageState, form: _Form, op: Op | None) -> Maker:
        tensor = storage.current.get(form.layout)
        if tensor is None:
            if storage.outdated and form.layout in storage.outdated and self._finite(native):
                return _TRACED
            is_stored = op and storage.pending is None and not storage.current
            if not is_stored or (storage.arrival and not self._finite(native)):
                raise _Unusual
            tensor = self._operands.add_unseen(native, storage, form.layout)
        if not tensor.finite or tensor.marks or tensor.read_in_part:
            raise _Unusual
        return _TRACED_TOP_LEVEL if tensor.may_be_weight else _TRACED

    def _list(self, storage: StorageState) -> dict[Any, Maker]:
        if storage.pending is None:
            storage.pending = {}
            self._pending.append(storage)
        return storage.pending

    def end(self, note: Note, op: Op, args: Sequence[Any], returned: Any, maker: Maker) -> bool:
        """Check what the op made, and keep its note. False if it must be traced at once after all."""
        try:
            if type(returned) is _TENSOR:
                note += self._check(returned, op, args, maker)
            else:
                note.append(self._check_all(returned, op, args, maker))
            if op.writes or op.is_special:
                self._check_written(op, args, returned, maker)
        except (_Unusual, RuntimeError):
            return False
        self.notes.append(note)
        return True

    def _check(self, native: torch.Tensor, op: Op, args: Sequence[Any], maker: Maker) -> tuple[StorageState, _Form]:
        storage, form = located = self._locate(native)
        pending = self._list(storage) if storage.pending is None else storage.pending
        if op.is_view and op.stays_finite:
            pending.setdefault(form, maker)  # a view of the whole of a feed or a weight does not replace it
            return located
        if not native.is_cpu:
            raise _Unusual
        if op.is_uninitialised:
            storage.uninitialised = True
            return located
        if op.stays_finite:
            pass
        elif form.scan and (address := native.data_ptr()) != form.scan[0]:
            tops = bytes_at(address)[form.scan[1]]  # as in `is_plainly_finite`
            if (0x7F in tops or 0xFF in tops) and not self._finite(native):
                raise _Unusual
        elif form.can_be_nan:
            if not (self._cannot_overflow(op, args) or self._finite(native)):
                raise _Unusual
            self._root = located if op.kind is OpKind.SQRT and has_wide_range(DTYPE_NAMES[native.dtype]) else None
        elif form.is_integer and op.kind in CAN_WRAP_ROUND and _has_integers(args, op.reads):
            raise _Unusual  # its operands are kept as evidence
        pending[form] = maker
        return located

    def _cannot_overflow(self, op: Op, args: Sequence[Any]) -> bool:
        if not (op.is_scaling and isinstance(args[0], _TENSOR)):
            return False
        storage, form = self._locate(args[0])
        is_root = self._root is not None and self._root[0] is storage and self._root[1] is form
        return cannot_overflow(op, args, is_root and id(storage) not in self._written)

    def _check_all(self, returned: Any, op: Op, args: Sequence[Any], maker: Maker) -> Note:
        made: Note = []
        for item in returned if isinstance(returned, list | tuple) else [returned]:
            if isinstance(item, _TENSOR):
                made += self._check(item, op, args, maker)
            else:
                made.append(self._check_all(item, op, args, maker) if isinstance(item, list | tuple) else None)
        return made

    def _check_written(self, op: Op, args: Sequence[Any], returned: Any, maker: Maker) -> None:
        for piece, piece_args in pieces_of(op, args) if op.is_special else ((op, args),):
            for native in tensors_in([piece_args[index] for index in piece.writes if index < len(piece_args)]):
                storage, _ = (
                    self._locate(native) if native is returned else self._check(native, piece, piece_args, maker)
                )
                self._written[id(storage)] = storage
                if storage.arrival:
                    storage.arrival = None

    def put_off(self, action: Callable[..., object], *natives: torch.Tensor) -> None:
        """Call `action(*natives)` after the ops so far have joined the trace, which is now unless all are finite."""
        note: Note = [action]
        if self.notes:
            try:
                self._add_arguments(note, natives, None, ())
                self.notes.append(note)
                return
            except (_Unusual, RuntimeError):
                pass
        self.catch_up()
        action(*natives)

    def stand_in(self, native: torch.Tensor) -> Any:
        """For a native that a note names besides its op's arguments."""
        storage, layout = self._storages.peek(native)
        return StandIn(storage, layout) if self.is_open and layout in storage.current else native

    def phase_of(self, native: torch.Tensor, storage: StorageState) -> Phase | None:
        """The phase of the op that made or wrote this tensor, if that op has been put off."""
        maker = storage.pending.get(self._locate(native)[1]) if storage.pending else None
        if maker is None and (logged := self._storages.logged):
            maker = logged.get(id(native)) or logged.get(storage_address(native))
        return maker.phase if maker else None

    def has_written(self, storage: StorageState) -> bool:
        return id(storage) in self._written

    def catch_up(self) -> None:
        """Add all that was put off to the trace."""
        if self._pending or self.notes:
            storages = self._pending
            for note in self._take():
                action, *arguments = with_stand_ins(note)
                action(*arguments)
            self._storages.note_freed(storages)

    def close(self) -> None:
        """Catch up, and put nothing more off in this run."""
        self.is_open = False
        self.catch_up()

    def drop(self, outlived_by: Iterable[Node]) -> None:
        """End a run, after its StorageTable has. `outlived_by` are those of its nodes that a later run may show."""
        self.is_open = False
        for storage in self._written.values():
            storage.was_finite = True
        if len(self._forms) > _MOST_FORMS:
            self._forms.clear()
        notes, wanted = self._take(), set(outlived_by)
        for note in notes if wanted else ():
            if type(place := note[2:3] and note[2]) is tuple and place[0] in wanted:
                _, op, _, _, *args, _ = with_stand_ins(note)
                outline(place[0], *pieces_of(op, args)[0])

    def _take(self) -> list[Note]:
        self._storages.logged = {}
        for storage in self._pending:
            storage.pending = None
        notes, self.notes, self._pending, self._written, self._root = self.notes, [], [], {}, None
        return notes


def with_stand_ins(note: Note) -> list[Any]:
    """A note's items, with one StandIn for each tensor, however often the note names it."""
    stand_ins: dict[tuple[int, _Form], StandIn] = {}

    def read(items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if type(item) is StorageState:
                form = next(items)
                yield stand_ins.setdefault((id(item), form), StandIn(item, form.layout))
            else:
                yield list(read(iter(item))) if type(item) is list else item

    return list(read(iter(note)))


def _rule_out_weight(stand_in: StandIn) -> None:
    if tensor := stand_in.storage.current.get(stand_in.layout):
        tensor.may_be_weight = False


def _is_among(native: torch.Tensor, args: Sequence[Any], places: Sequence[int]) -> bool:
    return any(native is other for other in tensors_in([args[index] for index in places if index < len(args)]))


def _has_integers(args: Sequence[Any], places: Sequence[int]) -> bool:
    operands = [args[index] for index in places if index < len(args)]
    dtypes = [DTYPE_NAMES[native.dtype] for native in tensors_in(operands)]
    return int in map(type, operands) or not INTEGER_DTYPES.isdisjoint(dtypes)
