"""Turns each call of an op into an Execution, with the Tensors that it read and made."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.runtimes.torch.capture.operands import LARGE_BUFFER, Operands, constant
from tfdbg_cli.runtimes.torch.capture.ops import Call, NumberSlot, Op, Slot, UnreadTensor, tensors_in
from tfdbg_cli.runtimes.torch.capture.reader import is_plainly_finite
from tfdbg_cli.runtimes.torch.capture.storage import NATIVE_TYPES, StandIn, TorchTensor
from tfdbg_cli.runtimes.torch.capture.values import CAN_BE_NAN, lacks_memory, to_native
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.trace.model import Execution, Mark, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value

_COMPUTED = Role.COMPUTED  # looked up once, since an enum's attributes are slow to read
_NUMBERS = frozenset({int, float, bool, complex})
_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter, StandIn})  # quicker to test for than their base class
_slot = cache(Slot)  # shared, to spare an object for each input of each op
_LARGEST_SNAPSHOT = 4 << 20  # bytes
_SMALLEST_SHARED_VIEW = 1 << 16
_SMALL_PART = 8  # an op touches a small part of a buffer that has this many times the elements
_SQUARE_ROOT_HEADROOM = 1e18  # a finite square root in a wide dtype can be multiplied by this without overflow
_PROPAGATES_UNINITIALISED = {*MOVING_KINDS, OpKind.CAST}

Natives = Sequence[torch.Tensor | None]


class OpInputs:
    """What an op is about to read, and where it will write."""

    __slots__ = ("args", "call", "inputs", "natives", "written")

    args: Sequence[Any]
    call: Call
    inputs: list[Tensor]
    natives: list[torch.Tensor | None]  # of the inputs; None for a number, or for one that the op overwrites
    written: Sequence[torch.Tensor]


class Capture:
    """Call `read` before an op runs, and then `add_finished` or `add_failed`. It never runs the op itself."""

    def __init__(self, operands: Operands, on_nonfinite: Callable[[Execution], None]) -> None:
        self._operands = operands
        self._builder = operands.builder
        self._locate = operands.storages.locate
        self._on_nonfinite = on_nonfinite

    def read(self, op: Op, args: Sequence[Any], saved: Mapping[int, torch.Tensor] | None = None) -> OpInputs:
        """Call before the op runs, with all its arguments in the schema's order.

        For an op that has run already, pass `saved`: what `save_overwritten` returned before it ran.
        """
        inputs: list[Tensor] = []
        natives: list[torch.Tensor | None] = []
        template, count = list(args), len(args)
        for index in op.reads:
            if index >= count:
                continue
            argument = args[index]
            if type(argument) in _PLAIN_TENSORS or isinstance(argument, torch.Tensor):
                storage, layout = self._locate(argument)
                if storage.allocation:
                    self._operands.find_foreign_write(argument, storage, layout)
                tensor = storage.current.get(layout) or self._operands.add_unseen(argument, storage, layout)
                if tensor.read_in_part and (index or not op.touches_part):
                    self._operands.read_whole(tensor, argument)
                if tensor.may_be_weight and argument.requires_grad:
                    tensor = self._operands.as_weight(tensor, argument)
                template[index] = _slot(len(inputs))
                inputs.append(tensor)
                natives.append(argument)
            elif type(argument) in _NUMBERS:
                template[index] = NumberSlot(len(inputs))
                inputs.append(constant(argument))
                natives.append(None)
            elif isinstance(argument, (list, tuple)):
                template[index] = self._read_list(argument, inputs, natives)
        for index in op.unread:
            if index < count:
                template[index] = _as_unread(args[index])
        op_inputs = OpInputs()
        op_inputs.args, op_inputs.call, op_inputs.inputs, op_inputs.natives = args, Call(op, template), inputs, natives
        op_inputs.written = ()
        if op.writes:
            self._will_write(op_inputs, tensors_in([args[index] for index in op.writes if index < count]), saved)
        return op_inputs

    def _read_list(
        self, arguments: Sequence[Any], inputs: list[Tensor], natives: list[torch.Tensor | None]
    ) -> list[Any]:
        template: list[Any] = []
        for argument in arguments:
            if isinstance(argument, NATIVE_TYPES):
                template.append(Slot(len(inputs)))
                inputs.append(self._operands.tensor(argument))
                natives.append(argument)
            else:
                nested = isinstance(argument, list | tuple)
                template.append(self._read_list(argument, inputs, natives) if nested else argument)
        return template

    def _will_write(
        self, op_inputs: OpInputs, written: Sequence[torch.Tensor], saved: Mapping[int, torch.Tensor] | None
    ) -> None:
        """Save the operands that the op will overwrite, if they are likely to be wanted."""
        op_inputs.written = written
        builder, natives = self._builder, op_inputs.natives
        wanted = op_inputs.call.op.is_risky or builder.plan.stepping
        for tensor in op_inputs.inputs:
            if tensor.finite is False:
                wanted = True
        for index, native in enumerate(natives):
            for target in written:
                if native is target:
                    natives[index] = None
                    if saved is not None:
                        natives[index] = saved.get(id(native))
                    elif wanted and op_inputs.inputs[index].cached_value is None and self._is_cheap_to_copy(native):
                        natives[index] = _snapshot(native)

    def save_overwritten(self, op: Op, args: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Copies of the operands that an op will overwrite, by their identity, for an op that is not `read` first."""
        written = tensors_in([args[index] for index in op.writes if index < len(args)])
        return {id(native): _snapshot(native) for native in written if self._is_cheap_to_copy(native)}

    def _is_cheap_to_copy(self, native: torch.Tensor) -> bool:
        return self._builder.plan.stepping or self._builder.reader.nbytes(native) <= _LARGEST_SNAPSHOT

    def add_failed(self, node: Node, op_inputs: OpInputs, error: BaseException) -> Execution:
        if self._operands.uses_accelerator:
            self._note_device(op_inputs, ())
        execution = Execution(node, op_inputs.inputs, error=describe_exception(error))
        execution.rerun = op_inputs.call if op_inputs.call.op.repeatable else None
        # An op that raises has not written yet, so the operands that it would overwrite can still be read.
        natives = [
            tensor.native() if native is None and isinstance(tensor, TorchTensor) else native
            for tensor, native in zip(op_inputs.inputs, op_inputs.natives, strict=True)
        ]
        self._builder.add(execution, natives, [])
        return execution

    def add_finished(
        self,
        node: Node,
        op_inputs: OpInputs,
        made: list[torch.Tensor],
        name: str | None,
        gradient_of: torch.Tensor | None,
    ) -> Execution:
        """Add an op that has run. An entry of `made` is replaced if the user injects into a view."""
        op, inputs, written = op_inputs.call.op, op_inputs.inputs, op_inputs.written
        execution = Execution(node, inputs, (), (), 0, 0, None, None, op_inputs.call if op.repeatable else None)
        if op.has_own_dropout:
            execution.stand_in = op_inputs.call.without_dropout
        inputs_finite = True
        for source in inputs:
            if not source.finite:
                inputs_finite = False
        if op.has_axes and inputs:
            node.axes = op.axes(op_inputs.args, len(inputs[0].shape))
        outputs = []
        for slot, native in enumerate(made):
            storage, layout = self._locate(native)
            tensor = TorchTensor(name or node.name, _COMPUTED, storage, layout)
            tensor.producer = execution
            if len(made) > 1:
                tensor.name += f":{slot}"
            if written and (len(written) == len(made) or any(native is target for target in written)):
                if old := storage.current.get(layout) or self._operands.overwritten(storage, layout):
                    tensor.name, tensor.version, tensor.gradient_of = old.name, old.version + 1, old.gradient_of
                    if old.gradient_of:
                        tensor.role = Role.GRADIENT
                storage.wrote(tensor)
                if storage.is_weight:
                    self._operands.note_weight_written(tensor)
            elif (existing := storage.current.get(layout)) is None:
                storage.current[layout] = tensor
            elif (existing.producer is None or storage.is_weight) and not name:
                # A view of a whole feed or weight does not replace it: later ops still read the feed or weight.
                tensor.successor = existing
            else:
                existing.successor = storage.current[layout] = tensor
            if gradient_of is not None:
                tensor.role, tensor.gradient_of = Role.GRADIENT, self._operands.tensor(gradient_of)
            on_cpu = native.is_cpu
            if (
                (inputs_finite and op.stays_finite)
                or layout[3] not in CAN_BE_NAN
                or (on_cpu and not op.is_uninitialised and is_plainly_finite(native, layout))
                or (inputs_finite and op.is_scaling and cannot_overflow(op, op_inputs.args, _is_root(inputs[0])))
            ):
                tensor.finite = True
            if op.is_uninitialised:
                tensor.marks, storage.uninitialised = Mark.UNINITIALISED, True
            elif not inputs_finite and node.kind in _PROPAGATES_UNINITIALISED and _any_uninitialised(inputs):
                storage.uninitialised = True
                self._operands.mark_if_uninitialised(tensor, native, inputs)
            if not (on_cpu or native.is_meta):
                self._operands.uses_accelerator = True
            outputs.append(tensor)
        if op.touches_part and inputs and outputs and math.prod(inputs[0].shape) >= LARGE_BUFFER:
            self._note_part_touched(op, op_inputs, outputs, made)
        if op.pads_logsumexp and len(made) > 1:
            self._ignore_padding(outputs[1], made[1], length=made[0].shape[op.pads_logsumexp])
        execution.outputs = tuple(outputs)
        if self._operands.uses_accelerator:
            self._note_device(op_inputs, made)
        if self._builder.reporting:
            self._add_in_detail(execution, op_inputs, outputs, made)
        elif self._builder.add(execution, op_inputs.natives, made):
            self._met_nonfinite(execution, op_inputs.natives)
        return execution

    def _note_part_touched(
        self, op: Op, op_inputs: OpInputs, outputs: Sequence[TorchTensor], made: Sequence[torch.Tensor]
    ) -> None:
        """Leave a large buffer unread while ops only pick rows from it, or put finite rows in it."""
        buffer, *others = op_inputs.inputs
        if not isinstance(buffer, TorchTensor):
            return
        if not (buffer.read_in_part or (buffer.finite and op.picks_part)) or op.argument(op_inputs.args, "accumulate"):
            return
        if op.writes:
            touched = sum(math.prod(tensor.shape) for tensor in others)
            if all(tensor.finite for tensor in others) and touched * _SMALL_PART <= math.prod(buffer.shape):
                outputs[0].finite = buffer.finite
                outputs[0].read_in_part = buffer.storage.is_read_in_part = True
        elif made[0].numel() * _SMALL_PART <= math.prod(buffer.shape) and op.picks_part:
            buffer.storage.is_read_in_part = True
        if op.is_view and buffer.read_in_part:
            for tensor, native in zip(outputs, made, strict=True):
                tensor.read_in_part = native.numel() >= LARGE_BUFFER

    def _ignore_padding(self, logsumexp: TorchTensor, native: torch.Tensor, length: int) -> None:
        """Judge an attention kernel's logsumexp by its real rows. The kernel pads them with +inf."""
        with unobserved():
            stats = self._builder.reader.measure(native[..., :length])
        if stats.finite:
            logsumexp.stats, logsumexp.finite, logsumexp.storage.is_padded = stats, True, True

    def _note_device(self, op_inputs: OpInputs, made: Sequence[torch.Tensor]) -> None:
        """Remember where the op ran, so that it can be repeated there."""
        natives = [*tensors_in(op_inputs.args), *made]
        call = op_inputs.call
        call.device = next((native.device for native in natives if not native.is_cpu), None)
        call.on_host = [slot for slot, native in enumerate(op_inputs.natives) if native is not None and native.is_cpu]

    def _met_nonfinite(self, execution: Execution, operands: Natives) -> None:
        self._recheck_inputs(execution, operands)
        self._on_nonfinite(execution)

    def _recheck_inputs(self, execution: Execution, operands: Natives) -> None:
        """Before an op is blamed, check that its inputs did not become non-finite through a write that we missed."""
        if all(tensor.finite or (tensor.read_in_part and tensor.finite is None) for tensor in execution.inputs):
            execution.inputs = [
                self._operands.recheck(tensor, native)
                if isinstance(tensor, TorchTensor) and native is not None
                else tensor
                for tensor, native in zip(execution.inputs, operands, strict=True)
            ]
            self._builder.evidence.keep_operands(execution, operands)

    def _add_in_detail(
        self, execution: Execution, op_inputs: OpInputs, outputs: list[TorchTensor], made: list[torch.Tensor]
    ) -> None:
        natives: list[torch.Tensor | None] = list(made)
        source = execution.inputs[0] if execution.inputs else None
        is_view = op_inputs.call.op.is_view and isinstance(source, TorchTensor)
        if execution.node.kind in (OpKind.RESHAPE, OpKind.TRANSPOSE) and source and source.finite:
            outputs[0].stats = source.stats
        for tensor in outputs:
            tensor.write = tensor.overwrite
        views = outputs if is_view else []
        for slot, tensor in enumerate(views):
            assert isinstance(source, TorchTensor)
            is_large = self._builder.reader.nbytes(made[slot]) > _SMALLEST_SHARED_VIEW
            if (
                is_large
                and tensor.finite
                and not tensor.read_in_part
                and not lacks_memory(made[slot])
                and tensor.share_value_of(source)
            ):
                tensor.stats, natives[slot] = tensor.stats or self._builder.reader.measure(made[slot]), None
            if self._builder.plan.stepping and (tensor.repeats_elements() or tensor.storage.is_weight):
                tensor.write = lambda value, at=slot: self._replace(outputs[at], made, at, value)
        try:
            if self._builder.add(execution, op_inputs.natives, natives):
                self._met_nonfinite(execution, op_inputs.natives)
        finally:
            for tensor in views:
                tensor.write = tensor.overwrite

    def _replace(self, tensor: TorchTensor, made: list[torch.Tensor], slot: int, value: Value) -> None:
        """Inject by giving the program a new tensor, where writing to a view is impossible or would change a weight."""
        with unobserved():
            native = made[slot] = to_native(value).to(made[slot].device)
        if tensor.storage.current.get(tensor.layout) is tensor:
            del tensor.storage.current[tensor.layout]
        tensor.successor = tensor.viewed = None
        tensor.storage, tensor.layout = self._locate(native)
        tensor.storage.current[tensor.layout] = tensor


