"""Turns each call of an op into an Execution, with the Tensors that it read and made."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.runtimes.torch.capture.devices import is_on_accelerator
from tfdbg_cli.runtimes.torch.capture.operands import Operands, constant
from tfdbg_cli.runtimes.torch.capture.ops import Blank, Call, NumberSlot, Op, Slot, tensors_in
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.capture.values import CAN_BE_NAN, is_hollow, to_native, unobserved
from tfdbg_cli.trace.model import Execution, Mark, Node, Role, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value

_COMPUTED = Role.COMPUTED  # looking an enum's member up is slow enough to show
_NUMBERS = frozenset({int, float, bool, complex})
_SLOTS = [Slot(place) for place in range(64)]
_LARGEST_SNAPSHOT = 4 << 20  # bytes
_SMALLEST_SHARED_VIEW = 1 << 16
_WIDE_RANGE = ("bfloat16", "float32", "float64")
_ROOM_ABOVE_A_ROOT = 1e18
_KEEP_LITTER = {*MOVING_KINDS, OpKind.CAST}


class OpInputs:
    """What an op is about to read, and where it will write."""

    __slots__ = ("args", "call", "inputs", "natives", "written")

    args: Sequence[Any]
    call: Call
    inputs: list[Tensor]
    natives: list[Any]  # of the inputs; None for a number
    written: Sequence[torch.Tensor]


class Capture:
    def __init__(self, operands: Operands, on_nonfinite: Callable[[Execution], None]) -> None:
        self._operands = operands
        self._builder = operands.builder
        self._checks = operands.checks
        self._locate = operands.storages.locate
        self._on_nonfinite = on_nonfinite

    def read(self, op: Op, args: Sequence[Any]) -> OpInputs:
        """Call before the op runs, with all its arguments in the schema's order."""
        inputs: list[Tensor] = []
        natives: list[Any] = []
        template, count = list(args), len(args)
        for place in op.reads:
            if place >= count:
                continue
            argument = args[place]
            if isinstance(argument, torch.Tensor):
                memory, layout = self._locate(argument)
                tensor = memory.current.get(layout) or self._operands.unseen(argument, memory, layout)
                if tensor.may_be_weight and argument.requires_grad:
                    tensor = self._operands.as_weight(tensor, argument)
                template[place] = _SLOTS[len(inputs)] if len(inputs) < len(_SLOTS) else Slot(len(inputs))
                inputs.append(tensor)
                natives.append(argument)
            elif type(argument) in _NUMBERS:
                template[place] = NumberSlot(len(inputs))
                inputs.append(constant(argument))
                natives.append(None)
            elif isinstance(argument, (list, tuple)):
                template[place] = self._read_list(argument, inputs, natives)
        for place in op.blanks:
            if place < count:
                template[place] = _blank(args[place])
        reading = OpInputs()
        reading.args, reading.call, reading.inputs, reading.natives = args, Call(op, template), inputs, natives
        reading.written = ()
        if op.writes:
            self.will_write(reading, [each for place in op.writes if place < count for each in tensors_in(args[place])])
        return reading

    def _read_list(self, arguments: Sequence[Any], inputs: list[Tensor], natives: list[Any]) -> list[Any]:
        template: list[Any] = []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                template.append(Slot(len(inputs)))
                inputs.append(self._operands.tensor(argument))
                natives.append(argument)
            else:
                nested = isinstance(argument, list | tuple)
                template.append(self._read_list(argument, inputs, natives) if nested else argument)
        return template

    def will_write(self, reading: OpInputs, written: Sequence[torch.Tensor]) -> None:
        """Save the operands that the op will overwrite, if they are likely to be wanted."""
        reading.written = written
        builder, natives = self._builder, reading.natives
        wanted = reading.call.op.is_risky or builder.plan.stepping
        for tensor in reading.inputs:
            if tensor.finite is False:
                wanted = True
        for place, native in enumerate(natives):
            for target in written:
                if native is target:
                    natives[place] = None
                    if wanted and reading.inputs[place].held is None and self._is_cheap_to_copy(native):
                        with unobserved():
                            natives[place] = native.detach().clone()

    def _is_cheap_to_copy(self, native: torch.Tensor) -> bool:
        return self._builder.plan.stepping or self._builder.reader.nbytes(native) <= _LARGEST_SNAPSHOT

    def failed(self, node: Node, reading: OpInputs, error: BaseException) -> Execution:
        self._checks.flush()
        execution = Execution(node, reading.inputs, error=describe_exception(error))
        execution.rerun = reading.call if reading.call.op.repeatable else None
        # An op checks its arguments before it writes.
        natives = [
            tensor.native() if native is None and isinstance(tensor, TorchTensor) else native
            for tensor, native in zip(reading.inputs, reading.natives, strict=True)
        ]
        self._builder.add(execution, natives, [])
        return execution

    def made(
        self,
        node: Node,
        reading: OpInputs,
        made: list[torch.Tensor],
        name: str | None,
        gradient_of: torch.Tensor | None,
    ) -> Execution:
        """Record an op that has run. An entry of `made` is replaced if the user injects into a view."""
        op, inputs, written = reading.call.op, reading.inputs, reading.written
        execution = Execution(node, inputs, (), (), 0, 0, None, None, reading.call if op.repeatable else None)
        clean = True
        for source in inputs:
            if not source.finite:
                clean = False
        if op.has_axes and inputs:
            node.axes = op.axes(reading.args, len(inputs[0].shape))
        outputs = []
        for slot, native in enumerate(made):
            memory, layout = self._locate(native)
            tensor = TorchTensor(name or node.name, _COMPUTED, memory, layout)
            tensor.producer = execution
            if len(made) > 1:
                tensor.name += f":{slot}"
            if written and (len(written) == len(made) or any(native is target for target in written)):
                if old := memory.current.get(layout) or self._operands.overwritten(memory, layout):
                    tensor.name, tensor.version, tensor.gradient_of = old.name, old.version + 1, old.gradient_of
                    if old.gradient_of:
                        tensor.role = Role.GRADIENT
                memory.wrote(tensor)
                if memory.is_weight:
                    self._operands.written_weights[memory.key, layout[2]] = tensor
            elif (twin := memory.current.get(layout)) is None:
                memory.current[layout] = tensor
            elif (
                twin.producer is None or memory.is_weight
            ) and not name:  # a feed or a weight keeps its place, whatever views it
                tensor.successor = twin
            else:
                twin.successor = memory.current[layout] = tensor
            if gradient_of is not None:
                tensor.role, tensor.gradient_of = Role.GRADIENT, self._operands.tensor(gradient_of)
            if layout[3] not in CAN_BE_NAN or (
                clean and (op.stays_finite or (op.is_scaling and _cannot_overflow(op, reading)))
            ):
                tensor.finite = True
            if op.is_uninitialised:
                tensor.marks, memory.uninitialised = Mark.UNINITIALISED, True
            elif not clean and node.kind in _KEEP_LITTER and any(Mark.UNINITIALISED in x.marks for x in inputs):
                memory.uninitialised = True
                self._operands.mark_if_uninitialised(tensor, native, inputs)
            if not native.is_cpu:
                self._checks.engaged |= is_on_accelerator(native)
            outputs.append(tensor)
        execution.outputs = outputs
        if self._builder.reporting:
            self._add_in_detail(execution, reading, outputs, made)
        elif self._checks.engaged:
            self._add(execution, reading.natives, made)
        else:
            self._add_now(execution, reading.natives, made)
        return execution

    def _add(self, execution: Execution, operands: list[Any], made: Sequence[Any]) -> None:
        if self._checks.engaged:
            pairs = list(zip((*execution.inputs, *execution.outputs), (*operands, *made), strict=True))
            count = len(operands)
            self._checks.submit(pairs, lambda *held: self._add_now(execution, list(held[:count]), held[count:]))
        else:
            self._add_now(execution, operands, made)

    def _add_now(self, execution: Execution, operands: list[Any], made: Sequence[Any]) -> None:
        if self._builder.add(execution, operands, made):
            self._recheck_inputs(execution, operands)
            self._on_nonfinite(execution)

    def _recheck_inputs(self, execution: Execution, operands: Sequence[Any]) -> None:
        """Before an op is blamed, see that its inputs were not spoiled behind our back."""
        if all(tensor.finite for tensor in execution.inputs):
            execution.inputs = [
                self._operands.recheck(tensor, native)
                if isinstance(tensor, TorchTensor) and native is not None
                else tensor
                for tensor, native in zip(execution.inputs, operands, strict=True)
            ]
            self._builder.evidence.keep_operands(execution, operands)

    def _add_in_detail(
        self, execution: Execution, reading: OpInputs, outputs: list[TorchTensor], made: list[torch.Tensor]
    ) -> None:
        natives: list[Any] = list(made)
        source = execution.inputs[0] if execution.inputs else None
        is_view = reading.call.op.is_view and isinstance(source, TorchTensor)
        if execution.node.kind in (OpKind.RESHAPE, OpKind.TRANSPOSE) and source and source.finite:
            outputs[0].stats = source.stats
        for tensor in outputs:
            tensor.write = tensor.overwrite
        for slot, tensor in enumerate(outputs if is_view else ()):
            assert isinstance(source, TorchTensor)
            is_large = self._builder.reader.nbytes(made[slot]) > _SMALLEST_SHARED_VIEW
            if is_large and tensor.finite and not is_hollow(made[slot]) and tensor.share_value_of(source):
                tensor.stats, natives[slot] = tensor.stats or self._builder.reader.measure(made[slot]), None
            if self._builder.plan.stepping and (tensor.repeats_elements() or tensor.memory.is_weight):
                tensor.write = lambda value, at=slot: self._replace(outputs[at], made, at, value)
        try:
            self._add(execution, reading.natives, natives)
        finally:
            for tensor in outputs if is_view else ():
                tensor.write = tensor.overwrite

    def _replace(self, tensor: TorchTensor, made: list[torch.Tensor], slot: int, value: Value) -> None:
        """Hand the program new memory, where a write through the view is impossible or would change a weight."""
        with unobserved():
            native = made[slot] = to_native(value).to(made[slot].device)
        if tensor.memory.current.get(tensor.layout) is tensor:
            del tensor.memory.current[tensor.layout]
        tensor.successor = tensor.viewed = None
        tensor.memory, tensor.layout = self._locate(native)
        tensor.memory.current[tensor.layout] = tensor


def _cannot_overflow(op: Op, reading: OpInputs) -> bool:
    """Whether arithmetic with a Python number is sure to keep finite elements finite, which spares reading them."""
    args = reading.args
    if len(args) != 2 or type(args[1]) not in (int, float):
        return False
    source = reading.inputs[0]
    # A root, such as Adam divides, uses only half of its dtype's range of exponents.
    is_root = source.producer and source.producer.node.kind is OpKind.SQRT and source.dtype in _WIDE_RANGE
    room = _ROOM_ABOVE_A_ROOT if is_root and not source.marks else 1
    return bool(1 / room <= abs(args[1]) < 1e4 if op.kind is OpKind.DIVIDE else abs(args[1]) <= room)


def _blank(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return Blank((*argument.shape,), argument.dtype)
    return [_blank(each) for each in argument] if isinstance(argument, list | tuple) else argument
