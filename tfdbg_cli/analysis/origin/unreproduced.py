"""Says what can be said when the real run has a NaN or an Inf, and its replay is clean or raises."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from tfdbg_cli.analysis.findings import Cause, CauseCode, NonFinite, Origin
from tfdbg_cli.analysis.origin.causes import routine_cause
from tfdbg_cli.analysis.origin.elements import holds
from tfdbg_cli.analysis.origin.lineage import ancestors, name_and_line
from tfdbg_cli.analysis.origin.walk import Taint
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.run_names import run_name
from tfdbg_cli.trace.values import largest_finite

_MOST_ANCESTORS = 2000  # tensors
_NEAR = 1e-6  # to the edge of an op's domain
_EDGE_AT_ZERO = (OpKind.SQRT, OpKind.RSQRT, OpKind.LOG, OpKind.DIVIDE, OpKind.RECIPROCAL)
_PRODUCTS = (OpKind.MULTIPLY, OpKind.MATMUL)
_FRAGILE = (*_EDGE_AT_ZERO, *_PRODUCTS, OpKind.UNIT_DOMAIN)


def where_replay_raised(run: Run, untraced: Sequence[Tensor]) -> Origin | None:
    """A compiled kernel often writes NaN where the op by itself raises, as for a label that is out of range."""
    failed = run.executions[-1] if run.executions else None
    if not (untraced and run.disagreement and failed and failed.error):
        return None
    kind = NonFinite.NAN if holds(untraced[0], NonFinite.NAN) else NonFinite.INF
    outcome = f"real run went on, and has {kind} in {untraced[0].name}"
    if known := routine_cause(failed):
        cause = Cause(known.code, f"{known.text}. By itself this op raises, but the {outcome}", known.advice)
    else:
        text = f"by itself this op raises {failed.error.rstrip('.')}. The {outcome}"
        cause = Cause(CauseCode.REPLAY_RAISED, text, "mend what it raises first, since compiled code skips such checks")
    return Origin(failed, None, cause, path=Taint(untraced[0], kind, None).path())


def leads(run: Run, result: Tensor) -> Iterator[str]:
    """For a result that is finite in the replay: the run, the line, and what to try next."""
    makers = [tensor.producer for tensor in islice(ancestors([result]), _MOST_ANCESTORS) if tensor.producer]
    if not (run.disagreement and makers):
        return
    yield (
        f"The cause is not known: in {run_name(run)}, {result.name} comes from {name_and_line(makers[0])}, "
        "and is finite when the ops run one by one."
    )
    for maker in sorted(makers, key=lambda execution: execution.position):
        if closeness := _near_miss(maker):
            yield f"A lead: {name_and_line(maker)} {closeness}, and a fused kernel may round differently."
            break
    yield "Try: run it with --no-optimize, which turns fusion off. If the fault goes, keep that line out of the fusion."


def _near_miss(execution: Execution) -> str | None:
    kind = execution.node.kind
    slot = 1 if kind is OpKind.DIVIDE else 0
    source = execution.inputs[slot] if slot < len(execution.inputs) else None
    stats = (
        source.statistics() if source and kind in _FRAGILE and source.dtype.startswith(("float", "bfloat")) else None
    )
    if source is None or stats is None or stats.min is None or stats.absmax is None:
        return None
    if kind in _EDGE_AT_ZERO and abs(stats.min) < _NEAR:
        return f"reads {stats.min:.3g}, at the edge of its domain"
    if kind is OpKind.UNIT_DOMAIN and stats.absmax > 1 - _NEAR:
        return f"reads a number of size {stats.absmax:.9g}, at the edge of its domain"
    if kind in _PRODUCTS and stats.absmax > math.sqrt(largest_finite(source.dtype)):
        return f"multiplies numbers as large as {stats.absmax:.3g}"
    return None
