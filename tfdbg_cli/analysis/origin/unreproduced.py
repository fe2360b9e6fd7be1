"""Says what can be said when the real run has a NaN or an Inf, and its replay is clean or raises."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from tfdbg_cli.analysis.findings import Cause, CauseCode, Hop, NonFinite, Origin
from tfdbg_cli.analysis.origin.causes import routine_cause
from tfdbg_cli.analysis.origin.elements import holds
from tfdbg_cli.analysis.origin.lineage import ancestors
from tfdbg_cli.core.names import first_few
from tfdbg_cli.trace.faults import is_unreproduced
from tfdbg_cli.trace.model import OPTIMIZED_SCOPE, Execution, Role, Tensor
from tfdbg_cli.trace.ops.details import fused_nodes
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.run_names import run_name_of
from tfdbg_cli.trace.values import largest_finite

_MOST_ANCESTORS = 2000  # tensors
_MOST_NAMED = 6  # nodes
_NEAR = 1e-6  # to the edge of an op's domain
_EDGE_AT_ZERO = (OpKind.SQRT, OpKind.RSQRT, OpKind.LOG, OpKind.DIVIDE, OpKind.RECIPROCAL)
_PRODUCTS = (OpKind.MULTIPLY, OpKind.MATMUL)
_COMPUTE_NOTHING = {*MOVING_KINDS, OpKind.CONSTANT, OpKind.CONTROL, OpKind.STATEFUL}
_FRAGILE = (*_EDGE_AT_ZERO, *_PRODUCTS, OpKind.UNIT_DOMAIN)


def in_optimized_graph(origin: Origin) -> Origin:
    """The origin, with a cause that says so if it lies in a kernel of the optimised graph."""
    kernel = origin.execution.node if origin.execution else None
    fused = fused_nodes(kernel) if kernel else None
    if kernel is None or fused is None or (origin.tensor and origin.tensor.role is Role.FEED):
        return origin
    nodes = first_few(fused, _MOST_NAMED) or "no node of the model"
    is_folded = origin.tensor and origin.tensor.role is Role.WEIGHT and origin.tensor.name.startswith(OPTIMIZED_SCOPE)
    reason = f"the optimiser computed a weight for it that holds {origin.kind}" if is_folded else origin.cause.text
    cause = Cause(
        CauseCode.OPTIMIZED_ONLY,
        f"only the optimised graph has this fault, in the {kernel.op} kernel that stands for {nodes}: {reason}",
        "lower the session's graph_optimization_level, as --no-optimize does, or rescale or clamp this kernel's inputs",
    )
    return replace(origin, cause=cause)


def where_replay_raised(run: Run, untraced: Sequence[Tensor]) -> Origin | None:
    """A compiled kernel often writes NaN where the op by itself raises, as for a label that is out of range."""
    failed = run.executions[-1] if run.executions else None
    if not (untraced and run.disagreement and failed and failed.error):
        return None
    kind = _kind_in(untraced[0])
    outcome = f"real run went on, and has {kind} in {untraced[0].name}"
    if known := routine_cause(failed):
        cause = Cause(known.code, f"{known.text}. By itself this op raises, but the {outcome}", known.advice)
    else:
        text = f"by itself this op raises {failed.error.rstrip('.')}. The {outcome}"
        cause = Cause(CauseCode.REPLAY_RAISED, text, "fix that exception first: compiled code skips such checks")
    return Origin(failed, None, cause, path=[Hop(untraced[0], kind)])


def where_to_look(run: Run, untraced: Sequence[Tensor]) -> Origin | None:
    """For a result that is finite in the replay: the op that came nearest to failing, or the last to compute it."""
    is_replayed = run.disagreement or any(map(is_unreproduced, untraced[:1]))  # perhaps in an earlier run
    tensors = islice(ancestors(untraced[:1]), _MOST_ANCESTORS) if is_replayed else ()
    makers = [tensor.producer for tensor in tensors if tensor.producer]
    if not makers:
        return None
    result = untraced[0]
    near_misses = ((maker, _near_miss(maker)) for maker in sorted(makers, key=lambda maker: maker.position))
    # A framework adds ops that only pass a result on or store it. Their line is the call's, which says little.
    last = next((maker for maker in makers if maker.node.kind not in _COMPUTE_NOTHING), makers[0])
    lead, closeness = next((pair for pair in near_misses if pair[1]), (last, None))
    reason = f"Look at this op first: it {closeness}" if closeness else "This op is the last to compute that result"
    cause = Cause(
        CauseCode.NOT_REPRODUCED,
        f"the cause is not known: {result.name} has {_kind_in(result)} in {run_name_of(makers[0], run)}, but is finite "
        f"when the ops run one by one, without the fusion that may round or reorder them. {reason}",
        "run it with --no-optimize, which turns fusion off; if the fault goes, clamp or widen this op's input",
    )
    return Origin(lead, None, cause, path=[Hop(result, _kind_in(result))])


def _kind_in(result: Tensor) -> NonFinite:
    return NonFinite.NAN if holds(result, NonFinite.NAN) else NonFinite.INF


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
