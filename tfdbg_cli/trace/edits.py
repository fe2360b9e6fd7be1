"""Injecting a value into a run, and taking it out again."""

from dataclasses import dataclass

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.trace.model import Mark, Tensor
from tfdbg_cli.trace.run import Capability, Run
from tfdbg_cli.trace.values import Value


@dataclass(frozen=True)
class Edit:
    """One injection, with what is needed to undo it."""

    tensor: Tensor
    before: Value
    was_injected: bool


def inject(run: Run, tensor: Tensor, value: Value) -> Edit:
    """Replace a tensor's value, and mark everything already computed from it as stale."""
    edit = Edit(tensor, tensor.value(), Mark.INJECTED in tensor.marks)
    _replace(run, tensor, value, injected=True)
    return edit


def undo(run: Run, edit: Edit) -> None:
    # A rewind replaces the run's tensors, so look for the current one. The replay may not have reached it yet.
    tensor = next((current for current in run.named(edit.tensor.name) if current.key == edit.tensor.key), edit.tensor)
    _replace(run, tensor, edit.before, injected=edit.was_injected)


def set_value(tensor: Tensor, value: Value) -> None:
    """Give a tensor a new value, and forget what was measured of the old one."""
    tensor.cached_value, tensor.shape, tensor.stats, tensor.finite = value, value.shape, None, None


def stale_tensors(run: Run) -> list[Tensor]:
    return [tensor for tensor in run.tensors if Mark.STALE in tensor.marks]


def _replace(run: Run, tensor: Tensor, value: Value, *, injected: bool) -> None:
    if tensor.write:
        tensor.write(value)
    elif Capability.REVERSE not in run.runtime.capabilities:
        raise Unsupported(f"{tensor.name} is no longer in the program's memory; stop at its node to inject.")
    set_value(tensor, value)
    tensor.marks = (tensor.marks & Mark.DEQUANTIZED) | (Mark.INJECTED if injected else Mark.NONE)
    if injected:
        run.edits[tensor.key] = value
    else:
        run.edits.pop(tensor.key, None)
    changed = {tensor}
    for later in run.tensors:
        if Mark.INJECTED not in later.marks and not changed.isdisjoint(_dependencies(later)):
            later.marks |= Mark.STALE
            changed.add(later)


def _dependencies(tensor: Tensor) -> list[Tensor]:
    """A tensor's sources and its producer's inputs, which add a branch's condition or a loop's trip count."""
    return [*tensor.sources(), *(tensor.producer.inputs if tensor.producer else ())]
