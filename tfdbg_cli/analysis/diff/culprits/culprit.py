"""The node that a comparison blames."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdbg_cli.analysis.diff.pair import Pair
from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.trace.model import Execution, Tensor


@dataclass(frozen=True)
class Culprit:
    """The node, or the feed or weight, that best explains the error that a region adds.

    `reason` is a template, which `Comparison.cause` fills in: {here} is the blamed side's label, {there} is the other
    side's, and the numbered fields come from `details`. Names go in `details`, since a name may contain braces.
    """

    execution: Execution | None  # None for a feed or a weight
    tensor: Tensor
    code: CauseCode
    reason: str
    details: tuple[object, ...] = ()
    on_reference: bool = False  # the node is the reference's, because the subject lacks it
    is_certain: bool = True  # the two sides are known to be written differently here
    advice: str = ""
    operand: Pair | None = None  # the weight or literal that differs
    suspects: Sequence[Execution] = ()  # other nodes that could equally be the cause
    is_measured: bool = True  # false if no error in any pair shows it, so that there are no figures to give


def blame_node(
    execution: Execution,
    code: CauseCode,
    reason: str,
    *details: object,
    on_reference: bool = False,
    is_certain: bool = True,
    advice: str = "",
    suspects: Sequence[Execution] = (),
) -> Culprit:
    """Blame a node's first output."""
    return Culprit(
        execution, execution.outputs[0], code, reason, details, on_reference, is_certain, advice, suspects=suspects
    )
