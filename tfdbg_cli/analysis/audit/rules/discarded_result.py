"""`discarded-result`: a line computes an edited copy of a tensor, or a new state, and nothing reads it."""

from collections.abc import Sequence

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.calls import call_site, with_callers
from tfdbg_cli.analysis.audit.flow.graph import Flow, behind, is_uniform, is_view, size_of
from tfdbg_cli.analysis.audit.flow.rule import FlowRule
from tfdbg_cli.analysis.audit.flow.states import Averages
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.calls import call_facts
from tfdbg_cli.trace.ops.details import Operation, is_in_place, is_pure_function, operation_of
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, MOVING_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import is_user_file
from tfdbg_cli.trace.values import is_inexact

_WRITES = (Operation.SCATTER, Operation.WRITE_WINDOW)
_EDITING_KINDS = {*ELEMENTWISE_KINDS, *MOVING_KINDS, OpKind.SOFTMAX}
_LAYER_WORK = (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ATTENTION, OpKind.COLLECTIVE, OpKind.STATEFUL, OpKind.CONTROL)


class DiscardedResult(FlowRule):
    name = "discarded-result"
    manual = Manual(
        summary="A line computes an edited copy of a tensor, or a new state, and nothing reads it.",
        explanation="Most ops leave their input as it is, and return the result. The rule finds a call whose result "
        "the program drops unread, while it goes on to use the unedited tensor. It also finds a running average, such "
        "as an optimizer's momentum, that starts from its initial value at every step because the new state is not "
        "kept. A value that is only logged, a call to warm up a model, and an unused output are correct. A masked or "
        "overwritten copy that the program holds, and that no op reads, gets a note.",
        before="""
            import torch
            layer, x = torch.nn.Linear(4, 6), torch.randn(8, 4)
            scores, padding = layer(x), torch.arange(6) > 3
        """,
        wrong="scores.masked_fill(padding, -1e9)\nweights = scores.softmax(dim=1)",
        right="scores = scores.masked_fill(padding, -1e9)\nweights = scores.softmax(dim=1)",
    )
    explains = ("never-learns", "future-leak")

    def __init__(self) -> None:
        super().__init__()
        self._averages = Averages()

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._averages.node_finished(execution)

    def run_finished(self, run: Run) -> None:
        self._averages.run_finished(run)
        super().run_finished(run)

    def study(self, run: Run, flow: Flow) -> None:
        results = set(run.results)
        for execution in run.executions:
            if not _may_edit(execution):
                continue
            made = execution.outputs[0]
            if not (made in results or flow.readers(made) or flow.holders(made)):
                self._judge(run, flow, execution)

    def _judge(self, run: Run, flow: Flow, last: Execution) -> None:
        """Judge an op whose output no op of the run reads."""
        call = call_facts(last.node)
        is_dropped = call is not None and call.drops_result
        if not (is_dropped or _overwrites_elements(last)):
            return
        ops = _ops_of_call(run, last)
        if any(_has_other_purpose(flow, op, ops) for op in ops) or not _is_called_directly(last):
            return
        original = _original(last, ops)
        if original is None or not _is_still_used(flow, original, ops, run.results):
            return
        # A result that the program holds may be for a log, so it counts only if training goes on with the original.
        if not (is_dropped or _trains_on(flow, original, last)):
            return
        result = last.outputs[0]
        is_copy = all(op.node.kind in (OpKind.RESHAPE, OpKind.CAST) for op in ops)
        if is_copy and (result.shape, result.dtype) == (original.shape, original.dtype):
            return  # a copy to the host is a way to wait for a device
        (self.report if is_dropped else self.note)(
            f"The result of an op that returns an edited copy is {'thrown away' if is_dropped else 'never used'}, so "
            "the edit has no effect.",
            f"{'Nothing' if is_dropped else 'No op'} reads the result, of shape {result.shape}, and the program goes "
            f"on with {original.name} as it was.",
            "Assign the result and go on with it, or use the op's in-place form if it has one.",
            [Place.of(last, "the result is dropped")],
            [original.name] if original.role is Role.WEIGHT else [],
        )

    def conclude(self) -> None:
        for average in self._averages.never_carried():
            self.report(
                "A new state is computed at every step and never kept, so each step starts from the initial one.",
                f"In all {len(average.steps)} steps, a running average with a decay of {average.decay:.4g} began "
                f"at {average.start:g} in every element.",
                "Keep the new state that this line returns, and pass it to the next step.",
                with_callers(average.place, "the new state is computed"),
            )


