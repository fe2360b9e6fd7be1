"""The cheap test for a NaN, an Inf or an exception. It is here so that layers below analysis can use it."""

from collections.abc import Sequence

from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import nonfinite_mask

# These can turn an Inf into a finite number that is wrong. A sigmoid or a softmax treats it as any large number.
SWALLOWING_KINDS = frozenset(
    {OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.RSQRT, OpKind.POWER, OpKind.ELEMENTWISE, OpKind.CAST}
)
# An Inf that one of these makes from finite inputs was written or is exact, and so is no overflow.
_NEVER_OVERFLOW = frozenset({*MOVING_KINDS, OpKind.CONSTANT, OpKind.SELECT, OpKind.LOG, OpKind.UNINITIALISED})


def may_have_fault(run: Run) -> bool:
    """True does not prove a fault: the Inf may be a deliberate mask, which only the detectors can tell."""
    if run.error is not None or any(tensor.is_nonfinite() for tensor in tensors_to_judge(run)):
        return True
    return sees_every_op(run) and bool(swallowing_executions(run))


def sees_every_op(run: Run) -> bool:
    """Whether each run of this job is checked op by op. That is so under --strict, and for eager code."""
    return bool(run.executions) and (run.strict or not run.graph.nodes)


def swallowing_executions(run: Run) -> list[Execution]:
    """The ops that may have turned an overflow into a wrong finite number."""
    if not run.finished or run.disagreement:
        return []
    # Under --strict, finding out is worth a replay. Otherwise, go by what is known already.
    nonfinite = {
        tensor
        for tensor in run.tensors
        if tensor.finite is False or ((run.strict or tensor.stats) and tensor.is_nonfinite())
    }
    if not any(map(_may_be_overflow, nonfinite)):
        return []
    return [
        execution
        for execution in run.executions
        if execution.node.kind in SWALLOWING_KINDS
        and not nonfinite.isdisjoint(execution.inputs)
        and any(tensor.dtype != "bool" and _lost_an_inf(execution, tensor) for tensor in execution.outputs)
    ]


def _may_be_overflow(tensor: Tensor) -> bool:
    maker = tensor.producer
    return (
        maker is not None and maker.node.kind not in _NEVER_OVERFLOW and not any(map(Tensor.is_nonfinite, maker.inputs))
    )


def _lost_an_inf(execution: Execution, output: Tensor) -> bool:
    """An op may swallow an overflow in some elements, and pass on a mask's -inf in others."""
    return not output.is_nonfinite() or execution.node.kind not in (OpKind.CAST, OpKind.ELEMENTWISE)


def is_unreproduced(result: Tensor) -> bool:
    """Whether a result of the real run is non-finite in a way that its value in the replay cannot account for."""
    if result.producer or len(result.aliases) != 1:
        return False
    replayed = result.aliases[0].tensor
    is_twin = (replayed.name, replayed.shape) == (result.name, result.shape) and not result.aliases[0].exact
    return is_twin and adds_nonfinite(result, replayed)


def adds_nonfinite(tensor: Tensor, replayed: Tensor) -> bool:
    """Whether it is non-finite where the replay is finite, and the replay has nothing worse than a mask's -inf."""
    stats = replayed.statistics() if tensor.is_nonfinite() else None
    if stats is None or stats.nan or stats.posinf:
        return False
    if stats.finite:
        return True
    value, masked = tensor.value_or_none(), replayed.value_or_none()
    return value is not None and masked is not None and bool((nonfinite_mask(value) & ~nonfinite_mask(masked)).any())


def tensors_to_judge(run: Run) -> Sequence[Tensor]:
    """The tensors in which a NaN or an Inf counts: the results or, in a paused run, the latest outputs."""
    if not run.finished:
        return run.executions[-1].outputs if run.executions else list(run.feeds.values())
    # If the replay disagrees with the real run, its tensors say nothing about what the real run hid.
    return [*run.results, *run.tensors] if run.strict and not run.disagreement else run.results
