"""Puts a NaN or an Inf that only the compiled code has into a run, where the search for origins finds it."""

from collections.abc import Sequence
from dataclasses import replace

from tfdbg_cli.runtimes.compiled.bisection import NOT_PLACED, Parting
from tfdbg_cli.runtimes.compiled.graph import Outcome
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import COMPILED_BY
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import nonfinite_mask


def nonfinite_when_compiled(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The outcomes with an element that is finite only when the ops run one by one."""
    return [
        outcome
        for outcome in outcomes
        if outcome.eager.shape == outcome.compiled.shape
        and (nonfinite_mask(outcome.compiled) & ~nonfinite_mask(outcome.eager)).any()
    ]


def add_fault(run: Run, parting: Parting, compiler: str) -> Tensor:
    """Add the op as the compiled code ran it, under the scope `compiled`, and return its non-finite output."""
    node = replace(
        parting.node,
        name=f"compiled/{parting.node.name}",
        kind=OpKind.OTHER,  # nothing that is known about the op explains what the compiler made of it
        inputs=(),
        outputs=(),
        attributes={COMPILED_BY: compiler},
    )
    output = Tensor.of(node.name, parting.outcome.compiled)
    output.finite = False
    run.add(Execution(node, [operand for operand in parting.operands if not operand.is_nonfinite()], [output]))
    if not parting.is_placed:
        run.notice(NOT_PLACED)
    return output
