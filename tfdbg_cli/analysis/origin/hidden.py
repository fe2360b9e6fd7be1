"""Finds a float16 overflow that did no harm only because the runtime went on in float32, as a CPU does."""

from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.analysis.origin.lineage import name_and_line
from tfdbg_cli.trace.model import Mark, Tensor
from tfdbg_cli.trace.run import Run


def hidden_overflows(run: Run) -> list[Tensor]:
    """The tensors in which such an overflow first appears, earliest first. Masks are left out."""
    return [
        tensor
        for tensor in run.tensors
        if tensor.marks is not Mark.NONE
        and Mark.WIDENED in tensor.marks
        and not any(Mark.WIDENED in source.marks for source in tensor.sources())
        and not (is_deliberate(tensor) or _is_additive_mask(tensor))
    ]


def hidden_overflow_warning(tensor: Tensor) -> str:
    place = f" at {name_and_line(tensor.producer)}" if tensor.producer else ""
    return (
        f"{tensor.name} overflows float16{place}, and the CPU hid it by going on in float32. "
        "A device that stores float16 gets Inf there. To see what that does, use --true-float16."
    )


def _is_additive_mask(tensor: Tensor) -> bool:
    """Whether it holds only 0 and -inf, whichever large number the program wrote for the latter."""
    stats = tensor.statistics()
    return stats is not None and not stats.posinf and stats.min == stats.max == 0
