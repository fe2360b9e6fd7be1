"""The cheap test for a NaN, an Inf or an exception. It is here so that layers below analysis can use it."""

from collections.abc import Sequence

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.run import Run

# These can turn an Inf into a finite number that is wrong. A sigmoid or a softmax treats it as any large number.
SWALLOWING_KINDS = frozenset(
    {OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.RSQRT, OpKind.POWER, OpKind.ELEMENTWISE, OpKind.CAST}
)


def may_have_fault(run: Run) -> bool:
    """True does not prove a fault: the Inf may be a deliberate mask, which only the detectors can tell."""
    return run.error is not None or any(tensor.is_nonfinite() for tensor in tensors_to_judge(run))


def tensors_to_judge(run: Run) -> Sequence[Tensor]:
    """The tensors in which a NaN or an Inf counts: the results or, in a paused run, the latest outputs."""
    if not run.finished:
        return run.executions[-1].outputs if run.executions else list(run.feeds.values())
    # If the replay disagrees with the real run, its tensors say nothing about what the real run hid.
    return [*run.results, *run.tensors] if run.strict and not run.disagreement else run.results
