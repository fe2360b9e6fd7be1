"""Decides whether a run is faulty. The debugger, `check`, `record` and the assertions all ask here."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from tfdbg_cli.analysis.checkpoints.faults import CheckpointDetector
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.analysis.origin.search import OriginDetector
from tfdbg_cli.trace.run import Run


class Detector(Protocol):
    """Looks for one kind of fault.

    One instance serves a whole job, so it may remember earlier runs. It can be asked about a run more than once, before
    the run has finished, and (in a recording) out of order, so it should key what it remembers by the run's number.
    It may read and recompute a run's values, but never changes them.
    """

    def may_be_faulty(self, run: Run) -> bool:
        """A test that is cheap enough for every run of a long job. False means that no finding would be a fault."""

    def findings(self, run: Run) -> Iterable[Finding]:
        """Study the run, replaying it if need be. A healthy finding may still carry notes and ignored origins."""


class Detectors:
    """The detectors of one job, asked in order: the built-in ones, then `extra`.

    `ignore` holds the user's patterns for faults that are known already.
    """

    def __init__(self, ignore: Sequence[str] = (), extra: Iterable[Detector] = ()) -> None:
        self._detectors: list[Detector] = [CheckpointDetector(ignore), OriginDetector(ignore), *extra]

    def may_be_faulty(self, run: Run) -> bool:
        """The cheap test. Every detector is asked, so that one that remembers earlier runs misses none."""
        answers = [detector.may_be_faulty(run) for detector in self._detectors]
        return any(answers)

    def judge(self, run: Run) -> Finding:
        """The first fault that a detector finds or, if there is none, the first healthy finding."""
        healthy = None
        for detector in self._detectors:
            for finding in detector.findings(run):
                if finding.is_fault:
                    return finding.with_unseen(run.unseen)
                healthy = healthy or finding
        return (healthy or Finding(Verdict.HEALTHY, notes=run.caveats)).with_unseen(run.unseen)

    def is_faulty(self, run: Run) -> bool:
        """Judges the run only if the cheap test gives a reason to."""
        return self.may_be_faulty(run) and self.judge(run).is_fault