def _may_edit(execution: Execution) -> bool:
    node = execution.node
    if node.phase is Phase.BACKWARD or len(execution.outputs) != 1 or not execution.inputs:
        return False
    edits = node.kind in _EDITING_KINDS or operation_of(node) in _WRITES
    made = execution.outputs[0]
    return edits and not (made.version or is_in_place(node)) and made.dtype != "bool"


def _overwrites_elements(execution: Execution) -> bool:
    """Whether it masks a tensor or writes into a copy of one, which is seldom done only to look at the result."""
    is_mask = execution.node.kind is OpKind.SELECT and sum(map(is_uniform, execution.inputs[1:])) == 1
    return execution.node.phase is Phase.FORWARD and (is_mask or operation_of(execution.node) in _WRITES)


def _trains_on(flow: Flow, original: Tensor, edit: Execution) -> bool:
    later = (reader for reader in flow.readers(original) if reader.position > edit.position)
    return any(reader.node.phase is Phase.FORWARD and not flow.training.isdisjoint(reader.outputs) for reader in later)


def _ops_of_call(run: Run, last: Execution) -> list[Execution]:
    """The ops that ran during the user's call, which may have made them from several places in a library."""
    site = call_site(last, of_user=True)
    ops = [last]
    for direction in (-1, 1):
        at = last.position + direction
        while 0 <= at < len(run.executions) and call_site(run.executions[at], of_user=True) == site:
            ops.append(run.executions[at])
            at += direction
    return ops


def _has_other_purpose(flow: Flow, op: Execution, ops: list[Execution]) -> bool:
    """Whether the call runs a layer, as in a warm-up, writes to a tensor, or makes something that is used later."""
    if op.node.kind in _LAYER_WORK:
        return True
    if op.node.phase is Phase.BACKWARD or any(_is_new_version(output, op, ops) for output in op.outputs):
        return True
    readers = [reader for output in op.outputs for reader in flow.readers(output)]
    return not is_view(op) and any(reader not in ops and reader.node.phase is not Phase.BACKWARD for reader in readers)


def _is_new_version(tensor: Tensor, writer: Execution, ops: list[Execution]) -> bool:
    """Whether the op wrote over a tensor that existed before the call."""
    earlier = (output for op in ops if op is not writer for output in op.outputs if not output.version)
    return bool(tensor.version) and all(output.name != tensor.name for output in earlier)


def _is_called_directly(execution: Execution) -> bool:
    """A library may keep or log what it computes, whatever it returns. A framework's own functions do not."""
    frames = execution.node.frames()
    inner = next((count for count, frame in enumerate(reversed(frames)) if is_user_file(frame.file)), len(frames))
    return all(is_pure_function(frame) for frame in frames[len(frames) - inner :])


def _original(last: Execution, ops: list[Execution]) -> Tensor | None:
    """The tensor that the call was given, of which its result is an edited copy."""
    result = last.outputs[0]
    pending = [result]
    for tensor in pending:
        if tensor.producer not in ops or tensor.producer is None:
            is_alike = size_of(tensor) == size_of(result) and is_inexact(tensor.dtype) == is_inexact(result.dtype)
            if is_alike and tensor.dtype != "bool" and tensor.role is not Role.CONSTANT:
                return tensor
        else:
            pending += [source for source in tensor.producer.inputs if source not in pending]
    return None


def _is_still_used(flow: Flow, original: Tensor, ops: list[Execution], results: Sequence[Tensor]) -> bool:
    """Whether the unedited tensor outlives the call. If it does not, the call may only be timed or tried."""
    if behind(original).producer is None or original.role is not Role.COMPUTED or original in results:
        return True
    after = max(op.position for op in ops)
    others = [reader for reader in flow.readers(original) if reader not in ops]
    return not others or any(reader.position > after for reader in others)  # with no reader, it is for a later run


RULE = DiscardedResult
