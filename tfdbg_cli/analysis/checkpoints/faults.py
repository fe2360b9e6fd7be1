"""Finds the weights of a checkpoint that hold a NaN, or an Inf that is no mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfdbg_cli.analysis.findings import Cause, CauseCode, Finding, Harmless, Hop, NonFinite, Origin, Verdict
from tfdbg_cli.analysis.origin.elements import first_index, holds
from tfdbg_cli.analysis.origin.intent import is_deliberate
from tfdbg_cli.core.names import matches
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.checkpoints import is_checkpoint
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run


@dataclass(frozen=True)
class CheckpointDetector:
    """It goes by statistics alone. The search for an origin would hold a mask as large as each faulty weight."""

    ignore: Sequence[str] = ()

    def may_be_faulty(self, run: Run) -> bool:
        return False  # the detector of origins makes the same test

    def findings(self, run: Run) -> Iterator[Finding]:
        if not is_checkpoint(run):
            return
        origins, ignored, masks = list[Origin](), list[Origin](), list[Harmless]()
        for done, weight in enumerate(run.results):
            report_progress("Reading the weights", done, len(run.results))
            if not weight.is_nonfinite():
                continue
            if not holds(weight, NonFinite.NAN) and is_deliberate(weight):
                masks.append(Harmless(weight, deliberate=True))
            else:
                is_known = any(matches(pattern, weight.name) for pattern in self.ignore)
                (ignored if is_known else origins).append(_origin(weight))
        verdict = Verdict.NONFINITE if origins else Verdict.HEALTHY
        yield Finding(verdict, origins, masks, ignored=ignored, notes=run.caveats)


def _origin(weight: Tensor) -> Origin:
    index, value = first_index(weight, None), weight.value_or_none()
    first_is_inf = value is not None and index is not None and value[index] == value[index]
    kind = NonFinite.INF if first_is_inf or not holds(weight, NonFinite.NAN) else NonFinite.NAN
    cause = Cause(
        CauseCode.NONFINITE_WEIGHT,
        f"a bad weight: {weight.name} was saved with the {kind} in it",
        "check the training or conversion that wrote the checkpoint, or use an earlier one",
    )
    return Origin(None, weight, cause, kind, index, [Hop(weight, kind)])
