"""Finds which values explaining a run takes, by explaining it as a reader of the recording will."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.arrays import digest_of
from tfdbg_cli.recording.format.decoding import Decoding
from tfdbg_cli.recording.format.encoding import Encoding, clean
from tfdbg_cli.trace.model import Compute, Execution, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

FaultTest = Callable[[Run], bool]


@dataclass
class Evidence:
    is_fault: bool = False
    values: dict[Tensor, Value] = field(default_factory=dict)
    reruns: dict[tuple[Execution, bytes], Sequence[Value]] = field(default_factory=dict)


def trouble_of(run: Run) -> str:
    """`NaN in loss`, or nothing if every result is finite."""
    bad = [(result, result.statistics()) for result in run.results if result.is_nonfinite()]
    if with_nan := [result for result, stats in bad if stats and stats.nan]:
        return f"NaN in {with_nan[0].name}"
    return f"{'Inf' if bad[0][1] else 'NaN or Inf'} in {bad[0][0].name}" if bad else ""


def has_nan_or_error(run: Run) -> bool:
    """The test for a fault where no analysis is at hand. It cannot tell an accidental Inf from a mask."""
    return run.error is not None or trouble_of(run).startswith("NaN")


def gather_evidence(run: Run, is_fault: FaultTest) -> Evidence:
    """Judge a twin of the run, which borrows each value that it is asked for from the original."""
    evidence = Evidence()

    def borrow(original: Tensor, twin: Tensor) -> Value:
        if original not in evidence.values:
            evidence.values[original] = original.value()
        return evidence.values[original]

    def rerun(original: Execution, compute: Compute, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = evidence.reruns[original, digest_of(inputs)] = compute(inputs)
        return outputs

    encoding = Encoding(run, history=True)
    head = pb.RunHead(
        number=run.number,
        finished=run.finished,
        error=run.error and clean(run.error),
        kind=run.kind.value,
        step=run.step,
    )
    twin = Decoding(head, encoding.body, run.rank)
    for tensor, twin_tensor in zip(encoding.tensors.items, twin.tensors, strict=True):
        twin_tensor.load = partial(borrow, tensor)
    for execution, twin_execution in zip(encoding.executions.items, twin.executions, strict=True):
        twin_execution.rerun = execution.rerun and partial(rerun, execution, execution.rerun)
    evidence.is_fault = is_fault(twin.run)
    return evidence


def suspects(run: Run) -> list[Tensor]:
    """What a person will want to print: the bad tensors behind the results, earliest first, and their sources."""
    failed = [tensor for execution in run.executions if execution.error for tensor in execution.inputs]
    bad = [tensor for tensor in (*run.results, *failed) if tensor.is_nonfinite()]
    seen, births = set(bad), []
    for tensor in bad:  # grows
        sources = [source for source in tensor.sources() if source.is_nonfinite()]
        if not sources:
            births.append(tensor)
        bad += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    around = [each for tensor in (*births, *reversed(bad)) for each in (tensor, *tensor.sources())]
    return list(dict.fromkeys([*failed, *around]))
