"""`lossy-cast`: a cast or an integer op merges positions, wraps round, or truncates what is assigned."""

from collections import Counter
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow import integers
from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import Flow, ancestors, behind, is_view, made_by, size_of, through_selections
from tfdbg_cli.analysis.audit.flow.integers import EXACT_UP_TO, Loss
from tfdbg_cli.analysis.audit.rule import Manual, Rule
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import Operation, fill_value_of, operation_of, scales_operand
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact

_NARROW_INTEGERS = {"int8": 8, "uint8": 8, "int16": 16, "uint16": 16, "int32": 32}
_INTEGERS = {**_NARROW_INTEGERS, "uint32": 32, "int64": 64, "uint64": 64}
_NARROW_FLOATS = {"bfloat16": np.dtype(ml_dtypes.bfloat16), "float16": np.dtype(np.float16)}
_ARITHMETIC = (OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY)
_WRITES = (Operation.SCATTER, Operation.WRITE_WINDOW)
_ON_BITS = (Operation.BITWISE, Operation.REMAINDER)
_LARGEST_POSITIONS = 1 << 17  # elements of a floating-point tensor that is searched for positions
_MOST_LOOKS = 4  # at the operands of a node, for each of their shapes


class LossyCast(Rule):
    name = "lossy-cast"
    manual = Manual(
        summary="A cast or an integer op merges positions, wraps round, or truncates what is assigned.",
        explanation="bfloat16 holds every integer only up to 256, and float16 up to 2048, so later positions and ids "
        "merge with their neighbours. A narrow integer wraps round, and a fraction that is assigned into an integer "
        "tensor is cut off. The rule compares the values before and after. A quantiser that rounds and clamps, and a "
        "hash or a random generator that wraps on purpose, are correct.",
        before="""
            import torch
            x = torch.ones(512, 4, dtype=torch.bfloat16)
        """,
        wrong="angles = torch.arange(512).to(x.dtype) * 0.1\nx = x + angles.sin()[:, None]",
        right="angles = torch.arange(512).float() * 0.1\nx = x + angles.sin()[:, None].to(x.dtype)",
        after="torch.nn.Linear(4, 2, dtype=x.dtype)(x)",
    )

    def __init__(self) -> None:
        super().__init__()
        self._looks: Counter[object] = Counter()
        # What was lost in the open run, each with the method that judges it once the later ops are known.
        self._losses: list[tuple[Callable[[Flow, Execution, Loss], None], Execution, Loss]] = []

    def node_finished(self, run: Run, execution: Execution) -> None:
        if not execution.outputs or execution.node.phase is Phase.BACKWARD:
            return
        dtype = execution.outputs[0].dtype
        if dtype in _INTEGERS:
            self._check_integers(execution)
        elif dtype in _NARROW_FLOATS and execution.node.phase is Phase.FORWARD:
            self._check_positions(execution)

    def run_finished(self, run: Run) -> None:
        losses, self._losses = self._losses, []
        for judge, execution, loss in losses:
            judge(Flow.of(run), execution, loss)

    def _check_positions(self, execution: Execution) -> None:
        output, kind = execution.outputs[0], execution.node.kind
        if operation_of(execution.node) is Operation.RANGE:
            self._check_count(execution, output)
        for source in execution.inputs:
            if source.dtype == output.dtype:
                # A table of positions may have been narrowed with the rest of the model, before any run.
                is_table = source.role is not Role.COMPUTED and size_of(source) == max(source.shape, default=0)
                if is_table and self._may_look(execution, source):
                    self._check_count(execution, source)
            elif source.dtype != "bool" and (kind is OpKind.CAST or kind in (*_ARITHMETIC, OpKind.DIVIDE)):
                is_small = source.role is not Role.WEIGHT and 1 < size_of(source) <= _LARGEST_POSITIONS
                if source.dtype in _INTEGERS or (is_small and self._may_look(execution, source)):
                    self._check_narrowing(execution, source)

    def _may_look(self, execution: Execution, source: Tensor) -> bool:
        look = execution.node.name, source.shape
        self._looks[look] += 1
        return self._looks[look] <= _MOST_LOOKS

    def _check_count(self, execution: Execution, tensor: Tensor) -> None:
        value = tensor.value_or_none() if size_of(tensor) > EXACT_UP_TO[tensor.dtype] else None
        if value is not None and (loss := integers.rounded_count(value)):
            self._losses.append((self._report_positions, execution, loss))

    def _check_narrowing(self, execution: Execution, source: Tensor) -> None:
        output = execution.outputs[0]
        if (value := source.value_or_none()) is None:
            if execution.node.kind is OpKind.CAST:
                self._check_count(execution, output)
        elif not value.size:
            return
        elif loss := integers.merged_positions(integers.first_row(value), _NARROW_FLOATS[output.dtype]):
            self._losses.append((self._report_positions, execution, loss))
        elif source.dtype in _INTEGERS and execution.node.kind is OpKind.CAST:
            rounded = value.astype(_NARROW_FLOATS[output.dtype]).astype(float)
            if loss := Loss.among(value, rounded, rounded != value):
                self._losses.append((self._judge_ids, execution, loss))

    def _check_integers(self, execution: Execution) -> None:
        node, output, inputs = execution.node, execution.outputs[0], execution.inputs
        if node.kind is OpKind.CONSTANT:
            if (number := fill_value_of(node)) is not None and (loss := integers.truncated(np.asarray(number))):
                self._losses.append((self._report_truncation, execution, loss))
            return
        is_cast = node.kind is OpKind.CAST and len(inputs) == 1
        value = inputs[0].value_or_none() if is_cast and is_inexact(inputs[0].dtype) else None
        if value is not None and (loss := integers.truncated(value)):
            self._losses.append((self._judge_truncation, execution, loss))
        if output.dtype not in _NARROW_INTEGERS:
            return
        # Between the signed and the unsigned dtype of one size, a cast only reads the same bits in another way.
        narrows = is_cast and inputs[0].dtype != "bool" and _INTEGERS.get(inputs[0].dtype, 64) > _INTEGERS[output.dtype]
        if narrows or (node.kind in _ARITHMETIC and len(inputs) == 2 and not scales_operand(node)):
            values = [value for tensor in (*inputs, output) if (value := tensor.value_or_none()) is not None]
            if len(values) > len(inputs) and (loss := integers.wrapped(node.kind, values[:-1], values[-1])):
                self._losses.append((self._judge_wrap, execution, loss))

    def _report_positions(self, flow: Flow, execution: Execution, loss: Loss) -> None:
        dtype = execution.outputs[0].dtype
        self.report(
            f"Positions are held in {dtype}, which merges neighbours above {EXACT_UP_TO[dtype]}.",
            f"{loss.count} of {loss.total} consecutive integers change: {loss.before:g} becomes {loss.after:g}.",
            f"Keep positions in float32 or in integers, and cast only what is computed from them to {dtype}.",
            [Place.of(execution, f"they are {dtype} here")],
        )

    def _judge_ids(self, flow: Flow, execution: Execution, loss: Loss) -> None:
        """Rounded integers are harmless as amounts, but not if they are then used as integers again."""
        dtype = execution.outputs[0].dtype
        back = (reader for reader, _ in flow.uses(execution.outputs, through_selections) if is_view(reader))
        if restored := next((cast for cast in back if cast.outputs[0].dtype in _INTEGERS), None):
            self.report(
                f"Integers pass through {dtype}, which merges neighbours above {EXACT_UP_TO[dtype]}.",
                f"{loss.count} of {loss.total} change before they are cast back: {loss.before:g} becomes "
                f"{loss.after:g}.",
                "Keep ids and labels in an integer dtype all the way.",
                [Place.of(execution, f"the cast to {dtype}"), Place.of(restored, "the cast back")],
            )

    def _judge_truncation(self, flow: Flow, execution: Execution, loss: Loss) -> None:
        """A cast that the program asks for is meant. One that an assignment makes for it is not."""
        readers = [reader for reader, _ in flow.uses(execution.outputs, through_selections)]
        neighbours = [behind(execution.inputs[0]).producer, *readers]
        is_assigned = operation_of(execution.node) is Operation.ASSIGN or any(
            other and operation_of(other.node) in _WRITES and other.node.stack == execution.node.stack
            for other in neighbours
        )
        # A quantiser clamps to the range of its dtype, and then lets the assignment round.
        if is_assigned and made_by(behind(execution.inputs[0])) is not Operation.CLIP:
            self._report_truncation(flow, execution, loss)

    def _report_truncation(self, flow: Flow, execution: Execution, loss: Loss) -> None:
        dtype = execution.outputs[0].dtype
        self.report(
            f"Fractions are assigned into a tensor of {dtype}, which cuts them off.",
            f"{loss.count} of {loss.total} values change: {loss.before:g} becomes {loss.after:g}.",
            "Make the tensor with a floating-point dtype. If integers are meant, round or cast before assigning.",
            [Place.of(execution, "the assignment")],
        )

    def _judge_wrap(self, flow: Flow, execution: Execution, loss: Loss) -> None:
        if _works_on_bits(flow, execution):
            return
        dtype, is_cast = execution.outputs[0].dtype, execution.node.kind is OpKind.CAST
        # A product that overflows a whole word is how many hashes and generators work.
        has_factor = any(size_of(behind(operand)) == 1 for operand in execution.inputs)
        may_be_meant = not is_cast and has_factor and _INTEGERS[dtype] >= 32
        # Taking 1 from 8-bit labels is a known way to turn class 0 into the ignored class 255.
        may_be_meant |= not is_cast and has_factor and loss.before == -1
        (self.note if may_be_meant else self.report)(
            f"{'A cast to' if is_cast else 'Arithmetic in'} {dtype} overflows, and silently gives other numbers.",
            f"{loss.count} of {loss.total} values do not fit: {loss.before:.12g} becomes {loss.after:.12g}.",
            "Use a wider dtype, or clamp the values to the dtype's range first.",
            [Place.of(execution, "the values overflow")],
        )


def _works_on_bits(flow: Flow, execution: Execution) -> bool:
    """Whether the integers around an op are shifted, masked or reduced by a modulus, as in a hash or in packing."""

    def stays_integer(other: Execution, _: Tensor | None = None) -> bool:
        is_lookup = operation_of(other.node) is Operation.GATHER
        return bool(other.outputs) and other.outputs[0].dtype in _INTEGERS and not is_lookup

    earlier = [tensor.producer for tensor in ancestors(execution.inputs, stays_integer) if tensor.dtype in _INTEGERS]
    later = [reader for reader, _ in flow.uses(execution.outputs, stays_integer)]
    site = call_site(execution)
    for other in later:
        if operation_of(other.node) in _ON_BITS:
            return True
    # Random integers are made by such ops too, so only those just before, or in the same call, count.
    return any(
        other
        and operation_of(other.node) in _ON_BITS
        and (call_site(other) == site or other.outputs[0] in map(behind, execution.inputs))
        for other in earlier
    )


RULE = LossyCast
