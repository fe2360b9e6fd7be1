"""Finds out whether some elements matter, by changing them and computing the later ops again."""

from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.audit.flow.graph import Flow
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, widened


@dataclass(frozen=True)
class Influence:
    reaches_results: bool = False
    is_absorbed: bool = False  # some op gave the same output from a changed input, as a mask does
    is_known: bool = True  # false if an op on the way could not be computed again


def influence_of(run: Run, start: Execution, slot: int, value: Value) -> Influence:
    """What would follow if one input of an op had another value. The program's own tensors are left as they are."""
    flow, results = Flow.of(run), set(run.results)
    changed: dict[Tensor, Value] = {}
    is_absorbed, is_known, leaves_run = False, True, False
    for execution in run.executions[start.position :]:
        if execution is not start and not any(source in changed for source in execution.inputs):
            continue
        given = [changed.get(source) if source in changed else source.value_or_none() for source in execution.inputs]
        if execution is start:
            given[slot] = value
        values = [known for known in given if known is not None]
        if execution.rerun is None or len(values) < len(given):
            is_known = False
            continue
        outputs = zip(execution.outputs, execution.rerun(values), strict=True)
        differing = {tensor: new for tensor, new in outputs if _differs(new, tensor.value_or_none())}
        is_absorbed |= not differing and any(tensor.dtype != "bool" for tensor in execution.outputs)
        changed.update(differing)
        for tensor in differing:
            if tensor in results:
                return Influence(True, is_absorbed)
            is_known &= not flow.holders(tensor)
            leaves_run |= not flow.readers(tensor)
    # Eager code declares no results, so there a tensor that no op reads is the program's to use.
    return Influence(leaves_run and not results and not is_absorbed, is_absorbed, is_known)


def _differs(new: Value, old: Value | None) -> bool:
    if old is None:
        return True
    # A compiled batch of ops may round differently from the same ops run one by one.
    return not np.allclose(widened(new), widened(old), rtol=1e-5, atol=1e-8, equal_nan=True)
