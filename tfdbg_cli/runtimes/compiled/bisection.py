"""Finds the op where a compiled graph parts from the same ops run one by one.

A compiled graph has no values inside it to look at, and asking for them would stop the fusion that may be at fault. So
ever shorter beginnings of the graph are compiled, and the shortest one that still differs ends with the op to blame.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tfdbg_cli.runtimes.compiled.graph import CapturedGraph, Outcome
from tfdbg_cli.trace.model import Node, Phase, Tensor

Judge = Callable[[Sequence[Outcome]], Sequence[Outcome]]  # picks the outcomes that differ, the worst first

NOT_PLACED = "No part of the graph shows this when compiled alone, so this op may not be its cause."


@dataclass(frozen=True)
class Parting:
    node: Node
    operands: Sequence[Tensor]
    outcome: Outcome  # what differs there
    is_placed: bool  # if false, the node only makes the result that differs


def bisect(graph: CapturedGraph, seen: Outcome, differing: Judge) -> Parting:
    """`seen` is an outcome of the whole graph that differs."""
    sound, broken, found = 0, len(graph.nodes) + 1, None
    while broken - sound > 1:
        count = (sound + broken) // 2
        if wrong := _differences(graph, count, seen.is_gradient, differing):
            broken, found = count, wrong
        else:
            sound = count
    if found is None:
        return Parting(_in_phase(seen.maker or graph.nodes[-1], seen), (), seen, is_placed=False)
    if seen.is_gradient:  # a wrong forward op may be too diluted to show in the outputs, and still show in a gradient
        found = _differences(graph, broken, False, differing) or found
    node = graph.nodes[broken - 1]
    outcome = next((outcome for outcome in found if outcome.maker is node), found[0])
    return Parting(_in_phase(node, outcome), graph.operands(node), outcome, is_placed=True)


def _differences(graph: CapturedGraph, count: int, backward: bool, differing: Judge) -> Sequence[Outcome]:
    try:
        return differing(graph.outcomes_of_first(count, backward))
    except Exception:  # a compiler may refuse a part of a graph, which is then no evidence against that part
        return ()


def _in_phase(node: Node, outcome: Outcome) -> Node:
    return replace(node, name=f"{node.name}_bwd", phase=Phase.BACKWARD) if outcome.is_gradient else node