def outline(node: Node, op: Op, args: Sequence[Any]) -> None:
    """Give a node its op's settings, though the op will never join a trace."""
    template = [NumberSlot() if index in op.reads else _as_unread(argument) for index, argument in enumerate(args)]
    node.attributes = Call(op, template)
    if op.has_axes and (operands := tensors_in(args)):
        node.axes = op.axes(args, len(operands[0].shape))


def _snapshot(native: torch.Tensor) -> torch.Tensor:
    with unobserved():
        return native.detach().clone()


def has_wide_range(dtype: str) -> bool:
    return dtype in ("bfloat16", "float32", "float64")


def _is_root(tensor: Tensor) -> bool:
    is_root = tensor.producer is not None and tensor.producer.node.kind is OpKind.SQRT
    return is_root and has_wide_range(tensor.dtype) and not tensor.marks


def cannot_overflow(op: Op, args: Sequence[Any], is_root: bool) -> bool:
    """Whether arithmetic with a Python number is sure to keep finite elements finite, which spares reading them."""
    if len(args) != 2 or type(args[1]) not in (int, float):
        return False
    # A square root, such as the one that Adam divides by a number, uses only half of its dtype's range of exponents.
    headroom = _SQUARE_ROOT_HEADROOM if is_root else 1
    return bool(1 / headroom <= abs(args[1]) < 1e4 if op.kind is OpKind.DIVIDE else abs(args[1]) <= headroom)


def _any_uninitialised(tensors: Sequence[Tensor]) -> bool:
    return any(Mark.UNINITIALISED in tensor.marks for tensor in tensors)


def _as_unread(argument: Any) -> Any:
    if isinstance(argument, NATIVE_TYPES):
        return UnreadTensor((*argument.shape,), argument.dtype)
    return [_as_unread(item) for item in argument] if isinstance(argument, list | tuple) else argument
