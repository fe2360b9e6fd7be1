"""Finds the origins of the NaN, Inf or exception in a run, or of the non-finite elements of one tensor."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode, Finding, Harmless, Hop, NonFinite, Origin, Verdict
from tfdbg_cli.analysis.origin.causes import cause_of, decomposition_cause, routine_cause
from tfdbg_cli.analysis.origin.elements import first_index, holds
from tfdbg_cli.analysis.origin.hidden import hidden_overflow_warning, hidden_overflows
from tfdbg_cli.analysis.origin.integers import cast_behind_wild_index, traced_to_wrap, wrap_behind_negative_index
from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.analysis.origin.lineage import name_and_line
from tfdbg_cli.analysis.origin.stored import setting_cause, with_learning_rate
from tfdbg_cli.analysis.origin.swallowed import swallowed_overflows
from tfdbg_cli.analysis.origin.unreproduced import in_optimized_graph, where_replay_raised, where_to_look
from tfdbg_cli.analysis.origin.walk import Taint, Walk, moment_of, taints_in
from tfdbg_cli.core.names import matches
from tfdbg_cli.trace.faults import may_have_fault, sees_every_op, tensors_to_judge
from tfdbg_cli.trace.model import Execution, Mark, Role, Tensor
from tfdbg_cli.trace.ops.details import arrival_of, fused_nodes
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run

# An op may raise for another reason while it holds a wild index, so its message must speak of one.
_ABOUT_AN_INDEX = re.compile(r"index|indices|range|bound|label|target|class|negative|device-side", re.IGNORECASE)
# An optimizer hands its settings to an op as plain numbers, which the op reads as constants or not as inputs at all.
_MAY_COME_FROM_A_SETTING = {
    *(CauseCode.NONFINITE_CONSTANT, CauseCode.INF_ARITHMETIC, CauseCode.OVERFLOW),
    *(CauseCode.UNEXPLAINED_NAN, CauseCode.UNEXPLAINED_INF),
}


@dataclass(frozen=True)
class OriginDetector:
    """The detector of NaN, Inf and exceptions. These belong together, since an op often raises because of a NaN."""

    ignore: Sequence[str] = ()

    def may_be_faulty(self, run: Run) -> bool:
        return may_have_fault(run)

    def findings(self, run: Run) -> list[Finding]:
        return [find_fault(run, self.ignore)]


def find_fault(run: Run, ignore: Sequence[str] = ()) -> Finding:
    """Explain the exception that ended a run, or else its non-finite results, or else an overflow that spoiled one.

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
    finding = _finding(run, walk, _harmless(run, walk), ignore)
    finding = _with_hidden_overflows(run, _with_what_was_saved(finding), ignore)
    return _with_swallowed_overflows(run, finding, ignore)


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
    operands = _operands_of_call(run, failed)
    cause = Cause(CauseCode.EXCEPTION, message, "compare the shapes, dtypes and values of its inputs")
    if known := routine_cause(failed):
        cause = Cause(CauseCode.EXCEPTION, f"{message} ({known.text})", known.advice)
    origin = raised = Origin(failed, None, cause)
    if _ABOUT_AN_INDEX.search(message):
        outcome = f"raises {message.splitlines()[0]}"
        wild = _behind_wild_index(run, failed, operands, outcome)
        origin = wild or wrap_behind_negative_index(failed, operands, outcome) or raised
    if _is_known(raised, ignore) or _is_known(origin, ignore):
        return Finding(Verdict.HEALTHY, ignored=[origin], notes=run.caveats)
    notes = _notes_on_nonfinite_inputs(run, operands) if origin is raised else ()
    return Finding(Verdict.ERROR, [origin], notes=[*notes, *run.caveats])


def _operands_of_call(run: Run, failed: Execution) -> list[Tensor]:
    """A call such as `one_hot` or `cholesky` reads its operand in one op, and raises in a check that follows it."""
    before = run.executions[failed.position - 1] if failed.position else None
    line = failed.node.location()
    is_check = before and line and before.node.location() == line and failed.node.kind is OpKind.OTHER
    return list(dict.fromkeys([*failed.inputs, *(before.inputs if before and is_check else ())]))


