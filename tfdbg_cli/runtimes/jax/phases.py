"""Sorts nodes into the forward pass, the backward pass and the optimizer. A jaxpr marks these only in part."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind

REMAT_SCOPE = "rematted_computation"

_PLUMBING = {*MOVING_KINDS, OpKind.CAST}


@dataclass(frozen=True, slots=True)
class Flow:
    """Data that passes through a node. With no node, it passes from a loop's body to the next iteration or out."""

    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    node: Node | None = None
    differentiated: bool = False  # it ran under grad


def settle_phases(flows: Sequence[Flow], results: Collection[Hashable]) -> None:
    """Correct each node's phase. On entry, only the nodes that JAX has transposed are marked as backward."""
    nodes = [flow.node for flow in flows if flow.node]
    if any(node.phase is Phase.BACKWARD for node in nodes):
        _mark_derivatives(flows, results)
        _mark_updates(flows)
        _link_backward_nodes(flows)


def _mark_derivatives(flows: Sequence[Flow], results: Collection[Hashable]) -> None:
    """JAX works out local derivatives, such as 0.5 / sqrt(x), during the forward pass.

    They are the nodes that lead only into the backward pass: a true forward node also leads to the function's value.
    """
    forward = [flow for flow in flows if not (flow.node and flow.node.phase is Phase.BACKWARD)]
    read = {value for flow in flows for value in flow.reads}
    dead_ends = [value for flow in forward if read.isdisjoint(flow.writes) for value in flow.writes]
    dead_ends += [value for flow in forward if not flow.writes for value in flow.reads]  # as a print's
    primal = _reachable([*results, *dead_ends], ((flow.writes, flow.reads) for flow in forward))
    for flow in forward:
        if flow.node and flow.differentiated and flow.writes and primal.isdisjoint(flow.writes):
            flow.node.phase = Phase.BACKWARD
    # What remat computes again leads only into the backward pass too, but repeats a forward node.
    nodes = [flow.node for flow in forward if flow.node]
    originals = {(node.op, node.stack) for node in nodes if node.phase is Phase.FORWARD}
    for node in nodes:
        if REMAT_SCOPE in node.name and (node.op, node.stack) in originals:
            node.phase = Phase.FORWARD


def _mark_updates(flows: Sequence[Flow]) -> None:
    """What is computed from a gradient, outside any differentiation, is the optimizer's work."""
    gradients = [value for flow in flows if flow.node and flow.node.phase is Phase.BACKWARD for value in flow.writes]
    plain = [flow for flow in flows if flow.node and not flow.differentiated]
    updated = _reachable(gradients, ((flow.reads, flow.writes) for flow in plain))
    for flow in plain:
        if flow.node and flow.node.phase is Phase.FORWARD and not updated.isdisjoint(flow.reads):
            flow.node.phase = Phase.OPTIMIZER


def _link_backward_nodes(flows: Sequence[Flow]) -> None:
    """A derivative has the stack of its forward op. If several ops share it, take the one whose values it reads."""
    forward: defaultdict[object, list[Flow]] = defaultdict(list)
    for flow in flows:
        if (node := flow.node) and node.phase is Phase.FORWARD and node.kind not in _PLUMBING:
            forward[node.stack].append(flow)
    for flow in flows:
        if (node := flow.node) and node.phase is Phase.BACKWARD:
            candidates, reads = forward[node.stack], set(flow.reads)
            if len(candidates) > 1:
                candidates = [other for other in candidates if not reads.isdisjoint((*other.reads, *other.writes))]
            node.forward = candidates[0].node if len(candidates) == 1 else None


def _reachable(
    starts: Iterable[Hashable], edges: Iterable[tuple[Sequence[Hashable], Sequence[Hashable]]]
) -> set[Hashable]:
    following: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
    for sources, targets in edges:
        for source in sources:
            following[source] += targets
    reached = set(starts)
    pending = list(reached)
    while pending:
        new = set(following[pending.pop()]) - reached
        reached |= new
        pending += new
    return reached
