"""Finds the values that `why` will need from a recording, by running the analysis now and noting what it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.arrays import digest_of
from tfdbg_cli.recording.format.decoding import DecodedRun
from tfdbg_cli.recording.format.encoding import EncodedRun, valid_utf8
from tfdbg_cli.trace.model import Compute, Execution, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import Value

FaultTest = Callable[[Run], bool]


@dataclass
class FaultEvidence:
    """What the analysis of one run read: tensors' values, and the outputs of ops that it ran again on other inputs."""

    is_fault: bool = False
    values: dict[Tensor, Value] = field(default_factory=dict)
    reruns: dict[tuple[Execution, bytes], Sequence[Value]] = field(default_factory=dict)


def trouble_of(run: Run) -> str:
    """A few words on a run's results, such as `NaN in loss`. Empty if every result is finite."""
    result, stats = _worst_result(run)
    if result is None:
        return ""
    if stats is None:
        return f"NaN or Inf in {result.name}"
    return f"{'NaN' if stats.nan else 'Inf'} in {result.name}"


def has_nan_or_error(run: Run) -> bool:
    """The test for a fault when no analysis is available. Inf does not count: it may be a deliberate mask."""
    if run.error is not None:
        return True
    result, stats = _worst_result(run)
    return result is not None and (stats is None or stats.nan > 0)


def _worst_result(run: Run) -> tuple[Tensor | None, Statistics | None]:
    """The first result known to hold a NaN, or else the first non-finite one, with its statistics."""
    nonfinite = [(result, result.statistics()) for result in run.results if result.is_nonfinite()]
    with_nan = [(result, stats) for result, stats in nonfinite if stats and stats.nan]
    return next(iter(with_nan or nonfinite), (None, None))


def gather_evidence(run: Run, is_fault: FaultTest) -> FaultEvidence:
    """Analyse an encoded and decoded copy of the run, which is what a reader of the recording will have.

    The copy gets each value that it needs from the original run, and those values are the evidence.
    """
    evidence = FaultEvidence()

    def borrow(original: Tensor, copy: Tensor) -> Value:
        if original not in evidence.values:
            evidence.values[original] = original.value()
        return evidence.values[original]

    def rerun(original: Execution, compute: Compute, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = evidence.reruns[original, digest_of(inputs)] = compute(inputs)
        return outputs

    encoded = EncodedRun(run, history=True)
    head = pb.RunHead(
        number=run.number,
        finished=run.finished,
        error=run.error and valid_utf8(run.error),
        kind=run.kind.value,
        step=run.step,
    )
    copy = DecodedRun(head, encoded.body, run.rank)
    for tensor, copied_tensor in zip(encoded.tensors.items, copy.tensors, strict=True):
        copied_tensor.load = partial(borrow, tensor)
    for execution, copied_execution in zip(encoded.executions.items, copy.executions, strict=True):
        copied_execution.rerun = execution.rerun and partial(rerun, execution, execution.rerun)
    evidence.is_fault = is_fault(copy.run)
    return evidence


def suspects(run: Run) -> list[Tensor]:
    """The tensors that a person will want to print, the most useful first.

    These are the inputs of an op that raised, and the non-finite tensors that led to the results, with their sources.
    """
    failed = [tensor for execution in run.executions if execution.error for tensor in execution.inputs]
    nonfinite = [tensor for tensor in (*run.results, *failed) if tensor.is_nonfinite()]
    seen, origins = set(nonfinite), []
    for tensor in nonfinite:  # the list grows as it is walked
        sources = [source for source in tensor.sources() if source.is_nonfinite()]
        if not sources:
            origins.append(tensor)
        nonfinite += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    around = [nearby for tensor in (*origins, *reversed(nonfinite)) for nearby in (tensor, *tensor.sources())]
    return list(dict.fromkeys([*failed, *around]))