def _behind_wild_index(run: Run, reader: Execution, operands: Sequence[Tensor], outcome: str) -> Origin | None:
    """The origin of a NaN or an Inf that was cast to an integer, which `reader` then took for an index."""
    cast = cast_behind_wild_index(operands)
    origins = explain_tensor(run, cast.inputs[0]).origins if cast else ()
    if cast is None or not origins:
        return None
    origin, index = origins[0], cast.outputs[0]
    text = (
        f"{origin.cause.text}. {name_and_line(cast)} casts the {origin.path[-1].kind} to {index.dtype}, "
        f"and with that index {name_and_line(reader)} {outcome}"
    )
    return replace(origin, cause=replace(origin.cause, text=text), path=[*origin.path, Hop(index, None)])


def _notes_on_nonfinite_inputs(run: Run, operands: Sequence[Tensor]) -> Iterator[str]:
    """Samplers, solvers and assertions often raise because of a NaN that was made long before, so trace that too."""
    for source in filter(Tensor.is_nonfinite, operands):
        for origin in explain_tensor(run, source).origins[:1]:
            stored = origin.tensor.name if origin.tensor and not origin.tensor.producer else None
            maker = stored or (origin.execution and name_and_line(origin.execution))
            yield f"Its input {source.name} holds {origin.path[-1].kind}, from {maker}: {origin.cause.text}."


def _with_what_was_saved(finding: Finding) -> Finding:
    """A NaN or Inf that seems to reach no result may have been saved, and have come back in a checkpoint."""
    loaded = [origin.tensor for origin in finding.origins if origin.cause.code is CauseCode.NONFINITE_CHECKPOINT]
    if not loaded:
        return finding
    shapes = {tensor.shape for tensor in loaded if tensor}
    accidents = (harmless.tensor for harmless in finding.harmless if not harmless.deliberate)
    makers = [tensor.producer for tensor in accidents if tensor.producer and tensor.shape in shapes]
    notes = [
        f"{name_and_line(maker)} made a non-finite tensor of the same shape, which may be the one that was saved."
        for maker in makers[:1]
        if not arrival_of(maker.node)
    ]
    deliberate = [harmless for harmless in finding.harmless if harmless.deliberate]
    return replace(finding, harmless=deliberate, notes=[*notes, *finding.notes])


def _with_hidden_overflows(run: Run, finding: Finding, ignore: Sequence[str]) -> Finding:
    """An overflow that the CPU hid is no fault of this run, but it is not harmless either."""
    hidden = hidden_overflows(run)
    if not hidden:
        return finding
    cause = Cause(CauseCode.OVERFLOW, "")
    new = [tensor for tensor in hidden if not _is_known(Origin(tensor.producer, tensor, cause), ignore)]
    harmless = [harmless for harmless in finding.harmless if harmless.tensor not in hidden]
    warnings = [hidden_overflow_warning(tensor) for tensor in new[:1]]
    if finding.is_fault:
        return replace(finding, harmless=harmless, notes=[*warnings, *finding.notes])
    return replace(finding, harmless=harmless, warnings=warnings)


def _with_swallowed_overflows(run: Run, finding: Finding, ignore: Sequence[str]) -> Finding:
    """They are the fault if there is no other, and if every op was seen. Otherwise they are notes."""
    found = swallowed_overflows(run)
    if not found:
        return finding
    origins = [origin for origin in found if not _is_known(origin, ignore)]
    blamed = {origin.tensor for origin in found}
    finding = replace(
        finding,
        harmless=[harmless for harmless in finding.harmless if harmless.tensor not in blamed],
        ignored=[*finding.ignored, *(origin for origin in found if _is_known(origin, ignore))],
    )
    if origins and not finding.is_fault and sees_every_op(run):
        return replace(finding, verdict=Verdict.NONFINITE, origins=origins)
    already = {origin.tensor for origin in finding.origins}
    ending = "" if finding.is_fault else " With --strict, this is a fault."
    notes = [
        f"At {name_and_line(origin.execution)}, {origin.cause.text}.{ending}"
        for origin in origins
        if origin.execution and origin.tensor not in already
    ]
    return replace(finding, notes=[*notes[:1], *finding.notes])


