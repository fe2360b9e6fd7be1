"""Injecting a value into a run, and taking it out again."""

from dataclasses import dataclass

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.trace.model import Mark, Tensor
from tfdbg_cli.trace.run import Capability, Run
from tfdbg_cli.trace.values import Value


@dataclass(frozen=True)
class Edit:
    tensor: Tensor
    before: Value
    was_injected: bool


def inject(run: Run, tensor: Tensor, value: Value) -> Edit:
    edit = Edit(tensor, tensor.value(), Mark.INJECTED in tensor.marks)
    _replace(run, tensor, value, injected=True)
    return edit


def undo(run: Run, edit: Edit) -> None:
    # Going back makes the run's tensors anew, and may leave the edited one still to be computed.
    tensor = next((each for each in run.named(edit.tensor.name) if each.key == edit.tensor.key), edit.tensor)
    _replace(run, tensor, edit.before, injected=edit.was_injected)


def set_value(tensor: Tensor, value: Value) -> None:
    tensor.held, tensor.shape, tensor.stats, tensor.finite = value, value.shape, None, None


def stale_tensors(run: Run) -> list[Tensor]:
    return [tensor for tensor in run.tensors if Mark.STALE in tensor.marks]


def _replace(run: Run, tensor: Tensor, value: Value, *, injected: bool) -> None:
    if tensor.write:
        tensor.write(value)
    elif Capability.REVERSE not in run.runtime.capabilities:
        raise Unsupported(f"{tensor.name} is no longer in the program's memory; stop at its node to inject.")
    set_value(tensor, value)
    tensor.marks = Mark.INJECTED if injected else Mark.NONE
    if injected:
        run.edits[tensor.key] = value
    else:
        run.edits.pop(tensor.key, None)
    changed = {tensor}
    for later in run.tensors:
        if Mark.INJECTED not in later.marks and not changed.isdisjoint(_read_by(later)):
            later.marks |= Mark.STALE
            changed.add(later)


def _read_by(tensor: Tensor) -> list[Tensor]:
    """Unlike its sources, this holds the condition of a branch and the trip count of a loop."""
    return [*tensor.sources(), *(tensor.producer.inputs if tensor.producer else ())]
