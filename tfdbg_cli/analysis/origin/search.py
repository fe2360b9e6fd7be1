"""Finds the origins of the NaN, Inf or exception in a run, or of the non-finite elements of one tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, Finding, Harmless, Hop, NonFinite, Origin, Verdict, place_json
from tfdbg_cli.analysis.origin.causes import cause_of
from tfdbg_cli.analysis.origin.elements import first_index, holds
from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.analysis.origin.walk import Taint, Walk, moment_of, taints_in
from tfdbg_cli.core.names import matches
from tfdbg_cli.trace.faults import may_have_fault, tensors_to_judge
from tfdbg_cli.trace.model import Execution, Mark, Role, Tensor
from tfdbg_cli.trace.run import Run


@dataclass(frozen=True)
class OriginDetector:
    """The detector of NaN, Inf and exceptions. These belong together, since an op often raises because of a NaN."""

    ignore: Sequence[str] = ()

    def may_be_faulty(self, run: Run) -> bool:
        return may_have_fault(run)

    def findings(self, run: Run) -> list[Finding]:
        return [find_fault(run, self.ignore)]


def find_fault(run: Run, ignore: Sequence[str] = ()) -> Finding:
    """Explain the exception that ended a run, or else its non-finite results.

    `ignore` holds patterns for known origins, which are matched against the node, op, tensor and `file:line`.
    """
    failed = next((execution for execution in reversed(run.executions) if execution.error), None)
    if run.error or (failed and not run.finished and failed is run.executions[-1]):
        return _error_finding(run, failed, ignore)
    results = set(run.results)
    taints = [
        taint
        for tensor in tensors_to_judge(run)
        for taint in taints_in(tensor)
        if tensor in results or taint.kind is NonFinite.NAN or not run.finished
    ]
    walk = Walk(taints)
    return _finding(run, walk, _harmless(run, walk), ignore)


def explain_tensor(run: Run, tensor: Tensor, index: object = None) -> Finding:
    """Where the non-finite elements of one tensor, or of a numpy index into it, came from."""
    taints = []
    for taint in taints_in(tensor):
        if index is None or taint.mask is None:
            taints.append(taint)
            continue
        chosen = np.zeros_like(taint.mask)
        chosen[index] = True  # type: ignore[call-overload]
        if (mask := taint.mask & chosen).any():
            taints.append(Taint(tensor, taint.kind, mask))
    walk = Walk(taints)
    return _finding(run, walk, [Harmless(taint.tensor, deliberate=True) for taint in walk.deliberate], ())


def _error_finding(run: Run, failed: Execution | None, ignore: Sequence[str]) -> Finding:
    message = run.error or (failed.error if failed else None) or ""
    if failed is None:
        return Finding(Verdict.ERROR, notes=[message, *run.caveats])
    origin = Origin(
        failed, None, Cause(CauseCode.EXCEPTION, message, "compare the shapes, dtypes and values of its inputs")
    )
    if _is_known(origin, ignore):
        return Finding(Verdict.HEALTHY, ignored=[origin], notes=run.caveats)
    return Finding(Verdict.ERROR, [origin], notes=[*_notes_on_nonfinite_inputs(run, failed), *run.caveats])


def _notes_on_nonfinite_inputs(run: Run, failed: Execution) -> Iterator[str]:
    """Samplers, solvers and assertions often raise because of a NaN that was made long before, so trace that too."""
    for source in filter(Tensor.is_nonfinite, failed.inputs):
        for origin in explain_tensor(run, source).origins[:1]:
            place = place_json(origin.execution, origin.tensor)
            maker = place["node"] if origin.tensor and origin.tensor.producer else place["tensor"]
            line = f" ({PurePath(place['file']).name}:{place['line']})" if place["file"] else ""
            yield f"Its input {source.name} holds {origin.path[-1].kind}, from {maker}{line}: {origin.cause.text}."


def _finding(run: Run, walk: Walk, harmless: Sequence[Harmless], ignore: Sequence[str]) -> Finding:
    # A node that goes wrong again in later iterations or runs, or in its derivative, is one origin.
    earliest: dict[tuple[str, int | None], Taint] = {}
    for taint in sorted(walk.origins, key=moment_of):
        maker = taint.tensor.producer
        earliest.setdefault(
            ((maker.node.forward or maker.node).name, maker.rank) if maker else (taint.tensor.name, None), taint
        )
    found = [_origin(run, taint) for taint in earliest.values()]
    found = found or list(filter(None, map(_mask_in_a_loss, walk.deliberate)))[:1]
    origins = [origin for origin in found if not _is_known(origin, ignore)]
    ignored = [origin for origin in found if _is_known(origin, ignore)]
    verdict = Verdict.NONFINITE if origins or walk.untraced else Verdict.HEALTHY
    return Finding(verdict, origins, harmless, walk.untraced, ignored, run.caveats)


def _mask_in_a_loss(mask: Taint) -> Origin | None:
    """A deliberate -inf mask is a fault after all if it ends as a scalar +inf: a loss has read a masked position."""
    path = mask.path()
    positive = [bool((stats := hop.tensor.statistics()) and stats.posinf) for hop in path]
    if positive[0] or not positive[-1] or math.prod(path[-1].tensor.shape) != 1:
        return None
    path = path[positive.index(True) :]
    tensor = path[0].tensor
    cause = Cause(
        CauseCode.MASKED_TARGET,
        "it reads a position that was masked with -inf",
        "check that no target or label is masked out",
    )
    return (
        Origin(tensor.producer, tensor, cause, NonFinite.INF, first_index(tensor, None), path)
        if tensor.producer
        else None
    )


def _origin(run: Run, taint: Taint) -> Origin:
    tensor = taint.tensor
    path = taint.path()
    index = first_index(tensor, taint.mask)
    execution = tensor.producer or _first_reader(run, tensor, path)
    return Origin(execution, tensor, cause_of(tensor, taint.kind, index), taint.kind, index, path)


def _first_reader(run: Run, tensor: Tensor, path: Sequence[Hop]) -> Execution | None:
    on_path = next((hop.tensor.producer for hop in path if hop.tensor.producer), None)
    if on_path and (on_path.run_number, on_path.rank) != (run.number, run.rank):
        return on_path
    return next((execution for execution in run.executions if tensor in execution.inputs), on_path)


def _is_known(origin: Origin, patterns: Sequence[str]) -> bool:
    names = [origin.tensor.name] if origin.tensor else []
    if origin.execution and patterns:
        node = origin.execution.node
        names += [node.name, node.op, *([f"{frame.file}:{frame.line}"] if (frame := node.location()) else [])]
    return any(matches(pattern, name) for pattern in patterns for name in names)


def _harmless(run: Run, walk: Walk) -> list[Harmless]:
    """Where each NaN or Inf that is not to blame first appeared."""
    births = dict.fromkeys(taint.tensor for taint in walk.deliberate)
    for tensor in run.tensors:
        # Skip a tensor about which nothing is known, since finding out would take a replay.
        if (
            tensor.stats is None and tensor.finite is None and tensor.cached_value is None
        ) or not tensor.is_nonfinite():
            continue
        nonfinite_sources = [source for source in tensor.sources() if source.is_nonfinite()]
        stored = [source for source in nonfinite_sources if source.producer is None and not source.aliases]
        births |= dict.fromkeys(
            source for source in (stored if nonfinite_sources else [tensor]) if not walk.reached(source)
        )
    by_name = {tensor.name: tensor for tensor in reversed(births) if Mark.STALE not in tensor.marks}
    return [
        Harmless(tensor, not holds(tensor, NonFinite.NAN) and (tensor.role is Role.CONSTANT or is_deliberate(tensor)))
        for tensor in reversed(by_name.values())
    ]