def _finding(run: Run, walk: Walk, harmless: Sequence[Harmless], ignore: Sequence[str]) -> Finding:
    # A node that goes wrong again in later iterations or runs, or in its derivative, is one origin.
    earliest: dict[tuple[str, int | None], Taint] = {}
    for taint in sorted(walk.origins, key=moment_of):
        maker = taint.tensor.producer
        earliest.setdefault(
            ((maker.node.forward or maker.node).name, maker.rank) if maker else (taint.tensor.name, None), taint
        )
    found = _without_repeats([_origin(run, taint) for taint in earliest.values()])
    found = found or list(filter(None, map(_written_for_a_determinant, walk.deliberate)))[:1]
    found = found or list(filter(None, map(_mask_in_a_loss, walk.deliberate)))[:1]
    untraced = walk.untraced
    if not found and (raised := where_replay_raised(run, untraced)):
        found, untraced = [raised], []
    elif not found and (lead := where_to_look(run, untraced)):
        found = [lead]
    origins = [origin for origin in found if not _is_known(origin, ignore)]
    ignored = [origin for origin in found if _is_known(origin, ignore)]
    verdict = Verdict.NONFINITE if origins or untraced else Verdict.HEALTHY
    return Finding(verdict, origins, harmless, untraced, ignored, run.caveats)


def _without_repeats(origins: Sequence[Origin]) -> list[Origin]:
    """One learning rate spoils every weight, and one wrap-around may be behind many ops. Each is one origin."""
    distinct: dict[object, Origin] = {}
    for origin in origins:
        is_rate = origin.cause.code is CauseCode.NONFINITE_LEARNING_RATE
        distinct.setdefault(origin.cause if is_rate else origin.tensor, origin)
    return list(distinct.values())


def _written_for_a_determinant(literal: Taint) -> Origin | None:
    """A library writes a literal -inf or NaN for a determinant that has no log. The program did not mean it."""
    path = literal.path()
    for count, hop in enumerate(path):
        maker = hop.tensor.producer
        if maker and maker.node.kind is OpKind.SELECT:
            cause = decomposition_cause(maker)
            index = first_index(hop.tensor, None)
            return Origin(maker, hop.tensor, cause, hop.kind, index, path[count:]) if cause else None
    return None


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
    cause = cause_of(tensor, taint.kind, index)
    if cause.code is CauseCode.NONFINITE_CONSTANT and (written := _written_for_a_determinant(taint)):
        return written
    setting = setting_cause(execution) if cause.code in _MAY_COME_FROM_A_SETTING else None
    cause = setting or with_learning_rate(cause, path)
    origin = Origin(execution, tensor, cause, taint.kind, index, path)
    if execution and cause.code in (CauseCode.INDEX_OUT_OF_RANGE, CauseCode.LABEL_OUT_OF_RANGE):
        behind = _behind_wild_index(run, execution, execution.inputs, f"makes {taint.kind}")
        if behind:
            return replace(behind, path=[*behind.path, *path])
    return in_optimized_graph(traced_to_wrap(origin))


def _first_reader(run: Run, tensor: Tensor, path: Sequence[Hop]) -> Execution | None:
    on_path = next((hop.tensor.producer for hop in path if hop.tensor.producer), None)
    if on_path and (on_path.run_number, on_path.rank) != (run.number, run.rank):
        return on_path
    return next((execution for execution in run.executions if tensor in execution.inputs), on_path)


def _is_known(origin: Origin, patterns: Sequence[str]) -> bool:
    names = [origin.tensor.name] if origin.tensor else []
    if origin.execution and patterns:
        node = origin.execution.node
        names += fused_nodes(node) or ()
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
