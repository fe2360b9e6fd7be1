"""The quick test of whether a run needs explaining."""

from collections.abc import Sequence

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run


def may_have_fault(run: Run) -> bool:
    """A quick test, for every run of a long job; `find_fault` has the last word."""
    return run.error is not None or any(tensor.is_nonfinite() for tensor in tensors_to_judge(run))


def tensors_to_judge(run: Run) -> Sequence[Tensor]:
    if not run.finished:
        return run.executions[-1].outputs if run.executions else list(run.feeds.values())
    # A NaN that only a disagreeing replay had was never swallowed by the real run.
    return [*run.results, *run.tensors] if run.strict and not run.disagreement else run.results
